"""Compares kgen with diffusers on the same checkpoint and seed."""

from functools import partial

import diffusers
import pytest
import torch
from PIL import Image

from kgen.core.types import PromptPair, Size
from kgen.generate.image_ops import grayscale_to_tensor, pil_to_tensor, tensor_to_pil
from kgen.generate.image_pipeline import ImagePipeline
from kgen.models.catalog import BUILT_IN_DIRECTORY
from kgen.models.families.base import Conditioning, SDXLMicroConditioning, apply_cfg
from kgen.models.families.stable_diffusion import StableDiffusion
from kgen.models.schedulers import DiffusionScheduler
from tests.reference_pipelines import FLAGS, PROMPT, load_reference_pipeline, run_reference_pipeline
from tests.support import CPU, create_generator, get_max_pixel_difference, load_model_family


@pytest.fixture(params=["tiny", "mini"])
def model_and_directory(request, sdxl):
    return (sdxl, sdxl) if request.param == "tiny" else ("mini", BUILT_IN_DIRECTORY)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        ("--negative fog", {"negative_prompt": "fog"}),
        ("--negative ''", {"negative_prompt": ""}),
        ("--guidance 1", {"guidance_scale": 1}),
        (
            "--original-size 300x200 --crop 8,40 --target-size 512x256",
            {
                "original_size": (200, 300),
                "crops_coords_top_left": (40, 8),
                "target_size": (256, 512),
            },
        ),
    ],
)
def test_txt2img(kgen, model_and_directory, flags, options):
    actual = kgen(
        f"txt2img {FLAGS} --sampler euler --size 128x72 {flags} -m", model_and_directory[0]
    ).image
    expected = run_reference_pipeline(
        load_reference_pipeline("StableDiffusionXL", model_and_directory[1]),
        width=128,
        height=72,
        **options,
    )
    assert get_max_pixel_difference(actual, expected) <= 1


@pytest.mark.parametrize("fault", ["timestep", "guidance", "size"])
def test_parity_detects_injected_fault(kgen, model_and_directory, monkeypatch, fault):
    denoiser = StableDiffusion.build_denoiser

    def build_faulty_denoiser(self, prompts, guidance_scale, conditioning):
        transposed_conditioning = Conditioning(
            conditioning.size, SDXLMicroConditioning(original_size=Size(*conditioning.size[::-1]))
        )
        denoise = denoiser(
            self,
            prompts,
            guidance_scale,
            transposed_conditioning if fault == "size" else conditioning,
        )
        return lambda latents, timestep: denoise(latents, timestep + 20 * (fault == "timestep"))

    monkeypatch.setattr(StableDiffusion, "build_denoiser", build_faulty_denoiser)
    monkeypatch.setattr(
        "kgen.models.families.base.apply_cfg",
        lambda p, g: apply_cfg(p, g + (fault == "guidance")),
    )
    actual = kgen(f"txt2img {FLAGS} --sampler euler --size 128x72 -m", model_and_directory[0]).image
    assert (
        get_max_pixel_difference(
            actual,
            run_reference_pipeline(
                load_reference_pipeline("StableDiffusionXL", model_and_directory[1]),
                width=128,
                height=72,
            ),
        )
        > 2
    )


@pytest.mark.parametrize(
    ("sampler", "scheduler", "options"),
    [
        ("euler-a", "EulerAncestralDiscrete", {}),
        ("dpmpp-2m", "DPMSolverMultistep", {}),
        ("dpmpp-2m-karras", "DPMSolverMultistep", {"use_karras_sigmas": True}),
        (
            "dpmpp-2m-sde",
            "DPMSolverMultistep",
            {"use_karras_sigmas": True, "algorithm_type": "sde-dpmsolver++"},
        ),
        ("unipc", "UniPCMultistep", {}),
        ("lcm", "LCM", {}),
        ("ddim", "DDIM", {"clip_sample": False}),
        ("ddpm", "DDPM", {"clip_sample": False}),
    ],
)
def test_samplers(kgen, sdxl, photo, sampler, scheduler, options):
    for pipeline_name, command, task_options in [
        ("StableDiffusionXL", "txt2img --size 64x64", {"width": 64, "height": 64}),
        ("StableDiffusionXLImg2Img", "img2img photo.png", {"image": photo, "strength": 0.6}),
    ]:
        pipeline = load_reference_pipeline(pipeline_name, sdxl)
        pipeline.scheduler = getattr(diffusers, f"{scheduler}Scheduler").from_config(
            pipeline.scheduler.config, **options
        )
        actual = kgen(f"{command} {FLAGS} --steps 10 --sampler {sampler} -m", sdxl).image
        expected = run_reference_pipeline(pipeline, num_inference_steps=10, **task_options)
        assert get_max_pixel_difference(actual, expected) <= 1


@pytest.mark.parametrize("strength", [0.3, 1])
def test_img2img(kgen, model_and_directory, photo, strength):
    actual = kgen(
        f"img2img photo.png {FLAGS} --strength {strength} -m", model_and_directory[0]
    ).image
    expected = run_reference_pipeline(
        load_reference_pipeline("StableDiffusionXLImg2Img", model_and_directory[1]),
        image=photo,
        strength=strength,
    )
    assert get_max_pixel_difference(actual, expected) <= 1


@pytest.mark.parametrize(
    ("flags", "options"), [("", {}), ("--aesthetic-score 8", {"aesthetic_score": 8})]
)
def test_refine(kgen, refiner, photo, flags, options):
    actual = kgen(f"refine photo.png {FLAGS} --steps 10 {flags} -m", refiner).image
    expected = run_reference_pipeline(
        load_reference_pipeline("StableDiffusionXLImg2Img", refiner),
        image=photo,
        strength=0.2,
        num_inference_steps=10,
        **options,
    )
    assert get_max_pixel_difference(actual, expected) <= 1


def test_refiner_switch(kgen, sdxl, refiner):
    run_pipeline = partial(run_reference_pipeline, num_inference_steps=10)
    actual = kgen(f"txt2img {FLAGS} --steps 10 --size 128x64 -m", sdxl, "--refiner", refiner).image
    base = load_reference_pipeline("StableDiffusionXL", sdxl)
    latents = run_pipeline(base, width=128, height=64, denoising_end=0.8, output_type="latent")
    expected = run_pipeline(
        load_reference_pipeline("StableDiffusionXLImg2Img", refiner),
        image=latents[None],
        denoising_start=0.8,
    )
    assert get_max_pixel_difference(actual, expected) <= 1
    assert get_max_pixel_difference(actual, run_pipeline(base, width=128, height=64)) > 2


@pytest.mark.parametrize("strength", [0.7, 1])
@pytest.mark.parametrize("channels", [4, 9])
@pytest.mark.parametrize("sampler", ["euler", "euler-a"])
def test_inpainting_before_compositing(sdxl, sdxl_inpaint, photo, channels, strength, sampler):
    directory = sdxl if channels == 4 else sdxl_inpaint
    mask = Image.new("L", photo.size)
    mask.paste(255, (16, 8, 72, 48))
    image_pipeline = ImagePipeline(load_model_family(directory), PromptPair(PROMPT), sampler, 5, 5)
    actual = tensor_to_pil(
        image_pipeline.inpaint_masked(
            pil_to_tensor(photo, CPU), grayscale_to_tensor(mask, CPU), strength, create_generator(3)
        )
    )
    pipeline = load_reference_pipeline("StableDiffusionXLInpaint", directory)
    if sampler == "euler-a":
        pipeline.scheduler = diffusers.EulerAncestralDiscreteScheduler.from_config(
            pipeline.scheduler.config
        )
    expected = run_reference_pipeline(
        pipeline, image=photo, mask_image=mask, strength=strength, width=128, height=64
    )
    assert get_max_pixel_difference(actual, expected) <= 1


@pytest.mark.parametrize(
    "negative",
    [
        None,
        "",
        "fog",
        "fog and clouds over a dark forest, rocks in the sea at night, with the moon",
    ],
)
def test_kandinsky_txt2img(kgen, kandinsky, negative):
    flags = [] if negative is None else ["--negative", negative]
    actual = kgen(f"txt2img {FLAGS} --size 128x64 -m", kandinsky, *flags).image
    options = {"width": 128, "height": 64, "negative_prompt": negative}
    pipeline = load_reference_pipeline("Kandinsky3", kandinsky)
    assert (
        get_max_pixel_difference(
            actual, run_reference_pipeline(pipeline, guidance_scale=4, **options)
        )
        <= 2
    )  # diffusers' Kandinsky 3 guidance scale is one lower than kgen's.
    if negative is None:
        assert (
            get_max_pixel_difference(
                actual, run_reference_pipeline(pipeline, guidance_scale=5, **options)
            )
            > 4
        )


def test_kandinsky_img2img(kgen, kandinsky, photo):
    actual = kgen(f"img2img photo.png {FLAGS} -m", kandinsky).image
    expected = run_reference_pipeline(
        load_reference_pipeline("Kandinsky3Img2Img", kandinsky),
        image=photo,
        strength=0.6,
        guidance_scale=4,
    )
    assert get_max_pixel_difference(actual, expected) <= 2


@pytest.mark.parametrize("sampler", ["ddpm", "ddim", "dpmpp-2m", "unipc"])
def test_every_kandinsky_sampler_clamps(kandinsky, sampler):
    scheduler = DiffusionScheduler(load_model_family(kandinsky).scheduler_config, sampler, 10)
    latents = torch.randn(1, 4, 8, 8, generator=create_generator(0))
    for timestep in scheduler.timesteps:
        latents = scheduler.step(torch.zeros_like(latents), timestep, latents, create_generator(1))
    assert latents.abs().max() < 1.1


def test_a_short_negative_is_unaffected_by_a_long_prompts_padding(sdxl):
    model, latents = load_model_family(sdxl), torch.randn(1, 4, 8, 8, generator=create_generator(0))
    long_prompt, size = "snowy mountains, " * 40, Size(64, 64)

    def predict_noise(prompts, guidance_scale):
        return model.build_denoiser([prompts], guidance_scale, Conditioning(size))(
            latents, torch.tensor(500)
        )

    expected = torch.lerp(
        predict_noise(PromptPair("fog"), 1), predict_noise(PromptPair(long_prompt), 1), 3
    )
    torch.testing.assert_close(
        predict_noise(PromptPair(long_prompt, "fog"), 3), expected, atol=1e-4, rtol=0
    )
