"""The key names of trained LoRAs, against the names that ComfyUI looks up."""

import torch
from safetensors.torch import save_file

from kgen.models.lora.merging import LoraSet, LoraStateDict
from kgen.recipes.loras import Lora
from kgen.train.adapter import select_target_layers
from kgen.train.lora_file import _build_state_dict
from tests.flow_models import load_klein_in_original_format
from tests.support import CPU, load_model_family


def create_matrices(directory):
    """Return the model, its denoiser, and factors for every layer that training can choose."""
    model = load_model_family(directory, precision="fp32")
    module = model.model_manager.get_module(model.denoiser_component)
    matrices = {
        name: (torch.full((2, layer.in_features), 0.5), torch.full((layer.out_features, 2), index))
        for index, (name, layer) in enumerate(select_target_layers(module, "all").items(), 1)
    }
    return model, module, matrices


def test_z_image_layers_have_the_diffusion_model_prefix_and_unfused_names(z_image):
    model, _, matrices = create_matrices(z_image)
    assert len(matrices) == 28
    expected = {
        f"diffusion_model.{name}.lora_{factor_name}.weight"
        for name in matrices
        for factor_name in "AB"
    }
    assert _build_state_dict(matrices, model).keys() == expected


def test_klein_layers_match_original_checkpoint_names_and_shapes(klein):
    """ComfyUI maps `lora_unet_` and a flattened name to each weight of the checkpoint."""
    model, _, matrices = create_matrices(klein)
    tensors = _build_state_dict(matrices, model)
    shapes = {
        key.removesuffix(".lora_up.weight"): (
            len(up),
            tensors[key.replace("_up.", "_down.")].shape[1],
        )
        for key, up in tensors.items()
        if key.endswith(".lora_up.weight")
    }
    assert shapes == {
        "lora_unet_" + name.removesuffix(".weight").replace(".", "_"): weight.shape
        for name, weight in load_klein_in_original_format(klein).items()
        if "blocks" in name and weight.ndim == 2
    }


def test_a_z_image_lora_in_the_names_of_0_4_0_still_loads(z_image):
    _, module, matrices = create_matrices(z_image)
    tensors = {}
    for name, (down, up) in matrices.items():
        layer = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(2)}
        tensors |= {f"lora_unet_{name.replace('.', '_')}.{k}": t.half() for k, t in layer.items()}
    save_file(tensors, "old.safetensors")
    original = module.state_dict()
    merged = LoraStateDict(original, LoraSet([Lora("old.safetensors")], module, "transformer"), CPU)
    for index, name in enumerate(matrices, 1):
        torch.testing.assert_close(merged[f"{name}.weight"], original[f"{name}.weight"] + index)
