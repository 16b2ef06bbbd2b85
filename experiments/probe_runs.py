"""Probing a user's data into a run folder, and applying a saved probe to new text."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import bridgelens as bl
from bridgelens.designs.probing import Probing
from bridgelens.designs.probing.examples import by_input, collect, count

from . import studies, terminal
from .probe_files import UNLABELLED, Layout, read_labelled

if TYPE_CHECKING:
    from pandas import DataFrame

    from .manifest import Manifest
    from .results import Run

DEFAULT_MODEL = "openai-community/gpt2"


def probe(
    data: Any,
    *,
    test: Any = None,
    model: str | Path | bl.Model = DEFAULT_MODEL,
    text: str | None = None,
    label: str | None = None,
    span: str | None = None,
    start: str | None = None,
    types: str | None = None,
    groups: str | None = None,
    encoding: str | None = None,
    keep_spaces: bool = False,
    task: str | None = None,
    sites: str | Sequence[str] | None = None,
    probes: str | Sequence[str] | None = None,
    pool: str = "last",
    controls: int = 3,
    baselines: bool = True,
    erase: int = 5,
    n: int | None = None,
    **options: Any,
) -> Run:
    """Probe a model's layers for labels, as `bridgelens probe` does, and open the run.

    Args:
        data: A file, a DataFrame or a `datasets.Dataset`.
        test: Another, to be the test split. By default a fifth of the groups of `data` are.
        model: A hub name, a folder or the result of `bl.load`.
        text: The column of texts, lists of words or chats.
        label: The column of classes or numbers.
        span: The column of the parts to probe.
        start: The column of the character at which each span starts.
        types: The column that control labels follow.
        groups: The column of what a split keeps whole.
        encoding: That of the files, such as "cp1250".
        keep_spaces: Whether the model reads the spaces around a text.
        task: "classification" or "regression". By default it is chosen from the labels.
        sites: Where to probe. By default the embeddings and every layer.
        probes: "logistic", "ridge", "mean-difference" or "mlp", or several.
        pool: Of an example's tokens, the "last", the "first" or their "mean".
        controls: The number of control tasks.
        baselines: Whether to add the text alone, random weights and description length.
        erase: How many random subspaces the label's erasure is set against, or 0 for none.
        n: How many texts of `data` to sample. By default, all.
        options: Those of `experiments.run`, such as `seed`, `out` and `device`.
    """
    layout = Layout(text, label, span, types, groups, start, keep_spaces)
    found = read_labelled(data, test, layout, encoding, task)
    probes = probes or ("ridge" if found.task == "regression" else None)
    listed = {"sites": sites, "probes": probes}
    settings = {k: [v] if isinstance(v, str) else v for k, v in listed.items() if v is not None}
    more = {"pool": pool, "controls": controls, "baselines": baselines, "erase": erase}
    given = vars(found) | settings | more | {"keep_spaces": keep_spaces}
    study = studies.validate(Probing, given, "The command")
    terminal.Logger(quiet=not options.get("progress", True)).say(found.source)

    from .runner import run

    result = run(study, model=model, n=count(found.examples) if n is None else n, **options)
    if best := study.best_linear(result.trials):
        bl.probes.save(best[1], result.folder / f"{best[0]}.safetensors")
    return result


def apply_probe(
    probe: str | Path,
    data: Any,
    *,
    model: str | Path | bl.Model | None = None,
    site: str | None = None,
    pool: str | None = None,
    text: str | None = None,
    label: str | None = None,
    span: str | None = None,
    start: str | None = None,
    encoding: str | None = None,
    keep_spaces: bool = False,
    device: str | None = None,
) -> DataFrame:
    """A saved probe's prediction for each example, with each class's probability if it has them.

    Args:
        probe: Its file, or the folder of the run that made it.
        data: A file, a DataFrame or a `datasets.Dataset`. It needs no labels.
        model: A hub name, a folder or the result of `bl.load`. A probe that lies in its run folder
            takes this, the next two and `keep_spaces` from the run. Any other needs all three.
        site: Where the probe reads.
        pool: Of an example's tokens, the "last", the "first" or their "mean".
        text: The column of texts, lists of words or chats.
        label: The column of labels, to be shown beside the predictions.
        span: The column of the parts to probe.
        start: The column of the character at which each span starts.
        encoding: That of the file, such as "cp1250".
        keep_spaces: Whether the model reads the spaces around a text.
        device: Such as "cpu" or "cuda:1". By default the best present.
    """
    import pandas as pd

    path, made = _saved(Path(probe).expanduser())
    fitted, settings = bl.probes.load(path), made.protocol.settings if made else {}
    site, pool = site or (made and path.stem), pool or settings.get("pool")  # type: ignore[assignment]
    if not ((model or made) and site and pool):
        raise bl.BridgelensError(
            f"{path} lies in no run folder. Say how it was fitted, with --model, --site and --pool."
        )
    keep_spaces = keep_spaces or settings.get("keep_spaces", False)
    layout = Layout(text, label, span, start=start, keep_spaces=keep_spaces, needs_labels=False)
    task = "classification" if hasattr(fitted, "classes_") else "regression"
    found, logger = read_labelled(data, None, layout, encoding, task), terminal.Logger(quiet=False)
    for note in found.notes:
        logger.warn(note)

    loaded = _loaded(model, made, device)
    if made and loaded._hash({}) != made.fingerprint:
        logger.warn(f"The probe was fitted on other weights than these, those of {made.model}.")
    examples = [example for some in by_input(found.examples) for example in some]
    activations = collect(loaded, examples, site, pool)
    if list(activations) != [site] or (x := activations[site]).shape[1] != fitted.n_features_in_:
        raise bl.BridgelensError(
            f"The probe reads one site of width {fitted.n_features_in_}, which {site} of "
            f"{loaded.name} is not. Give the model and site that it was fitted on."
        )
    table = pd.DataFrame(examples)[["line", "text", "start", "stop", "label"]]
    table["predicted"] = fitted.predict(x)
    if hasattr(fitted, "predict_proba"):
        table[[f"p({name})" for name in fitted.classes_]] = fitted.predict_proba(x)
    if (table["label"] == UNLABELLED).all():
        del table["label"]
    elif task == "regression":
        table["label"] = table["label"].astype(float)
    return table.sort_values("line", kind="stable", ignore_index=True)


def saved_probes(folder: Path) -> list[Path]:
    return sorted(folder.glob("*hook_*.safetensors"))


def _saved(path: Path) -> tuple[Path, Manifest | None]:
    """A probe's file, and the run that made it if it lies in that run's folder."""
    from .folder import MANIFEST
    from .manifest import Manifest

    if path.is_dir():
        if len(found := saved_probes(path)) != 1:
            raise bl.BridgelensError(f"{path} holds {len(found)} probes. Name a probe's file.")
        (path,) = found
    if path in saved_probes(path.parent) and path.with_name(MANIFEST).is_file():
        made = Manifest.read(path.with_name(MANIFEST))
        return path, made if made.protocol.study == "probe" else None
    return path, None


def _loaded(model: str | Path | bl.Model | None, made: Manifest | None, device: Any) -> bl.Model:
    if isinstance(model, bl.Model):
        return model
    options: dict[str, Any] = {"device": device}
    if made:
        options |= {"dtype": made.dtype, "date": made.day}
        options["chat_template_kwargs"] = made.chat_template_kwargs
        if model is None:
            return bl.load(made.model, revision=made.revision, **options)
    return bl.load(os.fspath(model or ""), **options)
