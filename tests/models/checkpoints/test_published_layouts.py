"""Checkpoints as they are published: their tensor names, dtypes and shards, on each load path."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from accelerate import init_empty_weights
from safetensors.torch import load_file, save_file

from benchmarks.checkpoints import random_flow_models, random_models, random_video_models
from benchmarks.checkpoints.random_models import edit_config
from kgen.models.catalog import MODELS
from kgen.models.checkpoints.checkpoint import find_model
from tests.flow_models import write_z_image
from tests.mock_devices import force_disk_offload
from tests.support import (
    SHARED_DIRECTORY,
    get_max_pixel_difference,
    load_model_family,
    needs_reference_files,
)
from tests.video_models import read_frame_directory

FLAGS = "'a lake' -s 3 --steps 1 --size 32x32 --device cpu --precision fp32"


def load_tensors(directory):
    return {k: v for path in directory.glob("*.safetensors") for k, v in load_file(path).items()}


def rewrite_weights(directory, transform=dict, shard_count=1):
    """Save `transform(tensors)` in fp32, under the file names that have no variant."""
    tensors = {name: tensor.float() for name, tensor in transform(load_tensors(directory)).items()}
    stem = "model" if directory.name.startswith("text_encoder") else "diffusion_pytorch_model"
    for path in list(directory.glob("*.safetensors*")):
        path.unlink()
    weight_map = {}
    for index in range(shard_count):
        suffix = f"-{index + 1:05}-of-{shard_count:05}" if shard_count > 1 else ""
        shard = {name: tensors[name].clone() for name in list(tensors)[index::shard_count]}
        save_file(shard, directory / f"{stem}{suffix}.safetensors", {"format": "pt"})
        weight_map |= dict.fromkeys(shard, f"{stem}{suffix}.safetensors")
    if shard_count > 1:
        index_path = directory / f"{stem}.safetensors.index.json"
        index_path.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def add_position_ids(tensors):
    return tensors | {"text_model.embeddings.position_ids": torch.arange(77)[None]}


def use_deprecated_attention_names(tensors):
    names = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    return {re.sub(r"to_(q|k|v|out\.0)", lambda m: names[m[0]], k): v for k, v in tensors.items()}


def add_lm_head(tensors):
    return tensors | {"lm_head.weight": torch.ones_like(tensors["model.embed_tokens.weight"])}


def publish_sd15(directory):
    rewrite_weights(directory / "text_encoder", add_position_ids)
    rewrite_weights(directory / "vae", use_deprecated_attention_names)
    edit_config(directory / "vae", "scaling_factor", "force_upcast")
    edit_config(directory / "unet", "time_cond_proj_dim", "addition_embed_type")
    edit_config(
        directory / "scheduler", "timestep_spacing", "prediction_type",
        _class_name="PNDMScheduler", _diffusers_version="0.6.0",
    )  # fmt: skip


def publish_z_image(directory):
    rewrite_weights(directory / "transformer", shard_count=3)


def publish_wan(directory):
    rewrite_weights(directory / "transformer", shard_count=5)
    rewrite_weights(directory / "vae")


def publish_kandinsky6(directory):
    edit_config(directory / "text_encoder", tie_word_embeddings=False)
    rewrite_weights(directory / "text_encoder", add_lm_head, shard_count=5)
    rewrite_weights(directory / "text_encoder_2", add_position_ids)
    for component in ("transformer", "vae", "audio_vae", "vocoder"):
        rewrite_weights(directory / component)


def iterate_load_paths(monkeypatch):
    """Yield once per load path: a small model, a large model on the CPU, and disk offload."""
    for load_path in ("whole", "converted", "offloaded"):
        # A new cache directory has no cached prompt embeddings.
        monkeypatch.setenv("KGEN_CACHE", str(Path(load_path).absolute()))
        if load_path == "converted":
            monkeypatch.setattr("kgen.models.components.LARGE_MODEL_BYTES", 0)
        elif load_path == "offloaded":
            force_disk_offload(monkeypatch)
        yield load_path


@pytest.mark.parametrize(
    ("name", "publish"),
    [
        ("sd15", publish_sd15),
        ("z_image", publish_z_image),
        ("TI2V", publish_wan),
        ("distilled", publish_kandinsky6),
    ],
)
def test_the_published_layout_gives_the_same_result(
    kgen, stable_diffusion_factory, video_model_factory, z_image, monkeypatch, name, publish
):
    def render():
        if name in ("sd15", "z_image"):
            return kgen(f"txt2img {FLAGS} -m ./model").image
        kgen(f"txt2vid {FLAGS} --frames 1 -m ./model -o frames/ --force")
        return read_frame_directory("frames")

    source = (
        z_image
        if name == "z_image"
        else (stable_diffusion_factory if name == "sd15" else video_model_factory)(name)
    )
    directory = Path(shutil.copytree(source, "model"))
    expected = render()
    publish(directory)
    for load_path in iterate_load_paths(monkeypatch):
        assert get_max_pixel_difference(render(), expected) <= 1, load_path


@pytest.mark.parametrize("keeps_shared", [True, False])
@pytest.mark.parametrize("name", ["kandinsky", "TI2V"])
@torch.inference_mode()
def test_t5_tied_embeddings_load_under_either_key(
    kandinsky, video_model_factory, monkeypatch, name, keeps_shared
):
    def add_encoder_table(tensors):
        table = tensors["shared.weight"] if keeps_shared else tensors.pop("shared.weight")
        return tensors | {"encoder.embed_tokens.weight": table}

    def embed_prompt():
        return load_model_family(directory, precision="fp32").encode_prompts(["a lake"])[0][
            "context"
        ]

    source = kandinsky if name == "kandinsky" else video_model_factory(name)
    directory = Path(shutil.copytree(source, "model")).absolute()
    expected = embed_prompt()
    rewrite_weights(directory / "text_encoder", add_encoder_table, shard_count=3)
    for load_path in iterate_load_paths(monkeypatch):
        assert torch.allclose(embed_prompt(), expected, atol=1e-4), load_path


def test_kandinsky6_fixture_has_the_published_audio_vae(video_model_factory):
    directory = video_model_factory("distilled")
    assert "hop_length" not in json.loads((directory / "audio_vae/config.json").read_bytes())
    vocoder_keys = {f"vocoder.{name}" for name in load_tensors(directory / "vocoder")}
    assert vocoder_keys < load_tensors(directory / "audio_vae").keys()


@pytest.mark.parametrize(
    ("name", "write_model", "value_counts"),
    [
        (
            "kandinsky6",
            random_video_models.write_kandinsky6,
            {"transformer": 3_177_988_112, "audio_vae": 427_768_554},
        ),
        ("wan", random_video_models.write_wan, {"transformer": 4_999_787_712}),
        ("flux2-klein", random_flow_models.write_klein, {"transformer": 3_875_544_576}),
        ("z-image", write_z_image, {"transformer": 6_154_908_736}),
    ],
)
def test_the_full_size_configs_match_the_catalog(
    home, monkeypatch, name, write_model, value_counts
):
    def write_config(directory, build, *_, **__):
        with init_empty_weights():
            modules[directory.name] = module = build()
        if hasattr(module, "save_config"):
            module.save_config(directory)
        else:
            module.config.architectures = [type(module).__name__]
            module.config.save_pretrained(directory)

    modules = {}
    monkeypatch.setattr(random_models, "write_random_module", write_config)
    model, spec = find_model(str(write_model(home, full_size=True))), MODELS[name]
    assert replace(model, name=name, source=spec.source) == spec
    for component, expected in value_counts.items():
        assert sum(map(torch.numel, modules[component].state_dict().values())) == expected


@needs_reference_files
@pytest.mark.parametrize(
    ("name", "directory"),
    [
        ("sdxl", "sdxl-base"),
        ("sdxl-refiner", "sdxl-refiner"),
        ("sdxl-inpaint", "sdxl-inpaint"),
        ("sd15", "sd15"),
        ("kandinsky3", "kandinsky-3"),
    ],
)
def test_the_published_configs_match_the_catalog(name, directory):
    model, spec = find_model(str(SHARED_DIRECTORY / "configs" / directory)), MODELS[name]
    for field in (
        "family",
        "components",
        "base_resolution",
        "force_zeros_for_empty_prompt",
        "sampler",
    ):
        assert getattr(model, field) == getattr(spec, field)
