"""Instantiates the model family class for a checkpoint."""

from pkgutil import resolve_name

from kgen.core.stage_timer import measure_stage
from kgen.models.checkpoints.checkpoint import Checkpoint
from kgen.models.families.base import ModelFamily
from kgen.models.loader import ModelManager


@measure_stage("import")
def create_model_family(checkpoint: Checkpoint, model_manager: ModelManager) -> ModelFamily:
    return resolve_name(f"{__package__}.{checkpoint.model.family.class_path}")(
        checkpoint, model_manager
    )
