"""`attn_implementation="xsplit"` for Hugging Face transformers.

The model's mask is the one source of what a query sees. A decode step lists its visible keys as a
table of one-token pages, so padding, windows, holes and the unused end of a static cache are all
skipped on the device, and the host never has to know which of them there are.
"""

import sys
import warnings
from contextlib import nullcontext
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .. import _api
from .._errors import ArgumentError, ArgumentTypeError, BackendError, FallbackWarning
from .._spec.formats import QUERY_DTYPES
from ._masks import read_mask, step_mask
from ._prefill import additive, attend_in_torch

__all__ = ["register"]

_NAME = "xsplit"
# These change what attention means or returns. Models pass many other keywords, which do not.
_UNSUPPORTED = ("indices", "block_indices", "head_mask", "output_attentions")
# The models that have been warned of, by their config's id and the reason.
_warned: WeakValueDictionary[tuple[int, str], Any] = WeakValueDictionary()


def register() -> None:
    """Makes "xsplit" a choice of `attn_implementation`. Calling it again does no harm."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError as error:
        raise BackendError(f"{error}; run `pip install transformers`") from error
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _mask)
    # Runs while torch.compile traces, in place of breaking the graph. Marked only here, because
    # marking imports the compiler.
    torch.compiler.assume_constant_result(_warn_of_layer)


def _warn_once(config: Any, reason: str) -> None:
    if (id(config), reason) not in _warned:
        message = f"xsplit does not serve this model's decode steps: {reason}"
        warnings.warn(message, FallbackWarning, stacklevel=2)
        _warned[id(config), reason] = config


def _warn_of_layer(module: Any, reason: str) -> None:
    _warn_once(getattr(module, "config", type(module)), f"{reason}, so torch's attention runs")


def _model_class(config: Any) -> Any:
    """transformers' own class for this config. None for other models, of which nothing is known."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_MAPPING

    kind = type(config)
    found = MODEL_MAPPING.get(kind, None) or MODEL_FOR_CAUSAL_LM_MAPPING.get(kind, None)
    return found if getattr(found, "__module__", "").startswith("transformers.models.") else None


def _accepts_implied_mask(config: Any) -> bool:
    """Whether None may stand for a plain causal mask, which saves Q x S memory.

    Support for SDPA is not enough: Doge has it, and builds its own mask on the one that it gets.
    A model that also runs on FlashAttention, which takes no mask, cannot depend on one.
    """
    model = _model_class(config)
    return model is not None and model._supports_sdpa and model._supports_flash_attn


def _warn_if_never_called(config: Any) -> None:
    model = _model_class(config)
    if model is None or config.get_text_config() is not config:
        return
    if not hasattr(sys.modules[model.__module__], "ALL_ATTENTION_FUNCTIONS"):
        _warn_once(config, f"{model.__name__} does not use transformers' attention interface")


def _mask(
    q_length: int,
    dtype: torch.dtype = torch.float32,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    **arguments: Any,
) -> Tensor | None:
    """Eager attention's additive mask, the one form that every model can work on."""
    from transformers.masking_utils import sdpa_mask

    config, eager = arguments.get("config"), not torch.compiler.is_compiling()
    if eager and q_length == 1:
        _warn_if_never_called(config)
    # To skip a mask, transformers reads the padding on the host, so a decode step never does.
    may_skip = eager and q_length > 1 and _accepts_implied_mask(config)
    visible = sdpa_mask(
        q_length=q_length,
        allow_is_causal_skip=allow_is_causal_skip and may_skip,
        allow_is_bidirectional_skip=allow_is_bidirectional_skip and may_skip,
        **arguments,
    )
    if visible is None:
        return None
    return step_mask(visible, dtype) if q_length == 1 else additive(visible, dtype)


def _as_pages(states: Tensor) -> Tensor:
    """`[B, Hkv, S, D]` as pages of one token, in place: row b's token s is page b * Hkv * S + s."""
    batch, heads, keys, width = states.shape
    pages = (batch - 1) * heads * keys + keys
    return states.contiguous().as_strided((pages, 1, heads, width), (width, width, keys * width, 1))


def _decode(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    sinks: Tensor | None,
    layer: int,
    **options: Any,
) -> Tensor:
    q = query.transpose(1, 2)
    q = q if q.stride(-1) == 1 else q.contiguous()
    listed, scores = read_mask(mask, key, layer)
    if scores is not None:
        bias = scores if bias is None else bias + scores
    if bias is not None:
        options["rel_bias"] = listed.by_distance(bias, query.size(1))
    rows = torch.arange(len(key), dtype=torch.int32, device=key.device)
    table = listed.positions + rows[:, None] * (key.size(1) * key.size(2))
    inputs = (q, _as_pages(key), _as_pages(value), listed.lengths, table)
    if sinks is None or sinks.dim() == 1:
        sinks = sinks if sinks is None or sinks.dtype == q.dtype else sinks.float()
        return _api.decode(*inputs, sinks=sinks, **options)
    out, lse = _api.decode(*inputs, return_lse=True, **options)
    # These sinks differ by token: `[B, H, 1, 1]`.
    return (out * (lse[..., None] - sinks.transpose(1, 2)).sigmoid()).to(out.dtype)


def _obstacle(module: Any, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> str | None:
    """Why `decode` cannot serve a step of one token."""
    if dropout > 0 or (getattr(module, "training", False) and query.requires_grad):
        return "it is in training mode (see model.eval())"
    if query.dtype not in QUERY_DTYPES or not query.dtype == key.dtype == value.dtype:
        return f"its queries, keys and values are {query.dtype}, {key.dtype} and {value.dtype}"
    for width in (key.size(3), value.size(3)):
        if not 16 <= width <= 512 or width % 8:
            return f"its head width, {int(width)}, is no multiple of 8 from 16 to 512"
    return None


def _check_mask(mask: Any, query: Tensor, keys: int) -> None:
    if not isinstance(mask, Tensor) or mask.dim() != 4:
        raise ArgumentError("attention_mask must reach attention as [B, 1 or Hq, Q, S], or None")
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise ArgumentTypeError(
            f"a 4-D attention_mask must be bool (True attends) or floating point (added to the "
            f"scores), got {mask.dtype}; for a mask of ones and zeros, pass attention_mask.bool()"
        )
    scores = (*query.shape[:3], keys)
    if any(n != 1 and n != m for n, m in zip(mask[..., :keys].shape, scores, strict=True)):
        raise ArgumentError(f"attention_mask is {list(mask.shape)}, for scores of {list(scores)}")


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
    if mask is not None:
        _check_mask(mask, query, key.size(2))
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if mask is None and causal and sliding_window and sliding_window < key.size(2):
        mask = _window_mask(query, key, sliding_window)
    sinks = sinks if s_aux is None else s_aux
    device = query.device.type
    autocasts = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
    if autocasts and query.dtype != torch.float64:
        # As eager attention's products would. Rotary leaves float32 keys beside 16-bit values.
        query, key, value = (t.to(torch.get_autocast_dtype(device)) for t in (query, key, value))
    inputs = (query, key, value, mask, position_bias, sinks)
    if query.size(2) == 1 and key.numel():
        obstacle = _obstacle(module, query, key, value, dropout)
        if obstacle is None:
            layer = getattr(module, "layer_idx", None) or 0
            with torch.autocast(device, enabled=False) if autocasts else nullcontext():
                return _decode(*inputs, layer, scale=scaling, softcap=softcap or None), None
        _warn_of_layer(module, obstacle)
    return attend_in_torch(*inputs, causal, scaling, softcap, dropout), None
