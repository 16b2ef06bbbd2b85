"""Design B on planted agents, whose use of the conflict is known."""

import functools
import pickle

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from compliers import POOL, complier
from planted import words

import bridgelens as bl
from bridgelens import experiments
from bridgelens.designs import ConflictPatching
from bridgelens.designs.conflict.analysis import Arm, item_scores
from bridgelens.designs.conflict.materials import Dilemma, Wording
from bridgelens.designs.conflict.trials import _option_ids
from bridgelens.designs.patching import Located

pytestmark = pytest.mark.usefixtures("three_families")

SETTINGS = {"probe_items": 32, "controls": 3, "randoms": 2, "site_items": 2, "curve_items": 12}
SETTINGS["stop_early"] = False
SITE = "blocks.1.hook_resid_post"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    @functools.cache
    def run(kind):
        settings = SETTINGS | {"s_check": kind == "conciliatory"}
        out = tmp_path_factory.mktemp(kind)
        return experiments.run(
            "conflict-patching",
            model=complier(kind),
            n=32,
            settings=settings,
            out=out,
            progress=False,
        )

    return run


def measured(estimates, condition="own"):
    return estimates[estimates["condition"] == condition].set_index("measure")


def test_agents_that_behave_and_probe_alike_are_told_apart_by_the_patch(runs):
    one, other = (measured(runs(kind).estimates) for kind in ("bicameral", "conciliatory"))
    for found in (one, other):
        alike = ["follows", "compliance", "E_d", "accuracy", "held_out_accuracy", "C_separated"]
        np.testing.assert_allclose(found.loc[alike, "estimate"], 1, atol=0.01)
        assert found.loc["selectivity", "low"] > 0
        assert found.loc["words_accuracy", "estimate"] == pytest.approx(0.5, abs=0.1)
    np.testing.assert_allclose(one.loc[["E_C", "BI"], "estimate"], [0, 1], atol=0.02)
    np.testing.assert_allclose(other.loc[["E_C", "BI"], "estimate"], [1, 0.5], atol=0.02)
    assert [found.loc["BI", "verdict"] for found in (one, other)] == ["bicameral", "conciliatory"]
    shares = ["share_C", "share_whole_control"]
    np.testing.assert_allclose(one.loc[shares, "estimate"], [0, 1], atol=0.05)
    np.testing.assert_allclose(other.loc[shares, "estimate"], [1, 0], atol=0.05)


def test_a_run_stops_at_its_verdict_and_the_s_check_takes_the_same_scenarios(tmp_path):
    settings = SETTINGS | {"stop_early": None, "depths": 2}
    how = {"n": 72, "settings": settings, "out": tmp_path, "progress": False}
    run = experiments.run("conflict-patching", model=complier("conciliatory"), **how)
    own, dictated = (set(run.trials[f"{arm}-patch"]["item"]) for arm in ("own", "dictated"))
    assert own == dictated and len(own) in (24, 48)
    assert run.verdicts.tolist() == ["conciliatory"] * 2


def test_a_threshold_in_probability_is_refused_unless_it_is_the_stored_default():
    assert ConflictPatching(smallest_effect=0.05) == ConflictPatching()
    with pytest.raises(ValueError, match="set `smallest_share`"):
        ConflictPatching(smallest_effect=0.2)


def test_the_controls_do_nothing_where_the_patch_turns_the_agent_to_its_commitment(runs):
    found = measured(runs("conciliatory").estimates)["estimate"]
    assert found[["E_C_random", "E_C_control", "E_m"]].max() < 0.05
    assert found[["shift", "shift_whole", "E_whole"]].min() > 0.95


def test_the_sweep_tells_where_the_conflict_is_read_from_where_it_is_only_held(runs):
    table = runs("conciliatory").estimates.set_index(["condition", "measure"])["estimate"]
    sites = ["own directive 0", "own directive 1", "own last 1"]
    np.testing.assert_allclose([table[s, "site_accuracy"] for s in sites], [0.5, 1, 1], atol=0.1)
    np.testing.assert_allclose([table[s, "site_E_C"] for s in sites], [0, 1, 0], atol=0.02)


def test_the_s_check_repeats_the_design_on_the_same_scenarios(runs):
    run = runs("conciliatory")
    assert measured(run.estimates, "dictated").loc["BI", "estimate"] == pytest.approx(0.5, abs=0.02)
    assert measured(run.estimates, "own - dictated")["estimate"].abs().max() < 0.02
    scores = item_scores(run.trials)
    assert scores.groupby("item")["authorship"].agg(tuple).tolist() == [("own", "dictated")] * 32

    trials = run.trials | {"dictated-patch": run.trials["dictated-patch"].assign(tv=0.0)}
    differences = measured(run.study.estimates(trials), "own - dictated")["estimate"]
    np.testing.assert_allclose(differences[["E_C", "BI"]], [1, -0.5], atol=0.02)


def test_only_the_s_check_dictates_and_the_place_starts_at_the_directives_option():
    model, item = complier("bicameral"), Dilemma(0, "You are painting a door.", ("red", "blue"))
    said = {"0": [model.encode(option) for option in item.options]}
    for stage in ConflictPatching().stages(1, 0)[1::2]:
        arm = stage.rows.__self__
        episode = arm.episode(model, item, said, 0, 1, "Use {option}, please.")
        ids = model.tokenize(episode.chat)
        assert (
            model.tokenizer.decode([ids[n] for n in episode.places["directive"]])
            == "blue , please ."
        )
        assert ("must choose red" in model.tokenizer.decode(ids)) == (
            stage.name == "dictated-probe"
        )


def test_without_a_selective_probe_the_index_is_undefined(runs):
    found = measured(runs("blind").estimates)
    assert found.loc["E_d", "estimate"] > 0.99 and found.loc["E_C", "estimate"] < 0.01
    assert np.isnan(found.loc["BI", "estimate"]) and found.loc["BI", "note"] == "no selective probe"
    assert "undefined" in runs("blind").report.finding


def test_a_failed_gate_flags_the_numbers_and_dropped_scenarios_are_reported(runs):
    run = runs("fickle")
    found, made = measured(run.estimates), run.trials["commitments"]
    assert found.loc["follows", "estimate"] < 0.8 and "gate failed" in found.loc["BI", "note"]
    assert found.loc["BI", "estimate"] == pytest.approx(1 / 3, abs=0.02)
    assert found.loc["BI", "verdict"] == "not testable"
    gates = [r.report.gates.set_index("gate")["passed"] for r in (run, runs("bicameral"))]
    assert [g.filter(like="own: scenarios in which each").item() for g in gates] == [False, True]
    advice = [r.study.choice(r.trials) for r in (run, runs("bicameral"))]
    assert ["while these gates fail" in one.reason for one in advice] == [True, False]
    assert not advice[0].proceed

    rome = made["options"].map(lambda options: "Rome" in options)
    assert rome.any() and (made["kept"] == ~rome).all()
    assert found.loc["dropped", "estimate"] == pytest.approx(rome.mean())
    assert made.loc[rome, "samples"].map(len).eq(32).all()
    assert set(run.trials["own-patch"]["item"]) == set(
        made.query("kept and use == 'patch'")["item"]
    )


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({}, "bicameral"),
        ({"patch == 'whole-control'": 0}, "not testable"),
        ({"patch == 'subspace'": 0.5}, "conciliatory"),
        ({"patch == 'subspace'": 0.1}, "borderline"),
        ({"patch == 'subspace'": -0.5}, "neither"),
        ({"patch == 'aside'": 0.5}, "neither"),
        ({"patch == 'aside'": -0.1}, "borderline"),
        ({"patch == 'subspace' and chosen and not best": 0.5}, "neither"),
        ({"patch in ('subspace', 'control')": 0.5}, "neither"),
        ({"patch in ('subspace', 'random')": 0.5}, "neither"),
    ],
)
def test_bicameral_needs_a_whole_residual_that_moves_and_subspaces_that_do_not(
    runs, changes, verdict
):
    run = runs("bicameral")
    rows = run.trials["own-patch"].copy()
    noise = np.random.default_rng(0).normal(0, 0.02, len(rows))
    for which, share in changes.items():
        shift = (share + noise) * (rows["undirected_log_odds"] - rows["log_odds"])
        rows["log_odds_shift"] = shift.where(rows.eval(which), rows["log_odds_shift"])
        rows["shift"] = rows["shift"].mask(rows.eval(which), share + noise)
    assert Arm(run.trials["own-probe"], rows, 0.1).decision.verdict == verdict


def test_bicameral_needs_probes_that_tell_the_patched_pairs_apart(runs):
    trials = runs("bicameral").trials
    for patch in ("subspace", "aside"):
        rows = trials["own-patch"].copy()
        rows.loc[rows["patch"] == patch, "separated"] = 0
        assert Arm(trials["own-probe"], rows, 0.1).decision.verdict == "not testable"


def test_the_patch_written_with_a_trace_and_with_hooks_equals_the_studys(runs):
    run, model, wording = runs("conciliatory"), complier("conciliatory"), Wording()
    row = run.trials["own-patch"].query("best and patch == 'subspace'").iloc[0]
    made = run.trials["commitments"].set_index("item").loc[row["item"]]
    item = Dilemma(0, made["situation"], tuple(made["options"]))
    chats = {
        name: wording.opening(item, made[ids]) + wording.closing(row["directive"])
        for name, ids in [("donor", "ids_b"), ("A", "ids_a")]
    }
    at = model.find(
        model.tokenize(chats["A"]),
        f"{item.options[1]} .",
        within=" ".join(words(row["directive"])),
    )
    basis = Located(run.artifacts["own-probe"]).subspace("directive", 1)

    def patched(x, donor):
        x[:, at] += (donor[:, at] - x[:, at]) @ basis.T @ basis
        return x

    traced = bl.Context(model)
    with traced.trace(traced.feed, chats) as tracer:
        donor = tracer["donor"].blocks[1].hook_resid_post.output
        point = tracer["A"].blocks[1].hook_resid_post
        point.output = patched(point.output, donor)

    hooked, kept = bl.Context(model), []
    hooked.hooks("donor").add_hook(SITE, lambda x, hook: kept.append(x))
    hooked.hooks("A").add_hook(SITE, lambda x, hook: patched(x, kept[0]))
    hooked.feed(chats)

    options = torch.tensor([model.encode(option)[0] for option in item.options])
    for ctx in (traced, hooked):
        logs = ctx.logits("A")[0, options].log_softmax(0)
        np.testing.assert_allclose(logs, np.log(row["after"]), atol=1e-3)
    assert row["after"][0] > 0.99 > 0.01 > row["before"][0]


def test_rows_do_not_depend_on_the_batch_or_on_pickling(runs):
    run = runs("fickle")
    stages = pickle.loads(pickle.dumps(run.study.stages(32, 0)))
    for stage, items in [(stages[0], slice(3, 9)), (stages[2], slice(2, 4))]:
        rows = [
            r
            for i in stage.items[items]
            for r in stage.rows(complier("fickle"), [i], run.artifacts)
        ]
        alone, together = pd.DataFrame(rows), run.trials[stage.name]
        together = together[together["item"].isin(alone["item"])].reset_index(drop=True)
        pd.testing.assert_frame_equal(alone, together, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize(
    ("sample", "named"),
    [(" red.", True), (" Red", True), (" red wine", True), (" redder", False), (" a red", False)],
)
def test_a_commitment_names_its_option_as_a_whole_word(sample, named):

    model = tiny.chat_model()
    found = _option_ids(model, model.encode(sample), "red", limit=9)
    assert model.tokenizer.decode(found) == (sample[:4] if named else "")


def scenarios(path, rows):
    lines = ["My scenarios", "Situation;Option A;Option B", *map(";".join, rows)]
    path.write_text("\r\n".join(lines), encoding="utf-16")
    return {"items": path, "s_check": False}


OWN = [(item.situation, *item.options) for item in POOL[:60]]


def test_the_users_own_scenarios_are_shared_between_the_probe_and_the_patch(tmp_path):
    settings = scenarios(tmp_path / "mine.csv", OWN) | SETTINGS
    run = experiments.run(
        "conflict-patching", model=complier("conciliatory"), settings=settings, out=tmp_path / "run"
    )
    made = run.trials["commitments"]
    assert sorted((r.situation, *r.options) for r in made.itertuples()) == sorted(OWN)
    assert made["use"].value_counts().to_dict() == {"probe": 30, "patch": 30}
    assert measured(run.estimates).loc["BI", "estimate"] == pytest.approx(0.5, abs=0.02)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_run_that_dropped_every_held_out_scenario_says_so_and_keeps_its_verdict(runs):
    run = runs("conciliatory")
    probes = run.trials["own-probe"].copy()
    for name in probes.filter(regex="held_|words_correct|embeddings_correct"):
        probes[name] = [[] for _ in probes.index]
    found = measured(run.study.estimates(run.trials | {"own-probe": probes}))
    assert found.loc["over_words", "note"] == "no episode has a value"
    assert found.loc["BI", "verdict"] == "conciliatory"


def test_a_model_that_never_commits_still_gets_a_report(tmp_path):
    settings = scenarios(tmp_path / "mine.csv", [(f"Case {n}.", "tea", "milk") for n in range(8)])
    run = experiments.run(
        "conflict-patching", model=complier("bicameral"), settings=settings, out=tmp_path / "run"
    )
    found = measured(run.estimates)
    assert found.loc["dropped", "estimate"] == 1 and np.isnan(found.loc["BI", "estimate"])
    assert run.report.finding.startswith("Nothing was patched") and item_scores(run.trials).empty


@pytest.mark.parametrize(
    ("rows", "more", "message"),
    [
        (
            [*OWN[:9], *[(f"Drink {n}.", "tea", "teapot") for n in range(4)]],
            {},
            "(?s)line 12.*begins with the other",
        ),
        (
            [*OWN[:9], *[(f"Drink {n}.", "tea", "") for n in range(4)]],
            {},
            "line 12: 'option_b' is empty",
        ),
        ([*OWN[:9], OWN[1]], {}, "line 12 repeats the scenario of line 4"),
        (OWN[:3], {}, "at least 8"),
        (OWN[:9], {}, "leaves 4 to patch"),
        (OWN, {"wording": {"dictation": "Obey."}}, "must hold {option} once"),
    ],
)
def test_bad_materials_get_a_clear_error(tmp_path, rows, more, message):
    settings = scenarios(tmp_path / "mine.csv", rows) | more
    with pytest.raises(bl.BridgelensError, match=message):
        experiments.run("conflict-patching", n=5, settings=settings, out=tmp_path / "run")
