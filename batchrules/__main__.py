"""The command line: `python -m batchrules build`, `explain`, `ledger` and `coverage`."""

import argparse
import importlib.util
import re
import sys
from pathlib import Path

from batchrules import _explain
from batchrules._build import loader
from batchrules.testing import _commands, _ledger
from batchrules.testing._worker import Worker


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m batchrules")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("build", help="compile the C++ now instead of at the first import")
    explain = commands.add_parser("explain", help="print an op's chain of rules")
    explain.add_argument("op", metavar="OP", help="such as addmm, or aten::ctc_loss.Tensor")
    ledger = commands.add_parser("ledger", help="show how the harness differs from its ledger")
    coverage = commands.add_parser("coverage", help="count OpInfo outcomes, stock beside ours")
    for command in (ledger, coverage):
        command.add_argument("--only", default="", metavar="REGEX", help="OpInfo entries to run")
    ledger.add_argument("--write", action="store_true", help="rewrite the ledger to match")
    ledger.add_argument("--file", type=Path, default=_ledger.PATH, help="another ledger")
    return parser


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(arguments)
    if args.command == "build":
        print(loader.PATH)  # importing the package has built it
        return 0
    if args.command == "explain":
        try:
            print(_explain.explain(args.op))
        except ValueError as error:
            parser.error(str(error))
        return 0
    if missing := [name for name in ("expecttest", "numpy") if not importlib.util.find_spec(name)]:
        parser.error(f"torch's OpInfo database needs more: pip install {' '.join(missing)}")
    try:
        only = re.compile(args.only)
        with Worker() as worker:
            if args.command == "ledger":
                return _commands.ledger(worker, only, args.file, args.write)
            return _commands.coverage(worker, only)
    except re.error as error:
        parser.error(f"--only is not a regular expression: {error}")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
