"""The list of commands, and how their errors are shown."""

import io
import sys
from collections import Counter
from collections.abc import Sequence
from importlib.metadata import version as installed_version
from typing import Annotated, Any

from typer import Exit, Option, Typer
from typer.core import TyperCommand

import bridgelens as bl

from ..utils.console import say
from . import calibrating, folders, probing, protocols, running, training

INTERRUPTED = 130


class _Command(TyperCommand):
    """Refuses a repeated flag, of which the parser would keep only the last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and not option.multiple:
                raise bl.BridgelensError(
                    f"{'/'.join([*option.opts, *option.secondary_opts])} is given {count} times, "
                    "but takes one value. Keep one, or run the command once for each."
                )
        return super().parse_args(ctx, args)


class _App(Typer):
    def command(self, name: str | None = None, **options: Any) -> Any:
        return super().command(name, cls=_Command, **options)


app = _App(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(running.run)
app.command("list")(protocols.list_)
app.command()(protocols.show)
app.command()(folders.report)
app.command()(folders.compare)
app.command()(running.check)
app.command()(calibrating.calibrate)
app.command()(running.pilot)
app.command()(protocols.freeze)
app.command()(probing.probe)
app.command()(probing.apply)

train = _App(no_args_is_help=True, help="Train a link between models, or a model organism.")
for command in (training.mark, training.fuser, training.translator, training.organism):
    train.command()(command)
app.add_typer(train, name="train")

labels = _App(no_args_is_help=True, help="Have open reports labelled blind by someone else.")
labels.command("export")(folders.export_labels)
labels.command("import")(folders.import_labels)
app.add_typer(labels, name="labels")


def main(args: Sequence[str] | None = None) -> None:
    """Run a command. A fault in the input ends in one message and the exit status 1."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A locale's encoding may lack a character.
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        app(args, prog_name="bridgelens")
    except bl.BridgelensError as error:
        say(f"Error: {error}", "red", stderr=True)
        sys.exit(1)
    except OSError as error:
        if error.filename is None:
            raise
        say(f"Error: {error.filename}: {error.strerror}. Check the path.", "red", stderr=True)
        sys.exit(1)
    except SystemExit as stop:
        if stop.code == INTERRUPTED:
            say("Stopped. A run keeps its finished batches: the same command resumes.", stderr=True)
        raise


def _print_version(asked: bool) -> None:
    if asked:
        say(f"bridgelens {installed_version('bridgelens')}")
        raise Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Run studies on linked copies of a language model. Start with: bridgelens run ownership"""
