"""The commands that open finished runs."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..utils.console import say
from . import options, terminal


def report(folder: options.RunFolder, study: options.OwnStudy = None) -> None:
    """Compute a finished run's results again, or show the stored ones if its study has changed."""
    from ..results.pooled import open_run

    run = open_run(folder, study)
    if not (reason := run._reason_to_keep):
        run.recompute()
    terminal.show_run(run)
    if reason:
        say(f"These are the stored results, and nothing was computed again. {reason}", "yellow")


def compare(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Folders of finished runs.")],
    measure: Annotated[
        list[str] | None, Option(help="Show this measure. Default: those of the runs' summaries.")
    ] = None,
    out: Annotated[Path, Option(metavar="FILE", help="The page to write.")] = Path("compare.html"),
    study: options.OwnStudy = None,
) -> None:
    """Set runs side by side, in a table and on a page with a figure."""
    from ..results.comparison import Comparison
    from ..results.pooled import open_run

    comparison = Comparison([open_run(folder, study) for folder in folders], measure or ())
    comparison.write(out)
    terminal.show_comparison(comparison)
    say(f"Page: {out}")


def export_labels(
    folder: options.RunFolder,
    out: Annotated[Path, Option(metavar="FILE", help="The sheet to write.")] = Path("blinded.csv"),
    study: options.OwnStudy = None,
) -> None:
    """Write a run's open reports as a shuffled, blinded sheet, with a codebook."""
    from ..results import labels
    from ..results.run import Run

    codebook = labels.export(Run(folder, study), out)
    say(f"Sheet: {out}\nCodebook: {codebook}")
    say(f"Once it is labelled: bridgelens labels import {shlex.join([str(folder), str(out)])}")


def import_labels(
    folder: options.RunFolder,
    file: Annotated[Path, Argument(metavar="FILE", help="The sheet, with labels filled in.")],
    name: Annotated[
        str | None, Option(help="Whose labels these are. Default: the file's name.")
    ] = None,
    study: options.OwnStudy = None,
    encoding: options.Encoding = None,
) -> None:
    """Unblind outside labels: their rates, and Cohen's kappa against the study's own coding."""
    from ..reporting import display
    from ..results import labels
    from ..results.run import COLUMNS, Run

    run = Run(folder, study)
    estimates = labels.admit(run, file, name or file.stem, encoding)
    terminal.show(display.grid(estimates[list(COLUMNS)], display.Terms.of([run.report])))
    say(f"Estimates: {folder / 'label-estimates.csv'}")
    say(run._reason_to_keep or f"Report: {folder / 'report.html'}")
