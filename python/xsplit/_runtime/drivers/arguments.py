"""The memory through which either vendor's driver takes a kernel's arguments."""

import ctypes

_MAX_BYTES = 4096


class ArgumentBuffer:
    """Each thread needs its own, since the driver reads it while the GIL is released."""

    def __init__(self, pointer_key: int, size_key: int, end_key: int) -> None:
        """The keys are those of the vendor's list of extra launch options."""
        self._data, self._size = ctypes.create_string_buffer(_MAX_BYTES), ctypes.c_size_t()
        data, size = map(ctypes.addressof, (self._data, self._size))
        self._options = (ctypes.c_void_p * 5)(pointer_key, data, size_key, size, end_key)
        self._address = ctypes.addressof(self._options)

    def fill(self, arguments: bytes) -> int:
        """The address of the options that point to them."""
        self._data.raw, self._size.value = arguments, len(arguments)
        return self._address
