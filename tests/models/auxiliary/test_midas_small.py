import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
import torch

from kgen.models.auxiliary.midas_small import MidasSmall
from kgen.models.catalog import DEPTH_MODELS, ModelSource
from tests.support import create_generator, read_video_frames

RECIPE = "image: photo.png\nsize: 128x64\nfps: 4\nscenes: [{camera: right, seconds: 1}]"


def get_official_shapes():
    """Return the shapes in midas_v21_small_256.pt, derived from EfficientNet-Lite3's layout."""
    shapes = {"pretrained.layer1.0.weight": (32, 3, 3, 3)}

    def add_norm(name, channels):
        for key in ("weight", "bias", "running_mean", "running_var"):
            shapes[f"{name}.{key}"] = (channels,)
        shapes[f"{name}.num_batches_tracked"] = ()

    def add_conv(name, *shape):
        shapes[f"scratch.{name}.weight"], shapes[f"scratch.{name}.bias"] = shape, shape[:1]

    add_norm("pretrained.layer1.1", 32)
    stages = [
        ("1.3", 1, 24, 3), ("1.4", 3, 32, 3), ("2.0", 3, 48, 5), ("3.0", 5, 96, 3),
        ("3.1", 5, 136, 5), ("4.0", 6, 232, 5), ("4.1", 1, 384, 3),
    ]  # fmt: skip
    in_channels = 32
    for stage, block_count, out_channels, kernel_size in stages:
        for block in range(block_count):
            expanded_channels = in_channels if stage == "1.3" else 6 * in_channels
            expansion, depthwise = (
                ("pw", (expanded_channels, in_channels, 1, 1)),
                ("dw", (expanded_channels, 1, kernel_size, kernel_size)),
            )
            projection = (
                "pw" if stage == "1.3" else "pwl",
                (out_channels, expanded_channels, 1, 1),
            )
            convolutions = (
                [depthwise, projection] if stage == "1.3" else [expansion, depthwise, projection]
            )
            for n, (kind, shape) in enumerate(convolutions, 1):
                shapes[f"pretrained.layer{stage}.{block}.conv_{kind}.weight"] = shape
                add_norm(f"pretrained.layer{stage}.{block}.bn{n}", shape[0])
            in_channels = out_channels
    for n, encoder_channels, channels, output_channels in [
        (1, 32, 64, 64), (2, 48, 128, 64), (3, 136, 256, 128), (4, 384, 512, 256),
    ]:  # fmt: skip
        shapes[f"scratch.layer{n}_rn.weight"] = channels, encoder_channels, 3, 3
        add_conv(f"refinenet{n}.out_conv", output_channels, channels, 1, 1)
        for unit in ("1.conv1", "1.conv2", "2.conv1", "2.conv2"):
            add_conv(f"refinenet{n}.resConfUnit{unit}", channels, channels, 3, 3)
    add_conv("output_conv.0", 32, 64, 3, 3)
    add_conv("output_conv.2", 32, 32, 3, 3)
    add_conv("output_conv.4", 1, 32, 1, 1)
    return shapes


def create_random_checkpoint():
    generator = create_generator(0)

    def create_tensor(name, shape):
        noise = torch.randn(shape, generator=generator)
        if len(shape) == 4:
            return noise * noise[0].numel() ** -0.5
        return 0.1 * noise + name.endswith(("weight", "var", "4.bias")) if shape else noise.long()

    return {name: create_tensor(name, shape) for name, shape in get_official_shapes().items()}


def test_layout_matches_the_official_file_size():
    float_counts = [torch.Size(shape).numel() for shape in get_official_shapes().values() if shape]
    assert len(float_counts) == 410
    assert 0 < 85_761_505 - 4 * sum(float_counts) < 200_000


def test_module_loads_the_official_keys_strictly():
    module = MidasSmall().eval()
    module.load_state_dict(create_random_checkpoint(), strict=True)
    assert module(torch.zeros(1, 3, 256, 384))[0].shape == (1, 256, 384)


@pytest.mark.parametrize("zipped", [True, False])
def test_animation_uses_midas_small(kgen, photo, zipped):
    tensors = create_random_checkpoint()
    torch.save(tensors, "small.pt", _use_new_zipfile_serialization=zipped)
    Path("a.yaml").write_text(RECIPE)
    depth_frames, flat_frames = (
        read_video_frames(kgen(f"animate a.yaml --preview --depth {depth}").out.strip())
        for depth in ("small.pt", "flat")
    )
    assert abs(depth_frames[-1] / 255 - flat_frames[-1] / 255).mean() > 0.01
    del tensors["pretrained.layer1.1.running_var"]
    torch.save(tensors, "short.pt")
    assert "running_var" in kgen("animate a.yaml --preview --depth short.pt", code=2).err


def test_download_is_verified_and_cached(kgen, home, monkeypatch):
    Path("small.pt").write_bytes(b"weights")
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=home)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/small.pt"
        monkeypatch.setitem(DEPTH_MODELS, "midas-small", ModelSource(url, "0" * 64))
        assert "checksum" in kgen("pull midas-small", code=1).err
        assert not list((home.parent / "cache" / "releases").iterdir())
        DEPTH_MODELS["midas-small"] = ModelSource(url, hashlib.sha256(b"weights").hexdigest())
        path = kgen("pull midas-small").out.strip()
        server.shutdown()
    assert Path(path).read_bytes() == b"weights"
    assert kgen("pull midas-small").out.strip() == path
