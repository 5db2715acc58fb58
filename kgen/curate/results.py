"""The per-image curation result: scores, caption and rejection reason."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kgen.core.types import Size
from kgen.errors import InputError
from kgen.media.datasets.dataset import Example

UNREADABLE = "unreadable"
_KEEP_REASONS = {
    "written": "passed; its caption was written by a model",
    "copy": "passed; its caption is taken from a copy",
    None: "passed; it has no caption",
}


@dataclass(slots=True, eq=False)
class CurationResult:
    """One image's result, updated by each check. The image is kept unless a check fails."""

    example: Example
    caption: str | None
    caption_source: str | None  # a `CaptionSource`, "copy" or "written"
    digest: str = ""
    size: Size = Size(0, 0)  # noqa: RUF009
    file_size: int = 0  # in bytes
    scores: dict[str, float] = field(default_factory=dict)
    failed_check: str | None = None  # a key of `CHECKS`, or UNREADABLE
    failure_reason: str = ""
    original: "CurationResult | None" = None  # for a duplicate, the kept image

    @property
    def path(self) -> Path:
        return self.example.path

    @property
    def is_kept(self) -> bool:
        return self.failed_check is None

    @property
    def reason(self) -> str:
        return self.failure_reason or _KEEP_REASONS.get(self.caption_source, "passed")

    def mark_unreadable(self, error: InputError) -> None:
        """Reject the image. The reason omits its path, because the report may be shared."""
        message = str(error).replace(os.fspath(self.path), "it")
        self.failed_check = UNREADABLE
        self.failure_reason = message

    def to_dict(self) -> dict[str, Any]:
        """Return the `--json` object for this image. Its keys are a public interface."""
        return {
            "verdict": "keep" if self.is_kept else "reject",
            "path": str(self.path),
            "check": self.failed_check,
            "reason": self.reason,
            "copy_of": str(self.original.path) if self.original else None,
            "size": str(self.size) if self.size.pixels else None,
            "scores": self.scores,
            "caption": self.caption,
            "caption_source": self.caption_source,
            "repeats": self.example.repeats,
        }
