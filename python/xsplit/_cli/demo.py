"""Decode a long paged batch, split and unsplit, and compare with the reference."""

import argparse
import timeit
from functools import partial

import torch

from .. import _api
from .._gate import Call, Dense, GateFailure, assert_close
from .._problem.checks.tensors import indexed_device
from .._runtime import drivers as _drivers
from .._runtime.timing import call_microseconds, cold_layers
from .._runtime.trace import trace
from .text import table

_LENS = (32768, 4000, 700, 90)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="like cuda:1 or cpu; default: the current GPU")


def _microseconds(call: Call, backend: str, num_splits: int | None) -> float:
    decode = partial(_api.decode, num_splits=num_splits)
    if backend == "torch":
        return 1e6 * min(timeit.repeat(lambda: decode(**call.arguments).cpu(), number=1, repeat=3))
    caches = ("k_cache", "v_cache")
    count = cold_layers(sum(call[name].nbytes for name in caches))
    layers = [call.changed(**{name: call[name].clone() for name in caches}) for _ in range(count)]
    return call_microseconds(lambda layer: decode(**layers[layer].arguments), count)


def run(args: argparse.Namespace) -> int:
    device = indexed_device(args.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    spec = Dense(_LENS, q_heads=32, kv_heads=4)
    call = spec.build(device)
    with trace() as records:
        result = _api.decode(**call.arguments, return_lse=True)
    try:
        error = assert_close(result, call.reference())
    except GateFailure as failure:
        print(f"The result is wrong: {failure}")
        return 1
    record = records[0]
    split, unsplit = (_microseconds(call, record.backend, count) for count in (None, 1))
    lines = {
        "device": _drivers.facts_for(device).name,
        "batch": f"lengths {list(_LENS)}, {spec.q_heads} query and {spec.kv_heads} KV heads, bf16",
        "backend": f"{record.backend} (kernel {record.kernel})",
        "splits": record.splits(),
        "error": f"{error:.1e} relative L2 against float64 (the bound is {call.tolerance.whole})",
        "time": f"{split:,.1f} us split, {unsplit:,.1f} us unsplit ({unsplit / split:.1f}x)",
    }
    print(table(lines.items()))
    if record.backend == "torch":
        print("\nThe torch backend runs splits one after another; only GPU kernels gain from them.")
    return 0
