"""Run a script or a command, so that it and its child processes use Smalt."""

import argparse
import os
import shutil
import signal
import sys
from pathlib import Path

_STARTUP = str(Path(__file__).resolve().parent.parent / "_startup")
_USAGE = "smalt run [--tcnn-float16] SCRIPT_OR_COMMAND [ARGS...]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = _USAGE
    parser.add_argument(
        "--tcnn-float16",
        action="store_true",
        help="make tinycudann's modules compute and return float16, as that library's do",
    )
    # One list, since argparse would drop a "--" that followed a separate program.
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> int:
    words = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not words:
        raise ValueError(f"there is nothing to run; usage: {_USAGE}")
    command = [*_launcher(words[0]), *words[1:]]
    inherited = os.environ.get("PYTHONPATH")
    variables = {"PYTHONPATH": os.pathsep.join([_STARTUP, inherited]) if inherited else _STARTUP}
    if arguments.tcnn_float16:
        variables["SMALT_TCNN_FLOAT16"] = "1"
    # Python ignores these, and an ignored signal would stay so in the program.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    os.execve(command[0], command, os.environ | variables)


def _launcher(program: str) -> list[str]:
    executable = shutil.which(program)
    if os.path.isfile(program) and (program.endswith(".py") or executable is None):
        return [sys.executable, program]
    if executable is None:
        raise ValueError(f"{program!r} is neither a script nor a command on the PATH")
    return [executable]
