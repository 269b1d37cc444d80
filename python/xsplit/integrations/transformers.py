"""`attn_implementation="xsplit"` for Hugging Face transformers.

The model's mask is the one source of what a query sees. A decode step lists its visible keys as a
table of one-token pages, so padding, windows, holes and the unused end of a static cache are all
skipped on the device, and the host never has to know which of them there are.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _api
from .._errors import ArgumentError, BackendError
from .._spec.formats import QUERY_DTYPES
from ._prefill import additive, attend_in_torch

__all__ = ["register"]

_NAME = "xsplit"
# These change what attention means or returns. Models pass many other keywords, which do not.
_UNSUPPORTED = ("indices", "block_indices", "head_mask", "output_attentions")


def register() -> None:
    """Makes "xsplit" a choice of `attn_implementation`. Calling it again does no harm."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError as error:
        raise BackendError(f"{error}; run `pip install transformers`") from error
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _mask)


def _list_keys(visible: Tensor) -> tuple[Tensor, Tensor]:
    """From bool `[B, S]`: each row's visible positions, in order and then padding; their count."""
    batch, keys = visible.shape
    places = torch.where(visible, visible.cumsum(1) - 1, keys)  # hidden keys share a spare place
    index = torch.arange(keys, dtype=torch.int32, device=visible.device)
    positions = index.new_zeros(batch, keys + 1).scatter(1, places, index.expand(batch, keys))
    return positions[:, :keys], visible.sum(1, dtype=torch.int32)


def _accepts_implied_mask(config: Any) -> bool:
    """Models written for SDPA take None for a plain causal mask, which saves Q x S memory."""
    from transformers import MODEL_MAPPING

    return getattr(MODEL_MAPPING.get(type(config), None), "_supports_sdpa", False)


def _mask(
    q_length: int,
    dtype: torch.dtype = torch.float32,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    **arguments: Any,
) -> Tensor | None:
    """Eager attention's additive mask, the one form that every model can work on."""
    from transformers.masking_utils import sdpa_mask

    # To skip a mask, transformers reads the padding on the host, so a decode step never does.
    may_skip = q_length > 1 and not torch.compiler.is_compiling()
    may_skip = may_skip and _accepts_implied_mask(arguments.get("config"))
    visible = sdpa_mask(
        q_length=q_length,
        allow_is_causal_skip=allow_is_causal_skip and may_skip,
        allow_is_bidirectional_skip=allow_is_bidirectional_skip and may_skip,
        **arguments,
    )
    if visible is None:
        return None
    mask = additive(visible, dtype)
    if q_length == 1:
        # Listed once a step, for all layers. It also shows that this mask only hides keys.
        mask._xsplit_keys = _list_keys(visible[:, 0, 0])  # type: ignore[attr-defined]
    return mask


def _listed_keys(mask: Tensor, batch: int, keys: int) -> tuple[Tensor, Tensor] | None:
    """The list that `_mask` made, unless the mask has been changed since."""
    listed = getattr(mask, "_xsplit_keys", None)
    if listed is None or listed[0].shape != (batch, keys):
        return None
    versioned = not torch.compiler.is_compiling() and not mask.is_inference()
    return None if versioned and mask._version else listed


def _as_pages(states: Tensor) -> Tensor:
    """`[B, Hkv, S, D]` as pages of one token, in place: row b's token s is page b * Hkv * S + s."""
    batch, heads, keys, width = states.shape
    pages = (batch - 1) * heads * keys + keys
    return states.contiguous().as_strided((pages, 1, heads, width), (width, width, keys * width, 1))


def _select_keys(
    query: Tensor, key: Tensor, mask: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`seq_lens`, `block_table` and `rel_bias` for any mask and bias on one query."""
    (batch, heads), (kv_heads, keys) = query.shape[:2], key.shape[1:3]
    listed = None if mask is None else _listed_keys(mask, batch, keys)
    if listed is None:
        visible = query.new_ones(1, 1, dtype=torch.bool)
        if mask is not None:
            scores = additive(mask[..., :keys], query.dtype)
            visible = (scores > torch.finfo(scores.dtype).min).any(1)[:, 0]
            if mask.dtype != torch.bool or mask.size(1) > 1:
                bias = scores if bias is None else bias + scores
        listed = _list_keys(visible.expand(batch, keys))
    positions, lengths = listed
    rows = torch.arange(batch, dtype=torch.int32, device=query.device)
    table = positions + rows[:, None] * (kv_heads * keys)
    if bias is None:
        return lengths, table, None
    # rel_bias goes by distance from the last listed key.
    backwards = (lengths[:, None] - 1 - torch.arange(keys, device=query.device)).clamp(min=0)
    order = positions.gather(1, backwards).long()[:, None, None]
    bias = bias.expand(batch, -1, 1, keys)
    bias = bias.gather(3, order.expand_as(bias)).float().expand(-1, heads, -1, -1)
    return lengths, table, bias.transpose(1, 2)


def _decode(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    sinks: Tensor | None,
    **options: Any,
) -> Tensor:
    q = query.transpose(1, 2)
    q = q if q.stride(-1) == 1 else q.contiguous()
    lengths, table, options["rel_bias"] = _select_keys(query, key, mask, bias)
    inputs = (q, _as_pages(key), _as_pages(value), lengths, table)
    if sinks is None or sinks.dim() == 1:
        sinks = sinks if sinks is None or sinks.dtype == q.dtype else sinks.float()
        return _api.decode(*inputs, sinks=sinks, **options)
    out, lse = _api.decode(*inputs, return_lse=True, **options)
    # These sinks differ by token: `[B, H, 1, 1]`.
    return (out * (lse[..., None] - sinks.transpose(1, 2)).sigmoid()).to(out.dtype)


def _is_decode_step(query: Tensor, key: Tensor, value: Tensor) -> bool:
    dtypes_fit = query.dtype in QUERY_DTYPES and query.dtype == key.dtype == value.dtype
    widths_fit = all(
        16 <= width <= 512 and width % 8 == 0 for width in (key.size(3), value.size(3))
    )
    return query.size(2) == 1 and key.numel() > 0 and dtypes_fit and widths_fit


def _window_mask(query: Tensor, key: Tensor, window: int) -> Tensor:
    """What no mask means in a causal layer with a window."""
    q_len, keys = query.size(2), key.size(2)
    positions = torch.arange(keys, device=query.device)
    own = positions[-1:] if q_len == 1 else positions[:q_len]
    distances = own[:, None] - positions
    return ((distances >= 0) & (distances < window))[None, None]


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """`query [B, Hq, Q, D]` over `key` and `value [B, Hkv, S, D]`, to `[B, Q, Hq, D]`."""
    mask = attention_mask
    # Packed sequences are fine where a mask keeps them apart.
    for name in _UNSUPPORTED if mask is not None else (*_UNSUPPORTED, "cu_seq_lens_q"):
        if others.get(name) is not None and others[name] is not False:
            raise ArgumentError(
                f'attn_implementation="{_NAME}" does not support {name}; use "eager" for this'
            )
    if mask is not None and (not isinstance(mask, Tensor) or mask.dim() != 4):
        raise ArgumentError("attention_mask must reach attention as [B, 1 or Hq, Q, S], or None")
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if mask is None and causal and sliding_window and sliding_window < key.size(2):
        mask = _window_mask(query, key, sliding_window)
    sinks = sinks if s_aux is None else s_aux
    inputs = (query, key, value, mask, position_bias, sinks)
    trains = dropout > 0 or (getattr(module, "training", False) and query.requires_grad)
    if _is_decode_step(query, key, value) and not trains:
        return _decode(*inputs, scale=scaling, softcap=softcap or None), None
    return attend_in_torch(*inputs, causal, scaling, softcap, dropout), None
