"""The command line: `python -m batchrules build`."""

import argparse

from batchrules import _native


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m batchrules")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("build", help="compile the C++ now instead of at the first import")
    parser.parse_args()
    print(_native.PATH)  # importing the package has built it


if __name__ == "__main__":
    main()
