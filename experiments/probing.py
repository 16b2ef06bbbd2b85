"""The `probe` command: from a user's labelled file to a run folder."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bridgelens.designs.probing import Probing

from . import options, studies, terminal


def _column(flag: str, help: str) -> object:
    return Option(flag, metavar="COLUMN", help=help)


def probe(
    file: Annotated[Path, Argument(metavar="FILE", help="CSV, TSV, JSON Lines or CoNLL-U.")],
    model: options.Model = "openai-community/gpt2",
    text: Annotated[str | None, _column("--text", "The texts. Default: text.")] = None,
    label: Annotated[
        str | None, _column("--label", "The classes. Default: label, or in CoNLL-U upos.")
    ] = None,
    span: Annotated[
        str | None, _column("--span", "The part of the text to probe. Default: span, if it exists.")
    ] = None,
    types: Annotated[
        str | None, _column("--types", "What control labels follow. Default: type, or the span.")
    ] = None,
    groups: Annotated[
        str | None, _column("--groups", "What a split keeps whole. Default: group, or the text.")
    ] = None,
    site: Annotated[
        list[str] | None,
        Option(help="A site to probe. Repeat it for more. Default: embeddings and every layer."),
    ] = None,
    kinds: Annotated[
        list[str] | None,
        Option(
            "--probe",
            help="logistic, ridge, mean-difference or mlp. Repeat it. Default: logistic and mlp.",
        ),
    ] = None,
    pool: Annotated[str, Option(help="Of an example's tokens: last, first or mean.")] = "last",
    controls: Annotated[int, Option(help="The number of control tasks.")] = 3,
    n: Annotated[int | None, Option("--n", help="Sample this many texts. Default: all.")] = None,
    seed: options.Seed = None,
    dtype: options.Dtype = None,
    out: options.Out = None,
    device: options.Device = None,
    revision: options.Revision = None,
    memory: options.Memory = None,
    workers: options.Workers = None,
    ray: options.Ray = None,
) -> None:
    """Probe every layer for the labels in your file, beside control tasks."""
    from .probe_files import read_examples

    examples, source = read_examples(file, text, label, span, types, groups)
    given = {"sites": site, "probes": kinds, "pool": pool, "controls": controls}
    settings = {key: value for key, value in given.items() if value is not None}
    study = studies.validate(
        Probing, {"examples": examples, "source": source, **settings}, "The command"
    )
    terminal.say(source, stderr=True)

    from bridgelens import probes

    from .runner import run

    n = len({example.text for example in examples}) if n is None else n
    result = run(
        study,
        model=model,
        n=n,
        seed=seed,
        dtype=dtype,
        device=device,
        revision=revision,
        memory=memory,
        workers=workers,
        ray=ray,
        out=out,
    )
    terminal.show_run(result)
    if best := study.best_linear(result.trials):
        path = result.folder / f"{best[0]}.safetensors"
        probes.save(best[1], path)
        terminal.say(f"Probe: {path}")
