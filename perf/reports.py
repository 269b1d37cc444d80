"""Stored results: versioned JSON, named by kind and device."""

import json
import re
from contextlib import suppress
from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import xsplit

from . import HERE, PerfError, gpu

RESULTS = HERE / "results"
_VERSIONS = {"survey": 2}  # the others are at 1
_PACKAGES = ("triton", "flashinfer-python", "fa3-fwd", "sglang-kernel", "vllm")
_INNERMOST = re.compile(r"[{\[][^{}\[\]]*[}\]]")


def file_name(kind: str, *parts: str) -> str:
    return "-".join(re.findall(r"[a-z0-9_]+", " ".join((kind, *parts)).lower())) + ".json"


def setup(command: str) -> dict[str, Any]:
    """What a measurement runs on."""
    versions = {"xsplit": xsplit.__version__, "torch": str(torch.__version__)}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    today = date.today().isoformat()
    return {"device": gpu.name(), "date": today, "command": command, "versions": versions}


def write(path: Path, kind: str, content: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    head = {"format": f"xsplit.perf.{kind}", "version": _VERSIONS.get(kind, 1)}
    text = json.dumps(head | content, indent=1)
    # One line for each innermost record keeps the files short and their diffs readable.
    path.write_text(_INNERMOST.sub(lambda found: " ".join(found[0].split()), text) + "\n")


def read(path: Path, kind: str) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
        found = f"{record['format']} version {record['version']}"
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise PerfError(f"{path} is not a stored {kind} report: {error}") from error
    known = [f"xsplit.perf.{kind} version {n + 1}" for n in range(_VERSIONS.get(kind, 1))]
    if found not in known:
        raise PerfError(f"{path} is {found}, not {' or '.join(known)}")
    return record
