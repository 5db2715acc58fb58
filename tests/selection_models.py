"""Fixtures for the tests of object selection."""

import cv2
import numpy as np
import pytest

from benchmarks.checkpoints.random_selection_models import write_grounding_dino, write_sam2
from kgen.models.auxiliary.detector import Detection, Detector
from kgen.models.auxiliary.segmenter import Segmenter

OBJECT_COLOR = 255, 0, 255


@pytest.fixture(scope="session")
def sam2(tmp_path_factory):
    return write_sam2(tmp_path_factory.mktemp("sam2"))


@pytest.fixture(scope="session")
def grounding_dino(tmp_path_factory):
    return write_grounding_dino(tmp_path_factory.mktemp("grounding-dino"))


def find_objects(image):
    """Return a boolean array for each connected region of `OBJECT_COLOR`."""
    is_object = (np.asarray(image) == OBJECT_COLOR).all(-1)
    count, labels = cv2.connectedComponents(is_object.astype(np.uint8))
    return [labels == label for label in range(1, count)]


@pytest.fixture
def color_selection(monkeypatch, sam2, grounding_dino):
    """Return flags that select the regions of `OBJECT_COLOR`, which random weights cannot find.

    The segmenter still runs, so its memory is real. An object is identified by its top row.
    """
    segment_objects, top_rows = Segmenter.segment_objects, {}

    def detect_colors(self, image):
        boxes = (cv2.boundingRect(region.astype(np.uint8)) for region in find_objects(image))
        return [
            Detection(1, tuple(np.divide((x, y, x + width, y + height), image.size * 2).tolist()))
            for x, y, width, height in boxes
        ]

    def segment_colors(self, image, prompts, *, frame_index=None, memories=()):
        results = segment_objects(self, image, prompts, frame_index=frame_index, memories=memories)
        rows = [top_rows[get_memory_id(memory)] for memory in memories]
        rows += [round(prompt[1] * image.height) for prompt in prompts]
        regions = {region.any(1).argmax(): region for region in find_objects(image)}
        for row, result in zip(rows, results, strict=True):
            if result.memory:
                top_rows[get_memory_id(result.memory)] = row
        empty_region = np.zeros(image.size[::-1])
        return [
            result._replace(logits=2 * regions.get(row, empty_region).astype(np.float32) - 1)
            for row, result in zip(rows, results, strict=True)
        ]

    def get_memory_id(memory):
        return memory.pointers[min(memory.pointers)].numpy().tobytes()

    monkeypatch.setattr(Detector, "detect_objects", detect_colors)
    monkeypatch.setattr(Segmenter, "segment_objects", segment_colors)
    return f"--detector {grounding_dino} --segmenter {sam2}"
