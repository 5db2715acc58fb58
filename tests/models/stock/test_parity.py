"""Each task gives the stock pipeline's result, and a wrong setting would be noticed."""

import pytest

from benchmarks.quality.stock_parity import CASES, measure_differences


@pytest.mark.parametrize("case", CASES, ids=str)
def test_task_matches_the_stock_pipeline(case, stock_model_factory):
    difference, *wrong_differences = measure_differences(case, stock_model_factory(case.checkpoint))
    assert difference <= 1
    assert len(wrong_differences) == (2 if case.guidance else 0)
    assert all(wrong_difference > 1 for wrong_difference in wrong_differences)
