import random

import numpy as np
import pytest
from scipy import optimize, stats

from benchmarks.quality.studies import has_any_winner, simulate_study
from kgen.compare.rankings import tally_votes
from kgen.compare.statistics import (
    ALPHA,
    CATEGORY_ALPHA,
    MIN_PROMPT_COUNT,
    VoteCount,
    apply_holm_correction,
    estimate_win_rate,
    fit_bradley_terry,
)
from kgen.compare.study import Case
from kgen.compare.votes import DecodedVote

WIN, LOSS = VoteCount(wins=1), VoteCount(losses=1)


@pytest.mark.parametrize(("wins", "prompts"), [(0, 5), (5, 5), (7, 10), (39, 60), (140, 400)])
def test_single_votes_get_the_exact_interval(wins, prompts):
    exact = stats.binomtest(wins, prompts)
    actual = estimate_win_rate([WIN] * wins + [LOSS] * (prompts - wins))
    assert actual[1:3] == pytest.approx(exact.proportion_ci(1 - ALPHA), abs=0.006)
    assert actual.p_value == pytest.approx(exact.pvalue, abs=0.006)


def test_many_votes_on_few_prompts_are_not_significant():
    assert estimate_win_rate([VoteCount(wins=500)] * (MIN_PROMPT_COUNT - 1)).p_value > ALPHA
    assert estimate_win_rate([WIN] * MIN_PROMPT_COUNT).p_value < ALPHA
    assert estimate_win_rate([VoteCount(wins=500), *[WIN, LOSS] * 50]).p_value > ALPHA


@pytest.mark.parametrize(
    "study",
    [
        {"prompt_count": 12, "voter_count": 5, "category_count": 2},
        {"prompt_count": 12, "voter_count": 1, "variant_count": 3, "tie_probability": 0.2},
    ],
)
def test_false_positive_rate_is_at_most_7_percent(study):
    assert sum(has_any_winner(simulate_study(seed, **study)) for seed in range(100)) <= 7


def test_exact_type_1_error_and_power_with_one_voter():
    is_significant = [
        estimate_win_rate([WIN] * wins + [LOSS] * (60 - wins)).p_value < ALPHA for wins in range(61)
    ]
    type_1_error = stats.binom(60, 0.5).pmf(np.flatnonzero(is_significant)).sum()
    assert 2 * (type_1_error + CATEGORY_ALPHA) < 0.07  # for both questions
    assert (
        stats.binom(60, 0.7).pmf([wins for wins in range(31, 61) if is_significant[wins]]).sum()
        > 0.8
    )


def test_a_70_percent_win_rate_is_detected():
    winners = [
        question.overall.winner
        for seed in range(200)
        for question in simulate_study(seed, 60, 1, 0.7).questions
    ]
    assert winners.count("A") >= 0.8 * len(winners)


def test_holm_stops_at_the_first_nonsignificant_p_value():
    assert apply_holm_correction({"a": 0.0015, "b": 0.0024, "c": 0.5}) == {"a", "b"}
    assert apply_holm_correction({"a": 0.0017, "b": 0.0018, "c": 0.0019}) == set()


@pytest.mark.parametrize("seed", range(5))
def test_ratings_maximize_the_likelihood(seed):
    rng = random.Random(seed)
    counts = {
        (a, b): VoteCount(*rng.choices([0, 0, 1, 40], k=2), 1) for a in range(4) for b in range(a)
    }

    def compute_negative_log_likelihood(strengths):
        log_loss = lambda logit: np.logaddexp(0, -logit)  # noqa: E731
        return (log_loss(strengths) + log_loss(-strengths)).sum() / 2 + sum(
            count.points * log_loss(strengths[a] - strengths[b])
            + count.swap_sides().points * log_loss(strengths[b] - strengths[a])
            for (a, b), count in counts.items()
        )

    expected = 1 / (1 + np.exp(-optimize.minimize(compute_negative_log_likelihood, np.zeros(4)).x))
    assert list(fit_bradley_terry(counts).values()) == pytest.approx(expected, abs=1e-3)


def test_categories_use_a_stricter_significance_level():
    cases = [
        Case(prompt="", category="XY"[index < 8], prompt_id=index, seed=0, cells=[])
        for index in range(20)
    ]
    votes = [DecodedVote("", "prompt", case, (0, 1), int(case.prompt_id < 8)) for case in cases]
    question = tally_votes(votes, list("AB")).questions[0]
    assert [result.winner for result in (question.overall, *question.categories)] == [
        None,
        "A",
        None,
    ]


def get_overall_result(results, labels):
    cases = [
        Case(prompt="", category=None, prompt_id=index, seed=0, cells=[]) for index in range(20)
    ]
    votes = [
        DecodedVote("", "prompt", case, *result) for case in cases for result in results.items()
    ]
    return tally_votes(votes, labels).questions[0].overall


def test_a_winner_has_beaten_every_other_variant():
    unanimous_winners = {(0, 1): 1, (0, 2): 2, (1, 2): 1}
    assert get_overall_result(unanimous_winners, list("ABC")).winner == "B"
    assert [
        score.variant for score in get_overall_result(unanimous_winners, list("ABC")).ranking
    ] == list("BCA")
    assert get_overall_result(unanimous_winners, list("ABCD")).winner is None
    assert get_overall_result(unanimous_winners | {(1, 2): None}, list("ABC")).winner is None
    assert (
        "No winner yet"
        in get_overall_result({(0, 1): 0, (1, 2): 1, (0, 2): 2}, list("ABC")).verdict
    )
