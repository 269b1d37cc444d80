"""The AMD driver, through hip-python."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..._errors import BackendError
from ..._internals import stream_reader
from ..._spec.targets import DeviceFacts
from .arguments import ArgumentBuffer
from .base import Launcher

try:
    from hip import hip
except ImportError as error:
    raise BackendError(f"{error}; run `pip install hip-python`") from error

_RUNTIME = "libamdhip64.so"
# Some releases of hip-python read only the first variable.
_POINT_AT = "put it first in LD_LIBRARY_PATH, and set ROCM_PATH to the folder above it"
# HIP_LAUNCH_PARAM_*, which hip-python does not export.
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 3
_TOO_OLD = (hip.hipError_t.hipErrorInvalidImage, hip.hipError_t.hipErrorNoBinaryForGpu)


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != hip.hipError_t.hipSuccess:
        hip.hipGetLastError()  # clears it, or torch's next launch would raise it as its own
        hint = "; ROCm may be too old for this wheel" if result[0] in _TOO_OLD else ""
        raise BackendError(f"the HIP runtime reported {result[0].name}{hint}")
    return result[-1]


def _loaded_runtimes() -> set[Path]:
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {Path(line.split(maxsplit=5)[-1]) for line in lines if f"/{_RUNTIME}" in line}


@contextmanager
def _rocm_at(runtime: Path | None) -> Iterator[None]:
    before = os.environ.get("ROCM_PATH")
    if runtime:
        os.environ["ROCM_PATH"] = str(runtime.parents[1])
    try:
        yield
    finally:
        os.environ.pop("ROCM_PATH", None)
        if before is not None:
            os.environ["ROCM_PATH"] = before


def _bind_runtime() -> None:
    """hip-python loads a runtime at its first call. Torch's streams mean nothing to another one."""
    try:
        with _rocm_at(next(iter(_loaded_runtimes()), None)):
            result = hip.hipInit(0)
    except RuntimeError as error:
        raise BackendError(
            f"hip-python found no HIP runtime ({error}); install a ROCm build of torch, "
            f"or name the folder of {_RUNTIME}: {_POINT_AT}"
        ) from error
    if len(runtimes := _loaded_runtimes()) > 1:
        raise BackendError(
            f"this process has loaded two HIP runtimes ({', '.join(sorted(map(str, runtimes)))}); "
            f"make hip-python load torch's, by naming its folder: {_POINT_AT}"
        )
    _checked(result)


class _LaunchMemory(threading.local):
    def __init__(self) -> None:
        self.arguments = ArgumentBuffer(_BUFFER_POINTER, _BUFFER_SIZE, _END)


class HipDriver:
    backend = "hip"

    def __init__(self, index: int, facts: DeviceFacts) -> None:
        self.facts = facts
        self._index = index
        self._current_stream = stream_reader(index)
        self._memory = _LaunchMemory()
        self._images: list[bytes] = []  # the runtime reads them for as long as they are loaded
        _bind_runtime()

    @contextmanager
    def _current(self) -> Iterator[None]:
        previous = _checked(hip.hipGetDevice())
        _checked(hip.hipSetDevice(self._index))
        try:
            yield
        finally:
            _checked(hip.hipSetDevice(previous))

    def load(self, image: bytes, entry: str, shared_bytes: int) -> Any:
        with self._current():
            module = _checked(hip.hipModuleLoadData(image))
            self._images.append(image)
            return _checked(hip.hipModuleGetFunction(module, entry.encode()))

    def submit(self, launchers: Sequence[Launcher], pointers: bytes) -> None:
        if _checked(hip.hipGetDevice()) == self._index:
            self._launch(launchers, pointers)
        else:
            with self._current():
                self._launch(launchers, pointers)

    def _launch(self, launchers: Sequence[Launcher], pointers: bytes) -> None:
        stream, filled = self._current_stream(), None
        for function, grid, scalars in launchers:
            if scalars != filled:
                filled, options = scalars, self._memory.arguments.fill(pointers + scalars)
            sizes = *grid, 1, function.threads, 1, 1, function.shared_bytes
            _checked(hip.hipModuleLaunchKernel(function.handle, *sizes, stream, None, options))
