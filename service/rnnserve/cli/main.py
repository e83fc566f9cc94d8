"""The rnnserve command."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from rnnserve.cli.inspect import inspect
from rnnserve.cli.loadtest import loadtest
from rnnserve.cli.run import run
from rnnserve.cli.serve import serve
from rnnserve.errors import Error

# Plain help, since Rich's tables cut long flags and variables short in 80 columns.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (serve, inspect, run, loadtest):
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"rnnserve {version('rnnserve')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Serve recurrent models: GRU, RNN, LSTM and CfC."""


def main() -> None:
    try:
        app(prog_name="rnnserve")
    except Error as error:
        sys.exit(f"error: {error}")
