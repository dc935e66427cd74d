"""`python -m npu_paged_ops COMMAND`. A command adds its parser here, and names the function that serves it."""

import argparse
import functools
from typing import Any

from npu_paged_ops import _check, _run


def main() -> None:
    new_parser: Any = functools.partial(argparse.ArgumentParser, allow_abbrev=False)  # a later flag could break one
    parser = new_parser(prog="python -m npu_paged_ops")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=new_parser)
    _check.add_arguments(commands.add_parser("check", help="describe this machine, and try every operator on it"))
    _run.add_arguments(commands.add_parser("run", help="run a script written for Ascend, unmodified, on any device"))
    arguments = parser.parse_args()
    raise SystemExit(arguments.serve(arguments))


if __name__ == "__main__":
    main()
