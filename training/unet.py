"""The denoisers: SDXL's UNet, scheduler and conditioning at 1/500 of the parameter count."""

from typing import Any

import torch.nn.functional as F
from diffusers import EulerDiscreteScheduler, UNet2DConditionModel
from torch import Tensor

from training.text import HIDDEN_SIZES

# Embedding dimension of each size, crop coordinate and aesthetic score.
TIME_ID_EMBED_DIM = 8


def build_unet() -> UNet2DConditionModel:
    unet = UNet2DConditionModel(
        sample_size=32,
        block_out_channels=(48, 96, 128),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
        attention_head_dim=4,
        norm_num_groups=8,
        cross_attention_dim=sum(HIDDEN_SIZES),
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=TIME_ID_EMBED_DIM,
        projection_class_embeddings_input_dim=HIDDEN_SIZES[1] + 6 * TIME_ID_EMBED_DIM,
    )
    for name, weight in unet.named_parameters():
        if name.endswith(("conv2.weight", "proj_out.weight", "conv_out.weight")):
            # Initialize each residual block close to the identity.
            weight.detach().mul_(0.1)
    return unet


def _derive_unet(
    base: UNet2DConditionModel, weights: dict[str, Tensor], **config_overrides: Any
) -> UNet2DConditionModel:
    unet = UNet2DConditionModel(
        **{k: v for k, v in base.config.items() if k[0] != "_"} | config_overrides
    )
    unet.load_state_dict(base.state_dict() | weights)
    return unet


def build_inpainting_unet(base: UNet2DConditionModel) -> UNet2DConditionModel:
    """Copy `base` and add five zero-initialized input channels."""
    widened = F.pad(base.conv_in.weight, (0, 0, 0, 0, 0, 5))
    return _derive_unet(base, {"conv_in.weight": widened}, in_channels=9)


def build_refiner_unet(base: UNet2DConditionModel) -> UNet2DConditionModel:
    """Copy `base`, dropping the first text encoder and replacing the target size with a score."""
    weights = {
        name: weight[:, HIDDEN_SIZES[0] :]
        for name, weight in base.state_dict().items()
        if name.endswith(("attn2.to_k.weight", "attn2.to_v.weight"))
    }
    shared_weight = base.add_embedding.linear_1.weight[:, : -2 * TIME_ID_EMBED_DIM]
    weights["add_embedding.linear_1.weight"] = F.pad(shared_weight, (0, TIME_ID_EMBED_DIM))
    return _derive_unet(
        base,
        weights,
        cross_attention_dim=HIDDEN_SIZES[1],
        projection_class_embeddings_input_dim=HIDDEN_SIZES[1] + 5 * TIME_ID_EMBED_DIM,
    )


def build_scheduler() -> EulerDiscreteScheduler:
    return EulerDiscreteScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        prediction_type="v_prediction",
        timestep_spacing="leading",
        steps_offset=1,
    )
