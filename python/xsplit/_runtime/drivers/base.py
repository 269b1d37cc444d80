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


Launcher = Any  # a driver's own record of a function and its grid


class Driver(Protocol):
    """Serves one device, from any thread. Every failure is a BackendError."""

    facts: DeviceFacts
    backend: str  # the vendor's native backend: "cuda" or "hip"

    def load(self, image: bytes, entry: str, shared_bytes: int) -> Any:
        """The handle of `entry` in a code object. Safe during graph capture."""
        ...

    def bind(self, function: Function, grid: tuple[int, int]) -> Launcher: ...

    def submit(self, launchers: Sequence[Launcher], arguments: bytes) -> None:
        """Launch each in turn, with the same packed arguments, on torch's current stream."""
        ...
