"""ControlNets with random weights, compared with diffusers."""

import json
import re
from functools import cache
from pathlib import Path

import cv2
import diffusers
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from safetensors.torch import save_file

from benchmarks.checkpoints.random_controlnets import write_controlnet
from kgen.core.types import PromptPair, Size
from kgen.generate.control import ControlInput
from kgen.generate.image_ops import grayscale_to_tensor, pil_to_tensor, tensor_to_pil
from kgen.generate.image_pipeline import ImagePipeline
from kgen.models.catalog import CONTROLNETS
from kgen.models.families.base import Conditioning, ControlConditioning
from kgen.models.families.controlnet import create_controlnet
from kgen.recipes.controls import CONTROL_KINDS, PREPROCESSED_KINDS
from tests.mock_devices import force_disk_offload
from tests.model_files import convert_unet_key_to_ldm, load_component_weights
from tests.reference_pipelines import FLAGS, PROMPT, load_reference_pipeline, run_reference_pipeline
from tests.support import (
    CPU,
    create_generator,
    get_max_pixel_difference,
    load_model_family,
    modify_weights,
)

STEP_KWARGS, SIZE_KWARGS = {"num_inference_steps": 3}, {"width": 128, "height": 64}
COMMAND_FLAGS = f"{FLAGS} --steps 3 --sampler euler"


@pytest.fixture(scope="session")
def controlnet_factory(tmp_path_factory):
    @cache
    def write_cached_controlnet(model, union=False, seed=0, mode_count=6):
        directory = tmp_path_factory.mktemp("control") / "net"
        write_controlnet(directory, model, union, seed, mode_count)

        # Without this gain, such a narrow model would barely respond to its control image and mode.
        def amplify_conditioning(weights):
            for name in weights:
                if re.search(r"(cond|add)_embedding.*weight|spatial_ch_projs|task_embedding", name):
                    weights[name] *= 2

        modify_weights(next(directory.glob("*.safetensors")), amplify_conditioning)
        return directory

    return write_cached_controlnet


def load_reference_controlnet(directory, model_class=diffusers.ControlNetModel):
    return model_class.from_pretrained(directory, variant="fp16", dtype=torch.float32)


def create_test_controlnet(model, directory, kind="depth"):
    return create_controlnet(
        directory, "net", kind, model.denoiser_component, model.denoiser_config
    )


def test_multiple_controlnets_use_their_own_images_and_weights(
    kgen, sdxl, controlnet_factory, photo
):
    first_directory, second_directory = controlnet_factory(sdxl), controlnet_factory(sdxl, seed=1)
    (flipped := ImageOps.flip(photo)).save("other.png")
    image_flags = "--control-image photo.png --control-image other.png"
    command = (
        f"txt2img {COMMAND_FLAGS} -m {sdxl} --size 128x64 --control {first_directory}:0.7 "
        f"--control {second_directory}:0.4"
    )
    actual = kgen(f"{command} {image_flags}").image
    pipeline = load_reference_pipeline(
        "StableDiffusionXLControlNet",
        sdxl,
        controlnet=[*map(load_reference_controlnet, (first_directory, second_directory))],
    )

    def run_reference(control_images, weights):
        return run_reference_pipeline(
            pipeline,
            image=control_images,
            controlnet_conditioning_scale=weights,
            **STEP_KWARGS,
            **SIZE_KWARGS,
        )

    assert get_max_pixel_difference(actual, run_reference([photo, flipped], [0.7, 0.4])) <= 1
    assert get_max_pixel_difference(actual, run_reference([flipped, photo], [0.7, 0.4])) > 5
    assert get_max_pixel_difference(actual, run_reference([photo, flipped], [0.4, 0.7])) > 5


def test_union_uses_canny_edges_of_the_input_image(kgen, sdxl, controlnet_factory, photo):
    directory = controlnet_factory(sdxl, union=True)
    actual = kgen(
        f"img2img photo.png {COMMAND_FLAGS} -m {sdxl} --strength 1 --control edges={directory}:0.8"
    ).image
    union = load_reference_controlnet(directory, diffusers.ControlNetUnionModel)
    pipeline = load_reference_pipeline(
        "StableDiffusionXLControlNetUnionImg2Img", sdxl, controlnet=union
    )
    edges = Image.fromarray(cv2.Canny(np.asarray(photo), 100, 200)).convert("RGB")

    def run_reference(mode):
        return run_reference_pipeline(
            pipeline,
            image=photo,
            control_image=[edges],
            control_mode=[mode],
            strength=1,
            **STEP_KWARGS,
        )

    assert get_max_pixel_difference(actual, run_reference(3)) <= 1
    assert get_max_pixel_difference(actual, run_reference(1)) > 5


@pytest.mark.parametrize("kind", [kind for kind in CONTROL_KINDS if kind not in PREPROCESSED_KINDS])
def test_recommended_controlnet_has_the_requested_mode(kgen, photo, kind):
    command = "txt2img fog -m sdxl --control-image photo.png --dry-run --control"
    recommended = kgen(command, kind, code=2).err.split()[-1]
    assert recommended == f"{kind}=union-sdxl{'-promax' if kind == 'tile' else ''}"
    kgen(command, recommended)


def test_a_union_rejects_a_mode_that_it_lacks(kgen, sdxl, controlnet_factory, photo):
    command = "txt2img fog -m sdxl --control-image photo.png --dry-run --control"
    directory = controlnet_factory(sdxl, union=True)
    save_file(load_component_weights(directory), "union.safetensors")
    repository = CONTROLNETS["union-sdxl"].location
    for name in ("union-sdxl", repository, directory, "union.safetensors"):
        error = " ".join(kgen(command, f"tile={name}", code=2).err.split())
        assert "has no tile mode" in error and "tile=union-sdxl-promax" in error
    assert "specify the control type" in kgen(command, "union-sdxl", code=2).err


def test_tile_is_the_seventh_mode_of_a_promax_union(kgen, sdxl, controlnet_factory, photo):
    directory = controlnet_factory(sdxl, union=True, mode_count=8)
    save_file(load_component_weights(directory), "promax.safetensors")
    control = "--control tile=promax.safetensors --control-image photo.png"
    actual = kgen(f"txt2img {COMMAND_FLAGS} -m {sdxl} --size 128x64 {control}").image
    union = load_reference_controlnet(directory, diffusers.ControlNetUnionModel)
    pipeline = load_reference_pipeline("StableDiffusionXLControlNetUnion", sdxl, controlnet=union)
    tile, segments = (
        run_reference_pipeline(
            pipeline, control_image=[photo], control_mode=[mode], **STEP_KWARGS, **SIZE_KWARGS
        )
        for mode in (6, 5)
    )
    assert (
        get_max_pixel_difference(actual, tile) <= 1
        and get_max_pixel_difference(actual, segments) > 5
    )


def test_controlnet_with_inpainting_unet_matches_diffusers(sdxl_inpaint, controlnet_factory, photo):
    directory, model = controlnet_factory(sdxl_inpaint), load_model_family(sdxl_inpaint)
    mask, control_image = Image.new("L", photo.size), ImageOps.mirror(photo)
    mask.paste(255, (32, 16, 96, 48))
    control_input = ControlInput(
        create_test_controlnet(model, directory), "", 0.5, control_image, True, False, None
    )
    image_pipeline = ImagePipeline(
        model, PromptPair(PROMPT), "euler", 3, 5, controls=(control_input,)
    ).with_control_images(Size(*photo.size))
    actual = image_pipeline.inpaint_masked(
        pil_to_tensor(photo, CPU), grayscale_to_tensor(mask, CPU), 1, create_generator(3)
    )
    pipeline = load_reference_pipeline(
        "StableDiffusionXLControlNetInpaint",
        sdxl_inpaint,
        controlnet=load_reference_controlnet(directory),
    )
    inputs = {"image": photo, "mask_image": mask, "control_image": control_image, "strength": 1}
    expected = run_reference_pipeline(
        pipeline, controlnet_conditioning_scale=0.5, **inputs, **STEP_KWARGS, **SIZE_KWARGS
    )
    assert get_max_pixel_difference(tensor_to_pil(actual), expected) <= 1


def _convert_key_to_ldm(name, names):
    """Return the key that lllyasviel's original checkpoints use."""
    hint = "input_hint_block"
    for pattern, replacement in (
        (r"controlnet_down_blocks\.(\d+)", r"zero_convs.\1.0"),
        ("controlnet_mid_block", "middle_block_out.0"),
        (r"controlnet_cond_embedding\.conv_in", f"{hint}.0"),
        (r"controlnet_cond_embedding\.conv_out", f"{hint}.14"),
        (r"controlnet_cond_embedding\.blocks\.(\d)", lambda m: f"{hint}.{2 * int(m[1]) + 2}"),
    ):
        name = re.sub(pattern, replacement, name)
    return f"control_model.{convert_unet_key_to_ldm(name, names)}"


def test_sd15_controlnet_loads_from_directory_and_single_file(
    kgen, stable_diffusion_factory, controlnet_factory, photo
):
    model = stable_diffusion_factory("sd15")
    directory, command = (
        controlnet_factory(model),
        f"txt2img {COMMAND_FLAGS} -m {model} --control-image photo.png",
    )
    weights = load_component_weights(directory)
    save_file(
        {_convert_key_to_ldm(name, weights): tensor for name, tensor in weights.items()},
        "one.safetensors",
    )
    pipeline = load_reference_pipeline(
        "StableDiffusionControlNet", model, controlnet=load_reference_controlnet(directory)
    )
    expected = run_reference_pipeline(pipeline, image=photo, **STEP_KWARGS, **SIZE_KWARGS)
    for name in (directory, "one.safetensors"):
        assert (
            get_max_pixel_difference(
                kgen(f"{command} --size 128x64 --control {name}").image, expected
            )
            <= 1
        )
    mismatched = run_reference_pipeline(
        pipeline, image=ImageOps.flip(photo), **STEP_KWARGS, **SIZE_KWARGS
    )
    assert get_max_pixel_difference(expected, mismatched) > 5


def _predict_noise(model, directory, prompts):
    control_image = torch.rand(1, 3, 32, 32, generator=create_generator(0))
    conditioning = Conditioning(
        Size(32, 32),
        controls=(ControlConditioning(create_test_controlnet(model, directory), control_image, 1),),
    )
    latents = torch.randn(1, 4, 4, 4, generator=create_generator(1)).expand(
        len(prompts), -1, -1, -1
    )
    return model.run_denoiser(
        latents, torch.tensor(500), list(map(model.get_prompt_embeds, prompts)), conditioning
    )


def test_short_prompt_ignores_padding_in_a_mixed_batch(sdxl, controlnet_factory):
    model, directory, prompts = (
        load_model_family(sdxl),
        controlnet_factory(sdxl),
        ["fog", "a lake BREAK at night"],
    )
    unbatched = torch.cat([_predict_noise(model, directory, [prompt]) for prompt in prompts])
    assert torch.allclose(_predict_noise(model, directory, prompts), unbatched, atol=1e-3)


def test_union_is_detected_from_weights_and_can_be_offloaded(
    sdxl, controlnet_factory, monkeypatch, loaded_components
):
    directory = controlnet_factory(sdxl, union=True)
    expected = _predict_noise(load_model_family(sdxl), directory, ["fog"])
    save_file(
        load_component_weights(directory), single_file := Path("promax.safetensors").absolute()
    )
    force_disk_offload(monkeypatch)
    assert torch.allclose(
        _predict_noise(load_model_family(sdxl), single_file, ["fog"]), expected, atol=1e-4
    )
    assert "promax.safetensors*" in loaded_components


def test_unet_and_controlnet_do_not_evict_each_other(
    sdxl, controlnet_factory, loaded_components, monkeypatch
):
    model, directory = load_model_family(sdxl), controlnet_factory(sdxl)
    components = model.denoiser_component, create_test_controlnet(model, directory).component
    model.get_prompt_embeds("fog")
    monkeypatch.setattr("kgen.models.module_loader.MIN_OFFLOADED_PARAMETERS", 0)
    model.model_manager.budget_bytes = (
        sum(map(model.model_manager.get_resident_bytes, components)) - 1
    )
    # Otherwise the VAE's reservation would exceed the size of every module.
    model._estimate_vae_bytes = lambda pixels: 0
    loaded_components.clear()
    for _ in range(3):
        _predict_noise(model, directory, ["fog"])
    assert loaded_components == ["net", "unet*"]


def test_incompatible_controlnets_are_rejected(kgen, sdxl, controlnet_factory, photo):
    command = "img2img photo.png fog -m mini --steps 2 --control"
    assert "another U-Net" in kgen(command, f"depth={controlnet_factory(sdxl)}", code=2).err
    assert "is no ControlNet" in kgen(command, sdxl / "unet", "--dry-run", code=2).err
    assert (
        "specify the control type"
        in kgen(command, controlnet_factory(sdxl, union=True), code=2).err
    )
    Path("shuffle").mkdir()
    Path("shuffle/diffusion_pytorch_model.safetensors").touch()
    config = {"_class_name": "ControlNetModel", "global_pool_conditions": True}
    Path("shuffle/config.json").write_text(json.dumps(config))
    assert "uses global pooling" in kgen(command, "shuffle", code=2).err
