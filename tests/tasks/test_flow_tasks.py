"""Runs every task on each flow-matching image model in the catalog."""

import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from kgen.acceleration.cpu.int8 import quantize_layer
from kgen.acceleration.cpu.layer_selection import replace_large_layers
from kgen.api import make
from kgen.models.catalog import flow_image_models
from kgen.models.families.flow_matching import FlowMatchingFamily
from kgen.models.loader import ModelManager
from kgen.models.schedulers import DiffusionScheduler, SchedulerAdapter
from kgen.recipes.runtime import RuntimeConfig
from kgen.tasks.events import Progress
from tests.flow_models import FLAGS, create_box_mask
from tests.mock_devices import force_disk_offload, mock_cuda_devices
from tests.support import get_max_pixel_difference, load_model_family, read_video_frames

SMALL_JOB = f"txt2img {FLAGS} --size 32x32 --steps 2 -m"


@pytest.fixture(
    params=[spec.family.class_path.partition(".")[0] for spec in flow_image_models.MODEL_SPECS]
)
def model(request):
    """Return the fixture named after the family's module, without its `flux2_` prefix."""
    return request.getfixturevalue(request.param.removeprefix("flux2_"))


@pytest.mark.parametrize(
    ("job", "size"),
    [
        ({"task": "txt2img", "size": "50x34"}, (50, 34)),
        ({"task": "img2img", "image": "odd.png"}, (101, 61)),
        ({"task": "inpaint", "image": "odd.png", "mask": "mask.png", "strength": 0.7}, (101, 61)),
        ({"task": "outpaint", "image": "odd.png", "right": 20}, (121, 61)),
    ],
    ids=lambda value: value["task"] if isinstance(value, dict) else "",
)
def test_a_task_gives_the_exact_size_and_counts_its_steps(model, photo, job, size):
    odd_sized_image = photo.resize((101, 61))
    odd_sized_image.save("odd.png")
    create_box_mask(odd_sized_image.size).save("mask.png")
    events = []
    make(**job, prompt="a fox", model=str(model), steps=3, output="a.png", on_event=events.append)
    result = Image.open("a.png")
    assert result.size == size
    last = [event for event in events if isinstance(event, Progress)][-1]
    assert last.done == last.total
    if job["task"] == "outpaint":
        assert (
            get_max_pixel_difference(
                result.crop((0, 0, 60, 61)), odd_sized_image.crop((0, 0, 60, 61))
            )
            == 0
        )


def test_shift_overrides_model_default(kgen, model, monkeypatch):
    timesteps, step = [], SchedulerAdapter.step
    monkeypatch.setattr(
        SchedulerAdapter, "step", lambda *args: timesteps.append(float(args[2])) or step(*args)
    )
    outcome = kgen(SMALL_JOB, model, "--shift", 9, "--json")
    assert timesteps == pytest.approx([1000, 900])  # 9σ / (1 + 8σ) at σ = 1 and 1/2
    assert kgen("info --json", outcome.records[0]["path"]).records[0]["shift"] == 9


def test_animation_renders(kgen, model, tmp_path):
    scene = "{prompt: a fox, seconds: 0.5, camera: zoom-in}"
    (tmp_path / "a.yaml").write_text(f"{{size: 72x40, fps: 8, depth: flat, scenes: [{scene}]}}")
    kgen("animate -o a.mp4 -m", model, tmp_path / "a.yaml")
    frames = read_video_frames("a.mp4")
    assert frames.shape == (4, 40, 72, 3) and get_max_pixel_difference(frames[0], frames[-1]) > 8


@pytest.mark.parametrize("strength", [0.2, 0.35, 0.6])
def test_frame_is_denoised_from_sdxl_sigma(model, sdxl, strength):
    expected_sigmas = DiffusionScheduler(
        load_model_family(sdxl).scheduler_config, "euler", 25, strength
    ).get_sigmas()
    model_family = load_model_family(model)
    steps = model_family.model.steps
    base_step_count = max(1, int(steps * strength))
    for step_count in range(base_step_count, steps + 1):
        sigmas = model_family.create_frame_scheduler(
            "euler", steps, strength, step_count, ()
        ).get_sigmas()
        assert (
            len(sigmas) == step_count
            and abs(sigmas[-base_step_count] / expected_sigmas[0] - 1) < 1e-3
        )


@given(st.integers(1, 1000), st.floats(1e-30, 1))
def test_step_count_is_proportional_to_strength(steps, strength):
    step_count = FlowMatchingFamily.count_steps(None, steps, strength)
    assert 1 <= step_count <= steps and -1e-9 <= step_count - steps * strength <= 1


def test_batched_images_match_unbatched(kgen, model):
    flags = "--count", 2, "--guidance", 3, "--negative", "fog and rain"
    unbatched, batched = (
        kgen(SMALL_JOB, model, *flags, "--batch-size", n).out.split() for n in (1, 2)
    )
    assert get_max_pixel_difference(Image.open(unbatched[1]), Image.open(batched[1])) <= 1


def test_text_encoder_is_unloaded_before_transformer_and_not_reloaded(kgen, model, monkeypatch):
    resident_bytes, load = {}, ModelManager._load_module

    def record_load(self, component, size):
        resident_bytes[component.name] = self.total_resident_bytes
        return load(self, component, size)

    monkeypatch.setattr(ModelManager, "_load_module", record_load)
    first = kgen(SMALL_JOB, model).image
    assert resident_bytes.pop("text_encoder") == resident_bytes["transformer"] == 0
    assert (
        get_max_pixel_difference(kgen(SMALL_JOB, model).image, first) == 0
        and "text_encoder" not in resident_bytes
    )


def test_offloaded_output_matches_resident(kgen, model, monkeypatch, tmp_path):
    resident_output = kgen(SMALL_JOB, model).image
    monkeypatch.setenv("KGEN_CACHE", str(tmp_path / "other"))
    force_disk_offload(monkeypatch)
    assert get_max_pixel_difference(kgen(SMALL_JOB, model).image, resident_output) == 0


def test_gpu_defaults_to_bf16(kgen, model, monkeypatch):
    fp32_output, bf16_output = (
        np.asarray(kgen(SMALL_JOB, model, "--precision", p).image, int) for p in ("fp32", "bf16")
    )
    assert 0 < np.abs(fp32_output - bf16_output).mean() < 6
    model_family = load_model_family(model)
    mock_cuda_devices(monkeypatch, (8, 6))
    components = (
        model_family.denoiser_component,
        model_family.vae_component,
        *model_family.text_encoder_components,
    )
    assert set(map(ModelManager(RuntimeConfig()).get_dtype, components)) == {torch.bfloat16}


def test_int8_quantizes_blocks_but_not_embeddings(model, monkeypatch):
    monkeypatch.setattr("kgen.acceleration.cpu.layer_selection.MIN_PARAMETER_COUNT", 1)
    model_family = load_model_family(model)
    module = model_family.model_manager.get_module(model_family.denoiser_component)
    replace_large_layers(module, quantize_layer)
    unquantized_names = [
        name for name, layer in module.named_modules() if isinstance(layer, torch.nn.Linear)
    ]
    assert unquantized_names and all(
        re.search("embed|modulation|_out$|norm_out|final", name) for name in unquantized_names
    )
    assert not any("attn" in name or "attention" in name for name in unquantized_names)


def test_prompt_is_encoded_as_plain_text(kgen, model):
    def run_txt2img(prompt, *flags):
        return kgen("txt2img -s 1 --size 32x32 --steps 1 -m", model, prompt, *flags)

    assert run_txt2img("红狐狸").err == ""  # No translation model is downloaded.
    assert (
        get_max_pixel_difference(
            run_txt2img("a (red) fox").image, run_txt2img("a (red) fox", "--literal").image
        )
        == 0
    )
    assert "does nothing without guidance" in run_txt2img("红狐狸", "--negative", "fog").err
    weighted = run_txt2img("a (red:1.3) fox")
    assert "takes no weights" in weighted.err
    assert get_max_pixel_difference(weighted.image, run_txt2img("a red fox").image) == 0
    assert "reads 512 tokens" in run_txt2img("fox " * 200).err
