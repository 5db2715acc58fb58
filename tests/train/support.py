"""Helpers that create a small dataset and a trainer for it."""

from pathlib import Path

from PIL import Image
from skimage import data

from kgen.models.checkpoints.checkpoint import download_model
from kgen.recipes.runtime import RuntimeConfig
from kgen.train.distributed import ProcessGroup
from kgen.train.plan import TrainingSettings, plan_training
from kgen.train.run_directory import TrainingRunDirectory
from kgen.train.trainer import Trainer

CAPTIONS = "dunes at noon", "a (calm) lake", "hills at night"
TRAIN_COMMAND = "train pictures -m mini --device cpu --resolution 64 --rank 2 --batch-size 2"


def write_dataset(directory="pictures"):
    """Write two square images and one wide image, with captions."""
    Path(directory).mkdir()
    photo = Image.fromarray(data.coffee())
    boxes = (0, 0, 90, 90), (200, 100, 300, 200), (100, 200, 260, 280)
    for name, box, caption in zip("abc", boxes, CAPTIONS, strict=True):
        photo.crop(box).save(f"{directory}/{name}.png")
        Path(directory, f"{name}.txt").write_text(caption)


def create_trainer(model="mini", runtime_config=None, **settings):
    defaults = {"model": str(model), "resolution": "64", "rank": 2, "batch_size": 2, "previews": 0}
    plan = plan_training(Path("pictures"), TrainingSettings(**defaults | settings), ProcessGroup())
    run_directory = TrainingRunDirectory(Path("a.safetensors"), force=False)
    runtime_config = RuntimeConfig(device="cpu", **runtime_config or {})
    return Trainer(
        plan,
        download_model(plan.model),
        runtime_config,
        run_directory,
        ProcessGroup(),
        lambda _: None,
    )
