"""The curation checks and their thresholds. Does not import torch."""

from collections.abc import Collection, Iterable, Mapping
from typing import Literal, NamedTuple

from kgen.core.types import resolve_choice
from kgen.errors import InputError


class CheckSpec(NamedTuple):
    bound: Literal["min", "max"]
    default_threshold: float
    strict_threshold: float
    valid_range: tuple[float, float]
    failure_reason: str


# The checks run in this order, cheapest first. The keys and reasons appear in `--json` output.
CHECKS = {
    "size": CheckSpec("min", 256, 512, valid_range=(0, 16_383), failure_reason="too small"),
    "duplicates": CheckSpec("max", 11, 13, valid_range=(0, 24), failure_reason="a copy"),
    "contrast": CheckSpec(
        "min", 65, 100, valid_range=(0, 255), failure_reason="dark, washed out or blank"
    ),
    "glare": CheckSpec("max", 0.35, 0.25, valid_range=(0, 1), failure_reason="overexposed"),
    "blocks": CheckSpec(
        "max", 1.5, 1.35, valid_range=(1, 100), failure_reason="blocky from compression"
    ),
    "blur": CheckSpec("max", 5, 3.5, valid_range=(0, 100), failure_reason="blurred"),
    "noise": CheckSpec("max", 8, 5, valid_range=(0, 255), failure_reason="noisy"),
    "watermark": CheckSpec("max", 0.5, 0.3, valid_range=(0, 1), failure_reason="has a watermark"),
    "aesthetic": CheckSpec("min", 1, 4, valid_range=(0, 10), failure_reason="looks poor"),
    "similarity": CheckSpec(
        "min", 0.05, 0.08, valid_range=(-1, 1), failure_reason="its caption does not fit"
    ),
}
CAPTIONING_STEP = "captions"  # not a check, but accepted by --skip and --only
STEPS = (*CHECKS, CAPTIONING_STEP)


def get_threshold_flag(name: str) -> str:
    return "--max-distance" if name == "duplicates" else f"--{CHECKS[name].bound}-{name}"


class CurationRules(NamedTuple):
    thresholds: dict[str, float]  # by name, for the enabled checks
    writes_captions: bool

    def is_any_enabled(self, *names: str) -> bool:
        return not self.thresholds.keys().isdisjoint(names)

    def find_failure(self, scores: Mapping[str, float]) -> tuple[str, str] | None:
        """Return the name and the reason of the first check that `scores` fails, or None."""
        for name, threshold in self.thresholds.items():
            check = CHECKS[name]
            score = scores.get(name, threshold)
            if not (score >= threshold if check.bound == "min" else score <= threshold):
                return (
                    name,
                    f"{check.failure_reason} ({score:g}; "
                    f"{get_threshold_flag(name)} is {threshold:g})",
                )
        return None


def _parse_step_names(raw_values: Iterable[str]) -> set[str]:
    return {
        resolve_choice(name, STEPS, "check") for names in raw_values for name in names.split(",")
    }


def build_rules(
    overrides: Mapping[str, float],
    strict: bool = False,
    only: Collection[str] = (),
    skip: Collection[str] = (),
) -> CurationRules:
    """Build the rules. `overrides` maps check names to the thresholds that flags set."""
    steps = (_parse_step_names(only) or set(STEPS)) - _parse_step_names(skip)
    for name, threshold in overrides.items():
        minimum, maximum = CHECKS[name].valid_range
        if not minimum <= threshold <= maximum:
            raise InputError(
                f"{get_threshold_flag(name)} should be from {minimum:g} to {maximum:g}, "
                f"not {threshold:g}"
            )
        if name not in steps:
            raise InputError(
                f"{get_threshold_flag(name)} is set, but {name} is not checked; leave one out"
            )
    thresholds = {
        name: overrides.get(name, check.strict_threshold if strict else check.default_threshold)
        for name, check in CHECKS.items()
        if name in steps
    }
    return CurationRules(thresholds, CAPTIONING_STEP in steps)
