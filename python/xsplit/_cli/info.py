"""Show the devices, the installed wheels, and which backend serves what and why."""

import argparse

import torch

from .._errors import BackendError
from .._planning.choices import resolve_options
from .._problem.shapes import GqaShape, MlaShape, Shape, SparseShape
from .._runtime import dispatch, drivers, wheels
from .._spec.targets import target_for
from .._spec.variants import wheel_backends
from .._spec.version import VERSION
from .text import table

_SAMPLES: dict[str, Shape] = {
    "decode, bf16, width 128": GqaShape(32, 8, 128, torch.bfloat16),
    "decode, fp16, width 64": GqaShape(32, 8, 64, torch.float16),
    "decode, fp8 cache, width 128": GqaShape(32, 8, 128, torch.bfloat16, torch.float8_e4m3fn),
    "decode, bf16, width 96": GqaShape(32, 8, 96, torch.bfloat16),
    "mla_decode, bf16": MlaShape(16, torch.bfloat16),
    "sparse_decode, v4": SparseShape(16, "v4"),
    "sparse_decode, v32": SparseShape(16, "v32"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def _print_wheels() -> None:
    print("\nArch wheels:" + ("" if wheels.installed() else " none installed"))
    for name, folder in sorted(wheels.installed().items()):
        try:
            wheel = wheels.Wheel(folder)
            for backend in wheel_backends(wheel.target):
                wheel.require_match(backend)
        except BackendError as error:
            print(f"  xsplit-{name}: unusable: {error}")
            continue
        kernels = ", ".join(f"{len(own)} {b}" for b, own in wheel.manifest.kernels.items())
        print(
            f"  xsplit-{name} {wheel.manifest.version}: {kernels} kernels; {wheel.target.checked}"
        )


def _print_device(device: torch.device, named: str | None) -> None:
    facts = drivers.facts_for(device)
    details = f": {facts.name}, {facts.arch}, {facts.sm_count} SMs"
    print(f"\n{device}{'' if device.index is None else details}")
    if target := target_for(facts.arch):
        print(f"  {target.name}: {target.checked}")
    rows = []
    reasons: dict[str, int] = {}
    for label, shape in _SAMPLES.items():
        try:
            backend, _, passed_over = dispatch.choose(shape, device, named)
            served = [backend.name, backend.describe(shape)]
        except BackendError as error:
            served, passed_over = ["none", ""], (str(error),)
        notes = [f"[{reasons.setdefault(reason, len(reasons) + 1)}]" for reason in passed_over]
        rows.append([f"  {label}", *served, " ".join(notes)])
    print(table(rows))
    for reason, number in reasons.items():
        print(f"  [{number}] {reason}")


def run(args: argparse.Namespace) -> int:
    options = resolve_options(None, None, None)
    print(f"xsplit {VERSION}, torch {torch.__version__}")
    pins = f", splits {options.rule.label}" if options.rule else ""
    print(f"Defaults: policy {options.policy}{pins}, backend {options.backend or 'by device'}")
    _print_wheels()
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if not gpus:
        print("\ntorch sees no GPU.")
    for device in (*gpus, torch.device("cpu")):
        _print_device(device, options.backend)
    return 0
