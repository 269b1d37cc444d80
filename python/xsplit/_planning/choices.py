"""Resolves `policy`, `num_splits` and `backend` from arguments and the environment."""

import os
from typing import Any, NamedTuple

from .._errors import ArgumentError, ArgumentTypeError, XsplitError
from .._internals import environment_reader
from .._problem.checks.scalars import MAX_KEYS, MAX_SPLITS, choice, integer
from .policies import POLICIES
from .rules import ChunkRule, SplitConfig, StepTable, parse_schedule

BACKENDS = ("cuda", "hip", "triton", "torch")
NumSplits = int | ChunkRule


class Environment(NamedTuple):
    """The raw text of each XSPLIT_ variable."""

    backend: str | None
    policy: str | None
    num_splits: str | None
    split_chunk: str | None
    check: str | None


_VARIABLES = tuple(f"XSPLIT_{name.upper()}" for name in Environment._fields)
environment_fingerprint = environment_reader(_VARIABLES)


def read_environment() -> Environment:
    return Environment(*(os.environ.get(name, "").strip() or None for name in _VARIABLES))


class Options(NamedTuple):
    policy: str
    rule: ChunkRule | None  # overrides the policy's schedule
    backend: str | None


def chunk_rule(num_splits: Any, name: str = "num_splits") -> ChunkRule:
    if isinstance(num_splits, ChunkRule):
        return num_splits
    try:
        return SplitConfig(1, integer(name, num_splits, 1, MAX_SPLITS))
    except ArgumentTypeError:
        raise ArgumentTypeError(
            f"{name} must be a count, a SplitConfig or a StepTable, got {num_splits!r}"
        ) from None


def parse_rule(name: str, text: str) -> ChunkRule:
    """A count, or the label of a SplitConfig or a StepTable."""
    try:
        digits = text.strip().isascii() and text.strip().isdigit()
        return chunk_rule(int(text) if digits else parse_schedule(text), name)
    except XsplitError:
        raise ArgumentError(
            f"{name} must be a count from 1 to {MAX_SPLITS}, or a label like "
            f"{SplitConfig(64, 256).label!r} or {StepTable({512: 32}, 64).label!r}; got {text!r}"
        ) from None


def _rule_from(env: Environment) -> ChunkRule | None:
    rule = parse_rule("XSPLIT_NUM_SPLITS", env.num_splits) if env.num_splits else None
    if env.split_chunk is None:
        return rule
    if not (env.split_chunk.isascii() and env.split_chunk.isdigit()):
        raise ArgumentError(
            f"XSPLIT_SPLIT_CHUNK must be a number of tokens, got {env.split_chunk!r}"
        )
    if env.num_splits and not env.num_splits.isdigit():
        raise ArgumentError(
            f"XSPLIT_SPLIT_CHUNK needs XSPLIT_NUM_SPLITS to be a count, got {env.num_splits!r}"
        )
    chunk = integer("XSPLIT_SPLIT_CHUNK", int(env.split_chunk), 1, MAX_KEYS)
    return SplitConfig(chunk, rule.max_chunks if rule else MAX_SPLITS)


def _chosen(name: str, argument: Any, variable: str | None, choices: tuple[str, ...]) -> str | None:
    if argument is not None:
        return choice(name, argument, choices)
    return variable and choice(f"XSPLIT_{name.upper()}", variable, choices)


def resolve_options(policy: Any, num_splits: Any, backend: Any) -> Options:
    env = read_environment()
    options = Options(
        _chosen("policy", policy, env.policy, POLICIES) or "tuned",
        _rule_from(env) if num_splits is None else chunk_rule(num_splits),
        _chosen("backend", backend, env.backend, BACKENDS),
    )
    if options.policy == "per_token" and options.rule and options.rule.max_chunks > 1:
        source = "XSPLIT_NUM_SPLITS or XSPLIT_SPLIT_CHUNK" if num_splits is None else "num_splits"
        origin = "XSPLIT_POLICY" if policy is None else "policy"
        raise ArgumentError(
            f"{origin} 'per_token' fixes its own splits, so {source} must be 1 or unset; "
            f"got {options.rule.label}"
        )
    return options


def wants_value_checks() -> bool:
    text = read_environment().check or "0"
    on = ("1", "true", "yes", "on")
    return choice("XSPLIT_CHECK", text, (*on, "0", "false", "no", "off")) in on
