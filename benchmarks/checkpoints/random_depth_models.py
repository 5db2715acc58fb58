"""The default depth model at full size, with random weights, in the Hub layout."""

import json
from pathlib import Path

import torch
import transformers


def write_midas(directory: Path) -> Path:
    """Write DPT with a SwinV2-tiny backbone_config and 256×256 input."""
    torch.manual_seed(0)
    stages = [f"stage{index}" for index in range(1, 5)]
    backbone_config = transformers.Swinv2Config(image_size=256, window_size=16, out_features=stages)  # type: ignore[call-arg]
    config = transformers.DPTConfig(
        backbone_config=backbone_config, neck_hidden_sizes=[96, 192, 384, 768]
    )
    transformers.DPTForDepthEstimation(config).save_pretrained(directory)
    preprocessor = {
        "image_processor_type": "DPTImageProcessor",
        "size": {"height": 256, "width": 256},
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    (directory / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return directory
