"""Select objects in an image: a detector finds their boxes, and a segmenter their pixels."""

from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from kgen.generate.mask_ops import Logits, is_new_object, remove_specks
from kgen.media.images import flatten_alpha
from kgen.models.auxiliary.detector import Detector
from kgen.models.auxiliary.segmenter import ObjectPrompt, Segmenter


@dataclass(frozen=True)
class ObjectSelector:
    segmenter: Segmenter
    detector: Detector | None  # None without a description.
    prompts: Sequence[ObjectPrompt] = ()  # The user's boxes and points.

    def detect_boxes(self, image: Image.Image) -> list[ObjectPrompt]:
        detections = self.detector.detect_objects(image) if self.detector else []
        return [detection.box for detection in detections]

    def select_objects(self, image: Image.Image) -> list[Logits]:
        """Return each distinct object, or none if the description matches nothing."""
        image = flatten_alpha(image)
        boxes = self.detect_boxes(image)
        if self.detector and not boxes:
            return []
        objects: list[Logits] = []
        prompts = [*self.prompts, *boxes]
        for index, segmentation in enumerate(self.segmenter.segment_objects(image, prompts)):
            logits = remove_specks(segmentation.logits)
            if is_new_object(logits, objects if index >= len(self.prompts) else ()):
                objects.append(logits)
        return objects
