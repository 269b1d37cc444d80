"""Stands in for the AMD driver, so that the whole library runs on CPU tensors."""

from functools import cache

import torch

from xsplit._problem.checks.tensors import span_bytes
from xsplit._runtime import drivers, prefixes, small, states, wheels, writes
from xsplit._runtime.backends.native import NativeBackend
from xsplit._runtime.backends.triton import TritonBackend

from . import code_object
from .machine import Fault, Program, Region


@cache
def _program(image, entry):
    return Program(code_object.read(image, entry))


class EmulatedDriver:
    """A launch may touch only the tensors of its call, and write only out, lse and scratch."""

    backend = "hip"

    def __init__(self, facts, target):
        self.facts = facts
        self.launched = []  # the program of every launch so far
        self.substitutes = {}  # programs to run in place of others
        self._target = target
        self._regions = []

    def load(self, image, entry, shared_bytes):
        program = _program(image, entry)
        if program.code.arch != self.facts.arch:
            raise Fault(f"a code object for {program.code.arch} was loaded on {self.facts.arch}")
        if program.code.static_lds_bytes + shared_bytes > self._target.block_shared_bytes:
            raise Fault(f"{entry} needs more LDS than {self.facts.arch} has")
        return program

    def submit(self, launchers, pointers):
        for function, grid, scalars in launchers:
            program = function.handle
            self.launched.append(program)
            self.substitutes.get(program, program).run(
                grid, function.threads, function.shared_bytes, pointers + scalars, self._regions
            )

    def watching(self, prepare):
        """A backend's `prepare`, whose runners tell this driver what their pointers belong to."""

        def prepare_watched(*arguments):
            runner = prepare(*arguments)

            def run(inputs, addresses, *outputs):
                self._regions = [
                    Region(tensor.data_ptr(), span_bytes(tensor), writable)
                    for tensors, writable in ((inputs, False), (outputs, True))
                    for tensor in tensors
                    if tensor is not None
                ]
                runner(inputs, addresses, *outputs)

            return run

        return prepare_watched


def watch_small_kernels(driver, monkeypatch):
    """A launch may touch only its call's tensors, and the results that are then made for it."""
    new_empty = torch.Tensor.new_empty

    def allow(tensor):
        driver._regions.append(Region(tensor.data_ptr(), span_bytes(tensor), True))
        return tensor

    def prepare(make, call, backend):
        driver._regions = []
        for tensor in filter(torch.is_tensor, call):
            allow(tensor)
        return small.prepare(make, call, backend)

    for module in (prefixes, states, writes):
        monkeypatch.setattr(module, "prepare", prepare)
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *a, **k: allow(new_empty(*a, **k)))


def install(monkeypatch, folder, facts):
    """Makes the CPU a GPU with these facts, whose wheel is unpacked in `folder`."""
    monkeypatch.setattr(wheels, "_stand_ins", {})
    driver = EmulatedDriver(facts, wheels.stand_in(folder).target)
    monkeypatch.setattr(drivers, "facts_for", lambda device: facts)
    monkeypatch.setattr(drivers, "driver_for", lambda device: driver)
    for backend in (NativeBackend, TritonBackend):
        monkeypatch.setattr(backend, "prepare", driver.watching(backend.prepare))
    return driver
