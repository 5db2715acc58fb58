"""The image classifier for sexual content that `--safe` uses."""

from pathlib import Path

import transformers
from torch import Tensor

from kgen.errors import KgenError
from kgen.models.auxiliary.preprocess import Preprocessor, read_preprocessor_config
from kgen.models.checkpoints.configs import read_json
from kgen.models.components import ComponentSpec
from kgen.models.loader import ModelManager

NSFW_THRESHOLD = 0.5


class ContentFilter:
    def __init__(self, directory: Path, model_manager: ModelManager) -> None:
        labels = read_json(directory / "config.json").get("id2label", {})
        self._unsafe_indices = [
            int(index) for index, label in labels.items() if label.casefold() == "nsfw"
        ]
        if not self._unsafe_indices:
            raise KgenError(
                f"the content filter in {directory} has no class named nsfw; name another"
            )
        self._model_manager = model_manager
        self._component = ComponentSpec(
            directory, "exact", lambda: transformers.AutoModelForImageClassification
        )
        self._preprocess = Preprocessor(read_preprocessor_config(directory), model_manager.device)
        # Load the model now, so that a loading error stops the job before it starts.
        model_manager.get_module(self._component)

    def is_safe(self, pixels: Tensor) -> bool:
        """Return whether `pixels`, (1, 3, H, W) in [-1, 1], scores below the NSFW threshold."""
        logits = self._model_manager.get_module(self._component)(self._preprocess(pixels)).logits[0]
        # A NaN score counts as unsafe.
        return bool(logits.softmax(0)[self._unsafe_indices].sum() < NSFW_THRESHOLD)
