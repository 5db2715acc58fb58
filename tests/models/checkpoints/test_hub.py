"""Downloads from a fake Hugging Face Hub on loopback that uses the real repository names."""

import hashlib
import json
import os
import random
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlparse

import pytest

from benchmarks.checkpoints.random_controlnets import write_controlnet
from kgen.models.catalog import CONTROLNETS, DEPTH_MODELS, MODELS
from kgen.models.checkpoints.hub import select_weight_files
from tests.support import KGEN_COMMAND, run_kgen_process

SDXL, KANDINSKY, MIDAS = MODELS["sdxl"].source, MODELS["kandinsky3"].source, DEPTH_MODELS["midas"]
EXPORTS = ["model.onnx", "openvino_model.bin", "openvino_model.xml"]
SDXL_UNUSED_FILES = [
    ".gitattributes",
    "01.png",
    "LICENSE.md",
    "README.md",
    "comparison.png",
    "pipeline.png",
    "sd_xl_base_1.0.safetensors",
    "sd_xl_base_1.0_0.9vae.safetensors",
    "sd_xl_offset_example-lora_1.0.safetensors",
    *(
        f"{encoder}/{name}"
        for encoder in ("text_encoder", "text_encoder_2")
        for name in ("model.safetensors", "flax_model.msgpack", *EXPORTS)
    ),
    "text_encoder_2/model.onnx_data",
    "unet/model.onnx_data",
    *(f"unet/{name}" for name in EXPORTS),
    *(
        f"{component}/diffusion_{name}"
        for component in ("unet", "vae")
        for name in ("pytorch_model.safetensors", "flax_model.msgpack")
    ),
    *(
        f"vae_1_0/{name}"
        for name in (
            "config.json",
            "diffusion_pytorch_model.fp16.safetensors",
            "diffusion_pytorch_model.safetensors",
        )
    ),
    *(
        f"vae_{stage}/{name}"
        for stage in ("decoder", "encoder")
        for name in ("config.json", *EXPORTS)
    ),
]


CHUNK_BYTES = 65536
# This script downloads components and prints every progress callback's arguments.
PULL_SCRIPT = """
import json, sys
from kgen.models.catalog import ModelSource
from kgen.models.checkpoints.hub import fetch_components
from kgen.core.environment import configure_libraries

configure_libraries()
reports = []
sources = dict.fromkeys(sys.argv[2:], ModelSource(sys.argv[1]))
paths = fetch_components(sources, lambda *r: reports.append(r))
print(json.dumps([reports, {name: str(path) for name, path in paths.items()}]))
"""


class FakeHubHandler(BaseHTTPRequestHandler):
    def send_reply(self, body, status=200, **headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body)

    def handle_xet_request(self, kind, *arguments):
        """Serve a Xet token, a file's reconstruction, or its block of uncompressed chunks."""
        hub = self.server
        xet_url = f"http://127.0.0.1:{self.server.server_port}/xet"
        if kind == "token":
            access = {"Cas-Url": xet_url, "Access-Token": "t", "Token-Expiration": 2**32}
            return self.send_reply(
                b"{}", **{f"X-Xet-{key}": value for key, value in access.items()}
            )
        if hub.xet_failure or kind not in ("v1", "block"):
            return self.send_reply(b"", hub.xet_failure or 404)
        content = hub.xet_files[arguments[-1]]
        chunks = [
            content[start : start + CHUNK_BYTES] for start in range(0, len(content), CHUNK_BYTES)
        ]
        block = b"".join((b"\0" + len(c).to_bytes(3, "little")) * 2 + c for c in chunks)
        if kind == "block":
            hub.downloads.append(("xet", arguments[-1]))
            return self.send_reply(block, 206)
        if not self.headers.get("Range", "bytes=0-").startswith("bytes=0-"):
            return self.send_reply(b"", 416)
        chunk_range = {"start": 0, "end": len(chunks)}
        name = arguments[-1]
        block_location = {
            "url": f"{xet_url}/block/{name}",
            "url_range": {"start": 0, "end": len(block) - 1},
        }
        reconstruction = {
            "offset_into_first_range": 0,
            "terms": [{"hash": name, "unpacked_length": len(content), "range": chunk_range}],
            "fetch_info": {name: [block_location | {"range": chunk_range}]},
        }
        return self.send_reply(json.dumps(reconstruction).encode())

    def do_GET(self):
        path = urlparse(self.path).path
        hub = self.server
        parts = path.strip("/").split("/")
        if parts[0] == "xet":
            return self.handle_xet_request(*parts[1:])
        is_listing = parts[0] == "api"
        repository = "/".join(parts[2:4] if is_listing else parts[:2])
        revision, files = hub.repositories.get(repository, ("0" * 40, {}))
        name = "/".join(parts[4:])
        headers = {"X-Repo-Commit": revision}
        if is_listing:
            siblings = [
                {"rfilename": name, "size": len(content)} for name, content in files.items()
            ]
            body = json.dumps({"id": repository, "sha": revision, "siblings": siblings}).encode()
        else:
            body = files.get(name, b"")
            if self.command == "GET":
                hub.downloads.append((repository, parts[3], name))
                hub.before_sending(name)
            if hub.xet_files is not None and name.endswith(".safetensors"):
                digest = hashlib.sha256(body).hexdigest()
                hub.xet_files[digest] = body
                route = f"http://127.0.0.1:{hub.server_port}/xet/token"
                headers |= {"X-Xet-Hash": digest, "X-Xet-Refresh-Route": route}
        status, code = hub.failure or ((200, None) if files else (404, "RepoNotFound"))
        self.send_response(status)
        headers |= {
            "ETag": hashlib.sha1(body).hexdigest(),
            "Content-Length": len(body),
            "X-Error-Code": code,
        }
        for key, value in headers.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(
                body[: hub.truncated_length if name.startswith("unet/diffusion") else None]
            )
        return None

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def read_file_tree(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }


@pytest.fixture
def hub(monkeypatch, sdxl, kandinsky):
    server = ThreadingHTTPServer(("127.0.0.1", 0), FakeHubHandler)
    depth_files = {
        "config.json": b"{}",
        "preprocessor_config.json": b"{}",
        "model.safetensors": b"w",
    }
    server.downloads = []
    server.failure = None
    server.truncated_length = None
    server.xet_files = None
    server.xet_failure = None
    server.before_sending = lambda name: None
    server.repositories = {
        SDXL.location: (
            SDXL.revision,
            read_file_tree(sdxl) | dict.fromkeys(SDXL_UNUSED_FILES, b"no"),
        ),
        KANDINSKY.location: (
            KANDINSKY.revision,
            read_file_tree(kandinsky) | {"assets/title.jpg": b"no"},
        ),
        MIDAS.location: (MIDAS.revision, depth_files | {"pytorch_model.bin": b"no"}),
        "someone/tune": ("1" * 40, read_file_tree(sdxl)),
    }
    threading.Thread(
        target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True
    ).start()
    for name in [name for name in os.environ if name.startswith("HF_HUB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield server
    server.shutdown()
    server.server_close()


def stop_server(hub):
    hub.shutdown()
    hub.server_close()


@pytest.mark.parametrize(
    ("name", "fixture", "source"), [("sdxl", "sdxl", SDXL), ("kandinsky3", "kandinsky", KANDINSKY)]
)
def test_pull_downloads_only_required_files_at_pinned_revision(hub, request, name, fixture, source):
    result = run_kgen_process("pull", name, text=True)
    assert result.returncode == 0
    expected_files = set(read_file_tree(request.getfixturevalue(fixture))) - {"model_index.json"}
    depth_files = {"config.json", "preprocessor_config.json", "model.safetensors"}
    # Files with equal contents are sent only once.
    assert set(hub.downloads) <= {
        (model_source.location, model_source.revision, name)
        for model_source, names in ((source, expected_files), (MIDAS, depth_files))
        for name in names
    }
    assert set(read_file_tree(Path(result.stdout.strip()))) == expected_files


def test_tile_downloads_only_the_promax_file(hub, sdxl, in_process_worker, photo):
    source = CONTROLNETS["union-sdxl-promax"]
    directory = write_controlnet(Path("promax"), sdxl, union=True, mode_count=8)
    files = {"config.json": b"{}", "diffusion_pytorch_model.safetensors": b"six modes"}
    files[source.filename] = next(directory.glob("*.safetensors")).read_bytes()
    hub.repositories[source.location] = source.revision, files
    assert run_kgen_process("pull", "union-sdxl-promax").returncode == 0
    assert hub.downloads == [source]
    stop_server(hub)
    command = "txt2img", "fog", "-m", sdxl, "--steps", 1, "--control-image", "photo.png"
    result = run_kgen_process(*command, "--control", "tile=union-sdxl-promax", text=True)
    assert result.returncode == 0, result.stderr


def test_pull_completes_partial_download_and_cached_model_works_offline(hub, in_process_worker):
    directory = Path(run_kgen_process("pull", "someone/tune", text=True).stdout.strip())
    (directory / "tokenizer_2/merges.txt").unlink()
    assert run_kgen_process("pull", "someone/tune").returncode == 0
    assert (directory / "tokenizer_2/merges.txt").exists()
    stop_server(hub)
    result = run_kgen_process(
        "txt2img", "a lake", "-m", "someone/tune", "--steps", 1, "-o", "a.png"
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, b"a.png\n", b"")


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (None, "cannot be reached"),
        ((403, "GatedRepo"), "gated"),
        ((429, None), "429"),
        ((404, "RepoNotFound"), "no such repository"),
    ],
)
def test_download_error_names_cause_and_suggests_mini(hub, home, failure, cause):
    hub.failure = failure
    if failure is None:
        stop_server(hub)
    result = run_kgen_process("txt2img", "a cat", text=True)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
    assert cause in result.stderr and "--model mini" in result.stderr
    assert not list(home.iterdir())


def test_truncated_download_is_not_cached(hub, sdxl):
    hub.truncated_length = 0
    script = "import time; time.sleep = lambda _: None; import kgen.__main__"
    result = subprocess.run(
        [KGEN_COMMAND[0], "-c", script, "pull", "sdxl"], capture_output=True, text=True
    )
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert "cannot download" in result.stderr
    hub.truncated_length = None
    directory = Path(run_kgen_process("pull", "sdxl", text=True).stdout.strip())
    assert read_file_tree(directory / "unet") == read_file_tree(sdxl / "unet")


def test_unresponsive_hub_times_out(hub, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        monkeypatch.setenv(
            "HF_ENDPOINT", f"http://127.0.0.1:{unresponsive_server.getsockname()[1]}"
        )
        script = (
            "from kgen.models.checkpoints import hub_download; "
            "hub_download.TIMEOUT_SECONDS = 0.2; "
            "import kgen.__main__"
        )
        result = subprocess.run(
            [KGEN_COMMAND[0], "-c", script, "txt2img", "a cat"],
            capture_output=True,
            text=True,
            timeout=100,
        )
    assert result.returncode == 1 and "timed out" in result.stderr


def pull_components(*components):
    result = subprocess.run(
        [KGEN_COMMAND[0], "-c", PULL_SCRIPT, "someone/new", *components], capture_output=True
    )
    assert (result.returncode, result.stderr) == (0, b"")
    return json.loads(result.stdout)


@pytest.mark.parametrize("xet", [False, True])
def test_progress_is_one_monotonic_byte_count(hub, xet):
    files = {"vae/config.json": b"{}", "unet/config.json": b"[]"}
    files["vae/model.safetensors"] = random.Random(0).randbytes(12_000_000)
    files["unet/model.safetensors"] = random.Random(1).randbytes(3_000_000)
    hub.repositories["someone/new"] = "2" * 40, files
    hub.xet_files = {} if xet else None
    reports, paths = pull_components("vae", "unet")
    counts = [byte_count for _, byte_count, _ in reports]
    total = sum(map(len, files.values()))
    assert counts == sorted(set(counts)) and counts[-1] == total
    assert {(name, reported_total) for name, _, reported_total in reports} == {
        ("someone/new", total)
    }
    assert read_file_tree(Path(paths["vae"]).parent) == files
    assert sum(request[0] == "xet" for request in hub.downloads) == 2 * xet


@pytest.mark.parametrize("status", [403, 404])
def test_xet_error_is_one_line_and_its_hint_works(hub, monkeypatch, status):
    hub.xet_files, hub.xet_failure = {}, status
    result = run_kgen_process("pull", "midas", text=True)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert "cannot download" in result.stderr and "HF_HUB_DISABLE_XET=1" in result.stderr
    monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
    assert run_kgen_process("pull", "midas").returncode == 0


def test_files_download_in_parallel_with_completion_markers_last(hub):
    shards = [f"diffusion_pytorch_model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    files_by_directory = {
        "tokenizer": [
            "tokenizer_config.json", "tokenizer.json", "chat_template.jinja", "chat_template.json",
            "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json",
        ],
        "transformer": ["config.json", "diffusion_pytorch_model.safetensors.index.json", *shards],
        "vocoder": ["config.json", "diffusion_pytorch_model.safetensors"],
    }  # fmt: skip
    files = {
        f"{f}/{name}": f"{f} {name}".encode()
        for f in files_by_directory
        for name in files_by_directory[f]
    }
    hub.repositories["someone/new"] = "2" * 40, files | {"tokenizer/code.py": b"no"}
    barrier = threading.Barrier(2, timeout=30)
    hub.before_sending = lambda name: "-of-" in name and barrier.wait()
    _, paths = pull_components(*files_by_directory)
    assert read_file_tree(Path(paths["tokenizer"]).parent) == files
    last_names = [name for *_, name in hub.downloads[-4:]]
    assert all(name.endswith((".safetensors", "tokenizer_config.json")) for name in last_names)


def test_weight_selection_requires_all_shards_and_prefers_safetensors():
    shards = [f"model.fp16-0000{n}-of-00002.safetensors" for n in (1, 2)]
    assert select_weight_files([*shards, "model.safetensors", "pytorch_model.bin"]) == shards
    assert select_weight_files([shards[0], "model.safetensors", "pytorch_model.bin"]) == [
        "model.safetensors"
    ]
    assert select_weight_files([*shards, "model.fp16-00001-of-00003.safetensors"]) == shards
    assert select_weight_files(["openvino_model.bin", "pytorch_model.bin"]) == ["pytorch_model.bin"]
