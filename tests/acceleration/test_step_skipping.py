"""Tests step skipping, DeepCache and cached CFG in animation frames."""

import json
from pathlib import Path

import diffusers
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kgen.acceleration.cpu.upsampling import fuse_upsampling
from kgen.acceleration.deep_cache import DeepCacheConfig
from kgen.acceleration.step_skipping import (
    MAX_REUSE_TIMESTEPS,
    MIN_EVALUATED_TIMESTEP,
    plan_aggressive_steps,
    plan_published_steps,
    skip_steps,
)
from kgen.core.types import PromptPair, Size
from kgen.generate.image_pipeline import ImagePipeline
from kgen.generate.sampling import sample_latents
from kgen.models.families.base import Conditioning
from kgen.models.loader import ModelManager
from kgen.models.schedulers import (
    DiffusionScheduler,
    FlowMatchingScheduler,
)
from kgen.video.frame_denoiser import FrameDenoiser
from tests.acceleration.test_fast import load_cpu_model
from tests.support import create_generator, write_rows

LATENTS, PREDICTION = torch.randn(2, 1, 4, 8, 8, generator=create_generator(0))


def sample_with_one_evaluation(scheduler):
    denoiser = skip_steps(
        lambda *_: PREDICTION, scheduler.get_x0_coefficients, {float(scheduler.timesteps[0])}
    )
    return sample_latents(denoiser, scheduler, LATENTS, create_generator(0))


@pytest.mark.parametrize("kind", ["epsilon", "v_prediction", "sample"])
def test_skipped_steps_converge_to_last_x0_prediction(kind):
    config = {"prediction_type": kind, "timestep_spacing": "leading"}
    reference_scheduler = diffusers.EulerDiscreteScheduler(**config)
    reference_scheduler.set_timesteps(10)
    reference_scheduler.scale_model_input(LATENTS, reference_scheduler.timesteps[5])
    expected = reference_scheduler.step(
        PREDICTION, reference_scheduler.timesteps[5], LATENTS
    ).pred_original_sample
    actual = sample_with_one_evaluation(DiffusionScheduler(config, "euler", 10, 0.5))
    assert torch.allclose(actual, expected, atol=1e-3)


def test_skipped_flow_matching_steps_converge_to_last_x0_prediction():
    scheduler = FlowMatchingScheduler.from_sdxl_noise_levels(10, 0.5, 5)
    expected = LATENTS - scheduler.timesteps[0] / 1000 * PREDICTION
    assert torch.allclose(sample_with_one_evaluation(scheduler), expected, atol=1e-4)


@given(st.integers(1, 100), st.data())
def test_every_base_step_is_evaluated(steps, data):
    base_step_count = data.draw(st.integers(1, steps))
    step_count = data.draw(st.integers(base_step_count, steps))
    timesteps = [1000 // steps * n + 1 for n in reversed(range(step_count))]
    evaluated, cache_config = plan_aggressive_steps(timesteps, base_step_count, 240)
    assert evaluated >= {
        timesteps[0],
        *(t for t in timesteps[-base_step_count:] if t >= MIN_EVALUATED_TIMESTEP),
    }
    assert (
        len(evaluated) <= base_step_count + 5
        and cache_config.max_timestep_gap <= MAX_REUSE_TIMESTEPS
    )


@given(
    st.lists(st.integers(1, 999), min_size=1, max_size=60, unique=True), st.booleans(), st.data()
)
def test_at_most_two_steps_in_a_row_are_reused_on_any_schedule(timesteps, deep_cache, data):
    timesteps = sorted(timesteps, reverse=True)
    base_step_count = data.draw(st.integers(1, len(timesteps)))
    evaluated, cache_config = plan_published_steps(timesteps, base_step_count, deep_cache)
    full = cache_config.full_timesteps if deep_cache else evaluated
    kinds = "".join("F" if timestep in full else "r" for timestep in timesteps)
    assert kinds.startswith("F") and "rrr" not in kinds and (cache_config is not None) == deep_cache
    assert evaluated >= {t for t in timesteps[-base_step_count:] if t >= MIN_EVALUATED_TIMESTEP}


@pytest.mark.parametrize(
    ("steps", "denoise_weight", "expected_counts"),
    [
        (25, 0, (2 * 2 + 5, 2 * 2)),
        (25, 0.25, (2 * 2 + 6, 2 * 2)),  # A low denoise weight adds one shallow pass.
        (25, 1, (2 * 4 + 5, 2 * 4)),
        (4, 1, (2 * 2, 2 * 2)),
    ],
)
def test_fast_frame_full_and_shallow_pass_counts(sdxl, steps, denoise_weight, expected_counts):
    model, batch_sizes = load_cpu_model(sdxl, fast=True), ([], [])
    unet = model.model_manager.get_module(model.denoiser_component)
    for layer, counts in zip((unet.conv_in, unet.mid_block.resnets[0]), batch_sizes, strict=True):
        layer.register_forward_hook(lambda _, __, out, c=counts: c.append(len(out)))
    pixels, noise = torch.zeros(1, 3, 32, 32), torch.zeros(1, 4, 16, 16)
    frame_denoiser = FrameDenoiser(ImagePipeline(model, PromptPair("fog"), "euler", steps, 5), 0.35)
    frame_denoiser(pixels, noise, pixels[:, :1] + denoise_weight, 1, create_generator(0))
    assert tuple(map(sum, batch_sizes)) == expected_counts


@pytest.fixture
def trace_frame_steps(kgen, photo, monkeypatch):
    """Return the denoised frames' steps as letters: F full pass, s shallow pass, - skipped.

    A flow model's pass without the unconditional batch element counts as shallow.
    """
    trace = []
    load, denoise_frame = ModelManager._load_module, FrameDenoiser.denoise_frame

    def load_with_hooks(model_manager, component, placement):
        module = load(model_manager, component, placement)
        if hasattr(module, "mid_block") and component.role == "denoiser":
            module.conv_in.register_forward_hook(lambda *_: trace.append("s"))
            module.mid_block.resnets[0].register_forward_hook(lambda *_: trace.append("F"))
        elif component.role == "denoiser":
            module.register_forward_hook(lambda _, __, out: trace.append("sF"[len(out[0]) - 1]))
        return module

    monkeypatch.setattr(ModelManager, "_load_module", load_with_hooks)
    for scheduler_class in (DiffusionScheduler, FlowMatchingScheduler):
        monkeypatch.setattr(
            scheduler_class,
            "step",
            lambda *args, step=scheduler_class.step: trace.append(" ") or step(*args),
        )
    monkeypatch.setattr(
        FrameDenoiser,
        "denoise_frame",
        lambda *args, **kwargs: trace.append("|") or denoise_frame(*args, **kwargs),
    )

    def trace_steps(model, flags="", camera="static"):
        scene = {"prompt": "fog", "camera": camera, "seconds": 0.5}
        recipe = {"image": "photo.png", "fps": 4, "colour_hold": 0, "scenes": [scene]}
        Path("scenes.yaml").write_text(json.dumps(recipe))
        trace.clear()
        kgen(
            f"animate scenes.yaml --size 32x32 --steps 25 --guidance 4 --depth flat -s 1 {flags} "
            "-o frames/ --force -m",
            model,
        )
        last_frame = "".join(trace).split("|")[-1]
        return "".join(passes[-1:] or "-" for passes in last_frame.split(" ")[:-1])

    return trace_steps


def test_a_unet_frame_reuses_two_steps_at_most_by_default(trace_frame_steps, sdxl):
    assert trace_frame_steps(sdxl) == "FssFssF-"
    assert trace_frame_steps(sdxl, camera={"yaw": 120}) == "F--F--F--F--FssFssF-"
    assert trace_frame_steps(sdxl, "--fast") == trace_frame_steps("mini") == "FsssFss-"
    assert trace_frame_steps(sdxl, "--exact", camera={"yaw": 120}) == "F" * 20
    assert trace_frame_steps("mini", "--exact") == "F" * 8


def test_a_flow_frame_has_no_stale_guidance_by_default(trace_frame_steps, klein):
    assert trace_frame_steps(klein) == "F" * 8
    assert "s" in trace_frame_steps(klein, "--fast")


def test_exact_and_fast_exclude_each_other_and_a_flag_overrides_the_file(kgen):
    write_rows({"prompt": "fog", "fast": True}, {"prompt": "sun", "exact": True})
    command = "batch rows.jsonl -m mini --dry-run --json"
    for flag, other in (("exact", "fast"), ("fast", "exact")):
        rows = kgen(f"{command} --{flag}").records
        assert len(rows) == 2 and all(row[flag] and other not in row for row in rows)
    assert "not both" in kgen("txt2img fog -m mini --fast --exact", code=2).err


@pytest.mark.parametrize("microbatch_size", [1, 2])
def test_shallow_pass_reuses_conditional_features(
    stable_diffusion_factory, monkeypatch, microbatch_size
):
    """At almost the same timestep it matches the full pass, even with a longer negative prompt."""
    model, prompts = (
        load_cpu_model(stable_diffusion_factory("sd15"), fast=False),
        [PromptPair("fog", "sun " * 90)],
    )
    monkeypatch.setattr(model, "_get_microbatch_size", lambda *_: microbatch_size)
    exact = model.build_denoiser(prompts, 5, Conditioning(Size(64, 64)))(
        LATENTS, torch.tensor(300.0)
    )
    cached_denoiser = model.build_denoiser(
        prompts, 5, Conditioning(Size(64, 64), deep_cache=DeepCacheConfig(1, 100))
    )
    for timestep in (300.0, 299.999):
        assert torch.allclose(cached_denoiser(LATENTS, torch.tensor(timestep)), exact, atol=1e-3)


@pytest.mark.parametrize("kind", ["tiny", "kl"])
def test_fused_upsampling_preserves_decoder_output(kind):
    torch.manual_seed(0)
    if kind == "tiny":
        vae = diffusers.AutoencoderTiny(decoder_block_out_channels=(8,) * 4)
    else:
        vae = diffusers.AutoencoderKL(
            block_out_channels=(8,) * 4, norm_num_groups=4,
            down_block_types=["DownEncoderBlock2D"] * 4, up_block_types=["UpDecoderBlock2D"] * 4,
        )  # fmt: skip
    expected = vae.decode(LATENTS[..., :3, :5]).sample
    fuse_upsampling(vae)
    assert sum(isinstance(layer, torch.nn.ConvTranspose2d) for layer in vae.modules()) == 3
    assert torch.allclose(vae.decode(LATENTS[..., :3, :5]).sample, expected, atol=1e-4)


def test_a_default_frame_guides_only_above_low_noise_and_reuses_the_prompts_keys(sdxl):
    model, pass_sizes, projection_sizes = load_cpu_model(sdxl, fast=False), [], []
    unet = model.model_manager.get_module(model.denoiser_component)
    unet.mid_block.resnets[0].register_forward_hook(lambda _, __, out: pass_sizes.append(len(out)))
    projection = unet.mid_block.attentions[0].transformer_blocks[0].attn2.to_k
    project = projection.forward
    projection.forward = lambda context: projection_sizes.append(len(context)) or project(context)
    pixels, noise = torch.zeros(1, 3, 32, 32), torch.zeros(1, 4, 16, 16)

    def denoise_frame(prompt, strength=0.35, denoise_weight=0):
        pass_sizes.clear()
        pipeline = ImagePipeline(model, PromptPair(prompt), "euler", 25, 5)
        weight = pixels[:, :1] + denoise_weight
        return FrameDenoiser(pipeline, strength)(pixels, noise, weight, 1, create_generator(0))[0]

    first_frame = denoise_frame("fog")
    assert pass_sizes == [2, 1, 1] and projection_sizes == [2, 1]
    assert not torch.equal(denoise_frame("sun"), first_frame)
    assert torch.equal(denoise_frame("fog"), first_frame) and projection_sizes == [2, 1, 2, 1]
    denoise_frame("fog", denoise_weight=1)
    assert pass_sizes == [2, 2, 2, 2, 2, 1, 1]
    denoise_frame("fog", strength=0.2)
    assert pass_sizes == [2, 1]
