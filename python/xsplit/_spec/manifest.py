"""The manifest that an arch wheel holds beside its code objects."""

import json
from dataclasses import asdict, dataclass
from typing import Self

FILE_NAME = "manifest.json"
ENTRY_POINT_GROUP = "xsplit.kernels"
FORMAT = 1


@dataclass(frozen=True)
class Resources:
    """What a compiler reports about one code object."""

    entry: str
    threads: int
    registers: int  # of one thread
    dynamic_shared_bytes: int
    static_shared_bytes: int = 0
    spill_bytes: int = 0  # any use of per-thread scratch memory
    overlaps: bool = False  # see `Function.overlaps`


@dataclass(frozen=True)
class CodeObject:
    file: str
    sha256: str
    resources: Resources

    @classmethod
    def from_dict(cls, record: dict) -> Self:
        return cls(record["file"], record["sha256"], Resources(**record["resources"]))


@dataclass(frozen=True)
class Manifest:
    target: str
    version: str
    argument_layout: list[str]
    source_hashes: dict[str, str]  # by backend
    kernels: dict[str, dict[str, CodeObject]]  # by backend, then by variant

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=1)

    @classmethod
    def from_json(cls, text: str) -> Self:
        record = json.loads(text)
        if (found := record.pop("format")) != FORMAT:
            raise ValueError(f"its manifest has format {found}, and this xsplit reads {FORMAT}")
        kernels = {
            backend: {name: CodeObject.from_dict(entry) for name, entry in entries.items()}
            for backend, entries in record.pop("kernels").items()
        }
        return cls(**record, kernels=kernels)
