"""The executor, which runs a plan in the worker if there is one, or else in this process."""

from typing import TYPE_CHECKING

from kgen.core.stage_timer import measure_stage
from kgen.recipes.runtime import RuntimeConfig
from kgen.runtime.cold_start import prepare_cold_start
from kgen.runtime.downloads import download_requirements
from kgen.runtime.memory_check import check_video_memory
from kgen.runtime.profiling import is_profiling, measure_sink, synchronize_stages
from kgen.runtime.serialization import JobRequest
from kgen.runtime.worker.client import submit_to_worker
from kgen.tasks.base import ExecutionPlan
from kgen.tasks.events import EventCallback

if TYPE_CHECKING:
    from kgen.runtime.engine import Engine


class Executor:
    def __init__(
        self,
        runtime_config: RuntimeConfig,
        keep_warm: float | None = None,
        is_persistent: bool = False,
    ) -> None:
        """`keep_warm` is the worker's idle timeout in seconds, and 0 bypasses the worker."""
        self.runtime_config, self._keep_warm, self._is_persistent = (
            runtime_config,
            keep_warm,
            is_persistent,
        )
        self._engine: Engine | None = None

    def is_ready(self) -> bool:
        """Return whether it can accept a plan now."""
        return True

    def release_models(self) -> None:
        """Unload the modules that this process holds."""
        if self._engine:
            self._engine.model_manager.unload_all()

    def run_plan(self, plan: ExecutionPlan, on_event: EventCallback) -> None:
        check_video_memory(plan, self.runtime_config)
        on_event = measure_sink(on_event)
        with measure_stage("download"):
            downloads = download_requirements(plan, on_event)
        if self._engine is None:
            request = JobRequest(
                plan,
                downloads,
                self.runtime_config,
                keep_warm=self._keep_warm,
                profile=is_profiling(),
            )
            if self._keep_warm != 0 and submit_to_worker(request, on_event):
                return
            # Import torch only after all downloads have succeeded.
            with prepare_cold_start(downloads, is_single_job=not self._is_persistent):
                from kgen.runtime.engine import Engine

            self._engine = Engine(self.runtime_config, self._is_persistent)
        synchronize_stages(self._engine.model_manager.device)
        self._engine.run_plan(plan, downloads, on_event)
