"""Tests of `batch --ray` on real Ray clusters bound to the loopback interface."""

import ipaddress
import json
import os
import signal
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest
import torch

from kgen.runtime.ray_executor import import_local_ray
from tests.support import KGEN_COMMAND, write_rows

JOB_FLAGS = ["-m", "mini", "--steps", "3", "--device", "cpu", "-q"]

requires_ray = pytest.mark.skipif(sys.version_info >= (3, 15), reason="Ray has no build for 3.15")


@pytest.fixture(autouse=True)
def restore_environment(home):
    with patch.dict(os.environ):
        yield


def list_child_processes(parent):
    children = []
    for child in parent.children(recursive=True):
        try:
            children.append((child, " ".join(child.cmdline()), child.net_connections()))
        except psutil.NoSuchProcess:
            continue
    return children


@requires_ray
def test_cluster_output_matches_single_process_after_actor_is_killed(
    kgen, photo, monkeypatch, request
):
    # Match the nodes' thread count, which affects floating-point rounding.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    write_rows(
        {"prompt": "a lake", "size": "64x64", "count": 40},
        {"task": "img2img", "image": "photo.png", "prompt": "hills", "control": "depth"},
        {"scenes": [{"prompt": "hills", "seconds": 0.25}], "size": "32x32"},
    )
    with import_local_ray():
        from ray.cluster_utils import Cluster

        node_options = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 80_000_000}
        cluster = Cluster(True, head_node_args=node_options | {"include_dashboard": False})
        try:
            cluster.add_node(**node_options)
            command = [
                *KGEN_COMMAND,
                "batch",
                "rows.jsonl",
                *JOB_FLAGS,
                "-s",
                "1",
                "-o",
                "many/",
                "--json",
            ]
            with subprocess.Popen(
                [*command, "--ray", cluster.address], stdout=subprocess.PIPE
            ) as child_process:
                lines = [child_process.stdout.readline() for _ in range(10)]
                actors = [
                    child
                    for child, command_line, _ in list_child_processes(psutil.Process())
                    if "ray::Actor" in command_line
                ]
                assert len({actor.ppid() for actor in actors}) == 2
                actors[0].kill()
                lines += child_process.stdout.readlines()
        finally:
            cluster.shutdown()
    assert child_process.returncode == 0
    assert sorted(json.loads(line)["path"] for line in lines) == sorted(
        map(str, Path("many").iterdir())
    )
    assert kgen("cache info --json").records[0]["files"] > 0
    for path in map(Path, kgen("batch rows.jsonl -s 1 -o one/", *JOB_FLAGS).out.split()):
        assert path.read_bytes() == Path("many", path.name).read_bytes()
    assert len(lines) == 42


@requires_ray
def test_local_cluster_binds_to_loopback_without_dashboard():
    write_rows(
        {"prompt": "a cat", "model": "sdxl"}, {"prompt": "a lake", "model": "mini", "count": 30}
    )
    command = [
        *KGEN_COMMAND,
        "batch",
        "rows.jsonl",
        *JOB_FLAGS[2:],
        "--size",
        "64x64",
        "--ray",
        "local",
    ]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as child_process:
        child_process.stdout.readline()
        processes = list_child_processes(psutil.Process(child_process.pid))
        errors = child_process.communicate()[1].splitlines()
    hosts = {
        address.ip
        for *_, sockets in processes
        for connection in sockets
        for address in (connection.laddr, connection.raddr)
        if address
    }
    assert hosts and all(
        ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts
    )
    assert not any("dashboard.py" in command_line for _, command_line, _ in processes)
    assert (
        child_process.returncode == 1
        and len(errors) == 2
        and "line 1: cannot download" in errors[0]
    )
    assert len(list(Path().glob("*.png"))) == 30


@pytest.mark.parametrize(
    ("version", "expected_hint"),
    [((3, 14), "pip install 'kgen-cli[ray]'"), ((3, 15), "on Python 3.14")],
)
def test_missing_ray_error_includes_install_hint(kgen, monkeypatch, version, expected_hint):
    write_rows({"prompt": "a lake"})
    monkeypatch.setitem(sys.modules, "ray", None)
    fake_sys = SimpleNamespace(version_info=version, stdout=sys.stdout, stderr=sys.stderr)
    monkeypatch.setattr("kgen.runtime.ray_executor.sys", fake_sys)
    assert expected_hint in kgen("batch rows.jsonl -m mini --ray local", code=2).err


@pytest.mark.parametrize("is_connected", [False, True])
def test_sigterm_exits_130_despite_ray_signal_handler(kgen, monkeypatch, is_connected):
    def init(*_, **__):
        signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(signal_number))
        if not is_connected:
            raise_sigterm()

    def raise_sigterm():
        signal.raise_signal(signal.SIGTERM)

    write_rows({"prompt": "a lake"})
    fake_ray_context = nullcontext(SimpleNamespace(init=init, nodes=raise_sigterm))
    monkeypatch.setattr("kgen.runtime.ray_executor.import_local_ray", lambda _: fake_ray_context)
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        assert kgen("batch rows.jsonl -m mini --ray local", code=130).err == "kgen: interrupted\n"
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
