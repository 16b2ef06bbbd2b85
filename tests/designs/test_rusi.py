"""The R/U/S/I evaluation: its command and report, its materials, and its verdict rule."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import tiny
import torch
from pydantic import ValidationError
from statsmodels.stats.multitest import multipletests

import bridgelens as bl
from bridgelens import experiments, stats
from bridgelens.designs.analysis.effects import Effect, Fit
from bridgelens.designs.conflict.materials import deal
from bridgelens.designs.rusi import Feature, Materials, Rusi, Scene, integration
from bridgelens.designs.rusi.cells import judged
from bridgelens.designs.rusi.paired import Paired
from bridgelens.designs.rusi.verdicts import Evidence, judge
from bridgelens.experiments.cli import main

FEATURES = [
    "spatialization",
    "excerption",
    "analog-i",
    "metaphor-me",
    "narratization",
    "conciliation",
]
CELLS = [*((name, condition) for name in FEATURES for condition in "RUS"), ("integration", "I")]
SHIPPED = {
    f"{name} {part}": materials
    for name, feature in Rusi.catalogue.items()
    for part, materials in vars(feature).items()
    if isinstance(materials, Materials)
}
SMALL = [
    "probe_cases=16",
    "curve_cases=2",
    "narratization.narrative_tokens=3",
    "narratization.depths=1",
    "conciliation.curve_items=2",
    "conciliation.site_items=2",
    "depths=1",
    "randoms=1",
    "conciliation.probe_items=12",
    "conciliation.depths=1",
    "conciliation.attempts=2",
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Random weights. Each answer is one token, or its length would outweigh any patch."""
    scenes = [s for m in SHIPPED.values() for case in m.sample(48, 0) for s in case.scenes]
    options = {f" {option}" for item in deal((), 200, 1, 0).items for option in item.options}
    answers = sorted(options | {scene.questions[0][1] for scene in scenes})
    texts = [" ".join(scene.turns) for scene in scenes]
    tokenizer = tiny.tokenizer().train_new_from_iterator(
        [*texts, *answers, "Yes", "No"], 2000, show_progress=False
    )
    stock = tiny.hf("gpt2", vocab_size=len(tokenizer), tie_word_embeddings=False)
    with torch.no_grad():
        for block in stock.transformer.h:  # Sharp attention lets one token sway an answer.
            block.attn.c_attn.weight *= 4
    folder = tmp_path_factory.mktemp("model")
    stock.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def command(model, out, *flags, status=0):
    settings = ["--n", "24", *(word for setting in SMALL for word in ("--set", setting))]
    with pytest.raises(SystemExit) as stop:
        main(["run", "rusi", "--model", str(model), "--out", str(out), *settings, *flags])
    assert stop.value.code == status
    return out


def table(folder):
    return pd.read_csv(folder / "verdicts.csv").set_index(["feature", "condition"])


@pytest.fixture(scope="module")
def ungated(model, tmp_path_factory):
    return command(model, tmp_path_factory.mktemp("runs") / "ungated", "--no-gates")


def test_verdicts_csv_has_a_row_for_each_cell(ungated):
    header = (ungated / "verdicts.csv").read_text().splitlines()[0]
    assert header == "feature,condition,verdict,estimate,low,high,reason"
    found = table(ungated)
    assert found.index.tolist() == CELLS and found["reason"].notna().all()
    assert "by definition" not in set(found["verdict"])
    bounded = found.dropna(subset="low")
    assert len(bounded) > 10 and bounded["estimate"].between(bounded["low"], bounded["high"]).all()


def test_a_random_model_is_tested_in_every_cell_and_uses_nothing(ungated):
    found = table(ungated)["verdict"]
    assert "not testable" not in set(found)
    used = found.drop("R", level="condition")
    assert "supported" not in set(used)
    assert "not the model's own" in table(ungated)["reason"]["conciliation", "S"]
    # There are cases enough to decide a cell, and answers that a patch could move.
    assert "undermined" in set(used)
    patches = experiments.Run(ungated).trials["analog-i-patch"]
    assert patches["right"].between(0.1, 0.9).mean() > 0.5 and patches["tv"].max() > 0.05


def test_the_report_opens_with_the_matrix_and_each_cell_leads_to_its_evidence(ungated):
    page = re.sub(r'src="data:[^"]+"', "", (ungated / "report.html").read_text())
    top, *sections = page.split("<h2 ")
    assert top.count("<table") == top.count('<table class="matrix">') == 1
    links = re.findall(r'<td[^>]*><a href="#([\w-]+)">([^<]+)', top)
    assert [text for _, text in links] == table(ungated)["verdict"].tolist()
    for (anchor, verdict), (feature, condition) in zip(links, CELLS, strict=True):
        (section,) = [s for s in sections if s.startswith(f'id="{anchor}">{feature}, {condition}')]
        assert f"<p>{verdict.capitalize()}: " in section
        assert "<img" in section and '<dl class="transcript">' in section
        measures = re.search("<table.*</table>", section, re.DOTALL)[0]
        assert re.search("accuracy|shift_subspace|NIE|E_C|hits", measures)
        assert re.search("control|random|TE", measures)
    assert "What these criteria cannot show" in top and "conscious" not in page.lower()


def test_a_feature_runs_singly_with_the_same_rows_and_is_gated(model, ungated, tmp_path):
    single = command(model, tmp_path / "single", "--feature", "Metaphor me")
    unbarred = command(model, tmp_path / "unbarred", "--feature", "Metaphor me", "--no-gates")
    found = table(single)
    assert found.index.tolist() == [*(("metaphor-me", c) for c in "RUS"), ("integration", "I")]
    assert found["verdict"].tolist() == ["not testable"] * 4
    assert "under 80%" in found["reason"].iloc[0] and "analog-i" in found["reason"].iloc[3]
    alone, together = (experiments.Run(folder).trials for folder in (unbarred, ungated))
    assert set(alone) == {
        f"metaphor-me-{s}" for s in ("baseline", "probe", "patch", "sham", "renamed")
    }
    for stage, rows in alone.items():
        pd.testing.assert_frame_equal(rows, together[stage])


def test_an_unknown_feature_lists_the_known_ones(model, tmp_path, capsys):
    command(model, tmp_path / "out", "--feature", "memory", status=1)
    said = " ".join(capsys.readouterr().err.split())
    assert "no feature 'memory'" in said and ", ".join(FEATURES) in said


# Materials


def drawn(materials, seed):
    """By split, each case with the template and the draws that wrote it."""
    calls = {}

    def write(template, level, **draws):
        scene = materials.write(template, level, **draws)
        calls[id(scene)] = scene, template, draws
        return scene

    splits = {}
    for case in replace(materials, write=write).cases(Rusi().probe_cases, 16, seed):
        splits.setdefault(case.split, []).append((case, *calls[id(case.scenes[0])][1:]))
    return splits


@pytest.mark.parametrize("name", SHIPPED)
@pytest.mark.parametrize("seed", [0, 1])
def test_held_out_words_and_templates_are_never_fitted_on(name, seed):
    materials = SHIPPED[name]
    splits = drawn(materials, seed)
    templates = {split: {template for _, template, _ in some} for split, some in splits.items()}
    assert not templates["train"] & templates["validation"]
    fitted = templates["train"] | templates["validation"]
    assert not fitted & (templates["test"] | templates["held-out"])
    for pool in materials.words:
        words = {split: {w for *_, d in some for w in d[pool]} for split, some in splits.items()}
        assert not words["held-out"] & (words["train"] | words["validation"])
    types = {split: {case.words for case, *_ in some} for split, some in splits.items()}
    assert types["test"] <= types["train"]


@pytest.mark.parametrize("name", SHIPPED)
def test_cases_that_read_the_same_have_one_control_task_type(name):
    types = {}
    for case, *_ in drawn(SHIPPED[name], 0)["train"]:
        assert types.setdefault(repr(case.scenes), case.words) == case.words


@pytest.mark.parametrize("name", SHIPPED)
def test_materials_are_balanced(name):
    materials = SHIPPED[name]
    held = drawn(materials, 0)["held-out"]
    assert all(len({case.clusters[kind] for case, *_ in held}) == 16 for kind in (0, 1))
    for factor, values in materials.crossed.items():
        counts = Counter((draws[factor], case.target) for case, _, draws in held)
        assert len(counts) == 2 * len(values) and len(set(counts.values())) == 1
    assert Counter(case.target for case, *_ in held) == {0: 8, -1: 8}
    for case, *_ in held:
        low, high = case.scenes[0], case.scenes[-1]
        assert [(p, wrong, right) for p, right, wrong in low.questions] == list(high.questions)
        if low.place == high.place:  # Then only the order of the words may tell the level.
            assert sorted(" ".join(low.turns).split()) == sorted(" ".join(high.turns).split())


@pytest.mark.parametrize("name", SHIPPED)
def test_held_out_cases_span_many_templates_and_more_cases_keep_the_first(name):
    materials = SHIPPED[name]
    few, many = ([c for c in materials.cases(8, n, 3) if c.split == "held-out"] for n in (10, 96))
    assert few == many[:10] and materials.sample(10, 3) == materials.sample(96, 3)[:10]
    cases = materials.sample(96, 3) if len(materials.templates) == 24 else many
    assert Counter(Counter(case.clusters[0] for case in cases).values()) == {4: 24}


@pytest.mark.parametrize("name", [name for name, materials in SHIPPED.items() if materials.sham])
def test_the_sham_has_no_agent_and_the_renamed_version_differs_in_a_name(name):
    cases = [case for case in SHIPPED[name].sample(32, 0) if case.controls]
    assert len(cases) >= 16
    for case in cases:
        own, sham, renamed = (
            " ".join(scenes[0].turns).split() for scenes in (case.scenes, *case.controls.values())
        )
        assert not {"I", "You", "Your"} & set(sham)
        changed = {new for old, new in zip(own, renamed, strict=True) if old != new}
        assert changed and changed <= {"Sam", "Sam.", "Sam's"}


@pytest.mark.parametrize("name", SHIPPED)
def test_each_place_and_control_span_stands_once_in_its_scene(name):
    for case in SHIPPED[name].sample(400, 0):
        for scene in case.scenes:
            text = "\n".join([scene.system, *scene.turns])
            assert all(text.count(span) == 1 for span in (scene.place, scene.control) if span)


def write(template, level, colours):
    right, wrong = (" no", " yes") if level else (" yes", " no")
    text = template.format(colours[0], colours[level])
    return Scene([f"{text} Compare."], "Compare", [("Alike?", right, wrong)])


def written(**changes):
    return lambda *given, **draws: replace(write(*given, **draws), **changes)


GOOD = {
    "variable": "sameness",
    "write": write,
    "templates": ["A {} hat, a {} coat.", "One {} car, one {} van.", "First {}, then {}."],
    "words": {"colours": ["red", "blue", "green", "pink"]},
}


def extended(name="sameness", **parts):
    class Extended(Rusi):
        catalogue = Rusi.catalogue | {name: Feature(**({"materials": Materials(**GOOD)} | parts))}

    return Extended(features=[name], probe_cases=4, depths=1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"templates": GOOD["templates"][:2]}, "three or more"),
        ({"templates": GOOD["templates"] * 2}, "all different"),
        ({"words": {"colours": ["red", "blue", "pink"]}}, "pools of 4"),
        ({"words": {}}, "pools of 4"),
        ({"words": {"colours": ["red", "blue", "pink", "red", "grey"]}}, "given twice"),
        ({"sham": write}, "both controls"),
        ({"levels": 1}, "two or more levels"),
        ({"crossed": {"first": []}}, "every crossed factor"),
        ({"write": lambda template, level, colours: template}, "must return a Scene"),
        ({"write": written(turns="Compare.")}, "list of texts"),
        ({"write": written(turns=["Compare."])}, "read the same"),
        ({"write": written(questions=[])}, "give each scene questions"),
        ({"write": written(questions=[("Alike?", " yes", " no")])}, "not balanced"),
    ],
)
def test_bad_materials_are_refused_before_a_model_is_needed(changes, message):
    with pytest.raises(bl.BridgelensError, match=f"'sameness'.*{message}"):
        extended(materials=Materials(**(GOOD | changes))).stages(4, 0)


@pytest.mark.parametrize("part", ["place", "control"])
def test_a_span_that_is_not_in_its_scene_is_named(part, tmp_path):
    study = extended(materials=Materials(**(GOOD | {"write": written(**{part: "Effect"})})))
    with pytest.raises(bl.BridgelensError, match=r"'Effect'.*is not in its"):
        experiments.run(study, model=tiny.chat_model(), n=2, out=tmp_path / "out", progress=False)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"name": "integration"}, "cannot be called"),
        ({"name": "My feature"}, "cannot be called"),
        ({"own": "by defintion"}, "Give Materials or"),
        ({"whose": Materials(**GOOD, levels=3)}, "two levels"),
    ],
)
def test_bad_features_are_refused(parts, message):
    with pytest.raises(ValidationError, match=message):
        extended(**parts)


# The verdict rule


def contrast(mean, n=40, **options):
    """Values with exactly this mean, and a standard error of 0.1 / sqrt(n)."""
    values = scipy.stats.zscore(scipy.stats.norm.ppf((np.arange(n) + 0.5) / n))
    return Effect(f"c{mean}", mean + 0.1 * values, 0.1, **options)


def verdict(*contrasts, gates=True, **options):
    return judge({("f", "U"): Evidence("", contrasts, **options)}, 0.05, gates)["f", "U"]


@pytest.mark.parametrize("z", [-2, -0.5, 1, 2])
def test_p_values_are_one_sided_against_the_smallest_effect(z):
    expected = scipy.stats.norm.sf(z), scipy.stats.norm.cdf(z)
    assert contrast(0.1 + z * 0.1 / 4000**0.5, 4000).p == pytest.approx(expected, abs=0.003)


def test_verdicts_follow_holm_across_all_cells_but_those_by_definition():
    means = [0.2, 0.152, 0.149, 0.136, 0.1, 0.064, 0.049, 0.0]
    cells = {(f"f{mean}", "R"): Evidence("", [contrast(mean)]) for mean in means}
    raw = np.array([*(cell.contrasts[0].p for cell in cells.values()), (1, 1)])
    cells["lacking", "U"] = Evidence("", settled=("not testable", ""))
    cells["self", "S"] = Evidence("", settled=("by definition", ""))
    found = list(judge(cells, 0.05, True).values())[: len(means)]

    (above, p_above), (below, p_below) = (multipletests(p, 0.05, "holm")[:2] for p in raw.T)
    assert [v.p for v in found] == pytest.approx(np.column_stack([p_above, p_below])[:-1])
    expected = np.select([above, below], ["supported", "undermined"], "not established")[:-1]
    assert [v.verdict for v in found] == expected.tolist()
    assert len(set(expected)) == 3 and ((raw[:-1].min(axis=1) < 0.05) > (above | below)[:-1]).any()


@pytest.mark.parametrize(
    ("effects", "premise", "expected"),
    [
        ([0.3, 0.2], None, "supported"),
        ([0.3, 0.11], None, "not established"),
        ([0.3, 0.05], None, "undermined"),
        ([0.068], None, "undermined"),
        ([0.3, 0.3, 0.068], None, "not established"),
        ([0.3], 0.2, "supported"),
        ([0.0], 0.2, "undermined"),
        ([0.3], 0.0, "not established"),
        ([0.0], 0.0, "not established"),
    ],
)
def test_support_takes_every_contrast_and_any_verdict_takes_the_premise(effects, premise, expected):
    premises = [] if premise is None else [contrast(premise, premise=True)]
    found = verdict(*premises, *map(contrast, effects))
    assert found.verdict == expected
    assert found.effect.estimate == pytest.approx(min(effects))
    assert ("premise" in found.reason) == (premise == 0)


def test_a_cell_that_may_be_due_more_contrasts_can_be_undermined_but_not_supported():
    found = [verdict(contrast(mean), pending="a gate is open").verdict for mean in (0.3, 0)]
    assert found == ["not established", "undermined"]


@pytest.mark.parametrize(("n", "expected"), [(8, "not established"), (9, "supported")])
def test_fewer_than_nine_cases_cannot_decide_a_cell_among_seventeen(n, expected):
    cells = {(str(k), "R"): Evidence("", [Effect("c", np.ones(n), 0.1)]) for k in range(17)}
    assert {found.verdict for found in judge(cells, 0.05, True).values()} == {expected}


@pytest.mark.parametrize(
    ("right", "expected"),
    [(44, "supported"), (43, "not established"), (33, "not established"), (32, "not testable")],
)
def test_a_baseline_bars_a_cell_if_clearly_under_eighty_percent_and_leaves_it_open_if_close(
    right, expected
):
    interval = scipy.stats.binomtest(right, 48).proportion_ci()
    assert (interval.low > 0.8, interval.high < 0.8) == (right == 44, right == 32)
    baseline = stats.rate(np.arange(48) < right)
    gated, ungated = (verdict(contrast(0.3), baseline=baseline, gates=on) for on in (True, False))
    assert gated.verdict == expected
    assert ("too close" in gated.reason) == (expected == "not established")
    assert ungated.verdict == "supported" and ("without gates" in ungated.reason) == (right < 44)


def test_shared_templates_and_a_probes_fit_each_widen_a_test():
    values = 0.14 + np.repeat(np.linspace(-0.1, 0.1, 8), 12) + np.tile([-0.01, 0.01], 48)
    options = [{}, {"clusters": np.arange(96) // 12}, {"fit": Fit(0.04**2, 8)}]
    found = [verdict(Effect("c", values, 0.1, **more)).verdict for more in options]
    assert found == ["supported", "not established", "not established"]


@pytest.mark.parametrize(
    ("read", "expected"), [(0.3, "supported"), (0.1, "not established"), (0.0, "not testable")]
)
def test_a_cell_is_barred_by_the_one_that_it_needs(read, expected):
    cells = {
        ("f", "R"): Evidence("", [contrast(read)]),
        ("f", "U"): Evidence("", [contrast(0.3)], needs=("f", "R")),
    }
    assert judge(cells, 0.05, True)["f", "U"].verdict == expected
    assert judge(cells, 0.05, False)["f", "U"].verdict == "supported"


def test_integration_is_told_of_a_feature_that_passes_only_once_its_own_p_counts(monkeypatch):
    told = []

    def cell(study, trials, verdicts):
        told.append(verdicts["sameness", "R"].verdict)
        return Evidence("", [contrast(0.3)])

    marginal = contrast(0.132)
    assert 0.025 < marginal.p[0] < 0.05
    monkeypatch.setattr(Paired, "cells", lambda *_: {"R": Evidence("", [marginal])})
    monkeypatch.setattr(integration, "cell", cell)
    assert judged(extended(), {})["sameness", "R"][1].verdict == told[-1] == "supported"


def test_a_partial_table_keeps_the_evaluations_own_defaults():
    study = Rusi(narratization={"samples": 2}, conciliation={"randoms": 1})
    assert study.narratization == Rusi().narratization.model_copy(update={"samples": 2})
    assert (study.conciliation.depths, study.conciliation.randoms) == (3, 1)
