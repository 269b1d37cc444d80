"""Stand-ins for the decode functions of FlashAttention and FlashMLA. See docs/migrating.md."""

from ._flash_attn import flash_attn_3_with_kvcache, flash_attn_with_kvcache, get_scheduler_metadata
from ._flash_mla import flash_mla_with_kvcache, get_mla_metadata

__all__ = [
    "flash_attn_3_with_kvcache",
    "flash_attn_with_kvcache",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
    "get_scheduler_metadata",
]
