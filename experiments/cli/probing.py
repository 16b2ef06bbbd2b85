"""The commands `probe` and `apply`, which hand their flags to the workflows by name."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bridgelens import BridgelensError

from ..utils import files
from . import options, terminal
from .overrides import template_kwargs


def _column(help: str) -> object:
    return Option(metavar="COLUMN", help=help)


File = Annotated[
    Path, Argument(metavar="FILE", help="CSV, TSV, JSON, JSON Lines, Parquet, xlsx or CoNLL.")
]


@dataclass(frozen=True)
class _Reading:
    """The flags that say how both commands read a file."""

    text: Annotated[str | None, _column("The texts or chats. Default: text, or messages.")] = None
    label: Annotated[str | None, _column("The labels. Default: label, or in CoNLL-U upos.")] = None
    span: Annotated[str | None, _column("The part of the text to probe. Default: span.")] = None
    start: Annotated[str | None, _column("The span's first character. Default: start.")] = None
    encoding: options.Encoding = None
    keep_spaces: Annotated[
        bool, Option("--keep-spaces", help="Let the model read the spaces around each text.")
    ] = False
    decimal: Annotated[
        str | None, Option(metavar="MARK", help='The decimal mark in the labels: "." or ",".')
    ] = None


def probe(
    data: File,
    *,
    model: options.Model = "openai-community/gpt2",
    test: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE", help="A file to test on. Repeat it for more. Default: a fifth of FILE."
        ),
    ] = None,
    reading: _Reading,
    types: Annotated[
        str | None, _column("What control labels follow. Default: type, or the span.")
    ] = None,
    groups: Annotated[
        str | None, _column("What a split keeps whole. Default: group, or the text.")
    ] = None,
    task: Annotated[
        str | None, Option(help="classification or regression. Default: from the labels.")
    ] = None,
    positive: Annotated[
        str | None, Option(metavar="LABEL", help="The class to detect. Default: the second of two.")
    ] = None,
    sites: Annotated[
        list[str] | None,
        Option("--site", help="A site to probe. Repeat it. Default: embeddings and every layer."),
    ] = None,
    probes: Annotated[
        list[str] | None,
        Option(
            "--probe",
            help="logistic, ridge, mean-difference, mlp, attention or rolling. Repeat it for "
            "more. Default: logistic and mlp.",
        ),
    ] = None,
    pool: Annotated[str, Option(help="Of an example's tokens: last, first, mean or max.")] = "last",
    controls: Annotated[int, Option(help="The number of control tasks.")] = 3,
    baselines: Annotated[
        bool, Option(help="Add the text alone, random weights and description length.")
    ] = True,
    erase: Annotated[
        int, Option(help="Erase the label, against this many random edits. 0 leaves it out.")
    ] = 5,
    n: Annotated[int | None, Option(help="Sample this many texts. Default: all.")] = None,
    seed: options.Seed = None,
    dtype: options.Dtype = None,
    out: options.Out = None,
    revision: options.Revision = None,
    chat_template_kwargs: options.TemplateKwargs = None,
    date: options.Date = None,
    hardware: options.Hardware,
) -> None:
    """Probe every layer for the labels in your file, beside control tasks and baselines."""
    flags = dict(locals())
    from ..workflows import probe_runs

    flags |= asdict(flags.pop("reading")) | asdict(flags.pop("hardware"))
    flags["model"] = model or probe_runs.DEFAULT_MODEL
    flags["chat_template_kwargs"] = template_kwargs(chat_template_kwargs)
    result = probe_runs.probe(**flags)
    terminal.show_finding(result)
    for path in probe_runs.saved_probes(result.folder):
        terminal.say(f"Probe: {path}")


def apply(
    probe: Annotated[Path, Argument(metavar="PROBE", help="A probe's file, or its run folder.")],
    data: File,
    *,
    out: Annotated[Path, Option(metavar="FILE", help="The CSV to write.")] = Path(
        "predictions.csv"
    ),
    model: options.Model = None,
    site: Annotated[str | None, Option(help="Where the probe reads. Default: the run's.")] = None,
    pool: Annotated[
        str | None, Option(help="last, first, mean or max. Default: the run's.")
    ] = None,
    reading: _Reading,
    device: options.Device = None,
    allow_other_weights: Annotated[
        bool,
        Option("--allow-other-weights", help="Allow a model that the probe was not fitted on."),
    ] = False,
) -> None:
    """Write a saved probe's predictions for new text, and score them if it has labels."""
    flags = {name: value for name, value in locals().items() if name not in ("out", "reading")}
    from ..workflows.probe_runs import apply_probe

    if out.is_dir() or (out.exists() and not out.read_bytes().startswith(b"line,text,start,stop,")):
        raise BridgelensError(f"{out} is there, and holds no predictions. Give --out another file.")
    table = apply_probe(**flags, **asdict(reading))
    files.write(out, files.csv_text(table))
    if "label" in table:
        from bridgelens.probes.scores import r2

        scored = table.dropna(subset="label")
        true, predicted = scored["label"], scored["predicted"]
        which = f"{len(scored)} examples"
        if len(scored) < len(table):
            which += f" with labels, of {len(table)}"
        if true.dtype.kind == "f":
            terminal.say(f"R² on {which}: {r2(true.to_numpy(), predicted.to_numpy()):.3f}")
        else:
            terminal.say(f"Accuracy on {which}: {(true == predicted.astype(object)).mean():.1%}")
    terminal.say(f"Predictions: {out}")
