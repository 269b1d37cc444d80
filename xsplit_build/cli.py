"""The build's commands. CMake calls `list`, `compile` and `manifest`."""

import argparse
import re
import sys
from pathlib import Path

from xsplit._spec.targets import TARGETS

from . import ROOT, BuildError, objects, support, wheels


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m xsplit_build", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text)
        sub.add_argument("target", choices=TARGETS)
        return sub

    wheel = command("wheel", "build the target's wheel and the core wheel")
    wheel.add_argument("--dist", type=Path, default=ROOT / "dist")
    kernels = command("kernels", "build code objects into build/TARGET/kernels, with no wheel")
    listing = command("list", "print BACKEND/VARIANT for each code object")
    one = command("compile", "compile one code object, if it is out of date")
    one.add_argument("name", metavar="BACKEND/VARIANT")
    manifest = command("manifest", "describe the code objects that are up to date")
    commands.add_parser("support", help="rewrite the tables of docs/support.md")
    names = commands.add_parser("targets", help="print the targets that have a wheel")
    names.add_argument("--twins", action="store_true", help="print the twins instead")
    for sub in (kernels, listing):
        sub.add_argument("--only", default="", help="a regular expression on BACKEND/VARIANT")
    for sub in (one, manifest):
        sub.add_argument("folder", type=Path)
    return parser


def main() -> int:
    args = _parser().parse_args()
    if args.command == "support":
        support.PAGE.write_text(support.current_page(), "utf-8")
        return 0
    if args.command == "targets":
        print(*(name for name, t in TARGETS.items() if t.shipped != args.twins), sep="\n")
        return 0
    target = TARGETS[args.target]
    try:
        if args.command == "wheel":
            print(*wheels.build_wheels(target, args.dist), sep="\n")
        elif args.command == "kernels":
            print(wheels.build_kernels(target, args.only))
        elif args.command == "list":
            print(";".join(n for n in objects.by_name(target) if re.search(args.only, n)), end="")
        elif args.command == "compile":
            objects.compile_one(target, objects.by_name(target)[args.name], args.folder)
        else:
            objects.write_manifest(target, args.folder)
    except BuildError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0
