"""Single-file checkpoints produced by merging and pruning tools."""

from pathlib import Path

import pytest
import torch

from tests.model_files import write_single_file
from tests.support import get_max_pixel_difference

COMMAND = "txt2img fog -s 3 --steps 2 --size 64x64 --device cpu -m"
CHECKPOINT_PATH = Path("models/tune.safetensors")
LEFTOVER_KEYS = (
    "lora_te_text_model_encoder_layers_0_mlp_fc1.alpha",
    "control_model.input_hint_block.0.weight",
    "cond_stage_model.model.ln_final.bias",
    "first_stage_model.model_ema.decay",
)


def create_key_remover(prefix, excluded=()):
    def remove_keys(tensors):
        for name in [name for name in tensors if name.startswith(prefix) and name not in excluded]:
            del tensors[name]

    return remove_keys


@pytest.mark.parametrize(
    ("kind", "clip", "other"),
    [
        ("sd15", "cond_stage_model.transformer.", "conditioner.embedders.1.model.ln_final.bias"),
        ("base", "conditioner.embedders.0.transformer.", "cond_stage_model.transformer.x.bias"),
    ],
)
def test_checkpoint_loads_with_leftover_keys_duplicate_keys_or_no_vae(
    kgen, stable_diffusion_factory, kind, clip, other
):
    def add_merge_leftovers(tensors):
        for name in [name for name in tensors if name.startswith(clip)]:
            unprefixed_key = name.removeprefix(clip).removeprefix("text_model.")
            tensors[f"{clip}text_model.{unprefixed_key}"] = weight = tensors.pop(name)
            tensors[clip + unprefixed_key] = torch.zeros_like(weight)
        for name in [name for name in tensors if name.endswith(".text_projection")]:
            tensors[f"{name}.weight"] = torch.zeros_like(tensors[name])
        tensors.update({name: torch.ones(2) for name in (*LEFTOVER_KEYS, other)})

    def remove_vae(tensors):
        add_merge_leftovers(tensors)
        create_key_remover("first_stage_model.", excluded=LEFTOVER_KEYS)(tensors)

    directory = stable_diffusion_factory(kind)
    expected, merged = (
        kgen(COMMAND, directory).image,
        kgen(COMMAND, write_single_file(directory, CHECKPOINT_PATH, add_merge_leftovers)),
    )
    assert get_max_pixel_difference(merged.image, expected) == 0
    assert "4 tensors that belong to none" in merged.err
    pruned = write_single_file(directory, CHECKPOINT_PATH.with_stem("pruned"), remove_vae)
    assert get_max_pixel_difference(kgen(COMMAND, pruned, "--vae", directory).image, expected) == 0
    assert "name one that fits it with --vae" in kgen(COMMAND, pruned, "--dry-run", code=2).err


def test_vae_flag_applies_to_a_refiner_without_vae(kgen, stable_diffusion_factory):
    write_single_file(
        stable_diffusion_factory("refiner"),
        CHECKPOINT_PATH,
        create_key_remover("first_stage_model."),
    )
    base = stable_diffusion_factory("base")
    actual = kgen(COMMAND, base, "--steps", 5, "--refiner", CHECKPOINT_PATH, "--vae", base).image
    expected = kgen(
        COMMAND, base, "--steps", 5, "--refiner", stable_diffusion_factory("refiner")
    ).image
    assert get_max_pixel_difference(actual, expected) == 0


@pytest.mark.parametrize("missing", ["conditioner.embedders.0.", "conditioner.embedders.1."])
def test_sdxl_with_one_encoder_is_not_misidentified(kgen, stable_diffusion_factory, missing):
    write_single_file(
        stable_diffusion_factory("base"), CHECKPOINT_PATH, create_key_remover(missing)
    )
    assert "without its text encoders" in kgen(COMMAND, CHECKPOINT_PATH, "--dry-run", code=2).err
