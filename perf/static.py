"""Compare what the compilers and the planner produce with stored values. Needs no GPU."""

import argparse
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from xsplit._planning.choices import Options
from xsplit._planning.explain import explain
from xsplit._runtime.wheels import Wheel
from xsplit._spec.targets import NAMED_DEVICES, TARGETS, DeviceFacts, Target
from xsplit._spec.variants import variants
from xsplit_build import ROOT, objects, toolchain, wheels
from xsplit_build.hip_toolchain import llvm_tool

from . import PerfError, reports
from .case import DROP_IN, STEP, Case
from .suite import SUITE

_STORED = reports.RESULTS / "static.json"
# How much worse than the stored value each figure may be. Compiler releases move the loose ones.
_MAY_GROW = {"registers": 1.15, "spill": 1, "shared": 1, "loop": 1.1, "wheel bytes": 1.2}
_MAY_SHRINK = {"blocks": 1, "balance": 0.99}
# By table, then by row, then by figure.
Figures = dict[str, dict[str, dict[str, float]]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shipped = [target.name for target in TARGETS.values() if target.shipped]
    parser.add_argument("--targets", nargs="+", choices=shipped, default=shipped)
    parser.add_argument("--update", action="store_true", help="store today's values")


class _Instruction(NamedTuple):
    address: int
    opcode: str
    jumps_to: int | None


def _disassemble(target: Target, file: Path) -> list[_Instruction]:
    if target.backend == "cuda":
        # Triton's wheel has one, and NVIDIA's nvcc package does not.
        tool = metadata.distribution("triton").locate_file("triton/backends/nvidia/bin/cuobjdump")
        text = toolchain.run([str(tool), "-sass", file])
        pattern = r"/\*(?P<at>[0-9a-f]{4,})\*/\s+(?:@\S+ )?(?P<op>\S+)(?:[^;]*?0x(?P<to>\w+))?"
    else:
        text = toolchain.run([llvm_tool("llvm-objdump"), "-d", f"--mcpu={target.arch}", file])
        pattern = r"(?m)^\s+(?P<op>\w+).*// (?P<at>[0-9A-F]+):(?:.*\+0x(?P<to>\w+)>)?"
    # See copy_streaming(). A twin cannot show this, since each arch is assembled anew.
    if illegal := re.search(r"LDGSTS.*desc\[UR\d*[13579]\]", text):
        raise PerfError(f"{file.name} for {target.name} has an illegal instruction: {illegal[0]}")
    lines = list(re.finditer(pattern, text))
    origin = int(lines[0]["at"], 16)

    def parsed(line: re.Match[str]) -> _Instruction:
        jumps_to = int(line["to"], 16) if line["to"] and "bra" in line["op"].lower() else None
        return _Instruction(int(line["at"], 16) - origin, line["op"], jumps_to)

    return list(map(parsed, lines))


def main_loop_instructions(target: Target, file: Path) -> int:
    """The shortest loop with matrix instructions, its rarely taken branches included."""
    code = _disassemble(target, file)
    products = [at for at, opcode, _ in code if re.match(r"HG?MMA|v_mfma", opcode)]
    loops = [
        sum(to <= other.address <= at for other in code)
        for at, _, to in code
        if to is not None and any(to <= product <= at for product in products)
    ]
    return min(loops, default=0)


def kernel_figures(target: Target, folder: Path) -> dict[str, dict[str, float]]:
    built = Wheel(folder).manifest.kernels[target.backend]
    rows: dict[str, dict[str, float]] = {}
    own = variants(target, target.backend)
    with ThreadPoolExecutor() as pool:
        files = (folder / built[variant.name].file for variant in own)
        loops = list(pool.map(partial(main_loop_instructions, target), files))
    for variant, loop in zip(own, loops, strict=True):
        used = built[variant.name].resources
        if variant.serves and not loop:
            raise PerfError(f"no main loop was found in {variant.name} for {target.name}")
        rows[variant.name] = {
            "registers": used.registers,
            "spill": used.spill_bytes,
            "shared": used.dynamic_shared_bytes + used.static_shared_bytes,
            "blocks": objects.resident_blocks(target, used),
            "loop": loop,
        }
    return rows


def balance_figures() -> Figures:
    options = Options("tuned", None, None)

    def balance(facts: DeviceFacts, case: Case) -> dict[str, float]:
        found = explain(facts, case.shape, options, case.lens, case.max_q_len, extra=case.extra)
        return {"balance": round(found.balance, 3)}

    devices = {facts.arch: facts for facts in NAMED_DEVICES.values()}.values()
    cases = [case for case in SUITE if not case.from_engine and case.group not in (STEP, DROP_IN)]
    return {
        f"planner on {d.name}": {case.name: balance(d, case) for case in cases} for d in devices
    }


def regressions(found: Figures, stored: Figures) -> list[str]:
    lines = []
    for table, rows in found.items():
        for row, figures in rows.items():
            if (before := stored.get(table, {}).get(row)) is None:
                lines.append(f"{table}, {row}: no stored values")
                continue
            for name, value in figures.items():
                grew = name in _MAY_GROW and value > before[name] * _MAY_GROW[name]
                if grew or value < before[name] * _MAY_SHRINK.get(name, 0):
                    lines.append(f"{table}, {row}: {name} is {value:g}, from {before[name]:g}")
    return lines


def run(args: argparse.Namespace) -> int:
    found = balance_figures()
    for target in (TARGETS[name] for name in args.targets):
        wheel = wheels.build_wheels(target, ROOT / "dist")[1]
        found[target.name] = kernel_figures(target, wheels.kernel_folder(target))
        found[target.name][target.wheel] = {"wheel bytes": wheel.stat().st_size}
    stored = reports.read(_STORED, "static")["figures"] if _STORED.exists() else {}
    if args.update:
        reports.write(_STORED, "static", {"figures": stored | found})
        print(f"Updated {_STORED}")
        return 0
    worse = regressions(found, stored)
    rows = sum(map(len, found.values()))
    print(*worse, f"{len(worse)} regressions in {rows} rows", sep="\n")
    if worse:
        print("If they are intended, run `nox -s perf-static -- --update`.")
    return int(bool(worse))
