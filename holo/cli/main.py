"""The entry point of `holo`: it assembles the commands and maps exceptions to exit statuses."""

import atexit
import gc
import logging
import os
import sys
import traceback
from contextlib import suppress
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import holo
from holo.cli import (
    claims,
    cleaning,
    demo,
    joins,
    matching,
    multijoin,
    profile,
    query,
    review,
    rules,
    scoring,
)
from holo.cli.read_options import add_read_options, print_input_warnings
from holo.errors import InputError
from holo.io.redaction import redact_passwords
from holo.progress import share_freed_memory


class _ErrorHandlingGroup(TyperGroup):
    """Exit with 2 for invalid input and 3 for an internal error, with passwords redacted from messages."""

    def __init__(self, **attributes: Any) -> None:
        super().__init__(**attributes)
        for name in self.commands.keys() - {"demo"}:
            add_read_options(self.commands[name])

    def invoke(self, ctx: Any) -> Any:
        try:
            with print_input_warnings():
                return super().invoke(ctx)
        except InputError as error:
            print(f"Error: {redact_passwords(str(error))}", file=sys.stderr)
            raise typer.Exit(2) from None
        except (typer.Exit, BrokenPipeError):
            raise
        except Exception as error:
            if hasattr(error, "format_message"):  # a usage error, which quotes arguments
                error.message = redact_passwords(error.message)  # type: ignore[attr-defined]
                raise
            print(redact_passwords(traceback.format_exc()), file=sys.stderr)
            raise typer.Exit(3) from None  # Python's default status, 1, means drift here


app = typer.Typer(
    cls=_ErrorHandlingGroup,
    help="Detect and repair erroneous table cells and merge duplicates, with probabilities and explanations.",
    epilog="Start with holo demo, or with holo clean TABLE. No command changes the table that it reads.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they print local variables, which may contain cells and passwords
)
for module in (cleaning, profile, scoring, matching, rules, query, joins, multijoin, claims, review, demo):
    app.add_typer(module.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"holo {holo.__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print holo's version and exit.")
    ] = False,
) -> None:
    """Declare the options that precede a command."""


def main() -> None:
    # Imports create a million long-lived objects, and the collector would spend a second scanning them.
    gc.set_threshold(2_000_000)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    atexit.register(gc.freeze)  # the interpreter would scan them again while it shuts down
    app(prog_name="holo")


def run_process() -> None:
    """Run `main`, and skip the interpreter's teardown of the imported modules, which takes 0.3 s."""
    share_freed_memory()
    statuses: list[int] = []

    # Registered before the libraries' exit handlers, so it runs after them and after all threads have ended.
    @atexit.register
    def exit_immediately() -> None:
        if statuses:
            with suppress(OSError, ValueError):  # the interpreter reports a failure when it flushes again
                logging.shutdown()
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(statuses[0])

    try:
        main()
    except SystemExit as system_exit:
        if isinstance(system_exit.code, int):
            statuses.append(system_exit.code)
        raise
