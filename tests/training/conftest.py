from functools import partial

import pytest
import torch


@pytest.fixture
def without_orthogonalization(monkeypatch):
    """Skip Muon's Newton-Schulz steps, which run in bf16 and are emulated on some CPUs."""
    monkeypatch.setattr(torch.optim, "Muon", partial(torch.optim.Muon, ns_steps=0))
