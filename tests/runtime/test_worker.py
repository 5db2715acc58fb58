"""Tests of the `--keep-warm` worker, with real processes and a temporary Unix socket."""

import os
import shutil
import signal
import subprocess
import sys
import time
from multiprocessing import Pipe
from pathlib import Path

import psutil
import pytest
from PIL import Image

from kgen.models.devices import select_device
from kgen.recipes.merge import load_animation_job
from kgen.recipes.runtime import RuntimeConfig
from kgen.recipes.yaml_loader import YamlDocument
from kgen.runtime import serialization
from kgen.runtime.downloads import download_requirements
from kgen.runtime.worker import client
from kgen.tasks.animate import TASK
from kgen.tasks.base import PlanOptions
from tests.support import KGEN_COMMAND, modify_weights, run_kgen_process

JOB_ARGUMENTS = ["txt2img", "a lake", "-m", "mini", "-s", "1", "--steps", "2", "--size", "32x32"]
# This would run for several times `wait_until`'s timeout.
LONG_JOB_ARGUMENTS = [*JOB_ARGUMENTS, "--count", "2000", "--steps", "40", "-q"]


def get_worker_statuses():
    return list(client.broadcast_command("status"))


def wait_until(condition):
    for _ in range(1200):
        if condition():
            return True
        time.sleep(0.05)
    return False


def test_worker_lifecycle(kgen):
    cold_output = Path(kgen("", *JOB_ARGUMENTS).out.strip()).read_bytes()
    assert get_worker_statuses() == []

    # `communicate` would time out if the worker inherited a client's output pipe.
    clients = [
        subprocess.Popen(
            [*KGEN_COMMAND, *JOB_ARGUMENTS, "--keep-warm", "10m", *device],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        for device in [[], ["--device", str(select_device("auto"))]] * 4
    ]
    paths = {
        client_process.communicate(timeout=200)[0].decode().strip() for client_process in clients
    }
    assert len(paths) == 8 and all(Path(path).read_bytes() == cold_output for path in paths)
    (worker_status,) = get_worker_statuses()

    script = (
        f"import sys; from kgen.cli.main import run_command; print(run_command({JOB_ARGUMENTS}), "
        "'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).endswith(b"0 False\n")
    assert f"worker {worker_status['pid']} " in kgen("worker status").out

    with subprocess.Popen(
        [*KGEN_COMMAND, *LONG_JOB_ARGUMENTS], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as client_process:
        client_process.stdout.readline()
        os.kill(worker_status["pid"], signal.SIGKILL)
        assert (
            b"run the job again" in client_process.communicate()[1]
            and client_process.returncode == 1
        )
    # A new worker starts despite the killed worker's stale socket.
    assert run_kgen_process(*JOB_ARGUMENTS, "--keep-warm", "1s").returncode == 0
    assert wait_until(lambda: not list(client.get_socket_path("cpu").parent.glob("*-c*.sock")))
    assert "no worker" in kgen("worker stop").err


def test_suspended_worker_is_reported_and_stop_terminates_it(kgen):
    with subprocess.Popen(
        [*KGEN_COMMAND, *LONG_JOB_ARGUMENTS, "--keep-warm", "10m"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as client_process:
        try:
            client_process.stdout.readline()
            worker = psutil.Process(get_worker_statuses()[0]["pid"])
            worker.suspend()
            assert f"kill -CONT {worker.pid}" in client_process.stderr.readline().decode()
        finally:
            client_process.kill()
    assert "runs without it" in kgen("", *JOB_ARGUMENTS).err
    assert "is suspended" in kgen("worker status").out
    assert kgen("worker stop --json").records[0]["pid"] == worker.pid
    assert wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


def test_killed_client_cancels_its_job(in_process_worker):
    with subprocess.Popen(
        [*KGEN_COMMAND, *LONG_JOB_ARGUMENTS], stdout=subprocess.PIPE
    ) as client_process:
        client_process.stdout.readline()
        assert get_worker_statuses()[0]["jobs"] == 1
        client_process.kill()
    assert wait_until(lambda: get_worker_statuses()[0]["jobs"] == 0)


def test_client_blocked_on_stdout_does_not_block_other_jobs(in_process_worker):
    with subprocess.Popen(
        [*KGEN_COMMAND, *LONG_JOB_ARGUMENTS, "--size", "256x256", "--steps", "2", "-o", "-"],
        stdout=subprocess.PIPE,
    ) as client_process:
        client_process.stdout.read(1)
        assert run_kgen_process(*JOB_ARGUMENTS).returncode == 0
        client_process.stdout.close()
        assert client_process.wait() != 0


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (RuntimeError("CUDA out of memory"), "ran out of memory"),
        (RuntimeError("CUDA error: an illegal memory access"), "illegal memory access"),
    ],
)
def test_worker_recovers_after_failed_job(kgen, in_process_worker, monkeypatch, error, message):
    def raise_error(*_):
        raise error

    initial_output = kgen("", *JOB_ARGUMENTS).out.strip()
    with monkeypatch.context() as patched:
        patched.setattr("kgen.models.families.base.apply_cfg", raise_error)
        assert message in kgen("", *JOB_ARGUMENTS, code=1).err
    assert wait_until(lambda: sum(status["bytes"] for status in get_worker_statuses()) == 0)
    assert (
        Path(kgen("", *JOB_ARGUMENTS).out.strip()).read_bytes() == Path(initial_output).read_bytes()
    )


def test_models_stay_loaded_until_their_files_change(
    kgen, in_process_worker, sdxl, loaded_components
):
    shutil.copytree(sdxl, "model")
    command = "txt2img -m model -s 1 --steps 2"
    initial_output = kgen(command, "a lake").image
    kgen(command, "hills")
    assert loaded_components == ["text_encoder", "text_encoder_2", "unet", "vae"]
    resident_bytes = get_worker_statuses()[0]["bytes"]
    modify_weights(
        next(Path("model/unet").glob("*.safetensors")),
        lambda weights: weights["conv_in.bias"].add_(1),
    )
    assert kgen(command, "a lake").image.tobytes() != initial_output.tobytes()
    assert loaded_components[4:] == ["unet"] and get_worker_statuses()[0]["bytes"] == resident_bytes
    kgen(command, "a lake", "--keep-warm", "0")
    assert loaded_components[5:] == ["unet", "vae"]


@pytest.mark.usefixtures("without_cache")
def test_worker_video_equals_in_process_video(kgen, in_process_worker, photo):
    Path("a.yaml").write_text("image: photo.png\nscenes: [{prompt: a, camera: sway, seconds: 0.2}]")
    command = "animate a.yaml -m mini -s 1 --steps 3 --size 64x32"
    cold_output, warm_output = (
        Path(kgen(command + extra_flags).out.strip()) for extra_flags in (" --keep-warm 0", "")
    )
    assert (
        cold_output.read_bytes() == warm_output.read_bytes() and get_worker_statuses()[0]["bytes"]
    )


@pytest.mark.parametrize("violation", ["open", "link", "owner"])
def test_insecure_socket_directory_is_rejected(kgen, in_process_worker, monkeypatch, violation):
    socket_directory = client.get_socket_path("cpu").parent
    with monkeypatch.context() as patched:
        if violation == "open":
            socket_directory.chmod(0o755)
        elif violation == "link":
            (link := socket_directory.with_name("link")).symlink_to(socket_directory)
            patched.setattr(client, "_get_socket_directory", lambda: link)
        else:
            patched.setattr(client, "_get_socket_directory", lambda: socket_directory)
            patched.setattr(os, "getuid", lambda: socket_directory.stat().st_uid + 1)
        try:
            kgen("", *JOB_ARGUMENTS)
            assert "only you can open" in kgen("", *JOB_ARGUMENTS, "--keep-warm", "1m", code=1).err
        finally:
            socket_directory.chmod(0o700)
    assert get_worker_statuses()[0]["bytes"] == 0


def test_socket_path_depends_on_version_interpreter_and_device(monkeypatch):
    addresses = {client.get_socket_path(device) for device in ("cpu", "cuda", "cuda:0", "cuda:1")}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    addresses.add(client.get_socket_path("cuda"))
    for target, value in (
        ("kgen.runtime.worker.client.__version__", "99"),
        ("sys.prefix", "/elsewhere"),
    ):
        monkeypatch.setattr(target, value)
        client._get_code_version.cache_clear()
        addresses.add(client.get_socket_path("cuda"))
    client._get_code_version.cache_clear()
    assert len(addresses) == 6


@pytest.mark.parametrize("setting", ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "taskset"])
def test_worker_with_different_thread_settings_is_not_reused(
    kgen, in_process_worker, monkeypatch, setting
):
    if setting != "taskset":
        monkeypatch.setenv(setting, "37")
    elif sys.platform == "linux":
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(37))
    else:
        pytest.skip("CPU affinity is available only on Linux")
    kgen("", *JOB_ARGUMENTS)
    assert get_worker_statuses()[0]["bytes"] == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--keep-warm 10", "with its unit"), ("--keep-warm 1m --device cuda:9", "no device")],
)
def test_invalid_worker_flags_are_rejected(kgen, flags, message):
    assert message in kgen("", *JOB_ARGUMENTS, *flags.split(), code=2).err


def test_request_round_trips_and_unknown_types_are_rejected(photo):
    Path("a.yaml").write_text("image: photo.png\nmodel: mini\nscenes: [{prompt: a, camera: sway}]")
    plan = TASK.create_plan(
        load_animation_job(YamlDocument(Path("a.yaml")), {"size": "32x16"}), PlanOptions(), print
    )
    request = serialization.JobRequest(
        plan, download_requirements(plan, print), RuntimeConfig(max_memory="1GB"), 1.5
    )
    sender, receiver = Pipe()
    serialization.send_message(sender, request)
    received = serialization.receive_message(receiver)
    assert received[1:] == request[1:] and received.plan.prompts == plan.prompts
    assert received.plan.job.model_dump() == plan.job.model_dump()
    assert isinstance(received.plan.inputs["image"], Image.Image)
    sender.send_bytes(b'[0, ["Popen", ["tuple", "args", "true"]]]')
    with pytest.raises(KeyError):
        serialization.receive_message(receiver)
