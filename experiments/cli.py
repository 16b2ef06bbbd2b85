"""The `bridgelens` command. Each command imports what it needs, so that `list` is quick."""

import shlex
import sys
from collections.abc import Sequence
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

import bridgelens as bl

from . import files, options, probing, studies, terminal
from . import protocol as protocols
from .overrides import Overrides
from .terminal import say

BREACHED = 3
INTERRUPTED = 130

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
labels_app = Typer(no_args_is_help=True, help="Have open reports labelled blind by someone else.")
app.add_typer(labels_app, name="labels")
app.command()(probing.probe)


def main(args: Sequence[str] | None = None) -> None:
    """Run a command. A fault in the input ends in one message and the exit status 1."""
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


@app.command()
def run(
    protocol: options.Protocol,
    model: options.Model = None,
    n: options.N = None,
    seed: options.Seed = None,
    dtype: options.Dtype = None,
    out: options.Out = None,
    device: options.Device = None,
    revision: options.Revision = None,
    batch_size: options.BatchSize = None,
    set_: options.Set = None,
    no_gates: options.NoGates = False,
    features: options.Features = None,
    items: options.Items = None,
) -> None:
    """Run a protocol and write its report. The same command again resumes."""
    plan = Overrides(set_, no_gates, features, items).plan(
        protocol,
        model=model,
        n=n,
        seed=seed,
        dtype=dtype,
        revision=revision,
        batch_size=batch_size,
    )
    from .runner import execute

    result = execute(plan, out, device)
    terminal.show_run(result)
    if result.report.breaches:
        raise Exit(BREACHED)


@app.command("list")
def list_() -> None:
    """List the shipped protocols."""
    for name in protocols.shipped():
        protocol, _ = protocols.read(name)
        say(name, "bold")
        terminal.indented(protocol.description)
        terminal.indented(f"{protocol.model}, n = {protocol.n}", "dim")


@app.command()
def show(
    protocol: options.Protocol,
    model: options.Model = None,
    n: options.N = None,
    seed: options.Seed = None,
    dtype: options.Dtype = None,
    revision: options.Revision = None,
    set_: options.Set = None,
    no_gates: options.NoGates = False,
    features: options.Features = None,
    items: options.Items = None,
) -> None:
    """Print a protocol with every setting, as TOML that you can save, edit and run."""
    changes = {"model": model, "n": n, "seed": seed, "dtype": dtype, "revision": revision}
    overrides = Overrides(set_, no_gates, features, items)
    shown, _ = protocols.read(protocol, **changes)
    if studies.is_own(shown.study):
        settings = protocols.overridden(shown.settings, overrides.settings(), None)
        shown = shown.model_copy(update={"settings": settings})
        say(f"Running this imports {shown.study}. Its settings are not checked here.", stderr=True)
    else:
        shown = overrides.plan(protocol, **changes).protocol
    say(shown.toml().rstrip())


@app.command()
def report(folder: options.RunFolder, study: options.OwnStudy = None) -> None:
    """Write a finished run's estimates and report again, from its trial rows alone."""
    from .folder import locked
    from .results import Run

    opened = Run(folder, study)
    with locked(opened.folder):
        opened._write()
    terminal.show_run(opened)


@app.command()
def compare(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Folders of finished runs.")],
    measure: Annotated[
        list[str] | None, Option(help="Show this measure. Default: those of the runs' summaries.")
    ] = None,
    out: Annotated[Path, Option(metavar="FILE", help="The page to write.")] = Path("compare.html"),
    study: options.OwnStudy = None,
) -> None:
    """Set runs side by side, in a table and on a page with a figure."""
    from .comparison import Comparison
    from .results import Run

    comparison = Comparison([Run(folder, study) for folder in folders], measure or ())
    comparison.write(out)
    for name, table in comparison.tables().items():
        say(name, "bold")
        terminal.show(table)
    terminal.show(comparison.overview())
    say(f"Page: {out}")


@app.command()
def check(
    model: Annotated[str, Argument(metavar="MODEL", help="A hub name or a folder.")],
    dtype: options.Dtype = "float32",
    device: options.Device = None,
    revision: options.Revision = None,
) -> None:
    """Check that bridgelens computes exactly on a model. Exits with 1 if a check fails."""
    from .display import grid

    loaded = bl.load(
        model, dtype=None if dtype == "auto" else dtype, device=device, revision=revision
    )
    checks = bl.check(loaded)
    terminal.show(grid(checks))
    if failed := (checks["status"] == "failed").sum():
        raise bl.BridgelensError(
            f"{failed} of {len(checks)} checks failed. Do not rely on results from {model}."
        )


@app.command()
def freeze(
    protocol: options.Protocol,
    model: options.Model = None,
    n: options.N = None,
    seed: options.Seed = None,
    dtype: options.Dtype = None,
    revision: options.Revision = None,
    set_: options.Set = None,
    no_gates: options.NoGates = False,
    features: options.Features = None,
    items: options.Items = None,
) -> None:
    """Hash a protocol before it runs, so that its report can say whether the run matched."""
    from . import freezing

    overrides = Overrides(set_, no_gates, features, items)
    plan = overrides.plan(protocol, model=model, n=n, seed=seed, dtype=dtype, revision=revision)
    frozen = freezing.freeze(plan)
    say(f"{plan.name} was frozen on {frozen.frozen}, in {freezing.frozen_path(plan)}")
    say(f"SHA-256: {frozen.protocol_hash}", "bold")
    say("Publish or commit that file, then run the protocol with the same options.")


@app.command()
def pilot(
    protocol: options.Protocol,
    model: options.Model = None,
    n: Annotated[int | None, Option("--n", help="The pilot's episodes.")] = None,
    seed: options.Seed = None,
    dtype: options.Dtype = None,
    out: options.Out = None,
    write: Annotated[
        Path | None,
        Option(metavar="FILE", help="The protocol to write. Default: PROTOCOL-MODEL.toml."),
    ] = None,
    device: options.Device = None,
    revision: options.Revision = None,
    batch_size: options.BatchSize = None,
    set_: options.Set = None,
    no_gates: options.NoGates = False,
    features: options.Features = None,
    items: options.Items = None,
) -> None:
    """Choose a protocol's settings and sample size for a model, and write a ready protocol."""
    plan = Overrides(set_, no_gates, features, items).plan(
        protocol,
        model=model,
        seed=seed,
        dtype=dtype,
        revision=revision,
        batch_size=batch_size,
    )
    from .pilot import pilot_plan, write_ready
    from .runner import execute

    path = write or plan.home / f"{plan.name}-{files.slug(plan.protocol.model)}.toml"
    piloted = execute(pilot_plan(plan, n), out, device)
    terminal.show_run(piloted)
    choice = write_ready(plan, piloted, path)
    if choice.reason not in piloted.report.finding:
        say(f"\n{choice.reason}")
    say(f"Protocol: {path}, with n = {choice.n}")
    if choice.proceed:
        quoted = shlex.quote(str(path))
        say(f"Next: bridgelens freeze {quoted} && bridgelens run {quoted}")
    else:
        say("The pilot did not meet its conditions for going on to a confirmatory run.", "bold red")


@labels_app.command("export")
def export_labels(
    folder: options.RunFolder,
    out: Annotated[Path, Option(metavar="FILE", help="The sheet to write.")] = Path("blinded.csv"),
    study: options.OwnStudy = None,
) -> None:
    """Write a run's open reports as a shuffled, blinded sheet, with a codebook."""
    from . import labels
    from .results import Run

    codebook = labels.export(Run(folder, study), out)
    say(f"Sheet: {out}\nCodebook: {codebook}")
    say(f"Once it is labelled: bridgelens labels import {shlex.join([str(folder), str(out)])}")


@labels_app.command("import")
def import_labels(
    folder: options.RunFolder,
    file: Annotated[Path, Argument(metavar="FILE", help="The sheet, with labels filled in.")],
    name: Annotated[
        str | None, Option(help="Whose labels these are. Default: the file's name.")
    ] = None,
    study: options.OwnStudy = None,
) -> None:
    """Unblind outside labels: their rates, and Cohen's kappa against the study's own coding."""
    from . import display, labels
    from .results import COLUMNS, Run

    estimates = labels.admit(Run(folder, study), file, name or file.stem)
    terminal.show(display.grid(estimates[list(COLUMNS)]))
    say(f"Estimates: {folder / 'label-estimates.csv'}\nReport: {folder / 'report.html'}")
