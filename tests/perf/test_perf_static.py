"""The checks on compiled kernels and the planner, which need no GPU."""

import copy
import os
import shutil
import subprocess
import sys

import pytest

from perf import PerfError, static
from xsplit._planning import plan
from xsplit._planning.rules import UNSPLIT
from xsplit._spec.targets import TARGETS
from xsplit_build import ROOT

KERNEL = {"registers": 100, "spill": 0, "shared": 65536, "blocks": 2, "loop": 500}
STORED = {"sm90": {"kernel": KERNEL, "xsplit-sm90": {"wheel bytes": 3e6}}}


@pytest.mark.parametrize(
    ("row", "figure", "better", "worse"),
    [
        ("kernel", "registers", 90, 116),
        ("kernel", "spill", 0, 4),
        ("kernel", "shared", 32768, 65540),
        ("kernel", "blocks", 3, 1),
        ("kernel", "loop", 400, 551),
        ("xsplit-sm90", "wheel bytes", 1e6, 3.7e6),
    ],
)
def test_only_a_worse_figure_is_a_regression(row, figure, better, worse):
    found = copy.deepcopy(STORED)
    found["sm90"][row][figure] = better
    assert not static.regressions(found, STORED)
    found["sm90"][row][figure] = worse
    (line,) = static.regressions(found, STORED)
    assert line.startswith(f"sm90, {row}: {figure} is {worse:g}")


def test_a_kernel_without_stored_values_fails():
    assert static.regressions({"sm90": {"new": KERNEL}}, STORED) == ["sm90, new: no stored values"]


@pytest.mark.slow
def test_a_planner_that_stops_splitting_loses_balance(monkeypatch):
    before = static.balance_figures()
    monkeypatch.setattr(plan, "schedule_for", lambda *_: UNSPLIT)
    lines = static.regressions(static.balance_figures(), before)
    assert sum("llama8-one-long: balance" in line for line in lines) == len(before)


@pytest.mark.slow
def test_a_planted_spill_fails(tmp_path, require_compilers):
    require_compilers(TARGETS["sm120"])
    for name in ("kernels", "perf", "python", "xsplit_build"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("CMakeLists.txt", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    # So many blocks leave each thread too few registers.
    plant = "#undef XSPLIT_BLOCKS_PER_SM\n#define XSPLIT_BLOCKS_PER_SM 12\n"
    for source in tmp_path.glob("kernels/cuda/*/*.cu"):
        source.write_text(plant + source.read_text())
    # Triton's kernels could come first, and take ten minutes.
    with (tmp_path / "python/xsplit/_spec/variants/__init__.py").open("a") as table:
        table.write("wheel_backends = lambda target: (target.backend,)\n")
    done = subprocess.run(
        [sys.executable, "-m", "perf", "static", "--targets", "sm120"],
        cwd=tmp_path,
        env=os.environ
        | {"PYTHONPATH": str(tmp_path / "python"), "CI": "1"},  # or a spill only warns
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and "for sm120 spills" in done.stdout, done.stdout + done.stderr
    assert not list(tmp_path.glob("dist/xsplit_sm120*"))


def test_a_copy_that_ptxas_made_illegal_fails(monkeypatch):
    def listing(operands):
        monkeypatch.setattr(
            static.toolchain, "run", lambda _: f"/*01d0*/ LDGSTS.E.128 {operands} ;"
        )
        return static.main_loop_instructions(TARGETS["sm100"], ROOT / "kernel.cubin")

    assert listing("[R11], desc[UR14][R4.64], !P0") == 0
    with pytest.raises(PerfError, match="sm100 has an illegal instruction"):
        listing("[R9+UR0], desc[UR1][R2.64], !P0")
