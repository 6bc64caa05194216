"""The `tokenlane` command: it parses flags, calls the library and prints."""

import sys
from importlib import metadata
from typing import Annotated

import typer

from tokenlane.cli import diagnose, serve, tokens
from tokenlane.cli.flags import with_dataclass_flags
from tokenlane.errors import TokenlaneError

app = typer.Typer(
    help="Everything between text and token ids in an LLM server.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command(cls=serve.ServeCommand)(with_dataclass_flags(serve.serve))
for command in (
    tokens.encode,
    tokens.decode,
    tokens.count,
    tokens.render,
    diagnose.inspect,
    diagnose.doctor,
):
    app.command()(with_dataclass_flags(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tokenlane {metadata.version('tokenlane')}")
        raise typer.Exit


@app.callback()
def _flags_before_the_command(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version and exit."
        ),
    ] = False,
) -> None:
    """Typer takes the program's own flags from this signature."""


def main() -> None:
    try:
        app(prog_name="tokenlane")
    except TokenlaneError as error:
        print(f"tokenlane: {error}", file=sys.stderr)
        sys.exit(1)
