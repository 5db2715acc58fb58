"""Tests distilled, zero-terminal-SNR and unsupported schedulers, and clip skip."""

import json
import shutil
from pathlib import Path

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.checkpoints.random_models import write_random_module
from kgen.models.schedulers import DiffusionScheduler, FlowMatchingScheduler
from kgen.recipes.strength import count_denoising_steps
from tests.model_files import write_single_file
from tests.reference_pipelines import FLAGS, load_reference_pipeline, run_reference_pipeline
from tests.support import get_max_pixel_difference, load_model_family

JOB, SMALL_SIZE = f"txt2img {FLAGS} --size 64x64", {"width": 64, "height": 64}


def copy_with_config_overrides(directory, component="scheduler", **values):
    copy = shutil.copytree(directory, Path("model"))
    (path,) = (copy / component).glob("*config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | values))
    return copy


def write_config(text):
    Path("../config/kgen").mkdir(parents=True)
    Path("../config/kgen/config.yaml").write_text(text)


def test_trailing_spacing_by_flag_or_by_name(kgen, sdxl):
    pipeline = load_reference_pipeline("StableDiffusionXL", sdxl)
    leading = run_reference_pipeline(pipeline, **SMALL_SIZE)
    pipeline.scheduler = diffusers.EulerDiscreteScheduler.from_config(
        pipeline.scheduler.config, timestep_spacing="trailing"
    )
    expected = run_reference_pipeline(pipeline, **SMALL_SIZE)
    write_config(f"models: {{quick: {{model: {sdxl}, sampler: euler, spacing: trailing}}}}")
    for flags in (f"-m {sdxl} --sampler euler --spacing trailing", "-m quick"):
        assert get_max_pixel_difference(kgen(f"{JOB} {flags}").image, expected) <= 1
    assert get_max_pixel_difference(kgen(f"{JOB} -m quick --spacing leading").image, leading) <= 1
    assert get_max_pixel_difference(leading, expected) > 10


def test_clip_skip_counts_as_the_web_ui_does(kgen, stable_diffusion_factory, sdxl):
    directory = stable_diffusion_factory("sd15")
    pipeline, command = (
        load_reference_pipeline("StableDiffusion", directory),
        f"{JOB} --sampler euler --guidance 1",
    )
    pipeline.scheduler = diffusers.EulerDiscreteScheduler.from_config(pipeline.scheduler.config)
    encoder = pipeline.text_encoder
    # diffusers still looks for the final layer norm under this attribute.
    vars(encoder)["text_model"] = encoder
    write_config(f"models: {{anime: {{model: {directory}, clip_skip: 2}}}}")
    baseline, expected = (
        kgen(f"{command} -m", directory).image,
        run_reference_pipeline(pipeline, clip_skip=1, guidance_scale=1, **SMALL_SIZE),
    )
    for flags in (f"-m {directory} --clip-skip 2", "-m anime"):
        assert get_max_pixel_difference(kgen(f"{command} {flags}").image, expected) <= 1
    assert get_max_pixel_difference(baseline, expected) > 2
    assert "layers" in kgen(f"{command} -m anime --clip-skip 12", code=2).err

    # SDXL uses the penultimate layer by default.
    pipeline = load_reference_pipeline("StableDiffusionXL", sdxl)
    for clip_skip, diffusers_clip_skip in ((2, None), (3, 1)):
        expected = run_reference_pipeline(
            pipeline, clip_skip=diffusers_clip_skip, guidance_scale=1, **SMALL_SIZE
        )
        assert (
            get_max_pixel_difference(
                kgen(f"{command} --clip-skip {clip_skip} -m", sdxl).image, expected
            )
            <= 1
        )


@pytest.mark.parametrize("flag", ["--clip-skip 2", "--spacing trailing"])
def test_family_rejects_unsupported_flag(kgen, flag):
    assert flag.split()[0] in kgen(f"txt2img a -m kandinsky3 --dry-run {flag}", code=2).err


def test_lcm_is_conditioned_on_guidance_scale(kgen, sdxl):
    model = copy_with_config_overrides(sdxl, _class_name="LCMScheduler")
    config = json.loads((model / "unet/config.json").read_text()) | {"time_cond_proj_dim": 16}
    shutil.rmtree(model / "unet")
    write_random_module(model / "unet", lambda: diffusers.UNet2DConditionModel.from_config(config))
    pipeline = load_reference_pipeline("StableDiffusionXL", model)
    pipeline.scheduler = diffusers.LCMScheduler.from_config(pipeline.scheduler.config)
    assert (
        get_max_pixel_difference(
            kgen(f"{JOB} -m model").image, run_reference_pipeline(pipeline, **SMALL_SIZE)
        )
        <= 1
    )
    assert len(DiffusionScheduler({}, "lcm", 80).timesteps.unique()) == 80


def test_zero_terminal_snr_defaults_to_euler(kgen, stable_diffusion_factory, sdxl):
    write_single_file(stable_diffusion_factory("sd15"), path := Path("plain.safetensors"))
    save_file(load_file(path) | {"ztsnr": torch.zeros(0)}, "zero.safetensors")
    copy_with_config_overrides(sdxl, rescale_betas_zero_snr=True)
    samplers = [
        kgen("txt2img a --dry-run --json -m", name).records[0]["sampler"]
        for name in (path, "zero.safetensors", "model")
    ]
    assert samplers == ["dpmpp-2m-karras", "euler", "euler"]


@pytest.mark.parametrize("sampler", ["ddim", "dpmpp-2m"])
def test_a_clamp_in_the_config_is_ignored(kgen, sdxl, sampler):
    copy_with_config_overrides(sdxl, clip_sample=True, thresholding=True)
    command = f"{JOB} --steps 3 --sampler {sampler} -m"
    assert get_max_pixel_difference(kgen(command, "model").image, kgen(command, sdxl).image) == 0


@pytest.mark.parametrize(
    "values",
    [
        {"_class_name": "EDMDPMSolverMultistepScheduler"},
        {"_class_name": "FlowMatchEulerDiscreteScheduler"},
        {"use_flow_sigmas": True},
        {"prediction_type": "flow_prediction"},
        {"timestep_type": "continuous"},
    ],
)
def test_unsupported_scheduler_is_rejected(kgen, sdxl, values):
    copy_with_config_overrides(sdxl, **values)
    assert "noise schedule" in kgen("txt2img a -m model --dry-run", code=2).err


@pytest.mark.parametrize("steps", [1, 4, 8, 50])
@pytest.mark.parametrize("strength", [0.05, 0.35, 0.75, 1])
def test_a_flow_models_frame_starts_at_sdxls_noise_level(sdxl, steps, strength):
    expected = load_model_family(sdxl).create_scheduler("euler", 25, strength, ()).get_sigmas()[0]
    actual = FlowMatchingScheduler.from_sdxl_noise_levels(steps, strength, steps).get_sigmas()
    assert float(actual[-count_denoising_steps(steps, strength)]) == pytest.approx(
        float(expected), rel=1e-3
    )
    assert len(actual) == steps and (actual.diff() < 0).all()
