import os

from kgen.core.environment import configure_libraries

configure_libraries()
os.environ["HF_HUB_OFFLINE"] = "1"  # Tests of downloads start a local mock hub.
# pytest-xdist already runs one process per core.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"

import gc  # noqa: E402
import json  # noqa: E402
import shlex  # noqa: E402
import shutil  # noqa: E402
import signal  # noqa: E402
import socket  # noqa: E402
import sys  # noqa: E402
import tempfile  # noqa: E402
import threading  # noqa: E402
from dataclasses import dataclass  # noqa: E402
from functools import cache  # noqa: E402
from pathlib import Path  # noqa: E402

import diffusers  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from hypothesis import settings  # noqa: E402
from PIL import Image  # noqa: E402
from skimage import data  # noqa: E402

from benchmarks.checkpoints import random_flow_models, random_models  # noqa: E402
from benchmarks.checkpoints.random_video_models import write_kandinsky6, write_wan  # noqa: E402
from kgen.cli.main import run_command  # noqa: E402
from kgen.models.loader import ModelManager  # noqa: E402
from kgen.runtime.worker import client  # noqa: E402
from kgen.runtime.worker.server import Worker  # noqa: E402
from tests.flow_models import write_z_image  # noqa: E402
from tests.model_files import write_stable_diffusion  # noqa: E402
from tests.shared_modules import memoize_from_pretrained  # noqa: E402
from tests.support import SHARED_DIRECTORY, run_kgen_process  # noqa: E402

settings.register_profile("kgen", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("kgen")
# Restore the SIGINT handler, since a shell starts background jobs with SIGINT ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--require-shared", action="store_true", help="fail without ../shared")
    parser.addoption("--require-gpu", action="store_true", help="fail without a CUDA device")
    parser.addoption("--full-size", action="store_true", help="run the full-size tests too")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full-size"):
        for item in items:
            if item.get_closest_marker("full_size"):
                item.add_marker(pytest.mark.skip(reason="slow; run by make test-full-size"))


def pytest_configure(config):
    config.addinivalue_line("markers", "full_size: writes and runs a 7 GB model")
    if config.getoption("--require-gpu") and not torch.cuda.is_available():
        pytest.exit(f"there is no GPU: torch {torch.__version__} finds no CUDA device", 1)
    shared_directories = [SHARED_DIRECTORY / name for name in ("cases", "configs", "deforum")]
    if config.getoption("--require-shared") and not all(
        any(directory.glob("*")) for directory in shared_directories
    ):
        raise pytest.UsageError(f"the tests that read {SHARED_DIRECTORY} would be skipped")


def pytest_collection_finish():
    """Exclude imported library objects from garbage collection, as kgen's `main` does."""
    gc.freeze()
    gc.set_threshold(200_000, 20, 20)


def pytest_unconfigure():
    gc.unfreeze()  # Otherwise Triton's bindings report their types as leaked.


@pytest.fixture(scope="session", autouse=True)
def share_loaded_modules():
    def is_shared(directory):
        # `home` puts KGEN_CACHE in the running test's own directory.
        cache_directory = os.environ.get("KGEN_CACHE")
        return cache_directory and not directory.is_relative_to(Path(cache_directory).parent)

    for base_class in (diffusers.ModelMixin, transformers.PreTrainedModel):
        memoize_from_pretrained(base_class, is_shared)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Run each test in an empty working directory, isolated from the user's config and cache."""
    for name in [name for name in os.environ if name.startswith("KGEN_")]:
        monkeypatch.delenv(name)
    for name, directory in {
        "XDG_CONFIG_HOME": "config",
        "KGEN_CACHE": "cache",
        "HF_HOME": "hub",
    }.items():
        monkeypatch.setenv(name, str(tmp_path / directory))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    # `tmp_path` can exceed the length limit of a Unix socket path.
    with tempfile.TemporaryDirectory() as socket_directory:
        monkeypatch.setenv("XDG_RUNTIME_DIR", socket_directory)
        yield tmp_path / "work"
        list(client.broadcast_command("stop"))


@pytest.fixture
def without_cache(monkeypatch):
    """Disable the cache, so that the second of two identical renders is not a cache hit."""
    monkeypatch.setenv("KGEN_CACHE_SIZE", "0")


@dataclass
class CommandResult:
    code: int
    out: str
    err: str

    @property
    def records(self):
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def image(self):
        with Image.open(self.out.splitlines()[0]) as image:
            return image.copy()


@pytest.fixture
def kgen(capfd):
    """Return a function that runs a command in-process and asserts that it exits with `code`."""

    def run_cli(line, *extra_arguments, code=0):
        capfd.readouterr()
        result = CommandResult(
            run_command([*shlex.split(line), *map(str, extra_arguments)]), *capfd.readouterr()
        )
        assert result.code == code, result.err
        return result

    return run_cli


@pytest.fixture(scope="session")
def sdxl(tmp_path_factory):
    return random_models.write_sdxl(tmp_path_factory.mktemp("sdxl"))


@pytest.fixture(scope="session")
def refiner(tmp_path_factory):
    return random_models.write_sdxl(tmp_path_factory.mktemp("refiner"), refiner=True)


@pytest.fixture(scope="session")
def sdxl_inpaint(tmp_path_factory):
    return random_models.write_sdxl(tmp_path_factory.mktemp("inpaint"), in_channels=9)


@pytest.fixture(scope="session")
def kandinsky(tmp_path_factory):
    return random_models.write_kandinsky(tmp_path_factory.mktemp("kandinsky"))


@pytest.fixture(scope="session")
def klein(tmp_path_factory):
    return random_flow_models.write_klein(tmp_path_factory.mktemp("klein"))


@pytest.fixture(scope="session")
def z_image(tmp_path_factory):
    return write_z_image(tmp_path_factory.mktemp("z-image"))


@pytest.fixture(scope="session")
def stable_diffusion_factory(tmp_path_factory):
    """Return a cached function that writes a small Stable Diffusion model directory.

    Its config matches the one that kgen infers from a single-file checkpoint.
    """
    return cache(lambda kind: write_stable_diffusion(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="session")
def video_model_factory(tmp_path_factory):
    """Return a cached function that writes a tiny video model and returns its directory.

    `kind` is `distilled` or `guided` for Kandinsky 6, and `TI2V`, `T2V` or `I2V` for Wan.
    """

    def write_model(kind):
        directory = tmp_path_factory.mktemp(kind)
        if kind.endswith("2V"):
            return write_wan(directory, variant=kind)
        return write_kandinsky6(directory, distilled=kind == "distilled")

    return cache(write_model)


def _download_model(name):
    """Download model `name` and return its path, or skip the test if the download fails.

    The user's Hugging Face cache is used because each model is hundreds of megabytes.
    """
    online_environment = {
        key: value for key, value in os.environ.items() if key != "HF_HUB_OFFLINE"
    }
    completed_process = run_kgen_process("pull", name, "-q", env=online_environment, text=True)
    if completed_process.returncode:
        pytest.skip(completed_process.stderr)
    return completed_process.stdout.strip()


@pytest.fixture(scope="session")
def siglip():
    return _download_model("siglip")


@pytest.fixture(scope="session")
def smolvlm():
    return _download_model("smolvlm")


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    from benchmarks.quality.studies import CHROMIUM_FLAGS

    if not shutil.which("chromium"):
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser):
    """Yield a browser page, then assert that it had no script errors or network requests."""
    errors = []

    def record_network_request(request):
        if not request.url.startswith(("file:", "data:")):
            errors.append(request.url)

    with browser.new_context(viewport={"width": 390, "height": 700}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", record_network_request)
        yield page
    assert not errors


@pytest.fixture
def photo(home):
    """Save a 128x64 photograph as photo.png and return it as a PIL image."""
    image = Image.fromarray(data.coffee()).resize((128, 64))
    image.save("photo.png")
    return image


@pytest.fixture
def loaded_components(monkeypatch):
    """Return a list that records each loaded component's name, with `*` if it is offloaded."""
    names = []
    original_read = ModelManager._load_pretrained
    original_assemble = ModelManager._load_with_offload

    def record_read(self, component):
        names.append(component.path.name)
        return original_read(self, component)

    def record_assemble(self, component, dtype, **offload_options):
        suffix = "*" if offload_options else ""
        names.append(component.path.name + suffix)
        return original_assemble(self, component, dtype, **offload_options)

    monkeypatch.setattr(ModelManager, "_load_pretrained", record_read)
    monkeypatch.setattr(ModelManager, "_load_with_offload", record_assemble)
    return names


@pytest.fixture
def in_process_worker(monkeypatch):
    """Run a worker on a thread of the test process.

    Tests can monkeypatch this worker, and subprocess commands that use it do not import torch.
    """

    def shut_down(self):
        self._address.unlink(missing_ok=True)
        self._idle_seconds = 0
        sys.exit()

    def run_worker():
        with listener, pytest.raises(SystemExit):
            Worker(address, "cpu", 100).serve_forever(listener)

    monkeypatch.setattr(Worker, "_shut_down", shut_down)
    monkeypatch.setenv("KGEN_DEVICE", "cpu")
    address = client.get_socket_path("cpu")
    listener = socket.socket(socket.AF_UNIX)
    address.parent.mkdir(0o700)
    listener.bind(str(address))
    listener.listen()
    thread = threading.Thread(target=run_worker)
    thread.start()
    yield
    list(client.broadcast_command("stop"))
    thread.join()
