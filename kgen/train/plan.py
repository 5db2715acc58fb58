"""Resolves `kgen train`'s flags, model defaults and dataset into a plan. Does not import torch."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from kgen.errors import InputError
from kgen.media.datasets.captions import CaptionLines, split_caption
from kgen.media.datasets.dataset import (
    Dataset,
    Example,
    SkippedEntry,
    format_count,
    format_skipped_entries,
    read_dataset,
)
from kgen.media.datasets.kohya_config import KohyaConfig
from kgen.media.images import open_image
from kgen.models.catalog import BUILT_IN_DIRECTORY, MODELS, ModelSpec
from kgen.models.catalog.flow_image_models import KLEIN, Z_IMAGE
from kgen.models.catalog.unet_models import SDXL, STABLE_DIFFUSION
from kgen.models.checkpoints.checkpoint import check_has_vae, find_model, find_vae
from kgen.recipes.config import get_setting
from kgen.recipes.fields import FrozenModel, Text, UnitInterval
from kgen.train.distributed import ProcessGroup

MAX_STAGES = 8
MAX_EPOCH_SIZE = 10_000_000  # images, counting repeats
TRIGGER_PLACEHOLDER = "[trigger]"  # ai-toolkit's syntax
RUN_FORMAT = 2  # format 1 ignored other trainers' layouts and joined the lines of a caption

type LayerSelection = Literal["attention", "transformer", "all"]


def _split_commas(raw_value: Any) -> Any:
    return raw_value.split(",") if isinstance(raw_value, str) else raw_value


Resolution = Annotated[int, Field(ge=64, le=4096)]


class TrainingSettings(FrozenModel):
    """The training flags. A field that is None takes the model's default."""

    model: str | None = None
    vae: str | None = None
    trigger: Annotated[str, Field(max_length=200)] | None = None
    steps: Annotated[int, Field(ge=1, le=10_000_000)] | None = None
    batch_size: Annotated[int, Field(ge=1, le=1024)] | None = None
    rank: Annotated[int, Field(ge=1, le=512)] = 16
    layers: LayerSelection | None = None
    learning_rate: Annotated[float, Field(gt=0, le=1)] | None = None
    resolution: (
        Annotated[
            tuple[Resolution, ...], BeforeValidator(_split_commas), Field(max_length=MAX_STAGES)
        ]
        | None
    ) = None
    noise_offset: UnitInterval | None = None
    caption_dropout: UnitInterval = 0.05
    caption_lines: CaptionLines = "random"
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    previews: Annotated[int, Field(ge=0, le=100)] = 4
    preview: Annotated[tuple[Text, ...], Field(max_length=16)] = ()
    keep_captions: bool = False


class TrainingDefaults(NamedTuple):
    """Defaults as recommended by kohya's sd-scripts, OneTrainer and ai-toolkit."""

    steps: int = 1000
    batch_size: int = 2
    layers: LayerSelection = "transformer"
    learning_rate: float = 1e-4
    noise_offset: float = 0


_DEFAULTS = {
    # SDXL was pretrained with this offset (Podell et al. 2023, section 2.5).
    SDXL.title: TrainingDefaults(noise_offset=0.05),
    STABLE_DIFFUSION.title: TrainingDefaults(),
    KLEIN.title: TrainingDefaults(),
    Z_IMAGE.title: TrainingDefaults(),
}
# `mini` has attention only at its lowest resolution, so learning a style needs the convolutions.
_MINI_DEFAULTS = TrainingDefaults(
    steps=400, batch_size=4, layers="all", learning_rate=7e-3, noise_offset=0.05
)


@dataclass(frozen=True)
class TrainingPlan:
    settings: TrainingSettings  # from the flags and the dataset config
    model: ModelSpec
    examples: tuple[Example, ...]  # each line of a caption is an alternative, with the trigger
    steps: int
    batch_size: int  # summed over all processes
    layers: LayerSelection
    learning_rate: float
    # Per stage, the square root of the bucket area in pixels.
    resolution: tuple[int, ...]
    noise_offset: float
    notes: tuple[str, ...]

    def get_stage_index(self, step: int) -> int:
        """Return the resolution stage of `step`.

        Stages have equal step counts, and the last step always belongs to the last stage.
        """
        stage_count = len(self.resolution)
        return min(stage_count, math.ceil((step + 1) * stage_count / self.steps)) - 1

    @property
    def snapshot_steps(self) -> list[int]:
        """The steps after which the LoRA is saved and previewed, ending with the final step."""
        count = max(1, self.settings.previews)
        return sorted({math.ceil(self.steps * n / count) for n in range(1, count + 1)})

    def apply_trigger(self, text: str | None) -> str:
        return insert_trigger(text or "", self.settings.trigger or "")

    def to_dict(self) -> dict[str, Any]:
        """Return the resolved settings. `--json` and `settings.json` depend on these keys."""
        return {
            "model": self.model.name,
            "vae": self.settings.vae,
            "trigger": self.settings.trigger,
            "steps": self.steps,
            "batch_size": self.batch_size,
            "rank": self.settings.rank,
            "layers": self.layers,
            "learning_rate": self.learning_rate,
            "resolution": self.resolution,
            "noise_offset": self.noise_offset,
            "caption_dropout": self.settings.caption_dropout,
            "caption_lines": self.settings.caption_lines,
            "seed": self.settings.seed,
            "previews": self.settings.previews,
            "keep_captions": self.settings.keep_captions,
            "pictures": len(self.examples),
        }


def insert_trigger(caption: str, trigger: str) -> str:
    """Replace the placeholder with `trigger`, or prepend `trigger` if `caption` lacks it."""
    if TRIGGER_PLACEHOLDER in caption:
        return " ".join(caption.replace(TRIGGER_PLACEHOLDER, trigger).split()).strip(", ")
    if re.search(rf"(?<!\w){re.escape(trigger)}(?!\w)", caption):
        return caption
    return ", ".join(filter(None, (trigger.strip(), caption)))


def _resolve_trainable_model(settings: TrainingSettings) -> ModelSpec:
    model = find_model(settings.model or get_setting("model") or "sdxl")
    if model.family.title not in _DEFAULTS or model.video_spec:
        raise InputError(f"kgen trains {', '.join(_DEFAULTS)} and mini, but not {model.name}")
    if "text_encoder" not in model.components or model in (
        spec.inpainting_model for spec in MODELS.values()
    ):
        raise InputError(f"{model.name} is made for one task; train on the model that it came from")
    if not settings.vae:
        check_has_vae(model)
    elif "vae" not in model.family.supported_keys:
        raise InputError(f"{model.name} takes no --vae")
    else:
        find_vae(settings.vae)
    return model


def create_unreadable_entry(example: Example, error: InputError) -> SkippedEntry:
    """Return a skip entry whose reason omits the path, so that equal errors are grouped."""
    return SkippedEntry(example.name, str(error).replace(str(example.path), "it"), is_image=True)


def _filter_readable_examples(dataset: Dataset) -> tuple[list[Example], list[str]]:
    """Return the examples whose image headers are readable, and notes about the dataset."""
    directory = dataset.directory
    examples = []
    skipped_entries = []
    for example in dataset.examples:
        try:
            open_image(example.path, require_single=True).close()
            examples.append(example)
        except InputError as error:
            skipped_entries.append(create_unreadable_entry(example, error))
    if not examples:
        raise InputError(
            f"{directory} has no usable images; {format_skipped_entries(tuple(skipped_entries))[0]}"
        )
    dataset = replace(
        dataset, examples=tuple(examples), skipped=(*dataset.skipped, *skipped_entries)
    )
    return examples, [*dataset.notes, dataset.format_summary(), *dataset.format_skipped()]


def _apply_config(
    config: KohyaConfig, settings: TrainingSettings, process_count: int
) -> tuple[TrainingSettings, list[str]]:
    """Fill the settings that no flag set from `config`, and return notes on unused keys."""
    values, conflicts = config.get_settings()
    converted_settings: dict[str, tuple[str, Any]] = {}
    for key, value in values.items():
        match key:
            case "resolution":  # kohya also buckets by area
                converted_settings[key] = key, (round(math.sqrt(math.prod(value))),)
            case "batch_size":  # kohya's batch size is per process
                converted_settings[key] = key, value * process_count
            case "caption_dropout_rate":
                converted_settings[key] = "caption_dropout", value
            case "enable_wildcard":
                converted_settings[key] = "caption_lines", "random" if value else "first"
    explicit_fields = settings.model_fields_set
    overridden = [key for key, (field, _) in converted_settings.items() if field in explicit_fields]
    notes = [
        f"{config.path.name}: {reason}: {', '.join(keys)}"
        for reason, keys in (
            ("not used by kgen", config.unused_keys),
            ("not used, since they differ between subsets", conflicts),
            ("overridden by flags", overridden),
        )
        if keys
    ]
    update = {
        field: value for field, value in converted_settings.values() if field not in explicit_fields
    }
    return settings.model_copy(update=update), notes


def _get_caption_warnings(examples: list[Example], settings: TrainingSettings) -> list[str]:
    notes = []
    trigger = settings.trigger
    multiline_names = [
        example.name
        for example in examples
        if len(split_caption(example.caption or "", "random")) > 1
    ]
    if multiline_names and settings.caption_lines != "join":
        selection = "the first line" if settings.caption_lines == "first" else "one line at random"
        notes.append(
            f"{format_count(len(multiline_names), 'caption')} with several lines, such as that of "
            f"{multiline_names[0]}: each step uses {selection}; "
            "`--caption-lines join` uses the whole text"
        )
    if uncaptioned_count := sum(not example.caption for example in examples):
        fallback_caption = "the trigger alone" if trigger else "an empty prompt"
        notes.append(
            f"{format_count(uncaptioned_count, 'image')} will be trained with {fallback_caption}; "
            "`kgen curate` can write captions"
        )
    if not trigger and any(TRIGGER_PLACEHOLDER in (example.caption or "") for example in examples):
        notes.append(f"{TRIGGER_PLACEHOLDER} is left out of the captions, as no --trigger is given")
    return notes


def _prepare_caption(example: Example, settings: TrainingSettings) -> Example:
    lines = split_caption(example.caption or "", settings.caption_lines)
    caption = "\n".join(insert_trigger(line, settings.trigger or "") for line in lines)
    return example._replace(caption=caption)


def plan_training(
    directory: Path,
    settings: TrainingSettings,
    process_group: ProcessGroup,
    run_format: int = RUN_FORMAT,
) -> TrainingPlan:
    """Build the training plan. When resuming, `run_format` is the saved run's format."""
    model = _resolve_trainable_model(settings)
    defaults = (
        _MINI_DEFAULTS
        if model.source.location == BUILT_IN_DIRECTORY
        else _DEFAULTS[model.family.title]
    )
    dataset = read_dataset(directory, detect_layouts=run_format > 1)
    examples, notes = _filter_readable_examples(dataset)
    if dataset.config:
        settings, config_notes = _apply_config(dataset.config, settings, process_group.world_size)
        notes += config_notes
    if run_format == 1:
        settings = settings.model_copy(update={"caption_lines": "join"})
    else:  # ai-toolkit also accepts [name]
        examples = [
            example._replace(caption=(example.caption or "").replace("[name]", TRIGGER_PLACEHOLDER))
            for example in examples
        ]
    notes += _get_caption_warnings(examples, settings)
    if (epoch_size := sum(example.repeats for example in examples)) > MAX_EPOCH_SIZE:
        raise InputError(
            f"{directory} is past the limit of {MAX_EPOCH_SIZE:,} images, counting repeats"
        )
    batch_size = (
        settings.batch_size
        or math.ceil(defaults.batch_size / process_group.world_size) * process_group.world_size
    )
    if batch_size < process_group.world_size:
        raise InputError(
            f"--batch-size is for all {process_group.world_size} processes, so it needs that many"
        )
    resolution = settings.resolution or (model.base_resolution,)
    if list(resolution) != sorted(set(resolution)):
        raise InputError("--resolution should rise from stage to stage, as in 512,1024")
    steps_per_epoch = math.ceil(epoch_size / batch_size)
    steps = settings.steps or max(defaults.steps, steps_per_epoch)
    if steps < steps_per_epoch:
        notes.append(f"some images will not be used; one epoch takes --steps {steps_per_epoch}")
    if model.guidance <= 1:
        notes.append(
            f"{model.name} is distilled, and long training degrades that; if previews blur, train "
            f"on its base model and use the LoRA with {model.name}"
        )
    return TrainingPlan(
        settings=settings,
        model=model,
        examples=tuple(_prepare_caption(example, settings) for example in examples),
        steps=steps,
        batch_size=batch_size,
        layers=settings.layers or defaults.layers,
        learning_rate=settings.learning_rate or defaults.learning_rate,
        resolution=resolution,
        noise_offset=defaults.noise_offset
        if settings.noise_offset is None
        else settings.noise_offset,
        notes=tuple(notes),
    )
