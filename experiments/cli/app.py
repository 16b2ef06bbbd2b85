"""The list of commands, and how their errors are shown."""

import atexit
import gc
import io
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version as installed_version
from typing import Annotated, Any

from typer import Exit, Option, Typer
from typer.core import TyperCommand

import bridgelens as bl

from ..utils.console import say
from . import folders, probing, protocols, running, training
from .options import expand_groups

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


def _group(commands: Mapping[str, Callable[..., None]], **settings: Any) -> Typer:
    group = Typer(no_args_is_help=True, **settings)
    for name, command in commands.items():
        group.command(name, cls=_Command)(expand_groups(command))
    return group


_COMMANDS: dict[str, Callable[..., None]] = {
    "run": running.run,
    "list": protocols.list_,
    "show": protocols.show,
    "report": folders.report,
    "compare": folders.compare,
    "check": running.check,
    "calibrate": running.calibrate,
    "pilot": running.pilot,
    "freeze": protocols.freeze,
    "probe": probing.probe,
    "apply": probing.apply,
}
_TRAIN = {name: getattr(training, name) for name in ("mark", "fuser", "translator", "organism")}
_LABELS: dict[str, Any] = {"export": folders.export_labels, "import": folders.import_labels}

app = _group(_COMMANDS, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(_group(_TRAIN), name="train", help="Train a link between models, or an organism.")
app.add_typer(_group(_LABELS), name="labels", help="Have generated texts labelled blind.")


def main(args: Sequence[str] | None = None) -> None:
    """Run a command. A fault in the input ends in one message and the exit status 1."""
    if args is None:
        # The collector would spend over two seconds on the objects that the libraries import.
        gc.set_threshold(20_000)
        atexit.register(gc.freeze)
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
