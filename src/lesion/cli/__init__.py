"""The `lesion` command. Each command imports what it needs when it runs, so that `--help` is instant."""

import io
import sys
from typing import Annotated

import typer

import lesion
from lesion.cli import auditing, experts, following, pruning, reading, trying
from lesion.core.errors import LesionError
from lesion.core.text import printable

app = typer.Typer(
    help="Test whether the experts of a Mixture-of-Experts language model form real modules.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    *(auditing.demo, auditing.init, auditing.check, auditing.run),
    *(following.dose, following.scan, following.inject, following.confirm),
    experts.expert,
    *(reading.families, reading.report, reading.verify, reading.compare),
    *(pruning.keep, pruning.prune),
    auditing.calibrate,
):
    app.command()(command)
app.command("try")(trying.try_)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"lesion {lesion.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version and stop.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may not know an axis's script
    try:
        app(prog_name="lesion")
    except LesionError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_status)
    except SystemExit as ending:
        if ending.code != 130:  # typer's status for Ctrl-C
            raise
        print("Interrupted. Finished work is kept: run the same command to resume.", file=sys.stderr)
        sys.exit(1)
