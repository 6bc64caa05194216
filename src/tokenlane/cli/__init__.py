"""The `tokenlane` command: it parses flags, calls the library and prints."""

import sys

import typer

from tokenlane.cli import doctor, inspect, serve, tokens
from tokenlane.errors import TokenlaneError

app = typer.Typer(
    help="Everything between text and token ids in an LLM server.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    serve.serve,
    tokens.encode,
    tokens.decode,
    tokens.count,
    tokens.render,
    inspect.inspect,
    doctor.doctor,
):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="tokenlane")
    except TokenlaneError as error:
        print(f"tokenlane: {error}", file=sys.stderr)
        sys.exit(1)
