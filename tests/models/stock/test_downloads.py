"""Downloads of a stock pipeline from the fake Hub on loopback."""

import json

from kgen.models.catalog import MODELS
from tests.models.checkpoints.test_hub import hub, read_file_tree  # noqa: F401
from tests.support import run_kgen_process

REPOSITORY = MODELS["flux1-dev"].source.location


def test_only_the_needed_files_are_downloaded(hub, stock_model_factory):  # noqa: F811
    files = read_file_tree(stock_model_factory("Flux"))
    unused_names = "flux1-dev.safetensors", "transformer/model.onnx", "transformer/custom.py"
    hub.repositories[REPOSITORY] = "2" * 40, files | dict.fromkeys(unused_names, b"no")
    assert run_kgen_process("txt2img", "a", "-m", REPOSITORY, "--dry-run").returncode == 0
    assert all(json.loads(files[name]) for _, _, name in hub.downloads)  # Only configs.
    run_kgen_process("pull", "flux1-dev")
    assert sorted(
        name for repository, _, name in hub.downloads if repository == REPOSITORY
    ) == sorted(files)


def test_a_gated_repository_says_how_to_get_access(hub):  # noqa: F811
    hub.failure = 403, "GatedRepo"
    result = run_kgen_process("txt2img", "a", "-m", "flux1-dev", text=True)
    assert result.returncode == 1 and not hub.downloads
    assert f"https://huggingface.co/{REPOSITORY} and run `hf auth login`" in result.stderr
