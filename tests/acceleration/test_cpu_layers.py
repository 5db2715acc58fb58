import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.checkpoints.random_video_models import write_kandinsky6, write_wan
from kgen.acceleration.cpu import attention, int8, layer_selection, onednn_prepack
from kgen.models.devices import has_bf16
from tests.support import CPU, read_video_frames

needs_bf16 = pytest.mark.skipif(not has_bf16(CPU), reason="this CPU has no bf16 instructions")


def compute_relative_error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(96, 200), (2, 7, 96)),
        (lambda: nn.Linear(96, 200, bias=False), (1, 96)),
        (lambda: nn.Conv2d(48, 80, 3, padding=1), (1, 48, 5, 9)),
        (lambda: nn.Conv2d(48, 80, 1, bias=False), (3, 48, 40, 33)),
    ],
)
def test_prepacked_layer_matches_original(layer, shape, dtype):
    if not onednn_prepack.supports_prepacking(dtype):
        pytest.skip(f"this CPU has no oneDNN kernels for {dtype}")
    torch.manual_seed(0)
    layer, inputs = layer().to(dtype).requires_grad_(False), torch.randn(shape).to(dtype)
    assert compute_relative_error(onednn_prepack.prepack_layer(layer)(inputs), layer(inputs)) < 1e-3


def test_quantization_is_independent_of_chunk_size(monkeypatch):
    torch.manual_seed(0)
    layer, tokens = int8.Int8Linear(nn.Linear(64, 32).requires_grad_(False)), torch.randn(2, 5, 64)
    original_tokens, unchunked = tokens.clone(), layer(tokens)
    for chunk_elements in (10, 200):
        monkeypatch.setattr(int8, "QUANTIZATION_CHUNK_ELEMENTS", chunk_elements)
        assert torch.equal(layer(tokens), unchunked)
    assert torch.equal(tokens, original_tokens)


@pytest.mark.parametrize("scores", [1, 40, 300, 10**6])
def test_chunked_attention_matches_sdpa(monkeypatch, scores):
    monkeypatch.setattr(attention, "MAX_SCORE_ELEMENTS", scores)
    torch.manual_seed(0)
    query, key, value = (torch.randn(2, n, 3, 8).transpose(1, 2) for n in (7, 11, 11))
    expected = F.scaled_dot_product_attention(query, key, value)
    assert (
        compute_relative_error(attention.compute_matmul_attention(query, key, value), expected)
        < 1e-5
    )


def test_attention_with_options_falls_back_to_sdpa(monkeypatch):
    class Layer(nn.Module):
        processor = None
        forward = staticmethod(F.scaled_dot_product_attention)

    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    monkeypatch.setattr(attention, "compute_matmul_attention", lambda query, key, value: 0 * query)
    layer = Layer()
    attention.install_matmul_attention(layer)
    heads = torch.randn(1, 2, 5, 4)
    assert not layer(query=heads, key=heads, value=heads, attn_mask=None, dropout_p=0.0).any()
    for option in {"attn_mask": torch.eye(5).bool()}, {"is_causal": True}, {"scale": 2.0}:
        expected = F.scaled_dot_product_attention(heads, heads, heads, **option)
        assert torch.equal(layer(heads, heads, heads, **option), expected)


@needs_bf16
@pytest.mark.parametrize("name", ["sdxl", "kandinsky", "klein", "z_image", "kandinsky6", "wan"])
def test_every_family_runs_with_optimized_cpu_layers(request, kgen, monkeypatch, tmp_path, name):
    write_model = {"kandinsky6": write_kandinsky6, "wan": write_wan}.get(name)
    model = write_model(tmp_path / name) if write_model else request.getfixturevalue(name)
    task = "txt2vid --frames 5" if write_model else "txt2img"

    def generate_pixels(index, *flags):
        job = f"{task} fog -s 1 --size 64x64 --steps 2 --precision bf16 --device cpu -m"
        result = kgen(job, model, *flags, "-o", f"{index}.y4m" if write_model else f"{index}.png")
        return np.asarray(read_video_frames(f"{index}.y4m") if write_model else result.image, float)

    baseline, fast = generate_pixels(0), generate_pixels(1, "--fast")
    monkeypatch.setattr("kgen.models.components.LARGE_MODEL_BYTES", 0)
    monkeypatch.setattr(layer_selection, "MIN_PARAMETER_COUNT", 256)
    assert np.abs(generate_pixels(2) - baseline).mean() < 1
    assert 0 < np.abs(generate_pixels(3, "--fast") - fast).mean() < 6
