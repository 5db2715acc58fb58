"""Segmentation and tracking with SAM 2 (Ravi et al. 2024).

transformers' inference session keeps every frame and every output. Here each frame gets a new
session with only the memories that the model attends to, so memory use is bounded.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from kgen.models.auxiliary.preprocess import Preprocessor, read_preprocessor_config
from kgen.models.components import ComponentSpec
from kgen.models.finite_checks import check_finite
from kgen.models.loader import ModelManager

# Left, top, right and bottom of a box, or x and y of a point, as fractions of the image's size.
type ObjectPrompt = tuple[float, ...]

_POINT_LABELS, _BOX_CORNER_LABELS = [1], [2, 3]


class ObjectMemory(NamedTuple):
    """One object's memory bank, keyed by frame index. The lowest index is the prompted frame."""

    pointers: Mapping[int, Tensor]
    features: Mapping[int, Tensor]
    position_encoding: Tensor  # The same for every frame.


class Segmentation(NamedTuple):
    logits: NDArray[np.float32]  # A square, at a quarter of the model's resolution.
    memory: ObjectMemory | None


def _restore_memory(session: Any, object_id: int, memory: ObjectMemory) -> None:
    outputs = session.output_dict_per_obj[session.obj_id_to_idx(object_id)]
    for frame_index, pointer in memory.pointers.items():
        is_prompted = frame_index == min(memory.pointers)
        outputs["cond_frame_outputs" if is_prompted else "non_cond_frame_outputs"][frame_index] = {
            "object_pointer": pointer,
            "maskmem_features": memory.features.get(frame_index),
            "maskmem_pos_enc": memory.position_encoding,
        }


def _add_prompt(session: Any, object_id: int, frame_index: int, coordinates: Tensor) -> None:
    labels = _POINT_LABELS if len(coordinates) == 2 else _BOX_CORNER_LABELS
    inputs = {
        "point_coords": coordinates.view(1, 1, -1, 2),
        "point_labels": torch.tensor([[labels]], dtype=torch.int32),
    }
    session.add_point_inputs(session.obj_id_to_idx(object_id), frame_index, inputs)
    session.obj_with_new_inputs.append(object_id)


def _keep_recent(tensors: dict[int, Tensor], count: int) -> dict[int, Tensor]:
    """Keep the prompted frame's tensor, and the latest ones up to `count` in total."""
    first_index, last_index = min(tensors), max(tensors)
    return {
        index: tensor
        for index, tensor in tensors.items()
        if index == first_index or index > last_index - count + 1
    }


def _extract_memory(session: Any, object_id: int, config: Any) -> ObjectMemory:
    object_outputs = session.output_dict_per_obj[object_id]
    outputs = object_outputs["cond_frame_outputs"] | object_outputs["non_cond_frame_outputs"]
    pointers, features = (
        {index: output[key] for index, output in outputs.items() if output[key] is not None}
        for key in ("object_pointer", "maskmem_features")
    )
    return ObjectMemory(
        _keep_recent(pointers, config.max_object_pointers_in_encoder),
        _keep_recent(features, config.num_maskmem),
        outputs[max(outputs)]["maskmem_pos_enc"],
    )


class Segmenter:
    def __init__(self, directory: Path, model_manager: ModelManager) -> None:
        self._model_manager, self.device = model_manager, model_manager.device
        self.component = ComponentSpec(directory, "exact", lambda: transformers.Sam2VideoModel)
        self._preprocess = Preprocessor(read_preprocessor_config(directory), self.device)

    def segment_objects(
        self,
        image: Image.Image,
        prompts: Sequence[ObjectPrompt],
        *,
        frame_index: int | None = None,
        memories: Sequence[ObjectMemory] = (),
    ) -> list[Segmentation]:
        """Segment the objects of `memories`, and then those of `prompts`, in an RGB `image`.

        Without a `frame_index` it is a still image, and no memory is computed.
        """
        if not (prompts or memories):
            return []
        module = self._model_manager.get_module(self.component)
        resolution = module.config.image_size
        session = transformers.Sam2VideoInferenceSession(
            inference_device=self.device,
            inference_state_device=self.device,
            video_storage_device=self.device,
            dtype=module.dtype,
        )
        for object_id, memory in enumerate(memories):
            _restore_memory(session, object_id, memory)
        for object_id, prompt in enumerate(prompts, len(memories)):
            coordinates = resolution * torch.tensor(prompt)
            _add_prompt(session, object_id, frame_index or 0, coordinates)
        levels = np.array(image.resize((resolution, resolution), Image.Resampling.BILINEAR))
        pixels = torch.from_numpy(levels).to(self.device).permute(2, 0, 1)[None] / 127.5 - 1
        is_video = frame_index is not None
        outputs = module(
            session,
            frame_idx=frame_index or 0,
            frame=self._preprocess(pixels),
            run_mem_encoder=is_video,
        )
        logits = check_finite(outputs.pred_masks[:, 0].float().cpu(), "segmenter").numpy()
        return [
            Segmentation(
                object_logits,
                _extract_memory(session, object_id, module.config) if is_video else None,
            )
            for object_id, object_logits in enumerate(logits)
        ]
