"""Finds the installed arch wheels, and loads code objects from them."""

import hashlib
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from .._errors import BackendError
from .._spec import manifest
from .._spec.targets import TARGETS, Target, capability, target_for
from .._spec.variants import source_hash
from .drivers.base import Driver, Function

_stand_ins: dict[str, "Wheel"] = {}


def _remedy(target: Target) -> str:
    return f"install the {target.wheel} wheel of this xsplit (`nox -s build-{target.name}`)"


class Wheel:
    """A folder of code objects and their manifest."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._functions: dict[tuple[Driver, str, str], Function] = {}
        try:
            self.manifest = manifest.Manifest.from_json((folder / manifest.FILE_NAME).read_text())
            self.target = TARGETS[self.manifest.target]
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise BackendError(f"the kernels in {folder} cannot be read ({error})") from error

    def require_match(self, backend: str) -> None:
        if self.manifest.source_hashes.get(backend) != source_hash(self.target, backend):
            raise BackendError(
                f"{self.target.wheel} {self.manifest.version} was built from other {backend} "
                f"sources than this xsplit; {_remedy(self.target)}"
            )

    def has(self, backend: str, name: str) -> bool:
        return name in self.manifest.kernels.get(backend, {})

    def _image(self, code: manifest.CodeObject) -> bytes:
        image = (self.folder / code.file).read_bytes()
        # Drivers take no length, and would read past the end of a truncated image.
        if hashlib.sha256(image).hexdigest() != code.sha256:
            raise OSError(f"{code.file} is damaged")
        return image

    def load(self, driver: Driver, backend: str, name: str) -> Function:
        if (driver, backend, name) not in self._functions:
            try:
                code = self.manifest.kernels[backend][name]
                image = self._image(code)
            except (KeyError, OSError) as error:
                raise BackendError(
                    f"{self.target.wheel} has no usable kernel {name} ({error}); "
                    f"{_remedy(self.target)}"
                ) from error
            used = code.resources
            try:
                handle = driver.load(image, used.entry, used.dynamic_shared_bytes)
            except BackendError as error:
                raise BackendError(
                    f"{self.target.wheel} did not load: {error}; install a newer GPU driver, "
                    "or build the wheel with the toolkit that matches this one"
                ) from error
            function = Function(handle, used.threads, used.dynamic_shared_bytes, used.overlaps)
            self._functions[driver, backend, name] = function
        return self._functions[driver, backend, name]


@cache
def installed() -> dict[str, Path]:
    """The folder of each installed wheel, by target name."""
    points = entry_points(group=manifest.ENTRY_POINT_GROUP)
    specs = {point.name: find_spec(point.module) for point in points}
    return {name: Path(spec.origin).parent for name, spec in specs.items() if spec and spec.origin}


@cache
def _open(folder: Path) -> Wheel:
    return Wheel(folder)


def stand_in(folder: Path) -> Wheel:
    """Use a build folder in place of its arch's wheel. Call it before the first dispatch."""
    wheel = Wheel(folder)
    _stand_ins.update(dict.fromkeys(wheel.target.archs, wheel))
    return wheel


def find(arch: str, backend: str) -> Wheel:
    """The wheel that holds `backend`'s kernels for `arch`, or a BackendError with the remedy."""
    target = target_for(arch)
    if target is None:
        raise BackendError(f"xsplit has no arch wheel for {arch}")
    # From sm_90 on, Triton compiles for one arch alone ("sm_100a"), and not for its family.
    if backend == "triton" and arch != target.arch and capability(arch) >= 90:
        raise BackendError(f"the Triton kernels of {target.wheel} do not run on {arch}")
    if arch in _stand_ins:
        wheel = _stand_ins[arch]
    elif target.name in installed():
        try:
            wheel = _open(installed()[target.name])
        except BackendError as error:
            raise BackendError(f"{error}; {_remedy(target)}") from error
    else:
        others = ", ".join(f"xsplit-{name}" for name in sorted(installed()))
        found = f" (only {others})" if others else ""
        raise BackendError(f"{target.wheel} is not installed{found}; {_remedy(target)}")
    wheel.require_match(backend)
    return wheel
