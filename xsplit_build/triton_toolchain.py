"""Triton's compiler."""

from xsplit._spec.targets import Target


def identify(target: Target) -> str:
    return "triton"
