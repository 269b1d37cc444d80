"""Show how a batch would be split on a named GPU. Needs no GPU."""

import argparse
import re
from collections import defaultdict

import torch

from .._eager.prefixes import find_prefixes
from .._errors import ArgumentError
from .._planning.choices import parse_rule, resolve_options
from .._planning.explain import Explanation, explain
from .._planning.groups import Sharing
from .._planning.policies import POLICIES
from .._planning.rules import ceil_div
from .._problem.checks.scalars import MAX_KEYS, MAX_ROWS, integer
from .._problem.prefixes import Search, least_saved_keys
from .._problem.shapes import GqaShape, MlaShape, Shape, SparseShape
from .._spec.formats import (
    FP8_DTYPES,
    HALF_DTYPES,
    LATENT_KEY_DIM,
    NVFP4_DTYPES,
    SPARSE_FORMATS,
    dtype_name,
)
from .._spec.prefixes import GRAIN, buffer_words
from .._spec.targets import NAMED_DEVICES, DeviceFacts
from .text import size, table

_HALVES = [dtype_name(dtype) for dtype in HALF_DTYPES]
_KV_DTYPES = {dtype_name(dtype): dtype for dtype in (*HALF_DTYPES, *FP8_DTYPES)}
_KV_DTYPES["nvfp4"] = NVFP4_DTYPES[0]
_FLAGS_OF = {
    "decode": {"kv_heads", "head_dim", "dtype", "kv_dtype", "q_len", "window", "shared"},
    "mla": {"dtype", "kv_dtype", "head_dim", "q_len", "shared"},
    "sparse": {"format", "kv_dtype", "head_dim", "extra"},
}
_MOST_LINES = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", required=True, help=", ".join(NAMED_DEVICES))
    add("--lens", required=True, help="like 4096, or 100000,63x700 for one long and 63 short")
    add("--operator", choices=_FLAGS_OF, default="decode")
    add("--heads", type=int, default=32, help="query heads (default: 32)")
    add("--kv-heads", type=int, help="decode (default: 8)")
    add("--head-dim", type=int, help="decode (default: 128), mla (576), or plain sparse")
    add("--dtype", choices=_HALVES, help="of q (default: bfloat16)")
    add("--kv-dtype", choices=_KV_DTYPES, help="of the cache (default: that of q)")
    add("--q-len", type=int, help="queries a request (default: 1)")
    add("--window", type=int, help="decode")
    add("--shared", help="a tree of prefixes, like 1x8k,4x2k: 8k for all, then 2k in 4 groups")
    add("--format", choices=SPARSE_FORMATS, help="sparse (default: v4)")
    add("--extra", type=int, help="sparse: entries of each row's extra list")
    add("--max-seq-len", type=int, help="what the table addresses (default: the longest request)")
    add("--policy", choices=POLICIES)
    add("--num-splits", help="a count, or a label like split_kv_64x256")


def _device(name: str) -> DeviceFacts:
    def plain(text: str) -> str:
        return re.sub(r"[\W_]", "", text).lower()

    for facts in NAMED_DEVICES.values():
        if plain(facts.name) == plain(name):
            return facts
    raise ArgumentError(f"--device must be one of {', '.join(NAMED_DEVICES)}, got {name!r}")


def _runs(flag: str, text: str) -> list[tuple[int, int]]:
    """Counts and lengths."""
    runs = []
    for item in text.lower().split(","):
        # A leading zero is most likely a thousands separator's doing, as in 100,000.
        if not (found := re.fullmatch(r"\s*(?:(\d+)\s*x\s*)?(0|[1-9]\d*)(k?)\s*", item)):
            raise ArgumentError(f"{flag} takes items like 4096, 4k or 63x700, got {item!r}")
        length = integer(
            f"a length in {flag}", int(found[2]) * (1024 if found[3] else 1), 0, MAX_KEYS
        )
        runs.append((integer(f"a count in {flag}", int(found[1] or 1), 1, MAX_ROWS), length))
    return runs


def _sharing(shape: Shape, lens: list[int], q_len: int, tree: str) -> Sharing:
    """What a GPU finds, where each level's groups divide the batch evenly and in order."""
    requests = torch.arange(len(lens))[:, None]
    table, depth = requests.repeat(1, ceil_div(max(1, *lens), GRAIN)), 0
    for count, keys in _runs("--shared", tree):
        table[:, depth // GRAIN : (depth + keys) // GRAIN] = requests * count // len(lens)
        depth += keys
    words = torch.empty(buffer_words(len(lens), q_len), dtype=torch.int32)
    least = least_saved_keys(shape, torch.device("cuda"))
    find_prefixes(Search(words, torch.tensor(lens), table, None, None, GRAIN, q_len, least))
    return Sharing.read(words, len(lens))


def _shape(args: argparse.Namespace) -> Shape:
    for flag in sorted(set.union(*_FLAGS_OF.values()) - _FLAGS_OF[args.operator]):
        if getattr(args, flag) is not None:
            raise ArgumentError(f"--{flag.replace('_', '-')} does not apply to {args.operator}")
    dtype = getattr(torch, args.dtype or "bfloat16")
    kv_dtype = _KV_DTYPES.get(args.kv_dtype)
    if args.operator == "mla":
        width = LATENT_KEY_DIM if args.head_dim is None else args.head_dim
        return MlaShape(args.heads, dtype, kv_dtype, width)
    if args.operator == "sparse":
        return SparseShape(args.heads, args.format or "v4", args.head_dim, kv_dtype)
    kv_heads = 8 if args.kv_heads is None else args.kv_heads
    head_dim = 128 if args.head_dim is None else args.head_dim
    return GqaShape(args.heads, kv_heads, head_dim, dtype, kv_dtype)


def _splits_by_length(found: Explanation, lens: list[int]) -> str:
    counts = defaultdict(list)
    for length, own in zip(lens, found.splits, strict=True):
        counts[length].append(len(own))
    rows: list[list[object]] = [["length", "requests", "splits"]]
    for length, made in sorted(counts.items(), reverse=True)[:_MOST_LINES]:
        span = dict.fromkeys(map(str, (min(made), max(made))))
        rows.append([length, len(made), " to ".join(span)])
    more = len(counts) - _MOST_LINES
    return table(rows) + (f"\nand {more} shorter lengths" if more > 0 else "")


def run(args: argparse.Namespace) -> int:
    facts = _device(args.device)
    lens = [length for count, length in _runs("--lens", args.lens) for _ in range(count)]
    shape = _shape(args)
    rule = None if args.num_splits is None else parse_rule("--num-splits", args.num_splits)

    def optional(flag: str, low: int, high: int) -> int | None:
        value = getattr(args, flag)
        return None if value is None else integer(f"--{flag.replace('_', '-')}", value, low, high)

    q_len = optional("q_len", 1, MAX_ROWS) or 1
    found = explain(
        facts,
        shape,
        resolve_options(args.policy, rule, None),
        lens,
        q_len,
        optional("window", 1, MAX_KEYS),
        optional("max_seq_len", max(1, *lens), MAX_KEYS),
        optional("extra", 0, MAX_KEYS) or 0,
        None if args.shared is None else _sharing(shape, lens, q_len, args.shared),
    )
    layout, route, kernel = found.launch.layout, found.route, found.route.kernel
    per_sm = (
        f"{found.live_blocks / facts.sm_count:.2f} ({kernel.blocks // facts.sm_count} fit at once)"
    )
    tiling = f"{kernel.rows} rows, tiles of {kernel.tile} keys"
    grid = f"{found.grid[0]} blocks a team x {route.teams} teams"
    lines = {
        "device": f"{facts.name} ({facts.arch}, {facts.sm_count} SMs)",
        "kernel": f"{found.plan.backend}/{kernel.name} ({tiling})",
        "schedule": f"{route.schedule.label} (policy {found.plan.policy})",
        "grid": f"{grid}; {found.live_blocks} have work",
        "blocks per SM": per_sm,
        "load balance": f"{found.balance:.0%} (mean work over the busiest block's)",
        "merge": "a second kernel" if layout.merges else "none",
        "scratch": size(found.launch.scratch.size),
        "launches": ", ".join(
            f"{s.kernel} ({s.grid[0]} x {s.grid[1]})" for s in found.launch.steps
        ),
    }
    if found.passed_over:
        lines["backend"] = f"Triton serves this, since {found.passed_over}"
    if sharing := found.sharing:
        groups, shared = len(sharing.groups), found.passes[-1].route
        lines["shared"] = (
            f"{sharing.shared_keys} keys, read once by {groups} group{'s' * (groups > 1)}, "
            f"on {shared.teams} teams of {shared.kernel.name}"
        )
    elif args.shared is not None:
        lines["shared"] = "nothing, as that would not pay"
    if route.pass_tokens:
        lines["passes"] = f"{len(found.passes)}, of up to {route.pass_tokens} query tokens"
    if kernel.folds:
        spread = f"{found.spread_tiles} over the teams, and added up by another kernel"
        lines["spread tiles"] = spread if found.spread_tiles else "none"
    print(table(lines.items()), _splits_by_length(found, lens), sep="\n\n")
    return 0
