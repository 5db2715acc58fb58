import pytest

from kgen.runtime.executor import Executor
from tests.batch.support import FakeExecutor


@pytest.fixture
def fake_executor(monkeypatch):
    executor = FakeExecutor()
    monkeypatch.setattr(Executor, "run_plan", executor.run)
    return executor
