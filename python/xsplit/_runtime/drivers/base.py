"""What a backend asks of a vendor's driver."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from ..._spec.targets import DeviceFacts


class Function(NamedTuple):
    """A loaded kernel."""

    handle: Any
    threads: int
    shared_bytes: int  # dynamic
    overlaps: bool  # waits for its predecessor itself, so it may be launched before that ends


Launcher = Any  # a driver's own record of a function, its grid and its scalars


class Driver(Protocol):
    """Serves one device, from any thread. Every failure is a BackendError."""

    facts: DeviceFacts
    backend: str  # the vendor's native backend: "cuda" or "hip"

    def load(self, image: bytes, entry: str, shared_bytes: int) -> Any:
        """The handle of `entry` in a code object. Safe during graph capture."""
        ...

    def bind(self, function: Function, grid: tuple[int, int], scalars: bytes) -> Launcher: ...

    def submit(self, launchers: Sequence[Launcher], pointers: bytes) -> None:
        """Launch each on torch's current stream, with `pointers` and then its own scalars."""
        ...
