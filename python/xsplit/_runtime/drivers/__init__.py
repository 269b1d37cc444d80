"""Drivers load code objects and launch them."""

from functools import cache

import torch

from ..._spec.targets import CPU, DeviceFacts
from .base import Driver


def gpu_facts(index: int) -> DeviceFacts:
    """From torch, so that they are known even where the vendor's bindings are missing."""
    found = torch.cuda.get_device_properties(index)
    # ROCm appends features, as in "gfx942:sramecc+:xnack-".
    arch = (
        found.gcnArchName.partition(":")[0]
        if torch.version.hip
        else f"sm_{found.major}{found.minor}"
    )
    return DeviceFacts(found.name, arch, found.multi_processor_count)


@cache
def facts_for(device: torch.device) -> DeviceFacts:
    return gpu_facts(device.index) if device.type == "cuda" else CPU


@cache
def driver_for(device: torch.device) -> Driver:
    """The driver of a GPU. ROCm's torch calls its devices "cuda" too."""
    if torch.version.hip:
        from .hip import HipDriver

        return HipDriver(device.index, facts_for(device))
    from .cuda import CudaDriver

    return CudaDriver(device.index, facts_for(device))
