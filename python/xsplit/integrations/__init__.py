"""Adapters for other libraries. Each imports its host only when it is used."""

from . import transformers

__all__ = ["transformers"]
