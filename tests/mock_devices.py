"""Mocks of CUDA and MPS devices and of disk offload."""

import torch

from kgen.models.loader import ModelManager
from kgen.models.memory_plan import Placement


def force_disk_offload(monkeypatch, resident_fraction=0):
    """Offload every module that supports it, except `resident_fraction` of its bytes."""

    def plan_placement(self, component, reserved_bytes):
        full_bytes = self.get_resident_bytes(component)
        if not component.build_empty_module:
            return Placement(full_bytes)
        resident_bytes = int(resident_fraction * full_bytes)
        return Placement(resident_bytes, 0, full_bytes - resident_bytes, is_offloaded=True)

    monkeypatch.setattr("kgen.models.module_loader.MIN_OFFLOADED_PARAMETERS", 0)
    monkeypatch.setattr("kgen.models.memory_plan.count_offload_buffer_bytes", lambda *_, **__: 0)
    monkeypatch.setattr(ModelManager, "_plan_placement", plan_placement)


def mock_cuda_devices(monkeypatch, *capabilities, free_gib=24):
    """Make torch report one NVIDIA GPU per compute capability. They cannot hold tensors."""
    for name, replacement in {
        "device_count": lambda: len(capabilities),
        "is_available": lambda: bool(capabilities),
        "get_device_capability": lambda device: capabilities[
            device if isinstance(device, int) else 0
        ],
        "get_device_name": lambda _: "GeForce",
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_90", "sm_120", "compute_120"],
        "mem_get_info": lambda _: (int(free_gib * 2**30), 2**35),
    }.items():
        monkeypatch.setattr(torch.cuda, name, replacement)


def mock_mps_device(monkeypatch, memory_gib=16):
    """Make torch report an MPS device whose recommended limit is 2/3 of `memory_gib`."""
    mock_cuda_devices(monkeypatch)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: memory_gib * 2**31 // 3)
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: None)
