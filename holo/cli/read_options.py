"""Give every command `--encoding` and `--header`, and print the warnings about its inputs."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from holo.io.read_options import InputWarning, use_read_options


def add_read_options(command: Any) -> None:
    """Add `--encoding` to `command`, and `--header` if it takes a table. Its function sees neither."""
    template = typer.Typer(add_completion=False)
    template.command()(_declare_options)
    encoding_option, header_option = typer.main.get_command(template).params
    takes_table = any("--sheet" in parameter.opts for parameter in command.params)
    command.params += [encoding_option, header_option] if takes_table else [encoding_option]


@contextmanager
def print_input_warnings() -> Iterator[None]:
    """Print each distinct `InputWarning` as one line, without a source location."""
    show_other_warning, printed_messages = warnings.showwarning, set[str]()

    def show_warning(message: Warning | str, category: type[Warning], *location: Any) -> None:
        if not issubclass(category, InputWarning):
            show_other_warning(message, category, *location)
        elif (text := str(message)) not in printed_messages:
            printed_messages.add(text)
            escaped_text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
            print(f"Warning: {escaped_text}", file=sys.stderr)

    warnings.showwarning = show_warning  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.showwarning = show_other_warning


def _apply_option(context: typer.Context, parameter: typer.CallbackParam, value: Any) -> None:
    # The root context is closed even if a later argument is invalid.
    context.find_root().with_resource(use_read_options(**{str(parameter.name): value}))


def _declare_options(
    encoding: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Encoding of text files that are not Unicode, such as cp1251. By default it is detected.",
            rich_help_panel="Input",
            callback=_apply_option,
            expose_value=False,
        ),
    ] = None,
    header: Annotated[
        bool | None,
        typer.Option(
            "--header/--no-header",
            help="Whether the first row of the table has the column names. By default it is detected.",
            rich_help_panel="Input",
            callback=_apply_option,
            expose_value=False,
        ),
    ] = None,
) -> None:
    """Declare the options for Typer, which builds them only from a signature."""
