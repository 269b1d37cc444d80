"""GPUs, drivers and installed wheels that exist only as far as dispatch can tell."""

import hashlib
from importlib.metadata import distributions

import torch

from xsplit import BackendError
from xsplit._runtime import drivers as _drivers
from xsplit._runtime import wheels as _wheels
from xsplit._spec import manifest
from xsplit._spec.targets import TARGETS, DeviceFacts
from xsplit._spec.variants import source_hash, variants, wheel_backends
from xsplit._spec.version import VERSION


class FakeDriver:
    """Records what it is asked to load and launch. A handle is the code object itself."""

    def __init__(self, arch, sm_count=100):
        self.facts = DeviceFacts(f"a {arch} GPU", arch, sm_count)
        self.backend = "hip" if arch.startswith("gfx") else "cuda"
        self.refuses = lambda image: False
        self.loaded, self.launched = [], []

    def load(self, image, entry, shared_bytes):
        if self.refuses(image):
            raise BackendError("the CUDA driver reported CUDA_ERROR_INVALID_IMAGE")
        self.loaded.append(image)
        return image

    def submit(self, launchers, pointers):
        self.launched += [function for function, _, _ in launchers]


class Machine:
    """Starts with no GPU and no wheel."""

    def __init__(self, monkeypatch, site):
        self._site, self._drivers = site, {}
        self._monkeypatch = monkeypatch
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(self._drivers) - 1)
        monkeypatch.setattr(_drivers, "driver_for", self._drivers.__getitem__)
        monkeypatch.setattr(_drivers, "facts_for", lambda device: self._drivers[device].facts)
        monkeypatch.setattr(_wheels, "_stand_ins", {})
        monkeypatch.setattr(_wheels, "entry_points", self._entry_points)
        monkeypatch.setattr(_wheels, "installed", _wheels.installed.__wrapped__)

    def _entry_points(self, group):
        found = distributions(path=[str(self._site)])
        return [point for wheel in found for point in wheel.entry_points.select(group=group)]

    def plug(self, arch, sm_count=100):
        """The next GPU. The first also serves CPU tensors, so that calls can be made."""
        driver = FakeDriver(arch, sm_count)
        self._drivers.setdefault(torch.device("cpu"), driver)
        self._drivers[torch.device("cuda", len(self._drivers) - 1)] = driver
        return driver

    def install(self, name, stale=()):
        """A wheel whose code objects hold "TARGET BACKEND VARIANT". Returns their folder."""
        target, package = TARGETS[name], f"fake_xsplit_{name}"
        folder = self._site / package
        folder.mkdir()
        (folder / "__init__.py").touch()

        def code_object(variant):
            image = f"{name} {variant.backend} {variant.name}".encode()
            file = f"{variant.backend}-{variant.name}.bin"
            (folder / file).write_bytes(image)
            resources = manifest.Resources("entry", variant.threads, 32, 0)
            return manifest.CodeObject(file, hashlib.sha256(image).hexdigest(), resources)

        backends = wheel_backends(target)
        kernels = {b: {v.name: code_object(v) for v in variants(target, b)} for b in backends}
        hashes = {b: "other" if b in stale else source_hash(target, b) for b in backends}
        described = manifest.Manifest(name, VERSION, [], hashes, kernels)
        (folder / manifest.FILE_NAME).write_text(described.to_json())
        info = self._site / f"xsplit_{name}-{VERSION}.dist-info"
        info.mkdir()
        (info / "entry_points.txt").write_text(
            f"[{manifest.ENTRY_POINT_GROUP}]\n{name}={package}\n"
        )
        self._monkeypatch.syspath_prepend(self._site)
        return folder
