"""Accuracy on a real model's activations, which are far from unit-normal.

python perf/real_input.py capture FILE    save q, K and V of a few layers; needs no GPU
python perf/real_input.py compare FILE    xsplit and torch's flash SDPA against float64
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import xsplit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = Path(__file__).resolve().parents[1] / "LICENSE"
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
    table = torch.randperm(pages, generator=torch.Generator().manual_seed(0)).to(q.device)
    at = torch.arange(len(k), device=q.device)
    k_cache, v_cache = k.new_full((2, pages, PAGE, *k.shape[1:]), torch.nan)
    k_cache[table[at // PAGE], at % PAGE], v_cache[table[at // PAGE], at % PAGE] = k, v
    return xsplit.decode(q, k_cache, v_cache, seq_lens, table.repeat(len(q), 1))


def compare(file: Path) -> bool:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    saved = torch.load(file, map_location=device)
    seq_lens, passed = saved["seq_lens"], True
    where = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{MODEL} on {where}: {len(seq_lens)} steps of up to {int(seq_lens.max())} tokens")
    print("relative L2 error against float64\nlayer  backend  splits    xsplit  flash SDPA  ratio")
    for layer, (q, k, v) in saved["layers"].items():
        exact = with_sdpa(q.double(), k.double(), v.double(), seq_lens)
        with xsplit.trace() as calls:
            ours = with_xsplit(q, k, v, seq_lens)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            theirs = with_sdpa(q, k, v, seq_lens)
        error, rival = (float((out - exact).norm() / exact.norm()) for out in (ours, theirs))
        passed &= error <= ALLOWED_RATIO * rival
        served = f"{calls[0].backend:7}  {max(calls[0].splits()):6}"
        print(f"{layer:5}  {served}  {error:8.2e}  {rival:10.2e}  {error / rival:5.2f}")
    print(f"{'passed' if passed else 'FAILED'}: the ratio may be at most {ALLOWED_RATIO}")
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["capture", "compare"])
    parser.add_argument("file", type=Path)
    arguments = parser.parse_args()
    if arguments.action == "capture":
        capture(arguments.file)
        return 0
    if not arguments.file.is_file():
        parser.error(f"there is no {arguments.file}; make it with `capture`")
    return 0 if compare(arguments.file) else 1


if __name__ == "__main__":
    sys.exit(main())
