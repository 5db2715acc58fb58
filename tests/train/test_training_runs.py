"""End-to-end tests of `kgen train`."""

import hashlib
import shutil
import socket
import subprocess
import zipfile
from pathlib import Path

import pytest
import torch
from accelerate import PartialState
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file

from kgen.train import trainer
from kgen.train.loss import DenoisingLoss
from tests.support import KGEN_COMMAND, ROOT, get_max_pixel_difference
from tests.train.support import TRAIN_COMMAND, create_trainer, write_dataset

BASE_COMMAND = f"{TRAIN_COMMAND} --layers attention --previews 0 --steps 6"


@pytest.fixture(autouse=True)
def dataset_images(home, monkeypatch):
    write_dataset()
    monkeypatch.setattr(trainer, "MIN_CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(trainer, "MAX_CHECKPOINT_TIME_FRACTION", 1e9)


def read_flat_weights(path):
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(path).items())]).float()


def patch_loss_scale(monkeypatch, get_scale):
    """Multiply each step's loss by `get_scale(step)`."""
    original_call = DenoisingLoss.__call__
    monkeypatch.setattr(
        DenoisingLoss,
        "__call__",
        lambda self, step, progress: (
            get_scale(step) * loss for loss in original_call(self, step, progress)
        ),
    )


def test_training_writes_lora_previews_and_metadata(kgen, home, monkeypatch):
    Path("config.yaml").write_text("models: {mini: {steps: 2}}")
    monkeypatch.setenv("KGEN_CONFIG", "config.yaml")
    Path("pictures/notes.pdf").touch()
    Path("pictures/empty.png").touch()
    Path("pictures/cut.png").write_bytes(Path("pictures/a.png").read_bytes()[:2000])
    Image.new("RGB", (20, 20)).save("pictures/tiny.png")
    command = f"{TRAIN_COMMAND} --steps 4 --previews 2 --trigger sand --preview 'a lake'"
    command += " -o pictures/a.safetensors"
    outcome = kgen(command)
    assert outcome.out == "pictures/a.safetensors\n"
    for fragment in (
        "found 5 images",
        "notes.pdf",
        "empty.png",
        "cut.png",
        "tiny.png",
        "3 at 64x64",
    ):
        assert fragment in outcome.err
    txt2img_command = "txt2img 'sand, a lake' -m mini -s 0 --size 64x64 --device cpu --lora"
    previews = [Image.open(f"pictures/a-previews/a-{step}.png") for step in (2, 4)]
    files = "pictures/a-previews/a-2.safetensors", "pictures/a.safetensors"
    for preview, file in zip(previews, files, strict=True):
        assert get_max_pixel_difference(preview, kgen(txt2img_command, file).image) == 0
    assert (
        get_max_pixel_difference(*previews) > 0
        and not Path("pictures/a.safetensors.resume").exists()
    )

    content = Path(files[1]).read_bytes()
    header_end = 8 + int.from_bytes(content[:8], "little")
    header, tensors = content[:header_end], content[header_end:]
    with safe_open(files[1], "pt") as file:
        metadata = file.metadata()
    assert metadata["sshs_model_hash"] == hashlib.sha256(tensors).hexdigest()
    assert metadata["ss_base_model_version"] == "sdxl_base_v1-0" and metadata["ss_steps"] == "4"
    assert metadata["modelspec.trigger_phrase"] == "sand"
    assert not any(text.encode() in header for text in (str(home), str(ROOT), "pictures", "dunes"))
    assert "--force" in kgen(command, code=2).err
    assert "a preview that" in kgen(command, "--force", "--dry-run").err


def test_force_removes_only_previous_run_files(kgen, monkeypatch):
    def list_previews():
        return {path.name for path in Path("a-previews").glob("[!.]*")}

    Path("config.yaml").write_text("models: {mini: {steps: 1}}")
    monkeypatch.setenv("KGEN_CONFIG", "config.yaml")
    command = f"{BASE_COMMAND} -o a.safetensors --force"
    kgen(f"{command} --steps 3 --previews 3 --keep-captions")
    assert "dunes at noon" in kgen("info a-previews/a-1.png").out
    names = "a-previews/a-2.png", "a-previews/a-9.safetensors", "a.safetensors.resume/state-2.pt"
    for name in names:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("mine")
    shutil.copytree("a-previews", "written-by-0.4.0", ignore=shutil.ignore_patterns(".*"))
    kgen(f"{command} --steps 2 --previews 1")
    assert list_previews() == {"a-2.png", "a-2-2.png", "a-9.safetensors"}
    assert all(Path(name).read_text() == "mine" for name in names)
    assert [path.name for path in Path("a.safetensors.resume").iterdir()] == ["state-2.pt"]

    shutil.rmtree("a-previews")
    Path("written-by-0.4.0").rename("a-previews")  # which is the same, without a manifest
    kgen(f"{command} --steps 1")
    assert list_previews() == {"a-2.png", "a-9.safetensors"}

    Path("a.safetensors.resume/state.pt").write_text("mine")
    assert "state.pt exists and was not written by kgen" in kgen(command, code=2).err


def test_force_never_replaces_the_vae(kgen, monkeypatch):
    Path("a.safetensors").write_text("weights")
    monkeypatch.setattr("kgen.train.plan.find_vae", lambda _: None)
    assert (
        "is an input"
        in kgen(f"{BASE_COMMAND} --vae a.safetensors -o a.safetensors --force", code=2).err
    )


def test_each_step_draws_one_caption_line():
    Path("pictures/a.txt").write_text("dunes\nsand")
    loss_fn = create_trainer(trigger="x", caption_dropout=0).loss_fn
    elements = [element for step in range(20) for element in loss_fn.sample_batch(step)]
    elements = [element for element in elements if element.sample.example.name == "a.png"]
    assert {element.caption for element in elements} == {"x, dunes", "x, sand"}
    assert (
        loss_fn._latent_cache.read_prompt_embeds("x, sand").keys()
        == loss_fn._latent_cache.read_prompt_embeds(None).keys()
    )


def test_format_1_run_resumes_with_original_images_and_captions(kgen):
    """0.4.0 joined the lines of a caption, trained on reg/, and ignored dataset.toml."""
    with zipfile.ZipFile(ROOT / "tests/storage/written_by_0.4.0/train.zip") as archive:
        archive.extractall()
    Path("images/0.txt").write_text(Path("images/0.txt").read_text().replace(" ", "\n"))
    Path("images/reg").mkdir()
    for name in "1.png", "1.txt":
        Path("images", name).rename(Path("images/reg", name))
    Path("images/dataset.toml").write_text("[[datasets]]\n[[datasets.subsets]]\nimage_dir = '.'")
    outcome = kgen(
        "train images -m mini --device cpu --resolution 64 --rank 1 --layers attention --steps 4 "
        "--seed 1 --previews 0 -o look.safetensors --resume"
    )
    assert "after step 2 of 4" in outcome.err
    assert (
        read_flat_weights("look.safetensors") - read_flat_weights("expected.safetensors")
    ).abs().max() < 1e-3


def test_resumed_run_matches_uninterrupted_run(kgen, monkeypatch):
    command = f"{BASE_COMMAND} --resolution 64,96 --keep-captions"
    kgen(f"{command} -o whole.safetensors")
    interrupt_steps = [1, 3, 5]

    def interrupt_at_step(step):
        if interrupt_steps[:1] == [step]:
            interrupt_steps.pop(0)
            raise KeyboardInterrupt
        return 1

    patch_loss_scale(monkeypatch, interrupt_at_step)
    command += " -o broken.safetensors"
    kgen(command, code=130)
    assert "add --resume" in kgen(command, code=2).err
    assert "begun with --steps 6" in kgen(f"{command} --resume --steps 9", code=2).err
    Path("pictures/a.txt").write_text("the sea")
    assert "other images or captions" in kgen(f"{command} --resume", code=2).err
    Path("pictures/a.txt").write_text("dunes at noon")
    for code in (130, 130, 0):
        outcome = kgen(f"{command} --resume", code=code)
    assert "resuming after step 4 of 6" in outcome.err
    assert torch.equal(
        read_flat_weights("broken.safetensors"), read_flat_weights("whole.safetensors")
    )
    assert b"dunes at noon" in Path("whole.safetensors").read_bytes()


@pytest.mark.parametrize("nan_step", [2, 3])  # 3 is the check after the final step
def test_nonfinite_loss_preserves_last_valid_checkpoint(kgen, monkeypatch, nan_step):
    command = f"{BASE_COMMAND} --steps 3 -o a.safetensors"
    with monkeypatch.context() as patch:
        patch_loss_scale(patch, lambda step: torch.nan if step == nan_step else 1)
        assert f"not finite after step {nan_step}" in kgen(command, code=1).err
    assert not Path("a.safetensors").exists()
    resumed = kgen(f"{command} --resume --learning-rate 1e-5")
    assert (
        f"after step {nan_step - 1}" in resumed.err
        and read_flat_weights("a.safetensors").isfinite().all()
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "-o look.safetensors"),
        ("-o a.pt", "should end in .safetensors"),
        ("-o a.safetensors -m kandinsky3", "but not kandinsky3"),
        ("-o a.safetensors -m mini-inpaint", "made for one task"),
        ("-o a.safetensors -m mini-refiner", "made for one task"),
        ("-o a.safetensors --resolution 128,64", "should rise"),
        ("-o a.safetensors --learning-rate nan", "--learning-rate"),
        ("-o a.safetensors --layers most", "--layers"),
        ("-o a.safetensors --preview '[a:b:0.5]'", "between steps"),
    ],
)
def test_invalid_input_is_rejected_before_training(kgen, home, flags, message):
    (error,) = kgen(f"{TRAIN_COMMAND} {flags}", code=2).err.splitlines()
    assert message in error and [path.name for path in home.iterdir()] == ["pictures"]


def test_distributed_training_matches_single_process(kgen, monkeypatch):
    """This process is rank 0. Rank 1 runs in a separate directory, as on a second node."""
    kgen(f"{BASE_COMMAND} -o one.safetensors")
    Path("elsewhere").mkdir()
    write_dataset("elsewhere/pictures")
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        rendezvous_variables = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(probe_socket.getsockname()[1]),
        }
    for name, value in (
        rendezvous_variables | {"WORLD_SIZE": "2", "RANK": "1", "PYTHONPATH": str(ROOT)}
    ).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(PartialState, "_shared_state", {})
    command = f"{BASE_COMMAND} -o two.safetensors"
    worker_process = subprocess.Popen(
        [*KGEN_COMMAND, *command.split()], cwd="elsewhere", stdout=subprocess.PIPE
    )
    try:
        monkeypatch.setenv("RANK", "0")
        kgen(command)
        assert worker_process.communicate(timeout=100)[0] == b"" and worker_process.returncode == 0
    finally:
        worker_process.kill()
    single_weights, distributed_weights = (
        read_flat_weights("one.safetensors"),
        read_flat_weights("two.safetensors"),
    )
    assert (
        single_weights - distributed_weights
    ).abs().max() < 1e-3 and not torch.distributed.is_initialized()
    assert [path.name for path in Path("elsewhere").iterdir()] == ["pictures"]


def test_large_bf16_model_keeps_trainable_layers(kgen, monkeypatch):
    command = f"{BASE_COMMAND} --steps 2 --precision bf16 -o"
    kgen(command, "small.safetensors")
    monkeypatch.setattr("kgen.models.components.LARGE_MODEL_BYTES", 0)
    monkeypatch.setattr("kgen.acceleration.cpu.layer_selection.MIN_PARAMETER_COUNT", 1)
    kgen(command, "large.safetensors")
    assert load_file("large.safetensors").keys() == load_file("small.safetensors").keys()
