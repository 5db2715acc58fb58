"""Which of diffusers' and transformers' optional packages a job can do without."""

from collections.abc import Collection

from kgen.models.checkpoints.checkpoint import Checkpoint


def list_unused_packages(
    checkpoints: Collection[Checkpoint], has_auxiliary_model: bool
) -> list[str]:
    """kgen merges LoRAs and quantizes by itself, but a stock pipeline may use any package."""
    if any(checkpoint.model.family.is_end_to_end for checkpoint in checkpoints):
        return []
    has_processor = has_auxiliary_model or any(
        "processor" in name or "extractor" in name
        for checkpoint in checkpoints
        for name in checkpoint.paths
    )
    return ["peft", "torchao"] if has_processor else ["peft", "torchao", "torchvision"]
