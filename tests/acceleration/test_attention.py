"""Attention on NVIDIA GPUs before sm_80, which have no fused bf16 kernel."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from kgen.acceleration.attention import enable_fused_attention
from kgen.models.loader import ModelManager
from kgen.recipes.runtime import RuntimeConfig
from tests.mock_devices import mock_cuda_devices
from tests.support import create_generator, load_model_family


class Attention(nn.Module):
    processor = None

    def forward(self, query, key, value, mask):
        return F.scaled_dot_product_attention(query=query, key=key, value=value, attn_mask=mask)


class AttentionDtypeRecorder(TorchDispatchMode):
    """Records the query dtype of each attention kernel call."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if "scaled_dot_product" in str(function):
            self.dtypes.add(arguments[0].dtype)
        return function(*arguments, **options or {})


@pytest.mark.parametrize("value_scale", [1, 1e7])  # The fp16 maximum is 65,504.
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.bfloat16])
@pytest.mark.parametrize("training", [False, True])
def test_the_result_is_as_accurate_as_bf16_allows(value_scale, mask_dtype, training):
    query, key, value = torch.randn(3, 2, 2, 24, 16, generator=create_generator(0)).bfloat16()
    value, mask = value * value_scale, torch.ones(24, 24).tril().to(mask_dtype)
    layer = Attention()
    expected = layer(
        *(t.float() if t.is_floating_point() else t for t in (query, key, value, mask))
    )
    enable_fused_attention(layer)
    with AttentionDtypeRecorder() as calls:
        output = layer(query.requires_grad_(training), key, value, mask)
    assert calls.dtypes == {torch.float32 if training else torch.float16}
    assert output.dtype == torch.bfloat16
    assert (output - expected).norm() / expected.norm() < 2**-8


@pytest.mark.parametrize("name", ["klein", "z_image", "distilled", "TI2V"])
def test_no_flow_denoiser_attends_in_bf16_before_sm_80(
    kgen, request, video_model_factory, monkeypatch, name
):
    is_video = name in ("distilled", "TI2V")
    model = video_model_factory(name) if is_video else request.getfixturevalue(name)
    denoiser = load_model_family(model).denoiser_component
    with monkeypatch.context() as patched:
        for capability, expected in (((8, 0), False), ((7, 5), True)):
            mock_cuda_devices(patched, capability)
            assert ModelManager(RuntimeConfig())._lacks_fused_attention(denoiser) == expected

    # Run the same denoiser on the CPU, because the mocked GPU cannot execute kernels.
    calls, load = AttentionDtypeRecorder(), ModelManager._load_module

    def load_with_recording(model_manager, component, size):
        module = load(model_manager, component, size)
        if component.role == "denoiser":
            module.register_forward_pre_hook(lambda *_: calls.__enter__() and None)
            module.register_forward_hook(lambda *_: calls.__exit__(None, None, None))
        return module

    monkeypatch.setattr(ModelManager, "_load_module", load_with_recording)
    monkeypatch.setattr(
        ModelManager, "_lacks_fused_attention", lambda _, component: component.role == "denoiser"
    )
    task = "txt2vid --frames 1 -o frames/" if is_video else "txt2img"
    kgen(f"{task} fox --steps 1 --size 32x32 --device cpu --precision bf16 -m", model)
    assert calls.dtypes == {torch.float16}
