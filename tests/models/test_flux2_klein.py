"""Compares FLUX.2 klein with diffusers. Each comparison is repeated with a perturbed input."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu

from kgen.core.types import PromptPair, Size
from kgen.generate.image_ops import grayscale_to_tensor, pil_to_tensor, tensor_to_pil
from kgen.generate.image_pipeline import ImagePipeline
from tests.flow_models import (
    FLAGS,
    MIN_MISMATCH_DIFFERENCE,
    PROMPT,
    create_box_mask,
    create_peft_key_formatter,
    format_kohya_key,
    load_klein_in_original_format,
    load_reference_pipeline,
    load_transformer_weights,
    run_reference_pipeline,
    write_lora,
)
from tests.support import CPU, create_generator, get_max_pixel_difference, load_model_family

DISTILLED_OPTIONS = {"num_inference_steps": 4, "guidance_scale": 1}
LANDSCAPE_SIZE = {"width": 96, "height": 64}


@pytest.fixture(scope="module")
def pipeline(klein):
    return load_reference_pipeline("Flux2Klein", klein)


def test_txt2img(kgen, klein, pipeline):
    actual = kgen(f"txt2img {FLAGS} --size 96x64 -m", klein).image
    assert (
        get_max_pixel_difference(
            actual, run_reference_pipeline(pipeline, **DISTILLED_OPTIONS, **LANDSCAPE_SIZE)
        )
        <= 1
    )
    for perturbed in (
        {"prompt": "a red fox in snow"},
        {"max_sequence_length": 64},
        {"text_encoder_out_layers": (9, 18, 26)},
    ):
        assert (
            get_max_pixel_difference(
                actual,
                run_reference_pipeline(
                    pipeline, **DISTILLED_OPTIONS, **LANDSCAPE_SIZE, **perturbed
                ),
            )
            > 2
        ), perturbed


def test_undistilled_model_uses_cfg(kgen, klein):
    index = shutil.copytree(klein, Path("base")) / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"is_distilled": False}))
    (plan,) = kgen("txt2img fox -m base --dry-run --json").records
    assert (plan["steps"], plan["guidance"]) == (50, 4)
    actual = kgen(f"txt2img {FLAGS} --size 96x64 --steps 3 -m base").image
    base = load_reference_pipeline("Flux2Klein", "base")
    assert (
        get_max_pixel_difference(
            actual,
            run_reference_pipeline(base, num_inference_steps=3, guidance_scale=4, **LANDSCAPE_SIZE),
        )
        <= 1
    )
    assert (
        get_max_pixel_difference(
            actual,
            run_reference_pipeline(base, num_inference_steps=3, guidance_scale=3, **LANDSCAPE_SIZE),
        )
        > MIN_MISMATCH_DIFFERENCE
    )


@pytest.mark.parametrize("resolution", [256, 1024, 2048])
@pytest.mark.parametrize("steps", [1, 4, 50])
def test_mu_matches_diffusers_at_real_resolutions(klein, resolution, steps):
    model = load_model_family(klein)
    shift = model._compute_mu(steps, model.latent_space.get_shape(Size(resolution, resolution)))
    assert shift == pytest.approx(compute_empirical_mu(resolution**2 // 256, steps))


def test_img2img(kgen, klein, pipeline, photo):
    """diffusers has no klein img2img pipeline, so start its txt2img one at a lower sigma."""
    actual = kgen(f"img2img photo.png {FLAGS} --strength 0.5 -m", klein).image
    init_latents = pipeline._encode_vae_image(pil_to_tensor(photo, CPU), None).detach()

    def denoise_from_sigmas(sigmas):
        pipeline.scheduler.set_timesteps(sigmas=sigmas, mu=compute_empirical_mu(32, 4))
        noise = torch.randn(init_latents.shape, generator=create_generator(3))
        noisy_latents = torch.lerp(init_latents, noise, pipeline.scheduler.sigmas[0])
        return run_reference_pipeline(
            pipeline,
            **DISTILLED_OPTIONS,
            width=128,
            height=64,
            latents=noisy_latents,
            sigmas=sigmas,
        )

    assert get_max_pixel_difference(actual, denoise_from_sigmas([0.5, 0.25])) <= 1
    assert (
        get_max_pixel_difference(actual, denoise_from_sigmas([0.75, 0.5, 0.25]))
        > MIN_MISMATCH_DIFFERENCE
    )


@pytest.mark.parametrize("strength", [0.6, 1])
def test_inpainting_before_compositing(klein, photo, strength):
    image_pipeline, mask = (
        ImagePipeline(load_model_family(klein), PromptPair(PROMPT), "euler", 4, 1),
        create_box_mask(photo.size),
    )
    inputs = pil_to_tensor(photo, CPU), grayscale_to_tensor(mask, CPU), strength
    options = {"image": photo, "mask_image": mask, "strength": strength}
    expected = run_reference_pipeline(
        load_reference_pipeline("Flux2KleinInpaint", klein), **DISTILLED_OPTIONS, **options
    )
    assert (
        get_max_pixel_difference(
            tensor_to_pil(image_pipeline.inpaint_masked(*inputs, create_generator(3))), expected
        )
        <= 1
    )
    assert (
        get_max_pixel_difference(
            tensor_to_pil(
                image_pipeline.inpaint_masked(*inputs, create_generator(3), is_complete=False)
            ),
            expected,
        )
        > 2
    )


def test_edit(kgen, klein, pipeline, photo):
    actual = kgen(f"edit photo.png {FLAGS} -m", klein).image
    assert (
        get_max_pixel_difference(
            actual, run_reference_pipeline(pipeline, **DISTILLED_OPTIONS, image=photo)
        )
        <= 1
    )
    assert (
        get_max_pixel_difference(
            actual, run_reference_pipeline(pipeline, **DISTILLED_OPTIONS, image=photo.rotate(180))
        )
        > 2
    )


def test_edit_with_references(kgen, klein, pipeline, photo):
    references = [photo.rotate(180).resize((70, 100)), photo.resize((64, 64))]
    for name, reference in zip("ab", references, strict=True):
        reference.save(f"{name}.png")
    flags = "--reference a.png --reference b.png --size 96x64"
    actual = kgen(f"edit photo.png {FLAGS} {flags} -m", klein).image
    assert (
        get_max_pixel_difference(
            actual,
            run_reference_pipeline(
                pipeline, **DISTILLED_OPTIONS, **LANDSCAPE_SIZE, image=[photo, *references]
            ),
        )
        <= 1
    )
    assert (
        get_max_pixel_difference(
            actual,
            run_reference_pipeline(
                pipeline, **DISTILLED_OPTIONS, **LANDSCAPE_SIZE, image=[*references, photo]
            ),
        )
        > 2
    )


@pytest.mark.parametrize("key_format", ["diffusers", "ai-toolkit", "kohya"])
def test_lora_matches_diffusers(kgen, klein, key_format):
    weights = (
        load_transformer_weights(klein)
        if key_format == "diffusers"
        else load_klein_in_original_format(klein)
    )
    blocks = {name: weight for name, weight in weights.items() if "blocks" in name}
    key = {
        "diffusers": create_peft_key_formatter("transformer"),
        "ai-toolkit": create_peft_key_formatter("diffusion_model"),
    }
    write_lora(
        blocks, "a.safetensors", key.get(key_format, format_kohya_key), alpha=key_format == "kohya"
    )
    actual = kgen(f"txt2img {FLAGS} --size 96x64 --lora a.safetensors:0.7 -m", klein).image
    pipeline = load_reference_pipeline("Flux2Klein", klein)
    pipeline.load_lora_weights(".", weight_name="a.safetensors")
    expected, perturbed = (
        run_reference_pipeline(
            pipeline, **DISTILLED_OPTIONS, **LANDSCAPE_SIZE, attention_kwargs={"scale": scale}
        )
        for scale in (0.7, 1)
    )
    assert (
        get_max_pixel_difference(actual, expected) <= 1
        and get_max_pixel_difference(actual, perturbed) > MIN_MISMATCH_DIFFERENCE
    )
