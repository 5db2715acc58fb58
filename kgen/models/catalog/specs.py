"""The catalog's types: the specification of a model and of its family."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from kgen.core.types import Size
from kgen.models.catalog.video_spec import VideoSpec

BUILT_IN_DIRECTORY = Path(__file__).parents[1] / "mini"


class ModelSource(NamedTuple):
    """A directory or file, a hub repository and revision, or a URL and its file's SHA-256."""

    location: Path | str
    revision: str | None = None
    filename: str | None = None  # one weights file of a repository, in place of its default network


class LatentSpace(NamedTuple):
    channels: int
    vae_scale_factor: int  # Pixels per latent pixel, along each side.
    vae_scale_factor_temporal: int | None = None  # None for image models.

    def get_shape(self, size: Size, frame_count: int = 1) -> tuple[int, ...]:
        """Return one result's latent shape, 1×C×[T×]H×W. Frame 0 has its own latent frame."""
        time_axis = (
            [math.ceil((frame_count - 1) / self.vae_scale_factor_temporal) + 1]
            if self.vae_scale_factor_temporal
            else []
        )
        return (
            1,
            self.channels,
            *time_axis,
            size.height // self.vae_scale_factor,
            size.width // self.vae_scale_factor,
        )


class FamilySpec(NamedTuple):
    """What planning needs to know about a family, without importing torch."""

    title: str
    # Relative to `kgen.models.families`. It is imported when a model is opened.
    class_path: str
    # Class names in model_index.json, without the task and the "Pipeline" suffix.
    pipelines: tuple[str, ...]
    denoisers: tuple[str, ...]  # Names of the denoising components.
    latent_space: LatentSpace
    half_dtype: Literal["fp16", "bf16"]  # The denoiser's dtype on a GPU.
    supported_keys: tuple[str, ...]  # The family-specific job keys that it supports.
    multilingual: bool = False  # Whether its text encoder needs no translation.
    # Whether it runs its own sampling loop, as an `EndToEndFamily`.
    is_end_to_end: bool = False


class BaseModelDefaults(NamedTuple):
    """The defaults for a checkpoint that holds a distilled model's undistilled base."""

    key: str  # The key that identifies it, in model_index.json or the scheduler config.
    values: tuple[object, ...]
    steps: int
    guidance: float


class OriginalCheckpoint(NamedTuple):
    """A denoiser in a single file, in its authors' original format."""

    source: ModelSource
    denoiser: str
    # Kandinsky's projection from the text encoder to the U-Net.
    projection: str | None = None
    interpolator: str | None = None

    def get_files(self) -> dict[str, str]:
        """Return the file names, keyed as in `Checkpoint.paths`."""
        files = {
            "projection": self.projection,
            "weights": self.denoiser,
            "interpolator": self.interpolator,
        }
        return {key: file for key, file in files.items() if file}


class PipelineConfig(NamedTuple):
    """How a stock diffusers pipeline is built and called."""

    class_name: str
    arguments: Mapping[str, Any] = {}  # Of its call: the authors' defaults, and `--pipeline-arg`.
    model_index: Mapping[str, Any] = {}  # A catalog model's is read when it is downloaded.


@dataclass(frozen=True)
class ModelSpec:
    name: str
    family: FamilySpec
    source: ModelSource
    components: tuple[str, ...]
    size_multiple: int  # Width and height must be multiples of this.
    steps: int
    guidance: float
    samplers: tuple[str, ...]
    sampler: str
    img2img_sampler: str  # For jobs that run only part of the schedule.
    video_sampler: str  # A deterministic sampler, since fresh noise would flicker.
    base_resolution: int = 1024  # Side length of its square training resolution.
    inpainting_model: "ModelSpec | None" = None
    inpaint_strength: float = 1
    # The checkpoint that this name selects for video tasks.
    video_model: "ModelSpec | None" = None
    video_spec: VideoSpec | None = None  # None unless the model generates video.
    # Components that come from another source.
    component_sources: Mapping[str, ModelSource] = field(default_factory=dict)
    original_checkpoint: OriginalCheckpoint | None = None
    pipeline: PipelineConfig | None = None  # None for a native family.
    base_model_defaults: BaseModelDefaults | None = None
    # Tensors that identify its transformer in a single file, with their shapes.
    signature_tensors: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    scheduler_overrides: Mapping[str, Any] = field(default_factory=dict)
    # Whether a missing negative prompt is encoded as zeros, or as the empty string.
    force_zeros_for_empty_prompt: bool = True
    clip_skip: int = 1  # The CLIP layer to use, counted from the last.
    depth: str = "midas"
    # Its default ControlNets, by kind.
    controls: Mapping[str, str] = field(default_factory=dict)
    download_size: str = ""
    license: str = ""
    description: str = ""

    @property
    def default_size(self) -> Size:
        if self.video_spec:
            return self.video_spec.size
        return Size(self.base_resolution, self.base_resolution)

    def get_component_source(self, component: str) -> ModelSource:
        return self.component_sources.get(component, self.source)

    @property
    def is_built_in(self) -> bool:
        return self.source.location == BUILT_IN_DIRECTORY

    def with_shift(self, shift: float) -> Self:
        """Fix a flow model's timestep shift, under the name that each scheduler class reads."""
        overrides = {"shift": shift, "flow_shift": shift, "use_dynamic_shifting": False}
        return replace(self, scheduler_overrides={**self.scheduler_overrides, **overrides})

    def get_bucket_size(self, ratio: float) -> Size:
        """Return the training size whose aspect ratio is nearest to `ratio` (width over height)."""
        buckets = [*_BUCKETS, *((height, width) for width, height in _BUCKETS)]
        return (
            find_nearest_aspect(buckets, ratio)
            .scale_by(self.base_resolution / 1024)
            .round_up(self.size_multiple)
        )


def find_nearest_aspect(sizes: Iterable[tuple[int, int]], ratio: float) -> Size:
    return Size(*min(sizes, key=lambda size: abs(math.log(size[0] / size[1] / ratio))))


# The portrait half of SDXL's training sizes (Podell et al. 2023, appendix I).
_BUCKETS = (
    (1024, 1024), (960, 1024), (960, 1088), (896, 1088), (896, 1152), (832, 1152), (832, 1216),
    (768, 1280), (768, 1344), (704, 1344), (704, 1408), (704, 1472), (640, 1536), (640, 1600),
    (576, 1664), (576, 1728), (576, 1792), (512, 1856), (512, 1920), (512, 1984), (512, 2048),
)  # fmt: skip
