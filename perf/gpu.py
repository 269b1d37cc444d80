"""The device that is measured."""

import torch

from . import PerfError


def current() -> torch.device:
    if not torch.cuda.is_available():
        raise PerfError("this needs a GPU; `python -m perf static` needs none")
    return torch.device("cuda", torch.cuda.current_device())


def name() -> str:
    return torch.cuda.get_device_name(current())


def wait() -> None:
    torch.cuda.synchronize()
