"""Object detection by a description, with Grounding DINO or a detector that has fixed labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from PIL import Image

from kgen.models.checkpoints.configs import read_json
from kgen.models.checkpoints.detectors import is_open_vocabulary, match_labels
from kgen.models.components import ComponentSpec, load_tokenizer
from kgen.models.finite_checks import check_finite
from kgen.models.loader import ModelManager

OPEN_VOCABULARY_THRESHOLD = 0.3  # Grounding DINO's usual box threshold.
# A classifier with a "no object" class (softmax) gives higher scores than one without (sigmoid).
SOFTMAX_THRESHOLD, SIGMOID_THRESHOLD = 0.8, 0.5
# A larger image is reduced first, since the processor converts it at full size.
MAX_INPUT_SIDE = 2048


class Detection(NamedTuple):
    score: float
    box: tuple[float, ...]  # Left, top, right and bottom, as fractions of the image's size.


class Detector:
    def __init__(
        self, directory: Path, model_manager: ModelManager, phrases: Sequence[str]
    ) -> None:
        config = read_json(directory / "config.json")
        self._directory, self._model_manager, self._phrases = directory, model_manager, phrases
        self._label_indices = (
            None if is_open_vocabulary(config) else match_labels(phrases, config, directory)
        )
        self.component = ComponentSpec(directory, "exact", self._get_model_class)

    def _get_model_class(self) -> Any:
        if self._label_indices is None:
            return transformers.AutoModelForZeroShotObjectDetection
        return transformers.AutoModelForObjectDetection

    def _detect_phrases(self, image: Image.Image) -> tuple[torch.Tensor, torch.Tensor]:
        processor = load_tokenizer(transformers.AutoProcessor, self._directory)
        # The model attends within each phrase, and needs a period after each to delimit it.
        text = " ".join(f"{phrase}." for phrase in self._phrases)
        inputs = processor(images=image, text=text, return_tensors="pt")
        outputs = self._model_manager.get_module(self.component)(
            **inputs.to(self._model_manager.device)
        )
        outputs.pred_boxes = check_finite(outputs.pred_boxes, "detector")
        (result,) = processor.post_process_grounded_object_detection(
            outputs, inputs.input_ids, threshold=OPEN_VOCABULARY_THRESHOLD
        )
        return result["scores"], result["boxes"]

    def _detect_labels(self, image: Image.Image) -> tuple[torch.Tensor, torch.Tensor]:
        processor = load_tokenizer(transformers.AutoImageProcessor, self._directory)
        inputs = processor(images=image, return_tensors="pt").to(self._model_manager.device)
        module = self._model_manager.get_module(self.component)
        outputs = module(**inputs)
        outputs.pred_boxes = check_finite(outputs.pred_boxes, "detector")
        uses_softmax = outputs.logits.shape[-1] > module.config.num_labels
        (result,) = processor.post_process_object_detection(
            outputs, threshold=SOFTMAX_THRESHOLD if uses_softmax else SIGMOID_THRESHOLD
        )
        labels = result["labels"]
        is_selected = torch.isin(labels, labels.new_tensor(self._label_indices))
        return result["scores"][is_selected], result["boxes"][is_selected]

    def detect_objects(self, image: Image.Image) -> list[Detection]:
        """Return the matches in an RGB `image`, in order of decreasing score."""
        image = image.reduce(max(1, max(image.size) // MAX_INPUT_SIDE))
        detect = self._detect_phrases if self._label_indices is None else self._detect_labels
        scores, boxes = detect(image)
        detections = map(Detection, scores.tolist(), map(tuple, boxes.clamp(0, 1).tolist()))
        return sorted(detections, reverse=True)
