"""Planning and execution of `--select`, `--box` and `--point`, shared by all tasks."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from PIL import Image, ImageChops

from kgen.core.types import Size, normalize_name
from kgen.errors import InputError, KgenError, error_location
from kgen.models.catalog import ModelSource
from kgen.models.catalog.auxiliary_models import DETECTORS, SEGMENTERS
from kgen.models.checkpoints.checkpoint import add_error_hint, find_source
from kgen.models.checkpoints.configs import Config, read_json
from kgen.models.checkpoints.detectors import (
    check_detector_config,
    is_open_vocabulary,
    match_labels,
)
from kgen.models.checkpoints.hub import fetch_file
from kgen.recipes.prompts.language import get_script
from kgen.recipes.selection import SelectionKeys, split_phrases
from kgen.tasks.base import AuxiliaryModelRequirement, ExecutionPlan, LoadedModels

if TYPE_CHECKING:
    from kgen.generate.mask_ops import Logits
    from kgen.generate.selection import ObjectSelector

DEFAULT_DETECTOR, DEFAULT_SEGMENTER = "grounding-dino", "sam2"
_DETECTOR_HINT = "give another --detector, such as detr or a local directory"
_SEGMENTER_HINT = "to work offline, give a local SAM 2 directory as --segmenter"


def _find_model(
    raw_value: str, sources: dict[str, ModelSource], kind: str
) -> tuple[str, ModelSource]:
    """Return the model's catalog name, repository or absolute path, and its source."""
    source = find_source(raw_value, sources, kind)
    name = normalize_name(raw_value)
    return name if name in sources else str(source.location), source


def _fetch_config(source: ModelSource, hint: str) -> Config:
    with add_error_hint(hint):
        try:
            path = fetch_file(source, "config.json")
        except InputError:
            raise InputError(
                f"{source.location} has no config.json; give a model in transformers' layout"
            ) from None
    return read_json(path)


@error_location("detector")
def _resolve_detector(raw_value: str, description: str) -> tuple[str, ModelSource]:
    name, source = _find_model(raw_value, DETECTORS, "detector")
    if name != DEFAULT_DETECTOR:
        check_detector_config(config := _fetch_config(source, _DETECTOR_HINT), name)
        if not is_open_vocabulary(config):
            match_labels(split_phrases(description), config, name)
            return name, source
    if any(map(get_script, description)):
        raise InputError(f"the detector {name} reads only English; translate {description!r}")
    return name, source


@error_location("segmenter")
def _resolve_segmenter(raw_value: str) -> tuple[str, ModelSource]:
    name, source = _find_model(raw_value, SEGMENTERS, "segmenter")
    if name not in SEGMENTERS and (
        _fetch_config(source, _SEGMENTER_HINT).get("model_type") != "sam2_video"
    ):
        raise InputError(f"{name} is not a SAM 2 model, such as facebook/sam2.1-hiera-large")
    return name, source


def add_selection_to_plan(
    plan: ExecutionPlan[Any], prompts: list[tuple[float, ...]] | None = None
) -> ExecutionPlan[Any]:
    """Return `plan` with the models for its job's `select`, and for boxes and points."""
    job, sources, names = plan.job, {}, {}
    if job.select:
        names["detector"], source = _resolve_detector(job.detector or DEFAULT_DETECTOR, job.select)
        sources["detector"] = AuxiliaryModelRequirement(source, _DETECTOR_HINT)
    elif job.detector:
        raise InputError("--detector needs a description of what to select, such as 'the car'")
    if not (job.select or prompts):
        if job.segmenter:
            raise InputError("--segmenter needs --select")
        return plan
    names["segmenter"], source = _resolve_segmenter(job.segmenter or DEFAULT_SEGMENTER)
    sources["segmenter"] = AuxiliaryModelRequirement(source, _SEGMENTER_HINT)
    return replace(
        plan,
        job=job.model_copy(update=names),
        inputs={**plan.inputs, "object prompts": prompts or []},
        # These are small, so they are downloaded first.
        requirements=sources | dict(plan.requirements),
    )


def build_selector(plan: ExecutionPlan[Any], loaded_models: LoadedModels) -> "ObjectSelector":
    from kgen.generate.selection import ObjectSelector
    from kgen.models.auxiliary.detector import Detector
    from kgen.models.auxiliary.segmenter import Segmenter

    paths, model_manager = loaded_models.auxiliary_paths, loaded_models.model_manager
    detector = (
        Detector(paths["detector"], model_manager, split_phrases(plan.job.select))
        if plan.job.select
        else None
    )
    segmenter = Segmenter(paths["segmenter"], model_manager)
    return ObjectSelector(segmenter, detector, plan.inputs["object prompts"])


def create_no_match_error(job: SelectionKeys, source_kind: str) -> KgenError:
    if job.select:
        return KgenError(
            f"nothing in the {source_kind} matches {job.select!r}; try other words or another "
            "--detector, or give `kgen mask` a --box"
        )
    return KgenError(f"the {source_kind} has no object there; try another --box or --point")


def select_image_objects(plan: ExecutionPlan[Any], loaded_models: LoadedModels) -> "list[Logits]":
    """Return each selected object of the plan's image, or raise if there is none."""
    selector = build_selector(plan, loaded_models)
    objects = selector.select_objects(plan.inputs["image"])
    loaded_models.model_manager.release_unless_persistent(selector.segmenter.component)
    if selector.detector:
        loaded_models.model_manager.release_unless_persistent(selector.detector.component)
    if not objects:
        raise create_no_match_error(plan.job, "image")
    return objects


def render_selection(objects: "list[Logits]", size: Size, invert: bool | None) -> Image.Image:
    """Return the mask of `objects`, or with `invert` that of everything else."""
    from kgen.generate.mask_ops import render_mask

    mask = render_mask(objects, size)
    return ImageChops.invert(mask) if invert else mask
