"""Connect a video's sink to the segment cache."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from typing import Any

from kgen.core.hashing import compute_fingerprint
from kgen.runtime.executor import Executor
from kgen.runtime.scene_executor import SceneExecutor
from kgen.runtime.worker.client import get_process_fingerprint
from kgen.storage.segment_cache import SEGMENT_FORMAT, SegmentCache
from kgen.storage.video_sink import VideoSink
from kgen.tasks.base import ExecutionPlan
from kgen.tasks.registry import TASKS


@cache
def _get_installation() -> list[str]:
    """Computed once, since importing torch changes the environment variables that it covers."""
    return [get_process_fingerprint(), *map(version, ("torch", "diffusers", "transformers"))]


def get_environment_fingerprint(plan: ExecutionPlan[Any], executor: Executor) -> str | None:
    """Hash everything but the job that affects the frames, or return None to disable caching."""
    segments = TASKS[plan.job.task].get_segments(plan)
    if plan.options.preview or not (segments and executor.runtime_config.cache_size):
        return None
    runtime_settings = executor.runtime_config.model_dump(
        mode="json", exclude={"cache", "cache_size"}
    )
    return compute_fingerprint(
        [SEGMENT_FORMAT, _get_installation(), runtime_settings, type(executor).__name__]
    )


def select_scene_executor(plan: ExecutionPlan[Any], executor: Executor) -> Executor:
    """Return `executor`, wrapped if `plan` selects a scene."""
    return SceneExecutor(executor, get_environment_fingerprint) if plan.options.scene else executor


def attach_segment_cache(
    plan: ExecutionPlan[Any],
    sink: VideoSink,
    stack: ExitStack,
    *,
    environment_fingerprint: str | None,
    weights_digest: str,
) -> tuple[ExecutionPlan[Any], int]:
    """Return `plan` with its cached checkpoints, and the number of frames that the cache holds.

    The cache is closed with `stack`. Without an `environment_fingerprint`, it is not used.
    """
    resume_store = sink.resume_store
    fingerprint = resume_store.environment_fingerprint if resume_store else environment_fingerprint
    if not fingerprint:
        return plan, 0
    frame_directory = resume_store.frame_directory if resume_store else None
    segment_cache = SegmentCache(plan, fingerprint, frame_directory, weights_digest)
    sink.segment_cache = stack.enter_context(segment_cache)
    plan = replace(plan, cached_checkpoints=list(segment_cache.iter_checkpoints()))
    return plan, segment_cache.count_cached_frames()
