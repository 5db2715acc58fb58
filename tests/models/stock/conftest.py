from functools import cache

import pytest

from benchmarks.checkpoints.random_stock_models import write_stock_model


@pytest.fixture(scope="session")
def stock_model_factory(tmp_path_factory):
    """Return a cached function from a pipeline's name to a tiny checkpoint's directory."""
    return cache(lambda name: write_stock_model(tmp_path_factory.mktemp(name), name))
