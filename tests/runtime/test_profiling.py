"""Tests of `--profile`. Times come from a fake clock, which only the test's hooks advance."""

import threading
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from kgen.api import make
from kgen.core import stage_timer
from kgen.core.stage_timer import STAGES, activate_timer, measure_iteration, measure_stage
from kgen.runtime.profiling import synchronize_stages
from tests.support import write_rows

JOB_FLAGS = "-m mini -s 1 --steps 2 --size 32x32 --json"


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0, perf_counter=lambda: clock.seconds)
    for module in ("kgen.core.stage_timer", "kgen.runtime.profiling"):
        monkeypatch.setattr(f"{module}.time", clock)
    return clock


@pytest.fixture
def network_calls(clock):
    """Advance the clock at each call of a network: by 1 s for the UNet, or else by `seconds`."""
    seconds = {"CLIPEncoder": 10, "DecoderTiny": 100, "DPTForDepthEstimation": 1000}

    def advance_clock(module, _inputs):
        is_conv = isinstance(module, torch.nn.Conv2d)
        is_unet_output = is_conv and module.out_channels == 4 and module.in_channels > 32
        clock.seconds += seconds.get(type(module).__name__, is_unet_output)

    with torch.nn.modules.module.register_module_forward_pre_hook(advance_clock):
        yield


def get_nonzero_timings(timings):
    return {stage: seconds for stage, seconds in timings.items() if seconds}


def test_nested_stages_are_not_counted_twice(clock):
    def generate_items():
        for index in range(2):
            clock.seconds += 100
            yield index

    with activate_timer() as timer:
        with measure_stage("denoising"):
            clock.seconds += 1
            with pytest.raises(KeyError), measure_stage("load"):
                clock.seconds += 10
                raise KeyError
            clock.seconds += 1
        for _ in measure_iteration("vae", generate_items()):
            clock.seconds += 1000
    assert get_nonzero_timings(timer.pop_seconds()) == {"denoising": 2, "load": 10, "vae": 200}
    assert not any(timer.pop_seconds().values()) and stage_timer.get_active_timer() is None


def test_background_thread_is_not_measured(clock):
    @measure_stage("load")
    def load_module():
        clock.seconds += 1

    with activate_timer() as timer, measure_stage("prompt_encoding"):
        (thread := threading.Thread(target=load_module)).start()
        thread.join()
    assert get_nonzero_timings(timer.pop_seconds()) == {"prompt_encoding": 1}


def test_device_is_synchronized_only_while_profiling(monkeypatch):
    def run_stage(device):
        synchronize_stages(torch.device(device))
        with measure_stage("vae"):
            pass

    monkeypatch.setattr(torch.accelerator, "synchronize", synchronize := Mock())
    run_stage("cuda:1")
    with activate_timer():
        run_stage("cpu")
    synchronize.assert_not_called()
    with activate_timer():
        run_stage("cuda:1")
    assert [call.args for call in synchronize.call_args_list] == [(torch.device("cuda:1"),)] * 2


@pytest.mark.parametrize("uses_worker", [False, True])
@pytest.mark.parametrize("command", ["txt2img lake --count 2", "batch rows.jsonl"])
def test_each_result_has_its_own_timings(kgen, request, network_calls, command, uses_worker):
    if uses_worker:
        request.getfixturevalue("in_process_worker")
    write_rows({"prompt": "lake", "count": 2})
    result = kgen(f"{command} {JOB_FLAGS} --exact --profile")
    first, second = (record["timings"] for record in result.records)
    assert list(first) == [*STAGES, "other", "total"]
    assert (first["prompt_encoding"], second["prompt_encoding"]) == (20, 0)
    assert [(timings["denoising"], timings["vae"]) for timings in (first, second)] == [(2, 100)] * 2
    assert first["total"] + second["total"] == 224
    assert f"{result.records[1]['path']}: denoising 2.000 s, vae 100.000 s" in result.err


def test_video_timings_include_depth(network_calls):
    job = {"model": "mini", "size": "32x32", "steps": 2, "fps": 2}
    (record,) = make(scenes=[{"prompt": "lake", "camera": "up", "seconds": 1}], profile=True, **job)
    timings = record["timings"]
    assert timings["depth"] >= 1000 and timings["depth"] % 1000 == timings["vae"] % 100 == 0
    assert timings["vae"] and timings["denoising"] and not timings["other"]


def test_profile_changes_no_output(kgen):
    plain, profiled = (kgen(f"txt2img lake {JOB_FLAGS} {flag}") for flag in ("", "--profile"))
    assert "timings" not in plain.records[0] and not plain.err
    assert len({Path(run.records[0]["path"]).read_bytes() for run in (plain, profiled)}) == 1
