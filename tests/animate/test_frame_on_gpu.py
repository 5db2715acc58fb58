"""An animation on a simulated GPU, whose graphs replay exactly the calls that they recorded."""

import json
from pathlib import Path

import pytest

from benchmarks.simulated_gpu import simulate_gpu
from kgen.acceleration import cuda_graphs
from tests.video_helpers import (
    create_pan_frames,
    get_mean_difference,
    read_frame_directory,
    write_frame_directory,
)

FLAGS = "-m mini --steps 4 --size 32x32 -s 1 --precision fp32"


@pytest.mark.usefixtures("without_cache")
def test_captured_stages_give_the_cpus_frames(kgen, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MIN_EAGER_CALLS", 1)
    scene = {"prompt": "hills", "seconds": 1, "camera": {"z": "t", "x": "0.3 * t", "roll": 9}}
    Path("a.yaml").write_text(json.dumps({"fps": 9, "cadence": 2, "scenes": [scene]}))
    kgen(f"animate a.yaml {FLAGS} -o cpu/")
    with simulate_gpu() as gpu:
        result = kgen(f"animate a.yaml {FLAGS} -o gpu/ --device cuda")
    assert gpu.replay_count > 30 and "graph" not in result.err
    assert get_mean_difference(read_frame_directory("gpu"), read_frame_directory("cpu")) < 0.1


def test_vid2vid_gives_the_cpus_frames(kgen):
    write_frame_directory(create_pan_frames(3, size=(32, 32)))
    kgen(f"vid2vid frames hills {FLAGS} -o cpu/")
    with simulate_gpu():
        kgen(f"vid2vid frames hills {FLAGS} -o gpu/ --device cuda")
    assert get_mean_difference(read_frame_directory("gpu"), read_frame_directory("cpu")) < 0.1
