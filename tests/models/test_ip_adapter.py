"""`--reference` with random IP-Adapters and with klein, compared with diffusers."""

import shutil
from functools import cache
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageOps
from safetensors.torch import save_file

from benchmarks.checkpoints.random_controlnets import write_controlnet
from benchmarks.checkpoints.random_ip_adapters import (
    IMAGE_SIZE,
    write_image_encoder,
    write_ip_adapter,
)
from benchmarks.checkpoints.random_models import build_sdxl_unet
from benchmarks.simulated_gpu import simulate_gpu
from kgen.models.families import image_prompt
from kgen.models.loader import ModelManager
from kgen.tasks.base import PlanOptions
from kgen.tasks.registry import TASKS, parse_job
from tests.model_files import create_lora_layers, write_lora
from tests.reference_pipelines import FLAGS, load_reference_pipeline, run_reference_pipeline
from tests.support import get_max_pixel_difference, read_video_frames, write_rows

COMMAND = f"txt2img {FLAGS} --steps 2 --sampler euler --size 32x32"


@pytest.fixture(scope="session")
def adapter_factory(tmp_path_factory):
    root = tmp_path_factory.mktemp("ip-adapter")
    write_image_encoder(root / "models" / "image_encoder")
    return cache(
        lambda model, kind="plain": write_ip_adapter(
            root / model.name / f"{kind}.safetensors", model, is_plus=kind == "plus"
        )
    )


@pytest.fixture
def sd15(stable_diffusion_factory):
    return stable_diffusion_factory("sd15")


@pytest.fixture
def flipped(photo):
    (image := ImageOps.invert(ImageOps.flip(photo))).save("flipped.png")
    return image


def load_adapted_pipeline(name, model, adapter, count=1, **components):
    pipeline = load_reference_pipeline(
        name,
        model,
        image_encoder=transformers.CLIPVisionModelWithProjection.from_pretrained(
            adapter.parent.parent / "models" / "image_encoder"
        ),
        feature_extractor=transformers.CLIPImageProcessor(size=IMAGE_SIZE, crop_size=IMAGE_SIZE),
        **components,
    )
    pipeline.load_ip_adapter(
        str(adapter.parent), "", [adapter.name] * count, image_encoder_folder=None
    )
    return pipeline


def run_adapted_pipeline(pipeline, scale, images, **options):
    pipeline.set_ip_adapter_scale(scale)
    return run_reference_pipeline(
        pipeline, ip_adapter_image=images, num_inference_steps=2, width=32, height=32, **options
    )


def assert_only_the_published_order_matches(kgen, monkeypatch, command, expected):
    """Compare with `expected`, and again with the mid block before the first up block."""
    assert get_max_pixel_difference(kgen(command).image, expected) <= 2
    list_layers = image_prompt.list_cross_attention_layers

    def list_in_wrong_order(unet):
        # Exchange layers of equal width, since other orders are rejected by their shapes.
        *items, mid_item = list_layers(unet).items()
        index = next(n for n, (name, _) in enumerate(items) if name.startswith("up_blocks"))
        items[index], mid_item = mid_item, items[index]
        return dict([*items, mid_item])

    monkeypatch.setattr(image_prompt, "list_cross_attention_layers", list_in_wrong_order)
    assert get_max_pixel_difference(kgen(command).image, expected) > 4


@pytest.mark.parametrize("kind", ["plain", "plus"])
@pytest.mark.parametrize("family", ["sdxl", "sd15"])
@pytest.mark.parametrize("is_combined", [False, True], ids=["alone", "lora_and_controlnet"])
def test_matches_diffusers(
    kgen, request, monkeypatch, adapter_factory, photo, family, kind, is_combined
):
    model = request.getfixturevalue(family)
    adapter, components, options = adapter_factory(model, kind), {}, {}
    name = "StableDiffusionXL" if family == "sdxl" else "StableDiffusion"
    command = f"{COMMAND} -m {model} --reference photo.png:0.8 --ip-adapter {adapter}"
    if is_combined:
        write_controlnet(Path("net"), model)
        components["controlnet"] = diffusers.ControlNetModel.from_pretrained(
            "net", variant="fp16", dtype=torch.float32
        )
        options["image"] = photo.crop((0, 0, 32, 32))
        options["image"].save("control.png")
        name += "ControlNet"
        command += " --control ./net --control-image control.png --lora lora.safetensors"
    pipeline = load_adapted_pipeline(name, model, adapter, **components)
    pipeline.scheduler = diffusers.EulerDiscreteScheduler.from_config(pipeline.scheduler.config)
    if is_combined:
        layers = {
            key: layer for key, layer in create_lora_layers(model).items() if "attn2" in key[1]
        }
        pipeline.load_lora_weights(write_lora(layers, Path("lora.safetensors"), "peft"))
    expected = run_adapted_pipeline(pipeline, 0.8, photo, **options)
    assert_only_the_published_order_matches(kgen, monkeypatch, command, expected)


def test_style_mode_and_several_references(kgen, sdxl, adapter_factory, photo, flipped):
    adapter = adapter_factory(sdxl)
    pipeline = load_adapted_pipeline("StableDiffusionXL", sdxl, adapter, count=2)
    command = f"{COMMAND} -m {sdxl} --ip-adapter {adapter} --reference photo.png"
    expected = run_adapted_pipeline(pipeline, [0.3, 1.2], [photo, flipped])
    assert (
        get_max_pixel_difference(kgen(f"{command} --reference flipped.png:1.2").image, expected)
        <= 2
    )
    actual = kgen(f"{command} --reference-mode style").image
    style, other_layer = (
        run_adapted_pipeline(pipeline, [{"up": {"block_0": scales}}, 0], [photo, flipped])
        for scales in ([0.0, 1.0], [1.0, 0.0])
    )
    assert (
        get_max_pixel_difference(actual, style) <= 2 < get_max_pixel_difference(actual, other_layer)
    )


def test_full_size_sdxl_has_the_published_layer_order():
    with torch.device("meta"):
        layers = image_prompt.list_cross_attention_layers(build_sdxl_unet(full_size=True))
    assert [layer.inner_dim for layer in layers.values()] == [640] * 4 + [1280] * 50 + [640] * 6 + [
        1280
    ] * 10


def test_the_step_cache_keeps_the_style(kgen, sdxl, adapter_factory, photo):
    command = f"txt2img a -s 1 --steps 10 --guidance 1 --size 32x32 --precision fp32 -m {sdxl}"
    style = f"--reference photo.png:2 --reference-mode style --ip-adapter {adapter_factory(sdxl)}"
    exact, fast, unstyled = (
        np.asarray(kgen(f"{command} {flags}").image, float).ravel()
        for flags in (style, f"{style} --fast", "")
    )
    fast_unstyled = np.asarray(kgen(f"{command} --fast").image, float).ravel()
    exact_effect, fast_effect = exact - unstyled, fast - fast_unstyled
    assert 0.8 < fast_effect @ exact_effect / (exact_effect @ exact_effect) < 1.2


def test_the_encoder_is_freed_and_its_result_cached(
    kgen, sdxl, adapter_factory, photo, monkeypatch
):
    calls, get_module = [], ModelManager.get_module

    def record_call(manager, component, *args):
        calls.append((manager, component))
        return get_module(manager, component, *args)

    monkeypatch.setattr(ModelManager, "get_module", record_call)
    command = f"{COMMAND} -m {sdxl} --ip-adapter {adapter_factory(sdxl)} --reference photo.png"
    first, names = kgen(command).image, {"image encoder", "IP-Adapter"}
    assert [manager.is_resident(spec) for manager, spec in calls if spec.name in names] == [
        False
    ] * 2
    calls.clear()
    assert get_max_pixel_difference(kgen(command).image, first) == 0
    assert get_max_pixel_difference(kgen(f"{command}:1.5").image, first) > 2
    assert not names & {spec.name for _, spec in calls}


def test_jobs_that_share_a_unet_do_not_share_a_reference(
    kgen, sdxl, adapter_factory, photo, flipped
):
    # The prompts have different lengths, which needs an attention mask.
    row = {"prompt": "a BREAK b", "negative": "c", "seed": 1}
    adapter = {"ip_adapter": str(adapter_factory(sdxl))}
    references = "photo.png", "flipped.png", "photo.png:0"
    write_rows(
        row | {"output": "0.png"},
        *(
            row | adapter | {"reference": name, "output": f"{n}.png"}
            for n, name in enumerate(references, 1)
        ),
        row | {"output": "4.png"},
    )
    with simulate_gpu():
        kgen(f"batch rows.jsonl --steps 4 --size 32x32 --device cuda --precision fp32 -m {sdxl}")
    before, first, second, weightless, after = (
        np.asarray(Image.open(f"{n}.png")) for n in range(5)
    )
    assert get_max_pixel_difference(before, after) == 0
    assert get_max_pixel_difference(before, weightless) <= 1
    assert get_max_pixel_difference(before, first) > 2 < get_max_pixel_difference(first, second)


@pytest.mark.parametrize(
    "command",
    [
        "img2img photo.png --size 192x64",
        "inpaint photo.png --mask mask.png",
        "outpaint photo.png --right 8",
    ],
)
def test_every_image_task_reads_the_reference(kgen, sdxl, adapter_factory, flipped, command):
    Image.new("L", flipped.size, 255).save("mask.png")
    command += f" a -s 1 --steps 1 --strength 1 -m {sdxl} --ip-adapter {adapter_factory(sdxl)}"
    images = (kgen(f"{command} --reference {name}.png:2").image for name in ("photo", "flipped"))
    assert get_max_pixel_difference(*images) > 2


@pytest.mark.parametrize("model", ["sdxl", "klein"])
def test_videos_read_the_reference(kgen, request, adapter_factory, flipped, model):
    directory = request.getfixturevalue(model)
    flags = f"-m {directory} -s 1 --steps 2 --strength 0.5 --size 32x32"
    if model == "sdxl":
        flags += f" --ip-adapter {adapter_factory(directory)}"
    Path("a.yaml").write_text(
        "fps: 2\ndepth: flat\nimage: photo.png\nscenes: [{prompt: a, seconds: 1}]"
    )
    for name in ("photo", "flipped"):
        kgen(f"animate a.yaml {flags} --reference {name}.png -o {name}.mp4")
        kgen(f"vid2vid photo.mp4 a {flags} --reference {name}.png -o {name}-2.mp4")
    for suffix in (".mp4", "-2.mp4"):
        last_frames = (read_video_frames(name + suffix)[-1] for name in ("photo", "flipped"))
        assert get_max_pixel_difference(*last_frames) > 2


def test_klein_txt2img_reads_references_as_edit_does(kgen, klein, photo, flipped):
    flags = f"a -m {klein} -s 1 --steps 1 --size 32x32 --reference"
    result = kgen(f"txt2img {flags} photo.png --reference flipped.png")
    assert (
        get_max_pixel_difference(result.image, kgen(f"edit photo.png {flags} flipped.png").image)
        == 0
    )


def test_replay_finds_the_reference_and_checks_its_content(
    kgen, sdxl, adapter_factory, photo, flipped
):
    shutil.copy(adapter_factory(sdxl), "ip.safetensors")
    write_image_encoder(Path("image_encoder"))
    result = kgen(f"{COMMAND} -m {sdxl} --reference photo.png:0.9 --ip-adapter ip.safetensors")
    write_rows(*kgen("info --json", result.out.strip()).records)
    replay = f"batch rows.jsonl -m {sdxl} -o"
    assert get_max_pixel_difference(kgen(replay, "a.png").image, result.image) == 0
    flipped.save("photo.png")
    assert "not the reference" in kgen(replay, "b.png", code=2).err


@pytest.mark.parametrize(
    ("values", "filename"),
    [
        ({"model": "sdxl"}, "sdxl_models/ip-adapter-plus_sdxl_vit-h"),
        ({"model": "sdxl-turbo", "reference_mode": "Style"}, "sdxl_models/ip-adapter_sdxl_vit-h"),
        ({"model": "sd15", "ip_adapter": "Plain"}, "models/ip-adapter_sd15"),
    ],
)
def test_published_adapters_use_the_vit_h_encoder(photo, values, filename):
    job = parse_job(values | {"prompt": "a", "reference": "photo.png"}, Path(), {}, str)
    requirements = TASKS["txt2img"].create_plan(job, PlanOptions(), print).requirements
    assert requirements["ip adapter"].source.filename == f"{filename}.safetensors"
    assert requirements["image encoder"].source.filename == "models/image_encoder/model.safetensors"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--reference photo.png -m mini", "no published IP-Adapter fits mini"),
        ("--reference photo.png -m z-image", "--reference is for"),
        ("--reference photo.png:0.5 -m flux2-klein", "cannot weight"),
        ("--reference photo.png --reference-mode style -m flux2-klein", "--reference-mode is for"),
        ("--reference photo.png:3", "weight from 0 to 2"),
        ("--reference absent.png", "absent.png"),
        ("--reference-mode style", "add --reference"),
        ("--reference photo.png --ip-adapter pluss", "plain, plus"),
        ("--reference photo.png --ip-adapter other.safetensors", "not a plain or plus"),
        ("--reference photo.png --ip-adapter alone.safetensors", "image encoder"),
        ("--reference photo.png --ip-adapter {adapter} -m mini", "another U-Net"),
    ],
)
def test_invalid_references_are_rejected(kgen, sdxl, adapter_factory, photo, flags, message):
    save_file({"weight": torch.zeros(1)}, "other.safetensors")
    adapter = adapter_factory(sdxl)
    shutil.copy(adapter, "alone.safetensors")
    assert message in kgen(f"txt2img a {flags.format(adapter=adapter)}", code=2).err
