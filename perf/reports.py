"""Stored results: versioned JSON, named by kind and device."""

import json
import re
import sys
from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import xsplit

from . import HERE

RESULTS = HERE / "results"
_VERSION = 1
_PACKAGES = ("torch", "triton", "flashinfer", "fa3_fwd_interface", "sgl_kernel")


class PerfError(Exception):
    """A benchmark cannot run, or cannot be trusted."""


def device_name() -> str:
    if not torch.cuda.is_available():
        raise PerfError("this needs a GPU; `python -m perf static` needs none")
    return torch.cuda.get_device_name()


def file_name(kind: str, *parts: str) -> str:
    return "-".join(re.findall(r"[a-z0-9_]+", " ".join((kind, *parts)).lower())) + ".json"


def _version(package: str) -> str | None:
    if version := getattr(sys.modules.get(package), "__version__", None):
        return str(version)
    owners = metadata.packages_distributions().get(package) if package in sys.modules else None
    return metadata.version(owners[0]) if owners else None


def setup() -> dict[str, Any]:
    """What a measurement ran on. Call it afterwards, when the rivals have been imported."""
    versions = {name: found for name in _PACKAGES if (found := _version(name))}
    return {
        "device": device_name(),
        "date": date.today().isoformat(),
        "versions": {"xsplit": xsplit.__version__, **versions},
    }


def write(path: Path, kind: str, content: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    record = {"format": f"xsplit.perf.{kind}", "version": _VERSION, **content}
    # One line for each innermost record keeps the files short and their diffs readable.
    text = re.sub(
        r"[{\[][^{}\[\]]*[}\]]", lambda m: " ".join(m[0].split()), json.dumps(record, indent=1)
    )
    path.write_text(text + "\n")
    print(f"Wrote {path}")


def read(path: Path, kind: str) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
        found = record["format"], record["version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise PerfError(f"{path} is not a stored {kind} report: {error}") from error
    if found != (wanted := (f"xsplit.perf.{kind}", _VERSION)):
        raise PerfError(
            f"{path} is {found[0]} version {found[1]}, not {wanted[0]} version {wanted[1]}"
        )
    return record
