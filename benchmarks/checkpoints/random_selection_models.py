"""Tiny SAM 2, Grounding DINO and Depth Anything checkpoints with random weights."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

_IMAGENET_STATISTICS = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
VOCABULARY = "the", "a", "red", "cup", "spoon"


def _create_config(class_name: str, **values: Any) -> Any:
    return getattr(transformers, class_name)(**values)


def write_sam2(directory: Path, resolution: int = 64) -> Path:
    """Write a SAM 2 video model that always reports its object as visible."""
    torch.manual_seed(0)
    width, grid = 128, resolution // 16  # The width must exceed the 64 channels of a memory.
    config = _create_config(
        "Sam2VideoConfig",
        image_size=resolution,
        initializer_range=0.08,
        vision_config={
            "backbone_config": {
                "model_type": "sam2_hiera_det_model",
                "hidden_size": 8,
                "image_size": [resolution] * 2,
                "blocks_per_stage": [1, 1, 1, 1],
                "embed_dim_per_stage": [8, 16, 32, 64],
                "num_attention_heads_per_stage": [1, 1, 1, 1],
                "window_size_per_stage": [8, 4, 4, 2],
                "global_attention_blocks": [],
                "initializer_range": 0.08,
            },
            "backbone_channel_list": [64, 32, 16, 8],
            "backbone_feature_sizes": [[scale * grid] * 2 for scale in (4, 2, 1)],
            "fpn_hidden_size": width,
            "initializer_range": 0.08,
        },
        prompt_encoder_config={"hidden_size": width, "image_size": resolution},
        mask_decoder_config={
            "hidden_size": width,
            "mlp_dim": width,
            "num_attention_heads": 1,
            "iou_head_hidden_dim": width,
        },
        memory_attention_hidden_size=width,
        memory_attention_num_layers=1,
        memory_attention_feed_forward_hidden_size=width,
        memory_attention_rope_feat_sizes=[grid, grid],
        memory_encoder_hidden_size=width,
        mask_downsampler_embed_dim=width,
        memory_fuser_embed_dim=width,
        memory_fuser_intermediate_dim=width,
        memory_fuser_num_layers=1,
    )
    model: Any = transformers.Sam2VideoModel(config)
    with torch.no_grad():
        model.mask_decoder.pred_obj_score_head.proj_out.bias.fill_(100)
        model.memory_temporal_positional_encoding.normal_()
    model.save_pretrained(directory)
    size = {"height": resolution, "width": resolution}
    preprocessor = {"image_processor_type": "Sam2ImageProcessorFast", "size": size, "resample": 2}
    (directory / "preprocessor_config.json").write_text(
        json.dumps(preprocessor | _IMAGENET_STATISTICS)
    )
    return directory


def write_grounding_dino(directory: Path) -> Path:
    """Write Grounding DINO, whose tokenizer has BERT's indices for the delimiters."""
    torch.manual_seed(0)
    tokens = [f"[unused{index}]" for index in range(1030)]
    special_tokens = {0: "[PAD]", 100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 103: "[MASK]"}
    for index, token in (special_tokens | dict(enumerate([".", *VOCABULARY], 1012))).items():
        tokens[index] = token
    config = _create_config(
        "GroundingDinoConfig",
        backbone_config=_create_config(
            "SwinConfig",
            embed_dim=8,
            depths=[1, 1, 1],
            num_heads=[1, 1, 1],
            window_size=2,
            out_indices=[2, 3],
        ),
        text_config={
            "model_type": "bert",
            "vocab_size": len(tokens),
            "hidden_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "intermediate_size": 16,
        },
        d_model=32,
        num_queries=4,
        num_feature_levels=2,
        **{
            f"{stack}_{key}": value
            for stack in ("encoder", "decoder")
            for key, value in (("layers", 2), ("ffn_dim", 32), ("attention_heads", 2))
        },
    )
    transformers.GroundingDinoForObjectDetection(config).save_pretrained(directory)
    transformers.GroundingDinoProcessor(
        transformers.GroundingDinoImageProcessor(size={"shortest_edge": 64, "longest_edge": 96}),
        transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}),
    ).save_pretrained(directory)
    return directory


def write_depth_anything(directory: Path) -> Path:
    """Write Depth Anything with V2's preprocessor config, at a smaller resolution."""
    torch.manual_seed(0)
    config = _create_config(
        "DepthAnythingConfig",
        backbone_config=_create_config(
            "Dinov2Config",
            hidden_size=16,
            num_hidden_layers=4,
            num_attention_heads=1,
            image_size=70,
            patch_size=14,
            out_indices=[1, 2, 3, 4],
            reshape_hidden_states=False,
        ),
        reassemble_hidden_size=16,
        neck_hidden_sizes=[8, 8, 8, 8],
        fusion_hidden_size=8,
        head_hidden_size=8,
        initializer_range=0.1,
    )
    model: Any = transformers.DepthAnythingForDepthEstimation(config)
    model.head.conv3.weight.data.abs_()  # The final ReLU would otherwise zero most of the map.
    model.save_pretrained(directory)
    preprocessor = {
        "image_processor_type": "DPTImageProcessor",
        "size": {"height": 70, "width": 70},
        "keep_aspect_ratio": True,
        "ensure_multiple_of": 14,
        "resample": 3,
    }
    (directory / "preprocessor_config.json").write_text(
        json.dumps(preprocessor | _IMAGENET_STATISTICS)
    )
    return directory
