"""Compare xsplit's error with flash SDPA's on a real model's activations."""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import xsplit
from xsplit._cli.text import table

from . import HERE, gpu, reports
from .isolation import Record
from .summary import Rows, factor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = HERE.parent / "LICENSE"
TENSORS = HERE.parent / "build" / "real_input.pt"
LAYERS = (0, 7, 15, 22, 29)
MOST_TOKENS = 2560
QUERIES = 32
PAGE = 16
ALLOWED_RATIO = 1.5


def capture(file: Path) -> None:
    from transformers import AttentionInterface, AutoModel, AutoTokenizer

    text = " ".join(PROMPT.read_text(encoding="utf-8").split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    tokens = tokens[:, :MOST_TOKENS]
    # Each query is a decode step of its own, somewhere in the prompt's second half.
    positions = torch.linspace(tokens.size(1) // 2, tokens.size(1) - 1, QUERIES).long()
    layers = {}

    def attention(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **options: Any) -> Any:
        if module.layer_idx in LAYERS:
            kept = (q[:, :, positions], k, v)
            layers[module.layer_idx] = [t[0].transpose(0, 1).bfloat16().contiguous() for t in kept]
        out = scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=options["scaling"], enable_gqa=True
        )
        return out.transpose(1, 2), None

    AttentionInterface.register("capture", attention)
    model = AutoModel.from_pretrained(MODEL, attn_implementation="capture", dtype=torch.float32)
    with torch.no_grad():
        model(tokens, use_cache=False)
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"seq_lens": positions + 1, "layers": layers}, file)
    print(f"{file}: {tokens.size(1)} tokens, layers {LAYERS}, {file.stat().st_size / 1e6:.1f} MB")


def with_sdpa(q: Tensor, k: Tensor, v: Tensor, seq_lens: Tensor) -> Tensor:
    k, v = (t.transpose(0, 1)[None] for t in (k, v))
    steps = [
        scaled_dot_product_attention(row[None, :, None], k[:, :, :n], v[:, :, :n], enable_gqa=True)
        for row, n in zip(q, seq_lens.tolist(), strict=True)
    ]
    return torch.cat(steps)[:, :, 0]


def with_xsplit(q: Tensor, k: Tensor, v: Tensor, seq_lens: Tensor) -> Tensor:
    """On shuffled pages, with NaN in the tail of the last."""
    pages = -(-len(k) // PAGE)
    order = torch.randperm(pages, generator=torch.Generator().manual_seed(0)).to(q.device)
    at = torch.arange(len(k), device=q.device)
    k_cache, v_cache = k.new_full((2, pages, PAGE, *k.shape[1:]), torch.nan)
    slots = order[at // PAGE], at % PAGE
    k_cache[slots], v_cache[slots] = k, v
    return xsplit.decode(q, k_cache, v_cache, seq_lens, order.repeat(len(q), 1))


def measure(q: Tensor, k: Tensor, v: Tensor, seq_lens: Tensor) -> Record:
    exact = with_sdpa(q.double(), k.double(), v.double(), seq_lens)
    with xsplit.trace() as calls:
        ours = with_xsplit(q, k, v, seq_lens)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        theirs = with_sdpa(q, k, v, seq_lens)
    error, rival = (float((out - exact).norm() / exact.norm()) for out in (ours, theirs))
    served = {"backend": calls[0].backend, "splits": max(calls[0].splits())}
    return served | {"error": error, "rival_error": rival}


def rows(report: Record) -> Rows:
    lines = [["layer", "backend", "most splits", "xsplit", "flash SDPA", "ratio"]]
    for layer, found in report["cases"].items():
        error, rival = found["error"], found["rival_error"]
        served = [layer, found["backend"], str(found["splits"])]
        lines.append([*served, f"{error:.2e}", f"{rival:.2e}", factor(error / rival)])
    return lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "only save q, K and V, which needs the model but no GPU"
    parser.add_argument("--capture", action="store_true", help=text)


def run(args: argparse.Namespace) -> int:
    if args.capture:
        capture(TENSORS)
        return 0
    report = reports.setup(args.command)
    if not TENSORS.exists():
        capture(TENSORS)
    saved = torch.load(TENSORS, map_location=gpu.current())
    seq_lens = saved["seq_lens"]
    cases = {str(layer): measure(q, k, v, seq_lens) for layer, (q, k, v) in saved["layers"].items()}
    report |= {"model": MODEL, "tokens": int(seq_lens.max()), "cases": cases}
    path = args.output / reports.file_name("real_input", report["device"])
    reports.write(path, "real_input", report)
    passed = all(case["error"] <= ALLOWED_RATIO * case["rival_error"] for case in cases.values())
    print(f"Wrote {path}\n\nRelative L2 error against float64\n\n{table(rows(report))}\n")
    print(f"{'passed' if passed else 'FAILED'}: the ratio may be at most {ALLOWED_RATIO}")
    return int(not passed)
