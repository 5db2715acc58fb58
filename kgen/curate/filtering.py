"""Runs the checks in order, so the scoring models process only images that passed earlier ones."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from kgen.curate.checks import CHECKS, CurationRules
from kgen.curate.duplicates import find_duplicates
from kgen.curate.feature_extraction import FeatureExtractor
from kgen.curate.provenance import is_lossless
from kgen.curate.quality_metrics import QUALITY_METRICS
from kgen.curate.results import CurationResult
from kgen.curate.scoring_models import ScoringModels
from kgen.errors import InputError
from kgen.media.datasets.dataset import format_count
from kgen.recipes.prompts.language import map_non_latin_spans, replace_emoji_with_names
from kgen.tasks.events import Note, Progress

MIN_MAJORITY_COUNT = 3


def _filter_kept(results: Iterable[CurationResult]) -> list[CurationResult]:
    return [result for result in results if result.is_kept]


def _is_majority(count: int, results: Sequence[CurationResult]) -> bool:
    return count >= MIN_MAJORITY_COUNT and 2 * count > len(results)


def _get_sort_key(result: CurationResult) -> tuple[int, int, int]:
    """Sort by most pixels, then largest file, then shortest name: `a` before `a copy`."""
    return -result.size.pixels, -result.file_size, len(result.example.name)


def _is_lossless(result: CurationResult) -> bool:
    with suppress(InputError):
        return is_lossless(result.path)
    return False


class ImageFilter:
    def __init__(
        self, rules: CurationRules, extractor: FeatureExtractor, scoring_models: ScoringModels
    ) -> None:
        self._rules = rules
        self._extractor = extractor
        self._scoring_models = scoring_models
        self._on_event = extractor.on_event
        self._descriptions: dict[str, str] = {}

    def filter_images(self, results: Sequence[CurationResult]) -> None:
        self._extractor.read_digests_and_sizes(results)
        self._apply_scores((result, {"size": min(result.size)}) for result in _filter_kept(results))
        if self._rules.is_any_enabled("similarity"):
            self._find_descriptions(results)
        # Check the best candidate of each duplicate group, and the next only if it is rejected.
        groups = self._group_duplicates(_filter_kept(results))
        pending_groups = groups
        candidate_index = 0
        while pending_groups:
            self._run_checks([group[candidate_index] for group in pending_groups])
            pending_groups = [
                group
                for group in pending_groups
                if not group[candidate_index].is_kept and group[candidate_index + 1 :]
            ]
            candidate_index += 1
        for best_result, *duplicates in filter(None, map(_filter_kept, groups)):
            for duplicate in duplicates:
                duplicate.failed_check = "duplicates"
                duplicate.failure_reason = f"a copy of {best_result.example.name}"
                duplicate.original = best_result
        self._fill_missing_captions(results)
        self._warn_about_majority_rejection(results)

    def _apply_scores(
        self, scored_results: Iterable[tuple[CurationResult, dict[str, float]]]
    ) -> None:
        for result, scores in scored_results:
            for name in filter(self._rules.is_any_enabled, scores):
                result.scores[name] = round(scores[name], 3 if name == "similarity" else 2)
            result.failed_check, result.failure_reason = self._rules.find_failure(
                result.scores
            ) or (None, "")

    def _group_duplicates(self, results: list[CurationResult]) -> list[list[CurationResult]]:
        """Return groups of duplicate images, each sorted best first."""
        if not self._rules.is_any_enabled("duplicates"):
            return [[result] for result in results]
        ranked_results = sorted(results, key=_get_sort_key)
        groups = defaultdict(list)
        original_indices = find_duplicates(
            len(ranked_results),
            lambda index: self._extractor.get_gray_thumbnail(ranked_results[index]),
            int(self._rules.thresholds["duplicates"]),
        )
        for index, original_index in enumerate(original_indices):
            groups[original_index].append(ranked_results[index])
            self._on_event(
                Progress("Finding duplicates", index, len(ranked_results), unit="images")
            )
        return [self._sort_group(group) for group in groups.values()]

    def _sort_group(self, group: list[CurationResult]) -> list[CurationResult]:
        """Order duplicates by pixel count and losslessness, then move the original to the front."""
        if len({result.digest for result in group}) == 1:
            return group
        group = sorted(group, key=lambda result: (-result.size.pixels, not _is_lossless(result)))
        best_result, *other_results = group
        for other_result in other_results:
            if other_result.digest != best_result.digest and self._extractor.is_derived(
                best_result, other_result
            ):
                best_result = other_result
        return [best_result, *(result for result in group if result is not best_result)]

    def _find_descriptions(self, results: Sequence[CurationResult]) -> None:
        """Collect the captions that SigLIP can score. One that most images share is a label."""
        caption_counts = Counter(
            result.caption
            for result in results
            if result.caption and result.caption_source != "folder"
        )
        unchecked_counts = Counter[str]()
        for caption, count in caption_counts.items():
            text = replace_emoji_with_names(
                re.sub(r"\[(trigger|name)]", "", caption.replace("\n", " "))
            ).strip(" ,")
            if _is_majority(count, results) or not text:
                unchecked_counts["a caption that is a label, not a description"] += count
            elif map_non_latin_spans(text, lambda _: "") != text:
                unchecked_counts["SigLIP reads only English"] += count
            else:
                self._descriptions[caption] = text
        for reason, count in unchecked_counts.items():
            self._on_event(Note(f"{format_count(count, 'caption')} not checked: {reason}"))

    def _run_checks(self, results: list[CurationResult]) -> None:
        if self._rules.is_any_enabled(*QUALITY_METRICS):
            self._apply_scores(self._extractor.get_quality_metrics(_filter_kept(results)))
        if self._rules.is_any_enabled("watermark", "aesthetic"):
            self._apply_scores(self._scoring_models.score_images(_filter_kept(results)))
        descriptions = {
            result: self._descriptions[result.caption]
            for result in _filter_kept(results)
            if result.caption in self._descriptions and result.caption_source != "folder"
        }
        self._apply_scores(
            (result, {"similarity": similarity})
            for result, similarity in self._scoring_models.score_captions(descriptions)
        )

    def _fill_missing_captions(self, results: Sequence[CurationResult]) -> None:
        """Give each uncaptioned image a duplicate's caption if it matches, or else generate one."""
        for duplicate in results:
            best_result = duplicate.original
            if not (best_result and duplicate.caption) or best_result.caption:
                continue
            text = self._descriptions.get(duplicate.caption)
            similarities = self._scoring_models.score_captions({best_result: text} if text else {})
            if not any(
                self._rules.find_failure({"similarity": similarity})
                for _, similarity in similarities
            ):
                best_result.caption, best_result.caption_source = duplicate.caption, "copy"
        if self._rules.writes_captions:
            uncaptioned_results = [result for result in _filter_kept(results) if not result.caption]
            for result, caption in self._scoring_models.caption_images(uncaptioned_results):
                if caption:
                    result.caption, result.caption_source = caption, "written"

    def _warn_about_majority_rejection(self, results: Sequence[CurationResult]) -> None:
        """Warn if one check rejects most images: grain or haze may be the intended style."""
        for name, count in Counter(result.failed_check for result in results).items():
            if name in CHECKS and name != "duplicates" and _is_majority(count, results):
                self._on_event(
                    Note(f"most images fail on {name}; if that is intended, add --skip {name}")
                )
