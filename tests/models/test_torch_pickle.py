"""Tests for loading the pre-1.6 PyTorch pickle format with a restricted unpickler."""

import pickle
import random
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn

from kgen.errors import InputError
from kgen.models.checkpoints.torch_pickle import load_tensors

CHECKPOINT_PATH = Path("old.pt")


def save_legacy_format(value, path=CHECKPOINT_PATH):
    torch.save(value, path, _use_new_zipfile_serialization=False)


def test_every_dtype_and_view_round_trips():
    base = torch.arange(24.0).view(2, 3, 4)
    dtype_names = "float64 float16 bfloat16 int64 int32 int16 int8 uint8 bool"
    tensors = {name: base.to(getattr(torch, name)) for name in dtype_names.split()}
    tensors |= {"tied": base, "view": base.mT[1, 1:], "none": base[:0].clone(), "one": base.sum()}
    tensors |= {"parameter": nn.Parameter(base * 2)} | nn.BatchNorm1d(2).state_dict()
    save_legacy_format({"epoch": 3, "model": OrderedDict(tensors)})
    loaded = load_tensors(CHECKPOINT_PATH)
    assert loaded["epoch"] == 3
    torch.testing.assert_close(loaded["model"], tensors, rtol=0, atol=0)
    assert loaded["model"]["view"].data_ptr() == loaded["model"]["tied"].mT[1, 1:].data_ptr()


class PickledCall:
    """An object that calls `function(*arguments)` when it is unpickled."""

    def __init__(self, function, *arguments):
        self.reduce_value = function, arguments

    def __reduce__(self):
        return self.reduce_value


TOUCH_PAYLOAD = PickledCall(Path.touch, Path("sprung"))


@pytest.mark.parametrize(
    "value",
    [
        TOUCH_PAYLOAD,
        PickledCall(exec, "open('sprung', 'w')"),
        PickledCall(torch.storage._load_from_bytes, pickle.dumps(TOUCH_PAYLOAD)),
        PickledCall(torch.save, 1, "sprung"),
        nn.Linear(1, 1),
    ],
)
@pytest.mark.parametrize(
    "dump",
    [save_legacy_format, torch.save, lambda value, path: path.write_bytes(pickle.dumps(value))],
)
def test_a_global_outside_the_allowlist_is_rejected(value, dump):
    dump({"weight": torch.ones(2), "more": value}, CHECKPOINT_PATH)
    with pytest.raises(InputError, match="unsafe"):
        load_tensors(CHECKPOINT_PATH)
    assert not Path("sprung").exists()


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_a_tensor_that_exceeds_its_storage_is_rejected():
    storage = torch.ones(4).storage()
    save_legacy_format(
        {"a": PickledCall(torch._utils._rebuild_tensor_v2, storage, 2, (4,), (1,), False, {})}
    )
    with pytest.raises(InputError, match="damaged"):
        load_tensors(CHECKPOINT_PATH)


def test_a_file_truncated_at_any_offset_is_rejected():
    save_legacy_format(nn.Linear(8, 8).state_dict())
    content = CHECKPOINT_PATH.read_bytes()
    for length in (0, len(content) - 1, *random.Random(0).sample(range(len(content)), 100)):
        CHECKPOINT_PATH.write_bytes(content[:length])
        with pytest.raises(InputError, match="damaged"):
            load_tensors(CHECKPOINT_PATH)
