"""The NVIDIA driver, through cuda-bindings."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..._errors import BackendError
from ..._internals import stream_reader
from ..._spec.targets import DeviceFacts
from .arguments import ArgumentBuffer
from .base import Function, Launcher

try:
    from cuda.bindings import driver as cu
except ImportError as error:
    raise BackendError(f"{error}; run `pip install cuda-bindings`") from error

_MOST_CONFIGS = 4096
_TOO_OLD = (
    cu.CUresult.CUDA_ERROR_INVALID_IMAGE,
    cu.CUresult.CUDA_ERROR_NO_BINARY_FOR_GPU,
    cu.CUresult.CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
)

# Slow to make, and a configuration takes a copy.
_OVERLAP = cu.CUlaunchAttribute()
_OVERLAP.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_OVERLAP.value.programmaticStreamSerializationAllowed = 1


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        hint = "; the NVIDIA driver may be too old for this code" if result[0] in _TOO_OLD else ""
        raise BackendError(f"the CUDA driver reported {result[0].name}{hint}")
    return result[-1]


class _Configs(dict[tuple[Function, int], Any]):
    """Launch configurations by function and stream. Each launch fills in its grid."""

    def __missing__(self, key: tuple[Function, int]) -> Any:
        function, stream = key
        config = cu.CUlaunchConfig()
        config.blockDimX, config.blockDimY, config.blockDimZ = function.threads, 1, 1
        config.gridDimZ, config.sharedMemBytes = 1, function.shared_bytes
        config.hStream = cu.CUstream(stream)
        if function.overlaps:
            config.attrs, config.numAttrs = [_OVERLAP], 1
        if len(self) >= _MOST_CONFIGS:
            self.clear()
        self[key] = config
        return config


class _LaunchMemory(threading.local):
    def __init__(self) -> None:
        arguments = ArgumentBuffer(
            cu.CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT,
            cu.CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT,
            cu.CU_LAUNCH_PARAM_END_AS_INT,
        )
        self.parts = _Configs(), arguments  # a thread's own attributes are slow to look up


class CudaDriver:
    backend = "cuda"

    def __init__(self, index: int, facts: DeviceFacts) -> None:
        self.facts = facts
        self._current_stream = stream_reader(index)
        self._memory = _LaunchMemory()
        _checked(cu.cuInit(0))
        self._context = _checked(cu.cuDevicePrimaryCtxRetain(_checked(cu.cuDeviceGet(index))))
        self._context_id = int(self._context)

    @contextmanager
    def _current(self) -> Iterator[None]:
        _checked(cu.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()

    def load(self, image: bytes, entry: str, shared_bytes: int) -> Any:
        # Relaxed, so that a first call made during graph capture may load its kernels.
        relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        previous = _checked(cu.cuThreadExchangeStreamCaptureMode(relaxed))
        try:
            with self._current():
                module = _checked(cu.cuModuleLoadData(image))
                handle = _checked(cu.cuModuleGetFunction(module, entry.encode()))
                limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                _checked(cu.cuFuncSetAttribute(handle, limit, shared_bytes))
                return handle
        finally:
            cu.cuThreadExchangeStreamCaptureMode(previous)

    def submit(self, launchers: Sequence[Launcher], pointers: bytes) -> None:
        # Another device may be current, or none on a thread that has not used CUDA yet.
        if int(cu.cuCtxGetCurrent()[1]) == self._context_id:
            self._launch(launchers, pointers)
        else:
            with self._current():
                self._launch(launchers, pointers)

    def _launch(self, launchers: Sequence[Launcher], pointers: bytes) -> None:
        configs, arguments = self._memory.parts
        stream, filled = self._current_stream(), None
        for function, grid, scalars in launchers:
            if scalars != filled:
                filled, options = scalars, arguments.fill(pointers + scalars)
            config = configs[function, stream]
            config.gridDimX, config.gridDimY = grid
            result = cu.cuLaunchKernelEx(config, function.handle, 0, options)
            if result[0]:
                _checked(result)
