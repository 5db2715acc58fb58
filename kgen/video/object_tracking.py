"""Track selected objects through a video, in bounded memory.

The user's boxes and points apply to the first frame, and those objects are tracked to the end. The
detector runs at intervals and after each cut, so it also finds objects that appear later.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load, save

from kgen.generate.mask_ops import Logits, is_new_object, remove_specks
from kgen.generate.selection import ObjectSelector
from kgen.media.images import flatten_alpha
from kgen.models.auxiliary.segmenter import ObjectMemory
from kgen.recipes.selection import MAX_SELECTED_OBJECTS
from kgen.video.optical_flow import BidirectionalFlow

DETECTION_INTERVAL_SECONDS = 0.25
# A detected object is dropped after being invisible for this long. The detector can find it again.
MAX_INVISIBLE_SECONDS = 2
CUT_DETECTION_PIXELS = 320 * 180


class TrackedObject(NamedTuple):
    memory: ObjectMemory
    is_detected: bool  # False for the object of a user's box or point.
    last_visible_index: int


class TrackedFrame(NamedTuple):
    logits: list[Logits]  # One per visible object.
    objects: list[TrackedObject]  # The state for the next frame.
    exceeds_limit: bool  # Whether a match was left out, because of `MAX_SELECTED_OBJECTS`.


def serialize_objects(objects: list[TrackedObject]) -> bytes:
    tensors = {}
    for number, (memory, is_detected, last_visible_index) in enumerate(objects):
        tensors[f"{number}.status"] = torch.tensor([is_detected, last_visible_index])
        tensors[f"{number}.position_encoding"] = memory.position_encoding
        for name, bank in (("pointer", memory.pointers), ("features", memory.features)):
            tensors |= {f"{number}.{name}.{index}": tensor for index, tensor in bank.items()}
    return save({key: tensor.contiguous().clone() for key, tensor in tensors.items()})


def deserialize_objects(state: bytes, device: torch.device) -> list[TrackedObject]:
    tensors, objects = load(state), list[TrackedObject]()
    while (status := tensors.get(f"{(number := len(objects))}.status")) is not None:
        pointers, features = (
            {
                int(key.removeprefix(prefix)): tensor.to(device)
                for key, tensor in tensors.items()
                if key.startswith(prefix)
            }
            for prefix in (f"{number}.pointer.", f"{number}.features.")
        )
        memory = ObjectMemory(pointers, features, tensors[f"{number}.position_encoding"].to(device))
        is_detected, last_visible_index = status.tolist()
        objects.append(TrackedObject(memory, bool(is_detected), last_visible_index))
    return objects


def _is_cut(previous_frame: Image.Image, frame: Image.Image) -> bool:
    previous_levels, levels = np.asarray(flatten_alpha(previous_frame)), np.asarray(frame)
    return BidirectionalFlow(previous_levels, levels, CUT_DETECTION_PIXELS).is_cut()


@dataclass(frozen=True)
class ObjectTracker:
    selector: ObjectSelector
    fps: float

    def track_frame(
        self,
        index: int,
        frame: Image.Image,
        *,
        previous_frame: Image.Image | None,
        objects: list[TrackedObject],
    ) -> TrackedFrame:
        """Track `objects`, the state after `previous_frame`, into frame `index`."""
        frame = flatten_alpha(frame)
        is_cut = bool(self.selector.detector and previous_frame and _is_cut(previous_frame, frame))
        objects = [
            tracked
            for tracked in objects
            if not tracked.is_detected
            or not (is_cut or index - tracked.last_visible_index > MAX_INVISIBLE_SECONDS * self.fps)
        ]
        prompts = [] if index else list(self.selector.prompts)
        is_due = index % max(1, round(DETECTION_INTERVAL_SECONDS * self.fps)) == 0
        boxes = self.selector.detect_boxes(frame) if is_cut or is_due else []
        segmentations = self.selector.segmenter.segment_objects(
            frame,
            [*prompts, *boxes[:MAX_SELECTED_OBJECTS]],
            frame_index=index,
            memories=[tracked.memory for tracked in objects],
        )
        visible_logits, next_objects = list[Logits](), list[TrackedObject]()
        exceeds_limit = len(boxes) > MAX_SELECTED_OBJECTS
        for number, (raw_logits, memory) in enumerate(segmentations):
            assert memory
            logits, is_detected = remove_specks(raw_logits), number >= len(objects) + len(prompts)
            if is_detected and not is_new_object(logits, visible_logits):
                continue
            if is_detected and len(next_objects) >= MAX_SELECTED_OBJECTS:
                exceeds_limit = True
                continue
            tracked = (
                objects[number]._replace(memory=memory)
                if number < len(objects)
                else TrackedObject(memory, is_detected, index)
            )
            if logits.max() > 0:
                visible_logits.append(logits)
                tracked = tracked._replace(last_visible_index=index)
            next_objects.append(tracked)
        return TrackedFrame(visible_logits, next_objects, exceeds_limit)
