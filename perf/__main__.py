"""`python -m perf [COMMAND]`. The default command is `survey`."""

import argparse
import shlex
import sys
from pathlib import Path

from xsplit import XsplitError
from xsplit._runtime import wheels as _wheels
from xsplit_build import BuildError

from . import HERE, PerfError, accuracy, model, page, real_input, static, studies, survey, twins

_PROGRAM = "python -m perf"
_ON_GPU = (survey, studies, model, real_input, twins)


def _places() -> argparse.ArgumentParser:
    """The options that say where files lie. A report's command leaves them out."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    add = parser.add_argument
    add("--output", type=Path, default=HERE.parent / "build" / "perf", help="the report's folder")
    add("--kernels", type=Path, help="a build folder, in place of the wheel")
    return parser


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog=_PROGRAM, description=__doc__)
    commands = parser.add_subparsers(required=True)
    for module in (*_ON_GPU, accuracy, static, page):
        name, parents = module.__name__.rpartition(".")[2], [_places()] * (module in _ON_GPU)
        command = commands.add_parser(name, help=module.__doc__, parents=parents)
        command.set_defaults(run=module.run, kernels=None)
        module.add_arguments(command)
    if not argv or argv[0] not in (*commands.choices, "-h", "--help"):
        argv = ["survey", *argv]
    args = parser.parse_args(argv)
    args.command = f"{_PROGRAM} {shlex.join(_places().parse_known_args(argv)[1])}"
    try:
        if args.kernels:
            _wheels.stand_in(args.kernels)
        return args.run(args)
    except (PerfError, XsplitError, BuildError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
