"""The `xsplit` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from .._errors import XsplitError
from .._runtime import wheels as _wheels
from .._spec.version import VERSION
from . import check, demo, explain, info, report


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="xsplit", description="Split-KV decode attention.")
    parser.add_argument("--version", action="version", version=f"xsplit {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (info, check, report, explain, demo):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run, kernels=None)
        module.add_arguments(command)
        if module is not explain:
            text = "use this build folder in place of the installed arch wheel"
            command.add_argument("--kernels", type=Path, metavar="DIR", help=text)
    args = parser.parse_args(argv)
    try:
        if args.kernels:
            _wheels.stand_in(args.kernels)
        return args.run(args)
    except XsplitError as error:
        print(f"xsplit {args.command}: {error}", file=sys.stderr)
        return 2
