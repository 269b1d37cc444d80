"""Turns the mask of a decode step into a list of visible keys, and a bias on them.

Anyone may edit a mask, so keys are always listed from what it holds when attention reads it. Only
a mask that the model has just made is listed once for all layers, and is known to hold no bias.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._planning.choices import wants_value_checks
from ._prefill import additive


class ListedKeys(NamedTuple):
    positions: Tensor  # `[B, S]`: each row's visible positions in order, then padding
    lengths: Tensor

    @classmethod
    def of(cls, visible: Tensor) -> "ListedKeys":
        batch, keys = visible.shape
        places = torch.where(visible, visible.cumsum(1) - 1, keys)  # hidden keys share a spare one
        index = torch.arange(keys, dtype=torch.int32, device=visible.device)
        positions = index.new_zeros(batch, keys + 1).scatter(1, places, index.expand(batch, keys))
        return cls(positions[:, :keys], visible.sum(1, dtype=torch.int32))

    def by_distance(self, bias: Tensor, heads: int) -> Tensor:
        """`bias [B, H, 1, S]` as `rel_bias`, which counts back from the last listed key."""
        batch, keys = self.positions.shape
        backwards = self.lengths[:, None] - 1 - torch.arange(keys, device=bias.device)
        order = self.positions.gather(1, backwards.clamp(min=0)).long()[:, None, None]
        bias = bias.expand(batch, -1, 1, keys)
        return (
            bias.gather(3, order.expand_as(bias)).float().expand(-1, heads, -1, -1).transpose(1, 2)
        )


@dataclass
class _FreshMask:
    visible: Tensor
    stamp: tuple[int, int, bool]
    last_layer: int = -1
    listed: ListedKeys | None = None


# Not an attribute of the mask, which a deep copy would inherit.
_fresh_masks = WeakIdKeyDictionary()


def _stamp(mask: Tensor) -> tuple[int, int, bool]:
    """A graph that did not make its mask may be replayed on any values, so capture counts too."""
    return mask._version, mask.data_ptr(), mask.is_cuda and torch.cuda.is_current_stream_capturing()


def step_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """The additive mask of one decode step."""
    if torch.compiler.is_compiling():
        return additive(visible, dtype)
    with torch.inference_mode(False):  # an inference tensor does not count its edits
        mask = additive(visible, dtype)
    _fresh_masks[mask] = _FreshMask(visible, _stamp(mask))
    return mask


def _if_fresh(mask: Tensor, layer: int) -> _FreshMask | None:
    fresh = None if torch.compiler.is_compiling() else _fresh_masks.get(mask)
    if fresh is None:
        return None
    # Edits through `.data` or NumPy are not counted, so a mask is trusted for one pass only.
    stale = layer <= fresh.last_layer or _stamp(mask) != fresh.stamp
    if not stale and (mask.is_cpu or wants_value_checks()):
        stale = not torch.equal(mask, additive(fresh.visible, mask.dtype))
    if stale:
        _fresh_masks.pop(mask, None)
        return None
    fresh.last_layer = layer
    return fresh


def _visible(scores: Tensor) -> Tensor:
    """`[B, S]`: the keys that some head sees. A NaN stays visible, and reaches the result."""
    return ~(scores <= torch.finfo(scores.dtype).min).all(1)[:, 0]


def read_mask(mask: Tensor | None, key: Tensor, layer: int) -> tuple[ListedKeys, Tensor | None]:
    """The keys that one query sees, and what the mask adds to their scores, if it may add any."""
    batch, keys = key.size(0), key.size(2)
    if mask is None:
        return ListedKeys.of(key.new_ones(batch, keys, dtype=torch.bool)), None
    if mask.shape == (batch, 1, 1, keys) and (fresh := _if_fresh(mask, layer)):
        if fresh.listed is None:
            fresh.listed = ListedKeys.of(_visible(mask))
        return fresh.listed, None
    scores = additive(mask[..., :keys], key.dtype)
    only_hides = mask.dtype == torch.bool and mask.size(1) == 1
    return ListedKeys.of(_visible(scores).expand(batch, keys)), None if only_hides else scores
