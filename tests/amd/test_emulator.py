"""The emulator catches what it claims to, in small kernels and in the shipped ones."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest
from emulator import code_object, disassembly
from emulator.cases import AMD_TARGETS, CPU, every_target
from emulator.machine import Fault, Program, Region
from emulator.probes import THREADS, probe

from xsplit._gate import Dense, GateFailure, Mla, Subject, assert_close
from xsplit._spec import abi
from xsplit._spec.targets import TARGETS
from xsplit_build import objects

pytestmark = pytest.mark.slow
pytest_plugins = ["emulator.fixtures"]

WORDS = np.arange(1, THREADS + 1, dtype=np.uint32) ** 2


@pytest.fixture
def run_probe(clang, tmp_path):
    def run(name, q=WORDS, change=lambda code: code):
        built = objects.compile_one(TARGETS["gfx942"], probe(name), tmp_path)
        code = code_object.read((tmp_path / built.file).read_bytes(), abi.ENTRY)
        out = np.zeros(THREADS, q.dtype)
        pointers = {"q": q.ctypes.data, "out": out.ctypes.data}
        arguments = abi.POINTER_BLOCK.pack(*(pointers.get(field.name, 0) for field in abi.POINTERS))
        regions = [Region(array.ctypes.data, array.nbytes, array is out) for array in (q, out)]
        Program(change(code)).run((1, 1), THREADS, 0, arguments.ljust(abi.SIZE, b"\0"), regions)
        return out

    return run


def replaced(code, indices, text):
    """`code` with other instructions at `indices`. `text` makes each from the one it replaces."""
    instructions = list(code.instructions)
    for index in indices:
        old = instructions[index]
        (instructions[index],) = disassembly.parse(
            f"\t{text(old.text)} // {old.address:X}: 00000000"
        )
    return replace(code, instructions=instructions)


def without(code, indices):
    return replaced(code, indices, lambda _: "s_nop 0")


def find(code, pattern):
    return [
        n for n, instruction in enumerate(code.instructions) if re.match(pattern, instruction.text)
    ]


def test_waves_exchange_through_lds(run_probe):
    assert (run_probe("reverse") == WORDS[::-1]).all()


def test_the_schedules_prefix_sum(run_probe):
    assert (run_probe("running_sum") == WORDS.reshape(-1, 64).cumsum(1).flatten()).all()


def test_the_schedules_division_of_wide_numbers(run_probe):
    """Only a batch far too large to emulate takes this path in a kernel."""
    draw = random.Random(0)
    pairs = [[draw.getrandbits(draw.randint(1, 64)) | 1 for _ in "nd"] for _ in range(THREADS)]
    assert run_probe("quotient", np.array(pairs, np.uint64)).tolist() == [n // d for n, d in pairs]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("read_past_the_end", "read out of bounds.*global_load"),
        ("read_before_the_start", "read out of bounds"),
        ("write_to_an_input", "write out of bounds"),
        ("read_past_lds", "LDS access out of bounds"),
        ("read_unwritten_lds", "read of unwritten LDS"),
        ("read_without_a_barrier", "no barrier between write and read"),
        ("overwrite_without_a_barrier", "no barrier between read and write"),
        ("write_together", "no barrier between two writes"),
        ("barrier_in_one_wave", "only some waves reach a barrier"),
        ("unknown_opcode", "not emulated: v_sin_f32"),
    ],
)
def test_a_faulty_kernel_is_caught(run_probe, name, message):
    with pytest.raises(Fault, match=message):
        run_probe(name)


def test_a_barrier_does_not_stand_in_for_a_wait(run_probe):
    def drop_the_wait_before_it(code):
        (write,), (barrier,) = find(code, "ds_write"), find(code, "s_barrier")
        return without(code, [n for n in find(code, "s_waitcnt") if write < n < barrier])

    with pytest.raises(Fault, match="an LDS write may not have landed"):
        run_probe("reverse", change=drop_the_wait_before_it)


class Planter:
    """Runs a call once as it is, and then with faults planted in its split kernel."""

    def __init__(self, driver, backend, spec):
        self._driver, self._subject, self._call = driver, Subject(backend, CPU), spec.build(CPU)
        self._want = self._call.reference()
        self._check()
        self.program = driver.launched[0]

    def _check(self):
        assert_close(self._subject.launch(self._call, num_splits=1)[0], self._want)

    def hottest(self, pattern):
        """The instructions that match and that the call runs most often."""
        found, executions = find(self.program.code, pattern), self.program.executions
        most = max(executions[found])
        assert most
        return [index for index in found if executions[index] == most]

    def run_with(self, code):
        self._driver.substitutes[self.program] = Program(code)
        self._check()


@pytest.fixture(
    params=[
        pytest.param((target, backend, spec), id=f"{target}-{backend}-{spec.operator}")
        for target in AMD_TARGETS
        for backend in ("hip", "triton")
        for spec in (Dense((600,), 16, 1), Mla((300,)))
    ]
)
def planter(request, emulate):
    target, backend, spec = request.param
    return Planter(emulate(target), backend, spec)


def test_a_removed_barrier_is_caught(planter):
    with pytest.raises(Fault, match=r"LDS race|unwritten LDS"):
        planter.run_with(without(planter.program.code, planter.hottest("s_barrier")))


@pytest.mark.parametrize("counter", ["vmcnt", "lgkmcnt"])
def test_a_removed_wait_is_caught(planter, counter):
    with pytest.raises(Fault, match="missing wait"):
        planter.run_with(without(planter.program.code, planter.hottest(f"s_waitcnt.*{counter}")))


def test_a_wait_for_one_load_too_few_is_caught(planter):
    def loosened(text):
        return re.sub(r"(?<=vmcnt\()\d+", lambda count: str(int(count[0]) + 1), text)

    code = planter.program.code
    with pytest.raises(Fault, match="missing wait"):
        planter.run_with(replaced(code, find(code, "s_waitcnt.*vmcnt"), loosened))


def test_a_wrong_lane_in_a_product_is_caught(planter):
    """With A and B exchanged, every sum lands in the lane of its transpose."""

    def exchanged(text):
        result, a, b, c = text.split(", ")
        return ", ".join([result, b, a, c])

    with pytest.raises(GateFailure, match="is off by"):
        planter.run_with(replaced(planter.program.code, planter.hottest("v_mfma")[-1:], exchanged))


@every_target
def test_a_wrong_lane_in_a_shuffle_is_caught(emulate, target):
    planter = Planter(emulate(target), "hip", Dense((600,), 16, 1))
    shuffle = planter.hottest("ds_bpermute")[-1:]
    with pytest.raises(GateFailure, match="is off by"):
        planter.run_with(replaced(planter.program.code, shuffle, lambda text: f"{text} offset:4"))
