"""The output paths of an image job, and the sink that saves its images."""

import os
import sys
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from kgen.core.atomic import convert_write_errors, create_partial_path, rename_atomically
from kgen.core.stage_timer import get_active_timer
from kgen.core.types import PromptPair, Size
from kgen.errors import InputError, KgenError
from kgen.recipes.jobs import Job
from kgen.recipes.prompts.wildcard_expansion import expand_job_wildcards
from kgen.storage.background_writer import BackgroundWriter
from kgen.storage.fingerprints import hash_job_sources
from kgen.storage.inputs import check_not_inputs, hash_weights, list_input_ids
from kgen.storage.metadata import (
    IMAGE_FORMATS,
    build_metadata,
    describe_job,
    describe_prompts,
    encode_image,
)
from kgen.storage.paths import (
    OutputTarget,
    check_writable,
    convert_closed_pipe,
    create_slug,
    get_numbered_paths,
)
from kgen.storage.source_metadata import inherit_source_metadata
from kgen.storage.templates import OutputTemplate, get_job_fields, parse_output_template
from kgen.storage.webui_metadata import compute_model_hashes, format_parameters
from kgen.tasks.base import ExecutionPlan
from kgen.tasks.events import (
    Event,
    EventCallback,
    ImageFiltered,
    ImageGenerated,
    Note,
    PromptsResolved,
    Result,
)


class ImageTarget(NamedTuple):
    """One image of a plan: the job that generates only that image, and its output path."""

    job: Job
    path: Path
    output: OutputTarget


def _get_default_path(directory: Path, job: Job, seed: int) -> Path:
    return directory / f"{create_slug(job.title)}-{seed}.png"


def _render_paths(template: OutputTemplate, jobs: list[Job], seeds: Sequence[int]) -> list[Path]:
    paths = []
    for index, (job, seed) in enumerate(zip(jobs, seeds, strict=True)):
        fields = get_job_fields(job) | {"index": index + 1}
        target = OutputTarget(template.render_path(fields, ".png"))
        paths.append(
            target.get_file_path(IMAGE_FORMATS) or _get_default_path(target.path, job, seed)
        )
    shared_path, count = Counter(map(os.path.abspath, paths)).most_common(1)[0]
    if count > 1:
        raise InputError(
            f"-o {template.text} names {count} results {Path(shared_path).name}; "
            "add {index} or {seed}"
        )
    return paths


def resolve_image_targets(plan: ExecutionPlan, output: OutputTarget) -> list[ImageTarget]:
    """Return a target for each image, after checking that its path can be written."""
    seeds = plan.image_spec.seeds
    jobs = [expand_job_wildcards(plan.job.with_single_seed(seed)) for seed in seeds]
    is_explicit = not (output.target is None or output.to_stdout or output.to_directory)
    output, template = parse_output_template(output)
    if template:
        paths = _render_paths(template, jobs, seeds)
    elif explicit_path := output.get_file_path(IMAGE_FORMATS):
        paths = get_numbered_paths(explicit_path, len(seeds))
    elif output.to_stdout:
        paths = [output.path] * len(seeds)
    else:
        paths = [
            _get_default_path(output.path, job, seed) for job, seed in zip(jobs, seeds, strict=True)
        ]
    if is_explicit:
        check_not_inputs(paths, list_input_ids(plan.job))
        for path in paths:
            output.check_available(path)
    if not output.to_stdout:
        for directory in {path.parent for path in paths}:
            check_writable(directory)
        for path in paths:
            os.fsencode(path)  # raises if the locale cannot encode the name
    output = replace(output, force=output.force and is_explicit)
    return [ImageTarget(job, path, output) for job, path in zip(jobs, paths, strict=True)]


def _write_image(content: bytes, path: Path, output: OutputTarget) -> Path:
    if output.to_stdout:
        with convert_closed_pipe():
            sys.stdout.buffer.write(content)
            sys.stdout.buffer.flush()
        return path
    with convert_write_errors(path), create_partial_path(path) as partial_path:
        partial_path.write_bytes(content)
        output.before_publish(partial_path)
        return rename_atomically(partial_path, path, output.force)


class ImageSink:
    """An event callback that saves each image beside inference, and forwards the other events.

    A saved image's `Result` is emitted on the calling thread, at the next event or by `finish`.
    """

    def __init__(
        self, plan: ExecutionPlan, targets: list[ImageTarget], on_event: EventCallback
    ) -> None:
        self._plan, self._targets, self._on_event = plan, targets, on_event
        self._has_metadata = targets[0].output.metadata
        self._weights_digest = hash_weights(plan) if self._has_metadata else None
        self._hash_sources()
        # Reject metadata that is too large for the file format before any work.
        self._encode_image(Image.new("RGB", (1, 1)), targets[0], plan.prompts[:1])
        self._prompts: list[PromptPair] = []
        self._filtered_count = 0
        self._queue, self._results = BackgroundWriter(), deque[Result]()
        self._start_time = time.monotonic()

    def _hash_sources(self) -> None:
        self._sources = hash_job_sources(self._plan.job) if self._has_metadata else {}
        self._model_hashes = compute_model_hashes(self._plan) if self._has_metadata else {}

    def _encode_image(
        self, image: Image.Image, target: ImageTarget, prompts: list[PromptPair]
    ) -> bytes:
        metadata = parameters = None
        if self._has_metadata:
            metadata = build_metadata(target.job, prompts, self._sources)
            if prompts:
                parameters = format_parameters(metadata, Size(*image.size), self._model_hashes)
            elif source_image := self._plan.inputs.get("image"):
                metadata, parameters = inherit_source_metadata(metadata, source_image)
        return encode_image(image, target.path.suffix or ".png", metadata, parameters)

    def _save_image(self, index: int, image: Image.Image) -> None:
        target, prompts = self._targets[index], self._prompts[index : index + 1]
        path = _write_image(self._encode_image(image, target, prompts), target.path, target.output)
        row = {
            "path": str(path),
            **describe_job(target.job),
            "size": f"{image.width}x{image.height}",
        }
        if prompts:
            row["read"] = describe_prompts(prompts[0])
        row["seconds"] = round(time.monotonic() - self._start_time, 3)
        self._start_time = time.monotonic()
        self._results.append(Result(row))

    def _emit_results(self) -> None:
        while self._results:
            self._on_event(self._results.popleft())

    def __call__(self, event: Event) -> None:
        if self.is_idle():
            self._queue.flush()  # A failed write cancels the job.
        self._emit_results()
        match event:
            case PromptsResolved(prompts):
                self._prompts = prompts
                # A weights file may have been replaced while the job was queued.
                if self._has_metadata and hash_weights(self._plan) != self._weights_digest:
                    self._hash_sources()
            case ImageFiltered(index):
                self._filtered_count += 1
                seed = self._targets[index].job.seed
                self._on_event(Note(f"--safe held back the image with seed {seed}"))
            case ImageGenerated(index, image):
                save_image = partial(self._save_image, index, image)
                self._queue.submit(save_image, 4 * image.width * image.height)
                if get_active_timer():  # --profile attributes times to each image.
                    self._queue.flush()
                    self._emit_results()
            case _:
                self._on_event(event)

    def is_idle(self) -> bool:
        return self._queue.is_idle()

    def close(self) -> None:
        """Save the queued images, and emit their results."""
        try:
            self._queue.close()
        finally:
            self._emit_results()

    def finish(self) -> None:
        """Close after the last event, and raise if the content filter rejected any image."""
        self.close()
        if self._filtered_count:
            raise KgenError(
                f"--safe refused {self._filtered_count} of {len(self._targets)} images; try "
                "another prompt or seed"
            )
