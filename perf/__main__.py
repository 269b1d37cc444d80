"""`python -m perf [COMMAND]`. The default command is `survey`."""

import argparse
import sys
from pathlib import Path

from xsplit import XsplitError, _wheels

from . import HERE, model, page, static, studies, survey
from .reports import PerfError

_ON_GPU = (survey, studies, model)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m perf", description=__doc__)
    commands = parser.add_subparsers(required=True)
    for module in (*_ON_GPU, static, page):
        command = commands.add_parser(module.__name__.rpartition(".")[2], help=module.__doc__)
        command.set_defaults(run=module.run, kernels=None)
        module.add_arguments(command)
        if module in _ON_GPU:
            command.add_argument("--output", type=Path, default=HERE.parent / "build" / "perf")
            command.add_argument(
                "--kernels", type=Path, help="a build folder, in place of the wheel"
            )
    named = argv and argv[0] in (*commands.choices, "-h", "--help")
    args = parser.parse_args(argv if named else ["survey", *argv])
    try:
        if args.kernels:
            _wheels.stand_in(args.kernels)
        return args.run(args)
    except (PerfError, XsplitError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
