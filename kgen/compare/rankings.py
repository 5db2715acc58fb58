"""Aggregation of votes into win rates and rankings, per question, overall and by category."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kgen.compare.statistics import (
    ALPHA,
    MIN_PROMPT_COUNT,
    VoteCount,
    apply_holm_correction,
    estimate_win_rate,
    fit_bradley_terry,
    sum_counts,
)
from kgen.compare.votes import QUESTIONS, DecodedVote


@dataclass(frozen=True)
class VariantScore:
    variant: str
    opponent: str | None  # None means all other variants combined.
    wins: int
    ties: int
    losses: int
    win_rate: float
    interval: tuple[float, float]
    # The Bradley-Terry probability of beating an average variant.
    rating: float | None = None


@dataclass(frozen=True)
class CategoryResult:
    category: str | None  # None means all prompts.
    prompt_count: int
    vote_count: int
    winner: str | None
    verdict: str
    pairs: list[VariantScore]
    # Sorted by descending rating; empty with fewer than three variants.
    ranking: list[VariantScore]

    def get_unvoted_variants(self, variants: Iterable[str]) -> list[str]:
        """Return those of `variants` that have no vote here, and so are in no pair or ranking."""
        voted_variants = {
            variant for pair in self.pairs for variant in (pair.variant, pair.opponent)
        }
        return [variant for variant in variants if variant not in voted_variants]


@dataclass(frozen=True)
class QuestionResult:
    question_id: str
    text: str
    overall: CategoryResult
    categories: list[CategoryResult]


@dataclass(frozen=True)
class Tally:
    voter_count: int
    vote_count: int
    confidence: float  # The confidence level of every interval.
    questions: list[QuestionResult]
    variants: list[str]  # All variant labels, including those without votes.


def _compute_score(
    variant: str, opponent: str | None, prompt_counts: Sequence[VoteCount]
) -> VariantScore:
    win_rate, low, high = (round(value, 4) for value in estimate_win_rate(prompt_counts)[:3])
    return VariantScore(variant, opponent, *sum_counts(prompt_counts), win_rate, (low, high))


class _PairwiseComparison:
    """Pairwise statistics of the votes on one question, for one category or for all prompts."""

    def __init__(self, votes: Sequence[DecodedVote], labels: list[str]) -> None:
        self._votes = votes
        self._labels = labels
        # Maps a variant pair, then a prompt ID, to the counts of the pair's first variant.
        self._counts: dict[tuple[int, int], dict[int, VoteCount]] = defaultdict(dict)
        for _, _, case, pair, winner in sorted(votes, key=lambda decoded_vote: decoded_vote.pair):
            counts = self._counts[pair]
            vote_count = VoteCount(
                wins=winner == pair[0], ties=winner is None, losses=winner == pair[1]
            )
            counts[case.prompt_id] = sum_counts(
                [counts.get(case.prompt_id, VoteCount()), vote_count]
            )
        p_values_by_leader = defaultdict(list)
        for pair, counts in self._counts.items():
            win_rate_estimate = estimate_win_rate(list(counts.values()))
            if win_rate_estimate.win_rate != 0.5:
                pair_leader = pair[0] if win_rate_estimate.win_rate > 0.5 else pair[1]
                p_values_by_leader[pair_leader].append(win_rate_estimate.p_value)
        # A winner must beat every other variant, so its p-value is the maximum over its pairs.
        leaders = (
            variant
            for variant in p_values_by_leader
            if len(p_values_by_leader[variant]) == len(labels) - 1
        )
        self._leader_index = next(leaders, None)
        self.p_value = (
            1 if self._leader_index is None else max(p_values_by_leader[self._leader_index])
        )

    def _rank_variants(self) -> list[VariantScore]:
        if len(self._labels) < 3 or not self._counts:
            return []
        ratings = fit_bradley_terry(
            {
                pair: sum_counts(counts_by_prompt.values())
                for pair, counts_by_prompt in self._counts.items()
            }
        )
        counts_by_variant: dict[int, dict[int, list[VoteCount]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for (first, second), counts in self._counts.items():
            for prompt_id, count in counts.items():
                counts_by_variant[first][prompt_id].append(count)
                counts_by_variant[second][prompt_id].append(count.swap_sides())
        return [
            replace(
                _compute_score(
                    self._labels[variant],
                    None,
                    list(map(sum_counts, counts_by_variant[variant].values())),
                ),
                rating=round(ratings[variant], 4),
            )
            for variant in sorted(ratings, key=lambda variant: -round(ratings[variant], 6))
        ]

    def build_result(self, category: str | None, is_significant: bool) -> CategoryResult:
        prompt_count = len({decoded_vote.case.prompt_id for decoded_vote in self._votes})
        leader = None if self._leader_index is None else self._labels[self._leader_index]
        if is_significant:
            verdict = f"The winner is {leader}."
        elif not self._votes:
            verdict = "No winner yet: there are no votes."
        elif prompt_count < MIN_PROMPT_COUNT:
            verdict = f"No winner yet: fewer than {MIN_PROMPT_COUNT} prompts cannot show one."
        elif leader:
            verdict = f"No winner yet: {leader} leads, but that may be chance."
        else:
            verdict = "No winner yet: no variant is ahead of all the others."
        pairs = [
            _compute_score(self._labels[first], self._labels[second], list(counts.values()))
            for (first, second), counts in self._counts.items()
        ]
        winner = leader if is_significant else None
        return CategoryResult(
            category=category,
            prompt_count=prompt_count,
            vote_count=len(self._votes),
            winner=winner,
            verdict=verdict,
            pairs=pairs,
            ranking=self._rank_variants(),
        )


def _tally_question(
    question_id: str, votes: list[DecodedVote], labels: list[str]
) -> QuestionResult:
    votes_by_category = defaultdict(list)
    for decoded_vote in votes:
        if decoded_vote.case.category:
            votes_by_category[decoded_vote.case.category].append(decoded_vote)
    overall = _PairwiseComparison(votes, labels)
    comparisons = {
        category: _PairwiseComparison(votes_by_category[category], labels)
        for category in sorted(votes_by_category)
    }
    significant_categories = apply_holm_correction(
        {key: comparison.p_value for key, comparison in comparisons.items()}
    )
    return QuestionResult(
        question_id=question_id,
        text=QUESTIONS[question_id],
        overall=overall.build_result(None, overall.p_value < ALPHA),
        categories=[
            comparison.build_result(key, key in significant_categories)
            for key, comparison in comparisons.items()
        ],
    )


def tally_votes(votes: Iterable[DecodedVote], labels: list[str]) -> Tally:
    all_votes = list(votes)
    questions = [
        _tally_question(
            question_id, [vote for vote in all_votes if vote.question == question_id], labels
        )
        for question_id in QUESTIONS
    ]
    return Tally(
        voter_count=len({decoded_vote.voter for decoded_vote in all_votes}),
        vote_count=len(all_votes),
        confidence=1 - ALPHA,
        questions=questions,
        variants=labels,
    )


def _serialize_score(score: VariantScore) -> dict[str, Any]:
    return {
        "variant": score.variant,
        "against": score.opponent,
        "wins": score.wins,
        "ties": score.ties,
        "losses": score.losses,
        "share": score.win_rate,
        "interval": list(score.interval),
        "rating": score.rating,
    }


def _serialize_category(result: CategoryResult) -> dict[str, Any]:
    return {
        "category": result.category,
        "prompts": result.prompt_count,
        "votes": result.vote_count,
        "winner": result.winner,
        "verdict": result.verdict,
        "pairs": [_serialize_score(score) for score in result.pairs],
        "ranking": [_serialize_score(score) for score in result.ranking],
    }


def _serialize_question(question: QuestionResult) -> dict[str, Any]:
    return {
        "question": question.question_id,
        "text": question.text,
        "overall": _serialize_category(question.overall),
        "categories": [_serialize_category(result) for result in question.categories],
    }


def serialize_tally(tally: Tally) -> dict[str, Any]:
    """Return the object that `kgen tally --json` prints. Its keys are a public format."""
    return {
        "voters": tally.voter_count,
        "votes": tally.vote_count,
        "confidence": tally.confidence,
        "questions": [_serialize_question(question) for question in tally.questions],
        "variants": tally.variants,
    }
