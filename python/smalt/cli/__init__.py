"""The `smalt` command. Each public module here is a subcommand with `add_arguments` and `run`."""

import argparse
import importlib
import os
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from smalt import __version__

_EXIT_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, and returns its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return int(arguments.run(arguments))
    except BrokenPipeError:  # The reader has left; Python must not try to flush again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, TypeError, MemoryError, RuntimeError, OSError, FloatingPointError) as error:
        print(f"smalt: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("smalt: interrupted", file=sys.stderr)
        return _EXIT_INTERRUPTED


def _show_warning(message: Warning | str, *_where: Any, **_options: Any) -> None:
    print(f"smalt: warning: {message}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="smalt", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"smalt {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(__path__):
        if found.name.startswith("_"):
            continue
        module = importlib.import_module(f"{__name__}.{found.name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(
            found.name.replace("_", "-"), help=summary, description=summary, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser
