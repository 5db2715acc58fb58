"""The detector and the segmenter, against transformers' own processing."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from skimage import data

from kgen.errors import InputError
from kgen.models.auxiliary.detector import Detector
from kgen.models.auxiliary.segmenter import Segmenter
from kgen.models.checkpoints.detectors import match_labels
from kgen.models.loader import ModelManager
from kgen.recipes.runtime import RuntimeConfig
from kgen.recipes.selection import split_phrases
from tests.selection_models import grounding_dino, sam2  # noqa: F401
from tests.video_helpers import create_pan_frames

LABELS = "N/A", "person", "bus", "teddy bear", "skis", "wine glass", "salt and pepper", "puppy"


@pytest.fixture
def model_manager():
    return ModelManager(RuntimeConfig(device="cpu"))


@torch.inference_mode()
def test_bounded_memory_equals_a_session_that_keeps_every_frame(sam2, model_manager):  # noqa: F811
    frames = [Image.fromarray(frame) for frame in create_pan_frames(20, size=(64, 64))]
    size = {"height": 64, "width": 64}
    processor = transformers.Sam2VideoProcessor(
        transformers.Sam2ImageProcessor(size=size), transformers.Sam2VideoVideoProcessor(size=size)
    )
    segmenter, memories = Segmenter(sam2, model_manager), []
    model, session = model_manager.get_module(segmenter.component), processor.init_video_session()
    preprocess = segmenter._preprocess

    def check_and_replace_pixels(image_tensor):
        # Memories are stored in bf16, which would amplify a rounding difference in the input.
        assert torch.allclose(preprocess(image_tensor), pixels, atol=1e-4)
        return pixels

    segmenter._preprocess = check_and_replace_pixels
    # The second object is added while the first is being tracked.
    prompts = {0: [(8, 16, 40, 56)], 2: [(48, 24)]}
    stock_prompts = {
        0: {"input_boxes": [[[8, 16, 40, 56]]]},
        2: {"input_points": [[[[48, 24]]]], "input_labels": [[[1]]]},
    }
    for index, frame in enumerate(frames):
        if index in stock_prompts:
            processor.add_inputs_to_inference_session(
                session, index, obj_ids=index, original_size=(64, 64), **stock_prompts[index]
            )
        pixels = processor(images=frame, return_tensors="pt").pixel_values[0]
        expected = model(session, frame=pixels).pred_masks[:, 0].numpy()
        results = segmenter.segment_objects(
            frame,
            [tuple(value / 64 for value in prompt) for prompt in prompts.get(index, ())],
            frame_index=index,
            memories=memories,
        )
        memories = [result.memory for result in results]
        logits = np.stack([result.logits for result in results])
        assert (logits == expected).all(), index
    assert [(len(memory.pointers), len(memory.features)) for memory in memories] == [(16, 7)] * 2


@torch.inference_mode()
def test_grounding_dino_reads_lowercase_phrases_with_periods(grounding_dino, model_manager):  # noqa: F811
    image = Image.fromarray(data.coffee()).reduce(5)
    processor = transformers.AutoProcessor.from_pretrained(grounding_dino)
    model = transformers.GroundingDinoForObjectDetection.from_pretrained(grounding_dino)

    def detect_with_transformers(text):
        outputs = model(**processor(images=image, text=text, return_tensors="pt"))
        (result,) = processor.post_process_grounded_object_detection(outputs, threshold=0.3)
        rows = torch.cat([result["scores"][:, None], result["boxes"].clamp(0, 1)], 1)
        return sorted(rows.tolist(), reverse=True)

    detector = Detector(grounding_dino, model_manager, split_phrases("The red Cup,  a spoon"))
    detections = [[score, *box] for score, box in detector.detect_objects(image)]
    assert detections and detections == detect_with_transformers([["the red cup", "a spoon"]])
    assert detections != detect_with_transformers("the red cup a spoon")


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        ("The Bus.", [2]),
        ("all the people, and buses", [1, 2]),
        ("a teddy-bear and skis", [3, 4]),
        ("wine glasses; puppies", [5, 7]),
        ("salt and pepper", [6]),
    ],
)
def test_nouns_match_fixed_labels(description, expected):
    config = {"id2label": dict(enumerate(LABELS))}
    assert match_labels(split_phrases(description), config, "test") == expected


@pytest.mark.parametrize("description", ["red bus", "bear", "bus and car", "n/a"])
def test_an_unknown_noun_lists_the_labels(description):
    with pytest.raises(InputError, match="choose from bus, person, puppy, salt"):
        match_labels(split_phrases(description), {"id2label": dict(enumerate(LABELS))}, "test")
