"""Reject a job that cannot fit in the device's memory, before its model is downloaded."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from kgen.models.checkpoints.checkpoint import get_model_disk_bytes
from kgen.recipes.runtime import RuntimeConfig
from kgen.tasks.base import ExecutionPlan, ModelRequirement, VideoOutputSpec
from kgen.tasks.events import EventCallback, Note

if TYPE_CHECKING:  # The worker's client imports this module, and needs none of the planner.
    from kgen.models.job_memory import Workload


def _get_workload(plan: ExecutionPlan[Any], requirement: ModelRequirement) -> "Workload":
    from kgen.models.job_memory import Workload

    if isinstance(spec := plan.output_spec, VideoOutputSpec):
        return Workload(spec.size, spec.frame_count, "image" in plan.inputs, requirement.fast)
    # A large input image is denoised in windows of the model's own size.
    size = None if plan.job.has_field("image") else plan.job.size
    return Workload(size or requirement.model.default_size, fast=requirement.fast)


def check_video_memory(plan: ExecutionPlan[Any], runtime_config: RuntimeConfig) -> None:
    """Check only models that are not on disk. The engine checks the others more precisely."""
    for requirement in plan.models.values():
        if requirement.model.video_spec and get_model_disk_bytes(requirement.model) is None:
            from kgen.models.devices import describe_idle_device
            from kgen.models.job_memory import plan_memory

            device = describe_idle_device(runtime_config)
            plan_memory(requirement.model, _get_workload(plan, requirement), device, runtime_config)


def _describe_resources(plan: ExecutionPlan[Any], runtime_config: RuntimeConfig) -> Iterator[str]:
    from kgen.models.hardware import probe_device
    from kgen.models.job_memory import describe_download, describe_placement, plan_memory
    from kgen.models.memory_plan import LARGE_MODEL_BYTES

    if (device := probe_device(runtime_config)) is None:
        return
    for requirement in plan.models.values():
        model = requirement.model
        workload = _get_workload(plan, requirement)
        placements = plan_memory(model, workload, device, runtime_config).placements
        if download_size := describe_download(model):
            yield f"{model.name} downloads {download_size} on its first run"
        if any(
            placement.is_offloaded or placement.device_bytes > LARGE_MODEL_BYTES
            for placement in placements.values()
        ):
            descriptions = (
                f"{name}, {describe_placement(placement, device.type)}"
                for name, placement in placements.items()
            )
            yield f"the memory plan of {model.name}: {'; '.join(descriptions)}"


class ResourceReporter:
    """For `--dry-run`: raises what a run would for its device and memory, without torch."""

    def __init__(self, runtime_config: RuntimeConfig, on_event: EventCallback) -> None:
        self._runtime_config, self._on_event = runtime_config, on_event
        self._checked_workloads: set[object] = set()
        self._reported_texts: set[str] = set()

    def report_plan(self, plan: ExecutionPlan[Any]) -> None:
        """Emit the download size and memory plan of each large model, once for a whole batch."""
        if plan.shots:  # Each shot of a storyboard has its own workload.
            for shot_plan in filter(None, (shot.executed_plan for shot in plan.shots)):
                self.report_plan(shot_plan)
            return
        key = tuple(
            (requirement.model.name, _get_workload(plan, requirement))
            for requirement in plan.models.values()
        )
        if key not in self._checked_workloads:
            for text in _describe_resources(plan, self._runtime_config):
                if text not in self._reported_texts:
                    self._reported_texts.add(text)
                    self._on_event(Note(text))
            self._checked_workloads.add(key)
