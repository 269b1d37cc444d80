"""The features that the kernels of every backend honour, by operator.

They are listed, and not taken from `operators.py`: no kernel honours a new row there yet. A variant
that does more or less than these says so itself.
"""

from ..cache_formats import MIXABLE, NVFP4
from .variant import KernelKey

_PAGED = ("scale", "causal", "block_table", "page_indptr", "cu_seqlens_q", "prefixes")

USUAL_FEATURES = {
    "decode": (
        *_PAGED,
        *("seq_starts", "window", "draft_mask", "softcap", "sinks", "rel_bias", "alibi_slopes"),
        *("k_scales", "v_scale", "v_scales"),
    ),
    "mla_decode": _PAGED,
    "sparse_decode": (
        *("scale", "sinks", "main_lengths", "main_indptr", "main_fp8"),
        *("extra", "extra_indices", "extra_lengths", "extra_indptr", "extra_fp8"),
    ),
}


def features_for(key: KernelKey) -> tuple[str, ...]:
    """The usual ones, and those that come with the format of the cache."""
    own: tuple[str, ...] = ()
    if key.cache == NVFP4.name:
        own = ("k_block_scales", "v_block_scales")
    elif key.cache in MIXABLE:
        own = ("extra_format",)
    elif key.operator != "decode" and key.cache.startswith("float8"):
        own = ("k_scales", "v_scale", "v_scales")
    return USUAL_FEATURES[key.operator] + own
