"""Win rates with confidence intervals, and Bradley-Terry ratings.

Votes on one prompt are correlated, so the resampling unit is the prompt: each gets a random weight
(Rubin 1981, "The Bayesian bootstrap"). A plain bootstrap gives a zero-width interval for three
unanimous prompts. The lower bound therefore adds one lost pseudo-prompt, and the upper bound one
won pseudo-prompt (Gaffke 2005). With one vote per prompt, these are the exact Clopper-Pearson
bounds.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

# Significance levels per question: for the overall winner, and family-wise across categories. The
# false positive rate over both questions is at most 7%.
ALPHA = 0.03
CATEGORY_ALPHA = 0.005
# The smallest prompt count at which unanimous votes are significant.
MIN_PROMPT_COUNT = math.ceil(math.log2(2 / ALPHA))
BOOTSTRAP_SAMPLE_COUNT = 40_000


class VoteCount(NamedTuple):
    wins: int = 0
    ties: int = 0
    losses: int = 0

    @property
    def vote_count(self) -> int:
        return sum(self)

    @property
    def points(self) -> float:
        return self.wins + self.ties / 2

    def swap_sides(self) -> "VoteCount":
        return VoteCount(self.losses, self.ties, self.wins)


def sum_counts(counts: Iterable[VoteCount]) -> VoteCount:
    return VoteCount(*map(sum, zip(*counts, strict=True)))


class WinRateEstimate(NamedTuple):
    win_rate: float  # The fraction of votes won; a tie counts as 0.5.
    lower_bound: float
    upper_bound: float
    p_value: float  # Two-sided, for the null hypothesis that the win rate is 0.5.


@lru_cache(maxsize=4096)
def _bootstrap_interval(
    prompt_groups: tuple[tuple[tuple[float, int], int], ...],
) -> tuple[float, float, float]:
    """Return the lower bound, upper bound and p-value from a Bayesian bootstrap.

    `prompt_groups` contains ((points, votes), prompt count) items. Each group needs only one
    sample, because a sum of exponential weights has a gamma distribution.
    """
    generator = np.random.default_rng(0)
    points, votes = np.zeros((2, BOOTSTRAP_SAMPLE_COUNT))
    for (prompt_points, prompt_votes), prompt_count in prompt_groups:
        weights = generator.standard_gamma(prompt_count, BOOTSTRAP_SAMPLE_COUNT)
        points += prompt_points * weights
        votes += prompt_votes * weights
    pseudo_votes = max(
        prompt_votes for (_, prompt_votes), _ in prompt_groups
    ) * generator.standard_exponential(BOOTSTRAP_SAMPLE_COUNT)
    lower_samples, upper_samples = (
        points / (votes + pseudo_votes),
        (points + pseudo_votes) / (votes + pseudo_votes),
    )
    lower_bound, upper_bound = (
        np.quantile(lower_samples, ALPHA / 2),
        np.quantile(upper_samples, 1 - ALPHA / 2),
    )
    return (
        float(lower_bound),
        float(upper_bound),
        2 * float(min(np.mean(lower_samples <= 0.5), np.mean(upper_samples >= 0.5))),
    )


def estimate_win_rate(prompt_counts: Sequence[VoteCount]) -> WinRateEstimate:
    """Estimate the win rate from per-prompt counts. The interval excludes 0.5 if p < ALPHA."""
    prompt_groups = Counter((count.points, count.vote_count) for count in prompt_counts)
    total_count = sum_counts(prompt_counts)
    return WinRateEstimate(
        total_count.points / total_count.vote_count,
        *_bootstrap_interval(tuple(sorted(prompt_groups.items()))),
    )


def apply_holm_correction[K](p_values: Mapping[K, float]) -> set[K]:
    """Return the keys that are significant at family-wise level CATEGORY_ALPHA (Holm 1979)."""
    significant_keys: set[K] = set()
    for key in sorted(p_values, key=p_values.__getitem__):
        if p_values[key] * (len(p_values) - len(significant_keys)) >= CATEGORY_ALPHA:
            break
        significant_keys.add(key)
    return significant_keys


def fit_bradley_terry(counts: Mapping[tuple[int, int], VoteCount]) -> dict[int, float]:
    """Return each variant's probability of beating an average variant.

    `counts` maps a pair of variant indices to the counts of its first variant. As a prior, each
    variant gets one tie with the average variant, so unanimous votes give finite strengths.
    """
    variants, indices = np.unique(list(counts), return_inverse=True)
    first, second = indices.reshape(-1, 2).T
    points, votes = np.array([(count.points, count.vote_count) for count in counts.values()]).T
    # A fixed bound on the Hessian guarantees that every step increases the likelihood (Böhning and
    # Lindsay 1988).
    hessian_bound = np.zeros((len(variants),) * 2)
    hessian_bound[first, second] = hessian_bound[second, first] = -votes
    inverse = 4 * np.linalg.inv(hessian_bound + np.diag(1 - hessian_bound.sum(1)))
    strengths = np.zeros(len(variants))
    for _ in range(10_000):
        residuals = points - votes * _sigmoid(strengths[first] - strengths[second])
        gradient = 0.5 - _sigmoid(strengths)
        np.add.at(gradient, first, residuals)
        np.subtract.at(gradient, second, residuals)
        step = inverse @ gradient
        strengths += step
        if np.abs(step).max() < 1e-7:
            break
    return dict(zip(variants.tolist(), _sigmoid(strengths).tolist(), strict=True))


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits))
