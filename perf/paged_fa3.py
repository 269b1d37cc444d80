"""FlashAttention-3 on a paged cache, called as vLLM calls it on Hopper."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from . import PerfError
from .workload import Contender, Workload

_LIBRARY = "vllm_flash_attn/_vllm_fa3_C*.so"


@cache
def _operators() -> Any:
    """The library stands alone, so vLLM, which is slow to import, need not even be whole."""
    package = find_spec("vllm")
    for folder in (package and package.submodule_search_locations) or ():
        for library in Path(folder).glob(_LIBRARY):
            torch.ops.load_library(library)
            return torch.ops._vllm_fa3_C
    raise PerfError(f"the vllm package has no {_LIBRARY}")


def _call(operator: Any, **given: Any) -> Any:
    """Its many optional arguments have no defaults."""
    arguments = operator.default._schema.arguments
    absent = {a.name: None for a in arguments if isinstance(a.type, torch.OptionalType)}
    return operator(**absent | given)


def contender(most_splits: int, w: Workload) -> Contender | None:
    """With no `most_splits` it chooses. Its schedule, made once a step, is not timed."""
    shape, first = w.case.shape, w.calls[0]
    q, q_v = w.q.flatten(0, -3), None
    if shape.operator == "decode":
        caches = w.paged
    else:
        # It takes a latent key as two parts: the rotary dims as K, and the others as V.
        dims = (shape.value_dim, shape.head_dim - shape.value_dim)
        q_v, q = q.split(dims, -1)
        parts = [call["kv_cache"][:, :, None].split(dims, -1) for call in w.calls]
        caches = [(rotary, values) for values, rotary in parts]
    if caches[0][0].dtype != q.dtype:
        return None  # it reads fp8 only with fp8 queries, as the unpaged one is timed
    common = {
        "cu_seqlens_q": w.query_bounds,
        "seqused_k": first["seq_lens"],
        "max_seqlen_q": w.case.max_q_len,
        "max_seqlen_k": max(w.case.lens),
        "is_causal": True,
        "window_size_left": -1,
        "window_size_right": -1,
        "num_splits": most_splits,
        "sm_margin": 0,
    }
    schedule = _call(
        _operators().get_scheduler_metadata,
        batch_size=len(w.case.lens),
        num_heads=shape.q_heads,
        num_heads_k=shape.kv_heads,
        headdim=q.size(-1),
        headdim_v=shape.value_dim,
        qkv_dtype=q.dtype,
        page_size=w.page,
        max_seqlen_k_new=0,
        has_softcap=False,
        **common,
    )
    return lambda layer: _call(
        _operators().fwd,
        q=q,
        q_v=q_v,
        k=caches[layer][0],
        v=caches[layer][1],
        page_table=first["block_table"],
        softmax_scale=shape.head_dim**-0.5,
        softcap=0.0,
        is_rotary_interleaved=True,
        scheduler_metadata=schedule,
        cp_world_size=1,
        cp_rank=0,
        **common,
    )[0]
