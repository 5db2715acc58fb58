"""Identify unsupported weight file formats for error messages, without importing torch."""

import re
import zipfile
from pathlib import Path
from typing import NamedTuple

from kgen.errors import InputError

HEAD_BYTES = 1024

_GET_WEIGHTS_HINT = "get its .safetensors or PyTorch version"
_EXTRACT_HINT = "extract it, and name the weights file inside"


class UnsupportedFormat(NamedTuple):
    description: str
    hint: str


def _describe_model(format_name: str) -> UnsupportedFormat:
    return UnsupportedFormat(f"{format_name}, a format that kgen does not read", _GET_WEIGHTS_HINT)


def _describe_image(format_name: str) -> UnsupportedFormat:
    hint = "if it holds an embedding, get the .safetensors or .pt version"
    return UnsupportedFormat(f"{format_name} image, and kgen reads no weights from images", hint)


_ONNX = _describe_model("an ONNX model")
_NCNN = _describe_model("part of an ncnn model")
_OPENVINO = _describe_model("part of an OpenVINO model")
_TENSORRT = _describe_model("a TensorRT engine")
_CORE_ML = _describe_model("a Core ML model")
_TENSORFLOW = _describe_model("a TensorFlow or Keras model")
_NUMPY = _describe_model("a NumPy array file")

# Patterns for the first bytes; the first match wins.
_SIGNATURES = {
    rb"version https://(git-lfs|hawser)": UnsupportedFormat(
        "a Git LFS pointer, not the weights", "run `git lfs pull` in its repository"
    ),
    rb"[./]*(git/)?annex/objects/": UnsupportedFormat(
        "a git-annex pointer, not the weights", "run `git annex get` on it"
    ),
    rb"(?i)(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?<(!doctype html|!--|html|head|body|meta|script)": (
        UnsupportedFormat(
            "an HTML page, not weights",
            "use the file's direct download link (/resolve/ for /blob/ on Hugging Face), with a "
            "token if the site requires a login",
        )
    ),
    rb"(<\?xml[^>]*>\s*)?<net ": _OPENVINO,
    rb"\x89PNG": _describe_image("a PNG"),
    rb"\xff\xd8\xff": _describe_image("a JPEG"),
    rb"RIFF....WEBP": _describe_image("a WebP"),
    rb"GIF8[79]a": _describe_image("a GIF"),
    rb"....ftypavi[fs]": _describe_image("an AVIF"),
    rb"\xff\x0a|....JXL ": _describe_image("a JPEG XL"),
    rb"7767517\s|\x47\x6b\x30\x01|\x38\x4b\x0d\x00": _NCNN,
    rb"[fp]trt": _TENSORRT,
    rb"....ORTM": _ONNX,
    rb"....TFL3|\x89HDF": _TENSORFLOW,
    rb"\x93NUMPY": _NUMPY,
    rb"lmgg|fmgg|tjgg": _describe_model("a GGML model"),
    rb"SQLite format 3": _describe_model("an SQLite database, as Draw Things saves its models"),
    rb"7z\xbc\xaf|Rar!\x1a|\x1f\x8b\x08|\xfd7zXZ|\x28\xb5\x2f\xfd|BZh\d1AY|.{257}ustar": (
        UnsupportedFormat("an archive", _EXTRACT_HINT)
    ),
    rb"L\0\0\0\x01\x14\x02\0|\[InternetShortcut\]|book\0\0\0\0mark": UnsupportedFormat(
        "a shortcut, not weights", "name its target"
    ),
    rb"\0\x05\x16\x07": UnsupportedFormat(
        "macOS metadata, not weights", "drop the ._ from the name"
    ),
}
# File suffixes identify the formats that have no magic number.
_SUFFIXES = {
    ".onnx": _ONNX,
    ".onnx_data": _ONNX,
    ".engine": _TENSORRT,
    ".trt": _TENSORRT,
    ".plan": _TENSORRT,
    ".mlmodel": _CORE_ML,
    ".pb": _TENSORFLOW,
    ".msgpack": _describe_model("a Flax checkpoint"),
    ".pdparams": _describe_model("a PaddlePaddle checkpoint"),
    ".pdiparams": _describe_model("a PaddlePaddle checkpoint"),
    ".mnn": _describe_model("an MNN model"),
}
_DIRECTORY_SUFFIXES = ".mlpackage", ".mlmodelc"
# The suffix of the graph file that accompanies a raw .bin file.
_GRAPH_SUFFIXES = {".param": _NCNN, ".xml": _OPENVINO}
# The first protobuf fields of an ONNX ModelProto.
_ONNX_START = re.compile(rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]")
_PICKLE_START = re.compile(rb"PK\x03\x04|\x80[\x02-\x05]")


def _read_head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(HEAD_BYTES)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def _has_safetensors_header(head: bytes) -> bool:
    """Test for a 64-bit little-endian length followed by a JSON object.

    The length can equal another format's magic number, so this test takes precedence.
    """
    return head[4:9] == b"\0\0\0\0{"


def is_safetensors(path: Path) -> bool:
    return _has_safetensors_header(_read_head(path))


def is_pickle(path: Path) -> bool:
    """Return whether `path` starts like either format of `torch.save`, whatever its name."""
    head = _read_head(path)
    return bool(_PICKLE_START.match(head)) and not _has_safetensors_header(head)


def _identify_zip(path: Path) -> UnsupportedFormat | None:
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
        return None  # The reader reports a truncated archive.
    if "constants.pkl" in names:
        return _describe_model("a TorchScript program")
    if "data.pkl" in names:
        return None
    if "model.weights.h5" in names:
        return _TENSORFLOW
    if names and all(name.endswith(".npy") for name in names):
        return _NUMPY
    return UnsupportedFormat("a ZIP archive", _EXTRACT_HINT)


def _identify_text(head: bytes) -> UnsupportedFormat | None:
    """Detect a text file, usually an HTTP error response saved under the requested name."""
    excerpt = " ".join(head.decode("utf-8-sig", errors="ignore").split())
    if len(excerpt) < len(head) / 4 or not excerpt.isprintable():
        return None
    return UnsupportedFormat(
        f"a text file that starts {excerpt[:80]!r}, not weights",
        "name the weights file, or correct the link or token if this is a server's reply",
    )


def identify_unsupported_format(path: Path) -> UnsupportedFormat | None:
    """Return None for safetensors, GGUF, torch's pickles and unrecognized, maybe damaged, data."""
    if path.is_dir():
        return _CORE_ML if path.suffix.lower() in _DIRECTORY_SUFFIXES else None
    head = _read_head(path)
    if _has_safetensors_header(head) or head.startswith(b"GGUF"):
        return None
    if head.startswith(b"PK\x03\x04"):
        return _identify_zip(path)
    for pattern, unsupported_format in _SIGNATURES.items():
        if re.match(pattern, head, re.DOTALL):
            return unsupported_format
    if path.suffix.lower() in _SUFFIXES:
        return _SUFFIXES[path.suffix.lower()]
    if not head or _PICKLE_START.match(head):
        return None
    for suffix, unsupported_format in _GRAPH_SUFFIXES.items():
        if path.suffix.lower() == ".bin" and path.with_suffix(suffix).is_file():
            return unsupported_format
    return _ONNX if _ONNX_START.match(head) else _identify_text(head)


def check_format(path: Path) -> None:
    """Raise InputError, with the cause and a hint, if `path` has an unsupported format."""
    if unsupported_format := identify_unsupported_format(path):
        raise InputError(f"{path} is {unsupported_format.description}; {unsupported_format.hint}")


def check_weight_files(path: Path) -> None:
    """Raise InputError if a weight file or component directory has an unsupported format."""
    if path.is_file():
        check_format(path)
    elif path.is_dir():
        files = sorted(file for file in path.iterdir() if file.is_file() and file.name[0] != ".")
        # The suffix groups are in the loader's order of preference.
        for suffixes in ((".safetensors",), (".bin",), _SUFFIXES):
            if candidates := [file for file in files if file.suffix in suffixes]:
                for file in candidates:
                    check_format(file)
                return


def check_not_gguf(path: Path) -> None:
    if _read_head(path).startswith(b"GGUF"):
        raise InputError(
            f"{path} is a GGUF file, which kgen reads only for a model's transformer; "
            "get the .safetensors version"
        )
