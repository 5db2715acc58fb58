"""The generation time of each result, persisted across runs."""

from pathlib import Path

from kgen.compare.study import KeyValueLog, MetricLog
from kgen.recipes.jobs import Job


def _parse_seconds(value: float | None) -> float | None:
    return None if value is None else float(value)


class TimingLog:
    """Generation times in seconds, keyed by result file name."""

    def __init__(self, study_directory: Path, batch_size: int) -> None:
        self._seconds = KeyValueLog(study_directory / ".kgen-seconds", _parse_seconds)
        self._includes_load_time = MetricLog(study_directory / ".kgen-loading")
        self._batch_size = batch_size
        self._batch_seconds: dict[str, float] = {}
        self._model_settings: object = None
        self._variant: object = None
        self._is_loading_batch = True

    def get_timing(self, file_name: str) -> tuple[float | None, bool]:
        """Return a result's time in seconds, and whether that time includes model loading."""
        return self._seconds.get(file_name), bool(self._includes_load_time.get(file_name))

    def add_timing(self, file_name: str, seconds: float | None, job: Job, variant: object) -> None:
        """Record a result's time, averaged over its denoising batch.

        The first image of a batch reports the time of the entire batch. `seconds` is None for a
        resumed video, whose total time is unknown.
        """
        model_settings = [
            getattr(job, key, None) for key in ("task", "model", "vae", "lora", "refiner")
        ]
        model_settings += [control[:2] for control in getattr(job, "control", None) or ()]
        if (
            variant != self._variant
            or len(self._batch_seconds) == self._batch_size
            or job.produces_video
        ):
            self._batch_seconds = {}
            self._is_loading_batch = model_settings != self._model_settings
        self._model_settings = model_settings
        self._variant = variant
        if seconds is None:
            self._seconds.add(file_name, None)
            return
        self._batch_seconds[file_name] = seconds
        mean_seconds = round(sum(self._batch_seconds.values()) / len(self._batch_seconds), 3)
        for batched_name in self._batch_seconds:
            self._seconds.add(batched_name, mean_seconds)
        if self._is_loading_batch != self.get_timing(file_name)[1]:
            self._includes_load_time.add(file_name, self._is_loading_batch)
