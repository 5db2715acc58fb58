"""Kandinsky Video, compared with the original implementation.

The expected values come from ai-forever/KandinskyVideo, branch kandinsky_video_1_0, run with the
weights and prompt embeddings of `create_seeded_tensor`, at 128×64, for four steps, with the stage
index as the seed.
"""

import json
import re
import zlib
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks.checkpoints.random_models import build_kandinsky_unet
from kgen.core.types import PromptPair, Size
from kgen.generate.sampling import sample_latents
from kgen.models.catalog import MODELS, ModelSource
from kgen.models.families.kandinsky3_original_format import build_empty_unet
from kgen.models.families.kandinsky_motion import add_interpolation_layers, add_keyframe_layers
from kgen.models.families.keyframes import count_gaps, interleave_frames
from kgen.models.families.video import Shot
from tests.mock_devices import force_disk_offload
from tests.models.test_kandinsky3_original_format import convert_key_to_original
from tests.support import create_generator, load_model_family, read_video_frames

UNET_VARIANTS = {
    "keyframes": (add_keyframe_layers, 4, 4),
    "interpolator": (add_interpolation_layers, 20, 12),
}
# The full-size tensor count, and the CRC-32 of the sorted keys and shapes.
EXPECTED_LAYOUTS = {"keyframes": (1900, 1783851461), "interpolator": (1651, 3332863818)}
# Twelve evenly spaced values of each stage's first CFG prediction, and of its result.
EXPECTED_PREDICTIONS = (
    (-.35905, -.00655, -.4201, -.26893, .00036, .10392, -.27109, -.49655, .12443, .03942, -.52901,
     .13635),
    (-.3539, .10412, .09244, .54533, .13958, -.794, .27125, .23692, -.49517, .49751, -.00595,
     -.98111),
    (-.3449, .16601, -.44153, .08967, -.68118, .48168, .11443, .28535, -.00462, .63212, .2351,
     -.9963),
)  # fmt: skip
EXPECTED_RESULTS = {
    15: (-.48409, -.80486, .11648, -.16769, .17517, .04515, .29092, 1, -.31096, -.57719, -.01419,
         -.90524),
    57: (-.48409, -.15666, -.26921, .63579, -.20551, -.1237, .2223, .34811, -.02281, -.045, .24862,
         -.90524),
    225: (-.48409, -.70347, .42147, -.34522, -.42665, -.22763, .40435, .35291, .04822, .77349,
          .12635, -.90524),
}  # fmt: skip
SHOT = Shot(PromptPair("a lake"), Size(128, 64), 225, 30, None, "ddpm", 4, 6, tile_pixels=256**2)


def create_seeded_tensor(name, shape):
    noise = torch.randn(shape, generator=create_generator(zlib.crc32(name.encode())))
    return noise * (0.7 / noise[0].numel() ** 0.5 if noise.ndim > 1 else 0.3)


def fake_encode_prompts(prompts):
    return [{"context": 8 * create_seeded_tensor("text", (5, 32))}]


def sample_evenly(tensor):
    return tensor.flatten()[torch.linspace(0, tensor.numel() - 1, 12).long()].tolist()


def get_original_shapes(variant, full_size=False):
    add_temporal_layers, in_channels, out_channels = UNET_VARIANTS[variant]
    with torch.device("meta"):
        config = json.loads(build_kandinsky_unet(full_size).to_json_string())
        tensors = add_temporal_layers(
            build_empty_unet(config, in_channels, out_channels)
        ).state_dict()
    embedding_name = "to_temporal_embed" if variant == "keyframes" else "perturbation_to_time_embed"
    renames = {
        r"extra_embedding.linear_(\d)": lambda match: f"{embedding_name}.{2 * int(match[1]) - 1}",
        r"0\.temporal\.layers": "3.temporal_resnet_blocks",
        r"2\.temporal\.layers": "4.temporal_resnet_blocks",
        r"self_attention_block\.temporal\.attention": "temporal_attention_block.temporal_attention",
        r"self_attention_block\.temporal": "temporal_attention_block",
        r"temporal\.conv": "temporal_projection",
        r"temporal\.share": "temporal_merge",
    }
    shapes = {}
    for diffusers_key, tensor in tensors.items():
        name = convert_key_to_original(diffusers_key)
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        shapes[name] = tuple(tensor.shape)
    return shapes


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    directory, original_checkpoint = (
        tmp_path_factory.mktemp("video"),
        MODELS["kandinsky-video"].original_checkpoint,
    )
    (directory / "weights").mkdir()
    projection = {"t5.0.weight": (32, 32), "t5.1.weight": (32,), "t5.1.bias": (32,)}
    for variant, file in zip(
        UNET_VARIANTS, (original_checkpoint.denoiser, original_checkpoint.interpolator), strict=True
    ):
        groups = {"unet": get_original_shapes(variant)}
        groups |= {"projections": projection} if variant == "keyframes" else {}
        checkpoint = {
            key: {n: create_seeded_tensor(n, s) for n, s in shapes.items()}
            for key, shapes in groups.items()
        }
        torch.save(
            checkpoint | {"null_embedding": create_seeded_tensor(f"null {variant}", (32,))},
            directory / file,
        )
    return original_checkpoint._replace(source=ModelSource(directory))


@pytest.fixture
def registered_model(kandinsky, weights, monkeypatch):
    spec = replace(
        MODELS["kandinsky-video"], source=ModelSource(kandinsky), original_checkpoint=weights
    )
    monkeypatch.setitem(MODELS, spec.name, spec)
    monkeypatch.setitem(MODELS, "kandinsky3", replace(MODELS["kandinsky3"], video_model=spec))


@pytest.mark.parametrize("variant", UNET_VARIANTS)
def test_keys_and_shapes_match_the_original_at_full_size(variant):
    shapes = get_original_shapes(variant, full_size=True)
    assert (len(shapes), zlib.crc32(repr(sorted(shapes.items())).encode())) == EXPECTED_LAYOUTS[
        variant
    ]


@torch.inference_mode()
def test_predictions_and_results_match_the_original_code(registered_model):
    model, frames = load_model_family("kandinsky-video"), None
    model.encode_prompts = fake_encode_prompts
    for stage_index, (frame_count, result) in enumerate(EXPECTED_RESULTS.items()):
        denoiser, scheduler, noise, postprocess = model.prepare_stage(
            SHOT, stage_index, frames, generator := create_generator(stage_index)
        )
        prediction = denoiser(noise, scheduler.timesteps[0])
        assert sample_evenly(prediction) == pytest.approx(
            EXPECTED_PREDICTIONS[stage_index], abs=5e-5
        )
        frames = postprocess(sample_latents(denoiser, scheduler, noise, generator))
        assert len(frames) == frame_count and sample_evenly(frames) == pytest.approx(
            result, abs=5e-4
        )


@torch.inference_mode()
def test_offloaded_unets_give_the_same_prediction(registered_model, monkeypatch):
    def get_predictions():
        model, keyframes = (
            load_model_family("kandinsky-video"),
            create_seeded_tensor("frames", (2, 4, 8, 8)),
        )
        model.encode_prompts = fake_encode_prompts
        stages = (
            model.prepare_stage(shot, stage_index, keyframes, create_generator(0))
            for stage_index in range(2)
        )
        return [stage.denoiser(stage.latents, torch.tensor(2)) for stage in stages]

    shot = replace(SHOT, size=Size(64, 64), frame_count=5, guidance_scale=1)
    expected = get_predictions()
    force_disk_offload(monkeypatch)
    torch.testing.assert_close(get_predictions(), expected)


def test_kandinsky3_selects_its_video_model_which_rejects_img2vid(kgen, registered_model, photo):
    kgen(
        "txt2vid 'a lake' -m kandinsky3 --size 60x40 --frames 6 --steps 1 --guidance 1 -o lake.mp4"
    )
    assert read_video_frames("lake.mp4").shape == (6, 40, 60, 3)
    rejected_run = kgen("img2vid photo.png 'a lake' -m kandinsky-video -o no.mp4", code=2)
    assert "cannot start from an image" in rejected_run.err and not Path("no.mp4").exists()


def test_interpolation_rounds_generate_enough_frames_in_order():
    for frame_count in range(1, 226):
        frame_indices = 16 * torch.arange(15.0)[:, None]
        for round_index, stride in enumerate((4, 1)):
            keyframes = frame_indices[
                : count_gaps(replace(SHOT, frame_count=frame_count), round_index) + 1
            ]
            frame_indices = interleave_frames(
                keyframes, keyframes[:-1] + stride * torch.arange(1, 4)
            )
        assert frame_indices.flatten().tolist() == list(range(len(frame_indices)))
        assert frame_count <= len(frame_indices) <= frame_count + 4
