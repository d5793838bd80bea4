"""The `fxquant` command."""

import contextlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

import torch

from fxquant.cli.arguments import parse
from fxquant.cli.commands import COMMANDS
from fxquant.cli.console import one_line, say
from fxquant.core.errors import FxQuantError
from fxquant.debug.tables import to_json

__all__ = ["main"]

FAILED, INTERRUPTED = 1, 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code. Results go to standard output, and all else to standard error."""
    options = parse(arguments)
    if options.threads is not None:
        torch.set_num_threads(options.threads)
    try:
        # Users' code and libraries print what they like, which must not end up in the JSON.
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {one_line(message)}")
            outcome = COMMANDS[options.command](options)
    except KeyboardInterrupt:
        say("interrupted")
        return INTERRUPTED
    except Exception as error:
        if options.traceback:
            raise
        is_ours = isinstance(error, FxQuantError)
        cause = error if is_ours else f"{type(error).__name__}: {error} (--traceback shows where)"
        say(f"error: {one_line(cause)}")
        return FAILED
    _print(to_json(outcome.data, indent=2) if options.json else "\n\n".join(outcome.paragraphs))
    if outcome.failure is not None:
        say(f"error: {one_line(outcome.failure)}")
        return FAILED
    return 0


def _print(text: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print(text, flush=True)
    except BrokenPipeError:  # as under `| head`; Python would complain again on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
