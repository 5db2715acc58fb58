"""Errors for unsupported weight file formats name the format."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from kgen.errors import InputError
from kgen.models.checkpoints.embeddings import find_embedding
from kgen.models.checkpoints.formats import check_weight_files, identify_unsupported_format
from kgen.models.checkpoints.safetensors_header import read_tensor_shapes
from kgen.models.components import convert_load_errors
from kgen.models.weights import LazyStateDict

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
ONNX = b"\x08\x07\x12\x07pytorch"


def make_zip(*names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "x")
    return buffer.getvalue()


def encode_image(format_name):
    Image.new("RGB", (16, 16)).save(buffer := io.BytesIO(), format_name)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.onnx", b"\x01\x02", "ONNX"),
        ("a.pt", ONNX, "ONNX"),
        ("a.param", b"7767517\n3 3\n", "ncnn"),
        ("a.bin", b"\x47\x6b\x30\x01\0\0", "ncnn"),
        ("fp32.bin", bytes(40), "ncnn"),
        ("a.engine", b"\x01\x02", "TensorRT"),
        ("a.pt", b"ftrt\0\0\0\0\xe8", "TensorRT"),
        ("a.mlmodel", ONNX, "Core ML"),
        ("a.ckpt", b"SQLite format 3\0", "Draw Things"),
        ("a.png", encode_image("PNG"), "PNG image"),
        ("a.pt", encode_image("WEBP"), "WebP image"),
        ("a.safetensors", LFS_POINTER, "git lfs pull"),
        ("a.safetensors", b"\n<!DOCTYPE html><html>", "HTML page"),
        ("a.safetensors", b'{"error":"Unauthorized"}', "Unauthorized"),
        ("a.pt", make_zip("a/data.pkl", "a/constants.pkl"), "TorchScript"),
        ("a.zip", make_zip("a.safetensors"), "extract it"),
        ("a.gguf", b"GGUF\x03\0\0\0", "only for a model's transformer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("read", [read_tensor_shapes, find_embedding])
def test_error_names_unsupported_format(name, content, cause, read):
    Path("fp32.param").write_text("7767517\n")
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=cause) as raised:
        read(Path(name).absolute())
    assert "again" not in str(raised.value)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        bytes(2000),
        np.random.default_rng(0).bytes(2000),
        make_zip("a/data.pkl")[:-30],
        # This safetensors header's length equals JPEG's magic number.
        b'\xff\xd8\xff\0\0\0\0\0{"a"',
    ],
    ids=["empty", "zeros", "noise", "truncated zip", "truncated safetensors"],
)
def test_corrupt_file_is_not_reported_as_unsupported_format(content):
    Path("a.safetensors").write_bytes(content)
    assert identify_unsupported_format(Path("a.safetensors")) is None


def test_directory_check_covers_only_preferred_weight_files():
    Path("unet").mkdir()
    Path("unet/model.onnx").write_bytes(ONNX)
    with pytest.raises(InputError, match="ONNX"):
        check_weight_files(Path("unet"))
    Path("unet/model.safetensors").write_bytes(LFS_POINTER)
    with pytest.raises(InputError, match=r"model\.safetensors is a Git LFS pointer"):
        check_weight_files(Path("unet"))
    save_file({"a": np.zeros(1)}, "unet/model.safetensors")
    check_weight_files(Path("unet"))


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("upscale ink.png -m up.onnx --dry-run", "ONNX"),
        ("txt2img ink -m mini --embedding ink.png --dry-run", "PNG image"),
        ("txt2img embedding:ink -m mini --dry-run", "PNG image"),
        ("txt2img a -m up.onnx --dry-run", "ONNX"),
        ("txt2img a -m mini --vae up.onnx --dry-run", "ONNX"),
        ("txt2img a -m mini --lora up.onnx --dry-run", "ONNX"),
    ],
)
def test_command_names_the_format(kgen, monkeypatch, command, cause):
    monkeypatch.setenv("KGEN_EMBEDDING_DIR", ".")
    Path("ink.png").write_bytes(encode_image("PNG"))
    Path("up.onnx").write_bytes(ONNX)
    assert cause in kgen(command, code=2).err


def test_embedding_is_read_by_content_and_not_by_suffix(kgen):
    save_file({"a": np.zeros((1, 8)), "b": np.zeros((1, 8))}, "ink.pt")
    assert "no textual inversion" in kgen("txt2img a --embedding ink.pt --dry-run", code=2).err


@pytest.mark.parametrize("suffix", [".safetensors", ".bin"])
def test_error_names_lfs_pointers_in_cloned_directory(suffix):
    Path("unet").mkdir()
    Path(f"unet/diffusion_pytorch_model{suffix}").write_bytes(LFS_POINTER)
    with pytest.raises(InputError, match="git lfs pull"), convert_load_errors(Path("unet")):
        LazyStateDict(Path("unet"))
