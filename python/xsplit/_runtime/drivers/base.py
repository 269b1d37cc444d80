"""What a backend asks of a vendor's driver."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ..._spec.targets import DeviceFacts


@dataclass(frozen=True, eq=False, slots=True)
class Function:
    """A loaded kernel."""

    handle: Any
    threads: int
    shared_bytes: int  # dynamic
    overlaps: bool  # waits for its predecessor itself, so it may be launched before that ends


Launcher = tuple[Function, tuple[int, int], bytes]  # with its grid and its scalars


class Driver(Protocol):
    """Serves one device, from any thread. Every failure is a BackendError."""

    facts: DeviceFacts
    backend: str  # the vendor's native backend: "cuda" or "hip"

    def load(self, image: bytes, entry: str, shared_bytes: int) -> Any:
        """The handle of `entry` in a code object. Safe during graph capture."""
        ...

    def submit(self, launchers: Sequence[Launcher], pointers: bytes) -> None:
        """Launch each on torch's current stream, with `pointers` and then its own scalars."""
        ...
