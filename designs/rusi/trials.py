"""The rows of each kind of stage. All but a probe's have one row for each case."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pandas import DataFrame

import bridgelens as bl

from ..analysis import estimates
from ..conflict import ConflictPatching
from ..conflict import trials as conflict
from ..conflict.materials import Dilemma
from ..mediation import CueMediation
from ..mediation import trials as mediation
from ..patching import fitting
from ..patching.episodes import Episode, PatchPair, tokenise
from ..patching.locating import Located, choose
from ..patching.patches import gaps, shifts
from ..patching.reading import Site, activations, ask, read_to, right_log_odds
from ..study import Artifact
from .materials import CONTROL_SPAN, UNSUPPORTED
from .sources import PLACE, Artifacts, CaseSet, scene_episode

Rows = list[dict[str, Any]]
Cases = Sequence[Any]
_NEARLY = 0.75


def gate_rows(source: CaseSet, model: bl.Model, cases: Cases, artifacts: Artifacts) -> Rows:
    """`lead` is the mean log-odds of the right answer, which is above 0 in a well-ordered pair."""

    def measure(pairs: Sequence[PatchPair]) -> dict[str, ArrayLike]:
        lead = right_log_odds(model, [pair.reference or pair.donor for pair in pairs])
        return {"lead": lead, "right": lead > 0}

    rows = _by_case(source, model, cases, artifacts, measure)
    for row, case in zip(rows, cases, strict=True):
        pairs = source.pairs(model, artifacts, case, "")
        row["episodes"] = [_show(model, one) for p in pairs[:1] for one in (p.target, p.donor)]
    return rows


def probe_rows(source: CaseSet, model: bl.Model, batch: Cases, artifacts: Artifacts) -> Rows:
    """Its one item is all of the cases, since a probe needs them together."""
    episodes = _episodes(source, model, batch[0], artifacts)
    if not {one.split for one in episodes} >= set(fitting.SPLITS[:3]):
        return []

    # Reading at more layers costs no more tokens, and a variable may be readable at only a few.
    procedure = replace(source.procedure, depths=3 * source.procedure.depths, untrained=True)
    return fitting.probe_rows(procedure, model, episodes)


def control_probe_rows(
    source: CaseSet, control: str, model: bl.Model, batch: Cases, artifacts: Artifacts
) -> Rows:
    """A control's own probes, at each site where the agent's patch acts.

    A direction does most in the kind of episode that it was fitted on. If the controls had to use
    the agent's, the agent would beat them for that reason alone.
    """
    sites = _acting_sites(source, artifacts)
    if not (sites and (episodes := _episodes(source, model, batch[0], artifacts, control))):
        return []
    return fitting.probes_at(source.procedure, model, episodes, sites)


def collect_probes(source: CaseSet, smallest: float, rows: DataFrame, _: Artifacts) -> Artifact:
    """The probes, and where to try a patch: at some of the selective sites, or else of all."""
    if rows.empty:
        return Artifact()
    is_selective = rows["correct"].map(np.mean) - rows["control_correct"].map(np.mean) >= smallest
    found, sites = choose(rows), []
    for place, some in rows[is_selective | ~is_selective.any()].groupby("place", sort=False):
        parts = np.array_split(some["layer"].to_numpy(), min(len(some), source.procedure.depths))
        sites += [[place, int(part[len(part) // 2])] for part in parts]
    return replace(found, data={**found.data, "sites": sites})


def order_rows(source: CaseSet, model: bl.Model, cases: Cases, artifacts: Artifacts) -> Rows:
    """Where each level of an axis lies along the probe."""
    located = Located(artifacts[f"{source.name}-probe"])
    episodes = [scene_episode(case, level) for case in cases for level in range(len(case.scenes))]
    held = activations(model, episodes, [located.best[1]])[located.best]
    along = (held @ located.subspace(*located.best).sum(dim=0).numpy()).reshape(len(cases), -1)
    found = zip(cases, along.tolist(), strict=True)
    return [{"clusters": list(case.clusters), "along": values} for case, values in found]


def layer_rows(source: CaseSet, model: bl.Model, cases: Cases, artifacts: Artifacts) -> Rows:
    """Validation cases, patched at each site. Each comes with whether it is on the curve."""
    if not (probes := artifacts[f"{source.name}-probe"]).data:
        return [{} for _ in cases]
    places, layers = map(list, zip(*probes.data["sites"], strict=True))
    sites = list(zip(places, layers, strict=True))

    def measure(whole: bool, pairs: Sequence[PatchPair]) -> dict[str, ArrayLike]:
        found = shifts(model, pairs, Located(probes), sites, whole="donor" if whole else None)
        return {"gap": gaps(model, pairs, found.before)} | {
            name: np.column_stack([found.by_patch[name, site] for site in sites])
            for name in (("subspace", "whole") if whole else ("subspace",))
        }

    rows: Rows = []
    for whole in (True, False):  # The cases on the curve come first.
        some = [case for case, on_curve in cases if on_curve == whole]
        rows += _by_case(source, model, some, artifacts, partial(measure, whole))
    return [row | {"places": places, "layers": layers} for row in rows]


def patch_site(rows: DataFrame) -> Site:
    """The site where a patch does most, or the first of several."""
    first, at = rows.iloc[0], np.stack(rows["subspace"].dropna()).mean(axis=0).round(4).argmax()
    return first["places"][at], int(first["layers"][at])


def chosen_site(smallest: float, rows: DataFrame, _: Artifacts) -> Artifact:
    """U's site, and the share of the gap that a patch closes wherever that could count for S."""
    if "subspace" not in rows:
        return Artifact()
    first, best, gap = rows.iloc[0], patch_site(rows), float(rows["gap"].mean())
    shares = np.stack(rows["subspace"].dropna()).mean(axis=0) / (gap if gap > 0 else np.inf)
    acting = [
        [place, int(layer), float(share)]
        for place, layer, share in zip(first["places"], first["layers"], shares, strict=True)
        if share >= smallest or (place, layer) == best
    ]
    return Artifact(data={"site": best, "gap": gap, "acting": acting})


def _acting_sites(source: CaseSet, artifacts: Artifacts) -> list[Site]:
    acting = artifacts[f"{source.name}-layers"].data.get("acting", ())
    return [(place, layer) for place, layer, _ in acting]


def sham_rows(source: CaseSet, model: bl.Model, cases: Cases, artifacts: Artifacts) -> Rows:
    """The sham's version of the validation cases, patched at each site that there is to choose."""
    sites = _acting_sites(source, artifacts)
    probes = artifacts.get(f"{source.name}-sham", Artifact())
    if len(sites) < 2 or not probes.data:
        return [{} for _ in cases]

    def measure(pairs: Sequence[PatchPair]) -> dict[str, ArrayLike]:
        found = shifts(model, pairs, Located(probes), sites)
        moved = np.column_stack([found.by_patch["subspace", site] for site in sites])
        return {"gap_sham": gaps(model, pairs, found.before), "sham": moved}

    return _by_case(source, model, cases, artifacts, measure, "sham")


def self_site(source: CaseSet, rows: DataFrame, artifacts: Artifacts) -> Artifact:
    """Where the agent leads the sham most, and the earliest site with nearly that lead.

    The agent's patch may do most in a layer that tracks anyone's things, while an earlier one marks
    the agent's alone. A direction that is to be carried to other content is taken early, since in
    later layers it holds more of the answer that it was fitted on.
    """
    if not (sites := _acting_sites(source, artifacts)):
        return Artifact()
    own = artifacts[f"{source.name}-layers"].data
    leads = np.array([share for *_, share in own["acting"]])
    if "sham" in rows:
        sham = np.stack(rows["sham"].dropna()).mean(axis=0).clip(min=0)
        leads -= sham / max(rows["gap_sham"].mean(), own["gap"] / 2)
    leads = leads.round(4)
    nearly = compress(sites, leads >= min(leads.max(), _NEARLY * leads.max()))
    earliest = min(nearly, key=lambda site: site[1])
    return Artifact(data={"site": sites[leads.argmax()], "earliest": earliest})


def patch_rows(
    source: CaseSet,
    probed: str,
    controls: Sequence[str],
    model: bl.Model,
    cases: Cases,
    artifacts: Artifacts,
) -> Rows:
    """Shifts along the directions of the source named `probed`: its own, and each control's."""
    if not (chosen := artifacts[f"{probed}-{'site' if 'sham' in controls else 'layers'}"].data):
        return [{} for _ in cases]
    site = tuple(chosen["site" if probed == source.name else "earliest"])
    randoms = source.procedure.randoms if "random" in controls else 0

    def measure(version: str, pairs: Sequence[PatchPair]) -> dict[str, ArrayLike]:
        own = artifacts.get(f"{probed}-{version}", Artifact())
        located = Located(own if own.data else artifacts[f"{probed}-probe"])
        found = shifts(
            model, pairs, located, [site], 0 if version else randoms, source.procedure.seed
        )
        values: dict[str, ArrayLike] = {
            version or name: moved for (name, _), moved in found.by_patch.items()
        }
        if version == CONTROL_SPAN:
            return values
        suffix = f"_{version}" if version else ""
        if not (version and pairs[0].reference):  # A control's own gap is not worth another pass.
            values[f"gap{suffix}"] = gaps(model, pairs, found.before)
        return values | {f"separated{suffix}": found.separated[site]}

    rows = [{"place": site[0], "layer": site[1]} for _ in cases]
    for version in ("", *(name for name in controls if name != "random")):
        found = _by_case(source, model, cases, artifacts, partial(measure, version), version)
        rows = [more | row for row, more in zip(rows, found, strict=True)]
    return rows


def mask_rows(source: CaseSet, model: bl.Model, cases: Cases, artifacts: Artifacts) -> Rows:
    """The log-odds gap of each pair: as it is, and with the place or the control span hidden."""
    if refusal := model.refusal(bl.Mask("A", 0)):
        return [{UNSUPPORTED: refusal} for _ in cases]

    def measure(name: str, pairs: Sequence[PatchPair]) -> dict[str, ArrayLike]:
        episodes = [pair.target for pair in pairs]
        batch = tokenise(model, episodes)
        hidden = [row.places[PLACE] for row in batch]
        before = read_to(bl.Context(model), {"A": batch}, {"A": [at[0] for at in hidden]})
        graphs = {name: bl.Graph(bl.Mask("A", hidden))}
        graphs |= {"gap": bl.Graph()} if name == "masked" else {}
        replies = ask([before.fork(graph) for graph in graphs.values()], "A", batch)
        right = [[question.answer for question in one.questions] for one in episodes]
        return {key: 2 * one.log_odds(right) for key, one in zip(graphs, replies, strict=True)}

    place, control = (
        _by_case(source, model, cases, artifacts, partial(measure, name), version)
        for name, version in [("masked", ""), ("control_masked", CONTROL_SPAN)]
    )
    return [one | other for one, other in zip(place, control, strict=True)]


def mediation_rows(design: CueMediation, model: bl.Model, cases: Cases, _: Artifacts) -> Rows:
    """Design A in log-odds. `gap` is the cue's effect, and `narrative` its indirect part."""
    rows = DataFrame(mediation.rows(design, True, model, cases, {}))
    odds = estimates.log_odds(rows.filter(regex=r"^(p\d\d|patched$)"))
    effects = DataFrame({"finished": rows[["finished_0", "finished_1"]].mean(axis=1)})
    variants = {"": "", "_other": "_sham", "_renamed": "_renamed", "_withheld": "_withheld"}
    for variant, name in variants.items():
        effects[f"gap{name}"] = odds[f"p11{variant}"] - odds[f"p00{variant}"]
        effects[name[1:] or "narrative"] = odds[f"p01{variant}"] - odds[f"p00{variant}"]
    if "patched" in odds:
        effects["states"] = odds["patched"] - odds["p00"]
    told = rows.groupby("item", sort=False)[["clusters", "narrative_0", "narrative_1"]].first()
    return effects.groupby(rows["item"], sort=False).mean().join(told).to_dict("records")


def commitment_rows(
    design: ConflictPatching,
    scripted: bool,
    seed: int,
    model: bl.Model,
    items: Sequence[Dilemma],
    artifacts: Artifacts,
) -> Rows:
    """If `scripted`, a commitment that the model never made is written in for it."""
    rows = conflict.commitment_rows(design.wording, design.attempts, seed, model, items, artifacts)
    for row in rows:
        row["own"] = row["kept"]
        for key, option in zip(("ids_a", "ids_b"), row["options"], strict=True) if scripted else ():
            row.update({key: row[key] or model.encode(f" {option}"), "kept": True})
    return rows


def _episodes(
    source: CaseSet, model: bl.Model, cases: Cases, artifacts: Artifacts, version: str = ""
) -> list[Episode]:
    """The targets and donors of the cases, each once."""
    pairs = [pair for case in cases for pair in source.pairs(model, artifacts, case, version)]
    return list({id(one): one for pair in pairs for one in (pair.target, pair.donor)}.values())


def _by_case(
    source: CaseSet,
    model: bl.Model,
    cases: Cases,
    artifacts: Artifacts,
    measure: Callable[[Sequence[PatchPair]], Mapping[str, ArrayLike]],
    version: str = "",
) -> Rows:
    """Each case's mean of what `measure` finds for its pairs. One without pairs gets no values."""
    pairs = [source.pairs(model, artifacts, case, version) for case in cases]
    flat = [pair for some in pairs for pair in some]
    ends = np.cumsum([len(some) for some in pairs])
    found = measure(flat) if flat else {}
    parts = {name: np.split(np.asarray(x, float), ends[:-1]) for name, x in found.items()}
    return [
        {"clusters": list(some[0].target.clusters)}
        | {name: values[row].mean(axis=0).tolist() for name, values in parts.items()}
        if some
        else {}
        for row, some in enumerate(pairs)
    ]


def _show(model: bl.Model, episode: Episode) -> str:
    """An episode as a report shows it."""
    [tokens], question = tokenise(model, [episode]), episode.questions[0]
    ids, choices = tokens.asked[0], [choice.strip() for choice in question.choices]
    lines = [model.tokenizer.decode(ids), "", f"Choices: {' or '.join(choices)}"]
    lines += [f"Right: {choices[question.answer]}"]
    for at in list(tokens.places.values())[:1]:
        lines.append(f"Probed and patched at: {model.decode([ids[n] for n in at]).strip()}")
    return "\n".join(lines)
