"""Probing a user's data into a run folder, and applying a saved probe to new text."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors

import bridgelens as bl
from bridgelens.designs.analysis.measures import in_words
from bridgelens.designs.probing import Probing
from bridgelens.designs.probing.analysis import FILE
from bridgelens.designs.probing.materials import by_input, collect, count
from bridgelens.probes.token_probes import TokenProbe
from bridgelens.tools.identity import digest

from ..config import studies
from ..datasets.probe_files import Fitted, Layout, read_labelled
from ..results.run import Run
from ..store.earlier_results import read_probe_columns
from ..store.folder import MANIFEST
from ..store.manifest import Manifest
from ..utils.console import inform, warn
from .runner import run

DEFAULT_MODEL = "openai-community/gpt2"
_ORIGIN = "bridgelens.fitted_on"
"""The key under which a probe's file keeps its model and warnings, so that a copy has them too."""
_MODEL = {"model", "dtype", "fingerprint"}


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
    decimal: str | None = None,
    task: str | None = None,
    positive: Any = None,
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
        test: Another, or a list of others, to be the test split. By default a fifth of the groups
            of `data` are.
        model: A hub name, a folder or the result of `bl.load`.
        text: The column of texts, lists of words or chats.
        label: The column of classes, numbers or dates.
        span: The column of the parts to probe.
        start: The column of the character at which each span starts.
        types: The column that control labels follow.
        groups: The column of what a split keeps whole.
        encoding: That of the files, such as "cp1250".
        keep_spaces: Whether the model reads the spaces around a text.
        decimal: The labels' decimal mark, "." or ",", for a file that leaves it in doubt.
        task: "classification" or "regression". By default it is chosen from the labels.
        positive: The class to detect. Of two, it is by default the second in sorted order.
        sites: Where to probe. By default the embeddings and every layer.
        probes: "logistic", "ridge", "mean-difference", "mlp", "attention" or "rolling", or several.
        pool: Of an example's tokens, the "last", the "first", their "mean" or their "max".
        controls: The number of control tasks.
        baselines: Whether to add the text alone, random weights and description length.
        erase: How many random edits the label's erasure is set against, or 0 for none.
        n: How many texts of `data` to sample. By default, all.
        options: Those of `experiments.run`, such as `seed`, `out` and `device`.

    Returns:
        The finished `Run`. Its folder also holds the best probe, in a file named after its site.

    Example:
        >>> texts = [f"{n} and the {word}" for n in range(20) for word in ("dog", "chair")]
        >>> data = pd.DataFrame({"text": texts, "label": ["animal", "object"] * 20})
        >>> quick = {"sites": site, "probes": "ridge", "baselines": False, "erase": 0}
        >>> run = experiments.probe(data, model=model, progress=False, **quick)
        >>> run.estimates[["condition", "measure", "estimate"]].values[0].tolist()
        ['ridge blocks.10.hook_resid_post', 'accuracy', 1.0]
    """
    layout = Layout(text, label, span, types, groups, start, keep_spaces, decimal)
    listed = {"sites": sites, "probes": probes}
    settings = {k: [v] if isinstance(v, str) else v for k, v in listed.items() if v is not None}
    if positive is not None or any(name != "ridge" for name in settings.get("probes", ())):
        task = task or "classification"
    found = read_labelled(data, test, layout, encoding, task)
    more = {"pool": pool, "controls": controls, "baselines": baselines, "erase": erase}
    given = vars(found) | settings | more | {"keep_spaces": keep_spaces}
    if positive is not None:
        classes = {example.label.casefold(): example.label for example in found.examples}
        given["positive"] = classes.get(str(positive).casefold(), str(positive))
    given["examples_hash"] = digest(None, json.dumps(found.examples).encode())[:16]
    if found.task == "regression":
        given.setdefault("probes", ["ridge"])
    study = studies.validate(Probing, given, "The command")
    inform(study.source, options.get("progress", True))
    result = run(study, model=model, n=count(found.examples) if n is None else n, **options)
    if best := study.best_probe(result.trials):
        site, fitted = best
        origin = result.manifest.model_dump(include=_MODEL)
        origin["warnings"] = list(_threshold_warnings(result, study, site))
        warn(*origin["warnings"])
        path = result.folder / f"{site}.safetensors"
        bl.probes.save(fitted, path, metadata={_ORIGIN: json.dumps(origin)})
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
    decimal: str | None = None,
    device: str | None = None,
    allow_other_weights: bool = False,
) -> pd.DataFrame:
    """Predict the labels of new examples with a saved probe, as `bridgelens apply` does.

    Args:
        probe: Its file, or the folder of the run that made it.
        data: A file, a DataFrame or a `datasets.Dataset`. It needs no labels.
        model: A hub name, a folder or the result of `bl.load`. A probe that lies in its run folder
            takes this, the next two, its columns and `keep_spaces` from the run. Any other needs
            these three.
        site: Where the probe reads.
        pool: Of an example's tokens, the "last", the "first", their "mean" or their "max".
        text: The column of texts, lists of words or chats.
        label: The column of labels, to be shown beside the predictions. Any may be empty.
        span: The column of the parts to probe.
        start: The column of the character at which each span starts.
        encoding: That of the file, such as "cp1250".
        keep_spaces: Whether the model reads the spaces around a text.
        decimal: The labels' decimal mark, "." or ",", for a file that leaves it in doubt.
        device: Such as "cpu" or "cuda:1". By default the best present.
        allow_other_weights: Whether to allow a model other than the one the probe was fitted on,
            as when testing whether it transfers to a fine-tuned model.

    Returns:
        A row for each example, with its `line`, `text`, `start`, `stop`, any `label`, and the
        `predicted` label. Further columns hold each class's probability, and whether the example
        is flagged at each of the probe's thresholds.

    Example:
        >>> texts = [f"{n} and the {word}" for n in range(20) for word in ("dog", "chair")]
        >>> data = pd.DataFrame({"text": texts, "label": ["animal", "object"] * 20})
        >>> quick = {"sites": site, "probes": "ridge", "baselines": False, "erase": 0}
        >>> run = experiments.probe(data, model=model, progress=False, **quick)
        >>> new = pd.DataFrame({"text": ["50 and the dog"]})
        >>> experiments.apply_probe(run.folder, new, model=model)["predicted"].tolist()
        ['animal']
    """
    path, made = _find_probe(Path(probe).expanduser())
    fitted, settings = bl.probes.load(path), made.protocol.settings if made else {}
    site, pool = site or (made and path.stem), pool or settings.get("pool")  # type: ignore[assignment]
    pool = "none" if isinstance(fitted, TokenProbe) else pool
    if not ((model or made) and site and pool):
        raise bl.BridgelensError(
            f"{path} lies in no run folder. Say how it was fitted, with --model, --site and --pool."
        )
    keep_spaces = keep_spaces or settings.get("keep_spaces", False)
    classes = {str(name): name for name in getattr(fitted, "classes_", np.array([])).tolist()}
    known = Fitted(*read_probe_columns(settings), classes=list(classes))
    layout = Layout(text, label, span, None, None, start, keep_spaces, decimal, known)
    task = "classification" if classes else "regression"
    found = read_labelled(data, None, layout, encoding, task)
    warn(*found.notes)

    origin = _read_origin(path) | (made.model_dump(include=_MODEL) if made else {})
    warn(*origin.get("warnings", ()))
    loaded = _load_model(model, made, path, device, origin.get("dtype"))
    if origin and not allow_other_weights:
        _require_weights(loaded, origin)
    examples = [example for some in by_input(found.examples) for example in some]
    activations = collect(loaded, examples, site, pool)
    if (
        list(activations) != [site]
        or (x := activations[site])[0].shape[-1] != fitted.n_features_in_
    ):
        raise bl.BridgelensError(
            f"The probe reads one site of width {fitted.n_features_in_}, which {site} of "
            f"{loaded.name} is not. Give the model and site that it was fitted on."
        )
    table = pd.DataFrame(examples)[["line", "text", "start", "stop", "label"]]
    table["predicted"] = fitted.predict(x)
    if hasattr(fitted, "predict_proba"):
        table[[f"p({name})" for name in fitted.classes_]] = fitted.predict_proba(x)
    for rate, threshold in fitted.thresholds_.items():
        table[f"flagged at {rate:.0%}"] = fitted.positive_score(x) >= threshold
    if not any(labels := [example.label for example in examples]):
        del table["label"]
    elif classes:
        table["label"] = pd.Series([classes.get(x, x or None) for x in labels], dtype=object)
    else:
        table["label"] = [float(x or "nan") for x in labels]
    return table.sort_values("line", kind="stable", ignore_index=True)


def saved_probes(folder: Path) -> list[Path]:
    return sorted(folder.glob("*hook_*.safetensors"))


def _threshold_warnings(result: Run, study: Probing, site: str) -> Iterator[str]:
    """Where a threshold of the saved probe flagged more test negatives than its rate allows."""
    kind = next(name for name in study.probes if name != "mlp")
    places = {f"{kind} {site}": "the test split"}
    if kind == study.probes[0]:  # Only the first kind of probe is judged on each file apart.
        places |= {f"{FILE} {number}": name for number, name in enumerate(study.files)}
    for row in result.estimates.itertuples():
        percent = row.measure.removeprefix("false_positives_at_")
        if percent.isdecimal() and row.condition in places and row.estimate > int(percent) / 100:
            yield (
                f"When this probe was tested, its threshold for {percent}% false positives flagged "
                f"{in_words(row, 'rate')} of the negatives of {places[row.condition]}. On such "
                "data it may not keep its rate."
            )


def _find_probe(path: Path) -> tuple[Path, Manifest | None]:
    """A probe's file, and the run that made it if it lies in that run's folder."""
    if path.is_dir():
        if len(found := saved_probes(path)) != 1:
            raise bl.BridgelensError(f"{path} holds {len(found)} probes. Name a probe's file.")
        (path,) = found
    if path in saved_probes(path.parent) and path.with_name(MANIFEST).is_file():
        made = Manifest.read(path.with_name(MANIFEST))
        return path, made if made.protocol.study == "probe" else None
    return path, None


def _read_origin(path: Path) -> dict[str, Any]:
    """What a run noted in a probe's file, or nothing if it was not saved by a run."""
    with safetensors.safe_open(path, "numpy") as file:
        try:
            return dict(json.loads(file.metadata().get(_ORIGIN, "{}")))
        except (TypeError, ValueError):
            raise bl.BridgelensError(f"{path} is damaged. Copy it from its run again.") from None


def _require_weights(model: bl.Model, origin: dict[str, Any]) -> None:
    fitted_on, found = origin.get("fingerprint"), model.checkpoint_fingerprint
    if fitted_on is None or found is None:
        problem = "The model had hooks then or has them now, so it may not be the same"
    elif fitted_on != found:
        problem = f"{model.name} has other weights, or another dtype, tokenizer or chat template"
    else:
        return
    raise bl.BridgelensError(
        f"The probe was fitted on {origin.get('model')} in {origin.get('dtype')}. {problem}. Use "
        "that model as it was. To apply the probe to this one anyway, give "
        "--allow-other-weights, or in Python allow_other_weights=True."
    )


def _load_model(
    model: str | Path | bl.Model | None, made: Manifest | None, path: Path, device: Any, dtype: Any
) -> bl.Model:
    """The model, which renders chats as it did in the run."""
    if isinstance(model, bl.Model):
        if device:
            raise bl.BridgelensError("A loaded model keeps its device, so leave `device` out.")
        return model.with_template(made.chat_template_kwargs, made.day) if made else model
    options: dict[str, Any] = {"device": device, "dtype": dtype}
    if made:
        options |= {"date": made.day, "chat_template_kwargs": made.chat_template_kwargs}
        if model is None:
            return bl.load(_model_of(made, path), revision=made.revision, **options)
    return bl.load(os.fspath(model or ""), **options)


def _model_of(made: Manifest, probe: Path) -> str:
    """The run's model. A folder was named from where the command stood, often above the run."""
    if not made.held:
        if made.revision:  # Only a model from the hub has one.
            return made.model
        for home in (*probe.resolve().parents, Path()):
            if any((folder := home / Path(made.model).expanduser()).glob("*config.json")):
                return str(folder)
    where = "held in Python" if made.held else f"in the folder {made.model}, which is not here"
    raise bl.BridgelensError(
        f"The probe was fitted on a model {where}. Give it with --model, or in Python model=."
    )
