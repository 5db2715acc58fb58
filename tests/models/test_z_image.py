"""Compares Z-Image with diffusers. Each comparison is repeated with a perturbed input."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import save_file

from kgen.core.types import PromptPair
from kgen.generate.image_ops import grayscale_to_tensor, pil_to_tensor, tensor_to_pil
from kgen.generate.image_pipeline import ImagePipeline
from tests.flow_models import (
    FLAGS,
    MIN_MISMATCH_DIFFERENCE,
    PROMPT,
    convert_to_original_keys,
    create_box_mask,
    create_peft_key_formatter,
    format_kohya_key,
    load_reference_pipeline,
    load_transformer_weights,
    run_reference_pipeline,
    write_gguf,
    write_lora,
)
from tests.support import CPU, create_generator, get_max_pixel_difference, load_model_family

# diffusers' Z-Image guidance scale is one lower than kgen's.
TURBO_OPTIONS = {"num_inference_steps": 8, "guidance_scale": 0}
LANDSCAPE_SIZE = {"width": 96, "height": 64}
ORIGINAL_LAYER_NAMES = {
    r"all_(\w+)\.2-1": r"\1",
    "to_[qkv]": "qkv",
    r"to_out\.0": "out",
    "norm_([qk])": r"\1_norm",
}


def copy_with_scheduler_overrides(z_image, **overrides):
    config = shutil.copytree(z_image, Path("model")) / "scheduler/scheduler_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | overrides))


def test_txt2img(kgen, z_image):
    actual, pipeline = (
        kgen(f"txt2img {FLAGS} --size 96x64 -m", z_image).image,
        load_reference_pipeline("ZImage", z_image),
    )
    assert (
        get_max_pixel_difference(
            actual, run_reference_pipeline(pipeline, **TURBO_OPTIONS, **LANDSCAPE_SIZE)
        )
        <= 1
    )
    assert (
        get_max_pixel_difference(
            actual,
            run_reference_pipeline(
                pipeline, **TURBO_OPTIONS, **LANDSCAPE_SIZE, prompt="a red fox in snow"
            ),
        )
        > MIN_MISMATCH_DIFFERENCE
    )


@pytest.mark.parametrize("negative", [None, "fog"])
def test_undistilled_model_uses_cfg(kgen, z_image, negative):
    copy_with_scheduler_overrides(z_image, shift=6.0)
    assert kgen("txt2img fox -m model --dry-run --json").records[0]["steps"] == 50
    flags = ["--negative", negative] if negative else []
    actual = kgen(f"txt2img {FLAGS} --size 96x64 --steps 3 -m model", *flags).image
    pipeline, options = (
        load_reference_pipeline("ZImage", "model"),
        {"negative_prompt": negative, **LANDSCAPE_SIZE},
    )
    expected, perturbed = (
        run_reference_pipeline(pipeline, num_inference_steps=3, guidance_scale=g, **options)
        for g in (4, 5)
    )
    assert (
        get_max_pixel_difference(actual, expected) <= 1
        and get_max_pixel_difference(actual, perturbed) > MIN_MISMATCH_DIFFERENCE
    )


def test_dynamic_shifting(kgen, z_image):
    copy_with_scheduler_overrides(z_image, use_dynamic_shifting=True, max_image_seq_len=512)
    actual = kgen(f"txt2img {FLAGS} --size 96x64 -m model").image
    assert (
        get_max_pixel_difference(
            actual,
            run_reference_pipeline(
                load_reference_pipeline("ZImage", "model"), **TURBO_OPTIONS, **LANDSCAPE_SIZE
            ),
        )
        <= 1
    )


def test_img2img(kgen, z_image, photo):
    actual, pipeline = (
        kgen(f"img2img photo.png {FLAGS} -m", z_image).image,
        load_reference_pipeline("ZImageImg2Img", z_image),
    )
    expected, perturbed = (
        run_reference_pipeline(pipeline, **TURBO_OPTIONS, image=photo, strength=s)
        for s in (0.6, 0.5)
    )
    assert (
        get_max_pixel_difference(actual, expected) <= 1
        and get_max_pixel_difference(actual, perturbed) > MIN_MISMATCH_DIFFERENCE
    )


@pytest.mark.parametrize("strength", [0.6, 1])
def test_inpainting_before_compositing(z_image, photo, strength):
    image_pipeline, mask = (
        ImagePipeline(load_model_family(z_image), PromptPair(PROMPT), "euler", 8, 1),
        create_box_mask(photo.size),
    )
    actual = tensor_to_pil(
        image_pipeline.inpaint_masked(
            pil_to_tensor(photo, CPU), grayscale_to_tensor(mask, CPU), strength, create_generator(3)
        )
    )
    pipeline, options = (
        load_reference_pipeline("ZImageInpaint", z_image),
        {"image": photo, "strength": strength},
    )
    expected, perturbed = (
        run_reference_pipeline(pipeline, **TURBO_OPTIONS, **options, mask_image=m)
        for m in (mask, mask.rotate(180))
    )
    assert (
        get_max_pixel_difference(actual, expected) <= 1
        and get_max_pixel_difference(actual, perturbed) > MIN_MISMATCH_DIFFERENCE
    )


@pytest.mark.parametrize(
    "key",
    [create_peft_key_formatter("diffusion_model"), format_kohya_key],
    ids=["ai-toolkit", "kohya"],
)
def test_lora_matches_diffusers(kgen, z_image, key):
    layers = {
        name: w
        for name, w in load_transformer_weights(z_image).items()
        if name.startswith("layers.")
    }
    write_lora(layers, "a.safetensors", key, alpha=key is format_kohya_key)
    actual = kgen(f"txt2img {FLAGS} --size 96x64 --lora a.safetensors:0.7 -m", z_image).image
    pipeline = load_reference_pipeline("ZImage", z_image)
    pipeline.load_lora_weights(".", weight_name="a.safetensors", adapter_name="a")
    assert (
        get_max_pixel_difference(
            actual, run_reference_pipeline(pipeline, **TURBO_OPTIONS, **LANDSCAPE_SIZE)
        )
        > MIN_MISMATCH_DIFFERENCE
    )
    pipeline.set_adapters("a", 0.7)
    assert (
        get_max_pixel_difference(
            actual, run_reference_pipeline(pipeline, **TURBO_OPTIONS, **LANDSCAPE_SIZE)
        )
        <= 1
    )


def test_single_files(kgen, z_image):
    shutil.copytree(z_image, "model")
    weights = convert_to_original_keys(load_transformer_weights(z_image), ORIGINAL_LAYER_NAMES)
    save_file(weights, "model/own.safetensors")
    write_gguf(weights, "model/own.gguf", "BF16")
    directory_image, *single_file_images = (
        kgen(f"txt2img {FLAGS} --size 32x32 --steps 2 -m", model).image
        for model in ("model", "model/own.safetensors", "model/own.gguf")
    )
    assert [get_max_pixel_difference(directory_image, image) for image in single_file_images] == [
        0,
        0,
    ]


def test_resolution_beyond_rope_table_is_rejected(kgen, z_image):
    assert "up to 1024 pixels" in kgen("txt2img fox --size 1040x16 -m", z_image, code=2).err
