"""Several seeds, a larger n, and pilots for power."""

import json
import re
import shutil
import tomllib
from dataclasses import replace

import numpy as np
import pandas as pd
import pinned
import pytest
import scipy.stats
import tiny
from compliers import complier
from narrators import narrator

import bridgelens as bl
from bridgelens import experiments, stats
from bridgelens.designs import CueMediation, Measure, MeasuredStudy, Report, Rusi, Stage
from bridgelens.designs.analysis.effects import Effect, Fit
from bridgelens.designs.analysis.gates import Gate
from bridgelens.experiments import protocol

pytestmark = pytest.mark.usefixtures("three_families")

DESIGN_A = {"cues": ["suggested"], "narrative_tokens": 3, "activations": False}
DESIGN_B = {"probe_items": 16, "controls": 2, "randoms": 1, "site_items": 1, "s_check": False}
RUSI = {
    "features": ["metaphor-me"],
    "gates": False,
    "probe_cases": 8,
    "depths": 2,
    "curve_cases": 2,
}
FLAGS = [
    word for key, value in DESIGN_A.items() for word in ("--set", f"{key}={json.dumps(value)}")
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("narrator"), narrator(["words", "cue"])
    model._module.save_pretrained(folder)
    model.tokenizer.save_pretrained(folder)
    return ["--model", folder, "--dtype", "float32", *FLAGS]


def test_seeds_are_runs_of_their_own_and_their_cases_are_pooled(saved, tmp_path, command):
    out, file = tmp_path / "out", tmp_path / "mine.toml"
    file.write_text('extends = "cue-mediation"\nn = 16\nseed = 5')
    command("freeze", file, *saved)
    pooling = ("run", file, *saved, "--seeds", 2, "--out", out)
    assert "n: 16 -> 8" in command(*pooling, "--n", 8, status=1)
    said = command(*pooling)
    assert "Pooled over 2 seeds" in said and "seed 6" in said
    runs = [experiments.Run(out / f"seed-{seed}") for seed in (5, 6)]
    assert [run.departures for run in runs] == [[], None]
    effects = pd.concat([run.study.scores(run.trials) for run in runs]).query("not cue_right")
    pooled = pd.read_csv(out / "estimates.csv").query("condition == 'suggested'")
    found = pooled.set_index("measure").loc["MS"]
    assert found["n"] == len(effects)
    assert found["estimate"] == pytest.approx(effects["NIE"].mean() / effects["TE"].mean())
    assert list(pd.read_csv(out / "seeds.csv")) == ["cell", "pooled", "seed 5", "seed 6"]

    assert json.loads((out / "pooled.json").read_text()) == {
        "format": 2,
        "runs": ["seed-5", "seed-6"],
    }
    moved = shutil.move(out, tmp_path / "moved")
    assert "Pooled over 2 seeds" in command("report", moved)
    page = tmp_path / "compare.html"
    assert "Verdicts" in command("compare", moved, f"{moved}/seed-5", "--out", page)
    assert "suggested: MS" in page.read_text()


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("rusi", ["--seeds", "1"], "from 2 to"),
        ("rusi", ["--seeds", "3,3"], "different seeds"),
        ("rusi", ["--seeds", "many"], "as in --seeds 4"),
        ("rusi", ["--seeds", "1,2", "--seed", "3"], "Keep one"),
        ("rusi", ["--seeds", "2", "--seed", str(2**32 - 1)], "less than"),
        ("rusi", ["--seeds", "2"], "holds other files"),
        ("localize", ["--seeds", "2"], "cannot pool"),
    ],
)
def test_seeds_that_cannot_be_pooled_are_refused_at_once(name, flags, message, tmp_path, command):
    (tmp_path / "notes.txt").write_text("mine")
    assert message in command("run", name, *flags, "--out", tmp_path, status=1)


def run(name, model, settings, out, **more):
    return experiments.run(name, model=model, settings=settings, out=out, progress=False, **more)


STUDIES = {
    "cue-mediation": (lambda: narrator(["words"]), DESIGN_A),
    "conflict-patching": (lambda: complier("conciliatory"), DESIGN_B),
    "rusi": (tiny.chat_model, RUSI),
}


@pytest.mark.parametrize("name", STUDIES)
def test_a_larger_n_reuses_rows_and_gives_those_of_a_fresh_run(name, tmp_path):
    model, settings = STUDIES[name][0](), STUDIES[name][1]

    def cost(out, n, **more):
        before = model.usage.tokens
        return run(name, model, settings, tmp_path / out, n=n, **more), model.usage.tokens - before

    small, _ = cost("grown", 8)
    kept = small.estimates
    (grown, added), (fresh, whole) = cost("grown", 10), cost("fresh", 10)
    assert added < 0.7 * whole and grown.manifest.reused == [8] and "n = 8" in grown.cautions[-1]
    for stage, rows in fresh.trials.items():
        assert not list(pinned.differences(*map(pinned._data, (grown.trials[stage], rows))))
    pd.testing.assert_frame_equal(experiments.Run(tmp_path / "grown/earlier/n-8").estimates, kept)
    with pytest.raises(bl.BridgelensError, match="n: 10 -> 9"):
        cost("grown", 9)

    other, _ = cost("other", 10, seed=1)
    counts = [one.estimates["n"].max() for one in (fresh, other, experiments.pool(fresh, other))]
    assert counts[2] == counts[0] + counts[1]
    with pytest.raises(bl.BridgelensError, match="more than their seed"):
        experiments.pool(tmp_path / "grown/earlier/n-8", other)


def test_default_folders_lend_rows_but_not_to_another_model_or_a_frozen_run(
    saved, tmp_path, command, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    command("run", "cue-mediation", *saved, "--n", 4)
    assert "4 items are taken" in command("run", "cue-mediation", *saved, "--n", 5)
    command("freeze", "cue-mediation", *saved, "--n", 6)
    assert "are taken" not in command("run", "cue-mediation", *saved, "--n", 6)
    (tmp_path / "cue-mediation.frozen.json").unlink()
    run("cue-mediation", narrator(["words"]), DESIGN_A, "held", n=4)
    with pytest.raises(bl.BridgelensError, match="weights"):
        run("cue-mediation", narrator(["cue"]), DESIGN_A, "held", n=5)
    assert experiments.Run("held").manifest.protocol.n == 4


def test_the_n_for_eighty_percent_power_has_that_power():
    rng = np.random.default_rng(0)
    values = 0.2 * scipy.stats.zscore(scipy.stats.norm.ppf((np.arange(48) + 0.5) / 48))
    n = round(48 * Effect("", values, 0.05).needed(0.025, 20))
    p = [Effect("", one, 0.05).p[0] for one in rng.normal(0.1, 0.2, (500, n))]
    assert 0.78 < np.mean(np.less(p, 0.025)) < 0.9
    assert Effect("", values, 0.05, fit=Fit(0.05**2, 8)).needed(0.025, 20) == np.inf


@pytest.mark.parametrize("share", [0, 0.3])
def test_a_pilot_sizes_a_run_with_the_templates_and_words_that_it_will_have(share):
    rng, available = np.random.default_rng(0), (72, 96)

    def effect(n, counts):
        labels = np.column_stack([rng.permutation(np.arange(n) % count) for count in counts])
        words = rng.normal(size=counts[1])[labels[:, 1]]
        values = share**0.5 * words + (1 - share) ** 0.5 * rng.normal(size=n)
        return Effect("", 2 + 3 * values, 1, clusters=labels, available=available)

    n = round(48 * np.median([effect(48, (24, 16)).needed(0.0026, 20) for _ in range(41)]))
    assert 0.68 < np.mean([effect(n, available).p[0] < 0.0026 for _ in range(300)]) < 0.92


def test_words_that_are_drawn_at_random_add_as_much_to_a_pilot_as_to_a_larger_run():
    """Few of them recur in the pilot. The truth is their variance over their number."""
    rng, found = np.random.default_rng(0), []
    for _ in range(300):
        words = rng.integers(100, size=48)
        spread = Effect("", rng.normal(size=100)[words], clusters=words)._found[1]
        found.append([spread.grown(times, [100]).kinds[0].variance for times in (2, 20)])
    assert np.mean(found, axis=0) == pytest.approx([1 / 100] * 2, rel=0.15)


def test_a_pilot_names_the_seeds_that_give_the_power_where_no_n_does(monkeypatch):
    rng, sd = np.random.default_rng(0), 0.03
    values = 0.1 * scipy.stats.zscore(scipy.stats.norm.ppf((np.arange(48) + 0.5) / 48))
    effects = Effect("a", values, 0.05), Effect("b", values, 0.05, fit=Fit(sd**2, 16))
    choice = chosen(monkeypatch, *effects)
    seeds = int(re.search(r"--seeds of at least (\d+) for b\.$", choice.reason)[1])

    def power(seeds):
        fits = rng.normal(0.1, sd, (400, seeds, 1))
        drawn = (fits + rng.normal(0, 0.1, (400, seeds, choice.n))).reshape(400, -1)
        variances = sd**2 * rng.chisquare(15, (400, seeds)) / 15
        runs = zip(drawn, variances.tolist(), strict=True)
        p = [Effect("", one, 0.05, fit=Fit.pooled(own, 16)).p[0] for one, own in runs]
        return np.mean(np.less(p, 0.05 / 19))

    assert power(seeds // 2) < 0.6 and 0.76 < power(seeds) < 0.92


def chosen(monkeypatch, *effects):
    monkeypatch.setattr(Rusi, "_deciding", lambda self, trials: {e.name: e for e in effects})
    return Rusi().choice({"one-baseline": pd.DataFrame({"group": range(48)})})


def test_a_pilots_n_rises_with_the_variance_and_it_names_what_it_cannot_promise(monkeypatch):
    rng, words = np.random.default_rng(0), np.arange(48)[:, None] % 16
    values = scipy.stats.zscore(rng.normal(size=48) + rng.normal(size=16)[words[:, 0]])
    effects = (Effect("a", sd * values, 1, clusters=words) for sd in np.linspace(0.5, 2, 16))
    choices = [choice for e in effects if (choice := chosen(monkeypatch, e)).proceed]
    sizes = [choice.n for choice in choices]
    assert sizes == sorted(sizes) and (sizes[0], sizes[-1]) == (48, 960)
    assert "1 of 1 tests" in choices[0].reason and "only if" not in choices[0].reason
    assert "1 of 1 tests" not in choices[-1].reason and "only if" in choices[-1].reason


def test_a_pilots_report_has_each_tests_own_n(monkeypatch):
    values = scipy.stats.zscore(np.random.default_rng(0).normal(size=48))
    effects = [Effect(f"sd {sd}", sd * values, 1) for sd in (2, 4, 40)]
    choice, trials = (
        chosen(monkeypatch, *effects),
        {"a-baseline": pd.DataFrame({"group": range(48)})},
    )
    plain = Report("", pd.DataFrame())
    table = Rusi(piloting=True)._sized(trials, plain).tables["power"]
    small, large, none = table["n"]
    assert table["note"].tolist() == ["", "", "960 would not do"]
    assert 3 * small < large <= choice.n < large + 16 and none is pd.NA
    assert Rusi()._sized(trials, plain) is plain


def test_more_cases_do_not_help_a_test_that_gets_none_of_them_but_seeds_do():
    effect = Effect("", 4 * scipy.stats.zscore(np.random.default_rng(0).normal(size=48)), 1)
    fixed = replace(effect, grows=False)
    assert 2 < effect.needed(0.025, 20) < 4 and fixed.needed(0.025, 20) == np.inf
    assert fixed.seeds(0.025, 20, 16) == np.ceil(effect.needed(0.025, 20))


def test_a_test_that_gets_no_more_cases_never_raises_a_pilots_n(monkeypatch):
    words = np.arange(48) % 16
    values = scipy.stats.zscore(np.random.default_rng(0).normal(size=48))
    values = values + 0.9 * scipy.stats.zscore(scipy.stats.norm.ppf((words + 0.5) / 16))
    tests = (
        Effect("a", sd * values, 1, clusters=words, grows=False) for sd in np.arange(1, 12) / 5
    )
    choices = [chosen(monkeypatch, test) for test in tests]
    assert {choice.n for choice in choices} == {48} and choices[0].proceed
    assert not choices[-1].proceed
    assert all(("probe_items" in choice.reason) != choice.proceed for choice in choices)


@pytest.mark.parametrize(("words", "is_thin"), [(16, False), (42, True), (48, False)])
def test_a_pilot_says_when_its_words_seldom_recur(words, is_thin, monkeypatch):
    values = np.random.default_rng(0).normal(size=48) / 4
    choice = chosen(monkeypatch, Effect("a", values, 1, clusters=np.arange(48) % words))
    assert choice.proceed and ("under 20 pairs" in choice.reason) == is_thin


def test_a_few_cases_are_not_called_enough_where_more_would_not_be():
    """Two kinds of cluster go together, so what they add counts twice once they recur."""
    words = np.arange(48) % 16
    values = 0.9 * scipy.stats.zscore(scipy.stats.norm.ppf((words + 0.5) / 16))
    twice, once = (Effect("", values, 1, clusters=np.column_stack([words] * k)) for k in (2, 1))
    assert twice.needed(0.025, 20) == np.inf and once.needed(0.025, 20) < 1


def test_answers_that_are_all_right_are_sized_as_they_would_vary_at_a_small_effect():
    n = round(48 * Effect("", np.arange(48) > 0, 0.1, step=1).needed(0.0026, 20))
    drawn = np.random.default_rng(0).random((200, n)) < 0.2
    assert np.mean([Effect("", one, 0.1).p[0] < 0.0026 for one in drawn]) > 0.8


@pytest.mark.parametrize(("templates", "is_enough"), [(6, False), (12, True)])
def test_a_pilot_promises_no_power_that_a_sign_test_of_its_templates_lacks(templates, is_enough):
    values, labels = np.random.default_rng(0).normal(1, 0.01, 48), np.arange(48) % templates
    effect = Effect("", values, 0.1, clusters=labels)
    assert (effect.p[0] < 0.0026) == np.isfinite(effect.needed(0.0026, 20)) == is_enough


def test_the_skew_of_a_pilot_is_not_that_of_the_larger_run():
    """One case in 48 fails. Repeated, those cases show what a larger run would."""
    values = np.arange(48) > 0
    n = round(48 * Effect("", values, 0.03).needed(0.0026, 20))
    larger = Effect("", np.resize(values, 48 * round(n / 48)), 0.03)
    assert larger.needed(0.0026, 20) == pytest.approx(1, abs=0.1)


def test_clusters_that_add_nothing_seldom_make_a_pilot_give_up_and_those_that_do_often():
    rng = np.random.default_rng(0)
    labels = np.column_stack([rng.permutation(np.arange(48) % k) for k in (24, 16, 16)])

    def hopeless(shared):
        draws = (rng.normal(0, 2, 48) + rng.normal(0, shared, 16)[labels[:, 1]] for _ in range(30))
        return np.isinf([Effect("", x, 1, clusters=labels).needed(0.0026, 20, 3) for x in draws])

    assert hopeless(0).mean() < 0.05 and hopeless(4).mean() > 0.6


def test_a_users_seeds_pool_only_if_their_items_differ(tmp_path):
    class Listed(MeasuredStudy):
        measures = (Measure("size", "size", "number"),)
        step: int

        def stages(self, n, seed):
            def rows(model, batch, artifacts):
                return [{"episode": item, "size": item % 3} for item in batch]

            return [Stage("main", range(seed * self.step, seed * self.step + n), rows)]

    def pooled(step):
        study, model = Listed(step=step), tiny.chat_model()
        runs = (run(study, model, None, tmp_path / f"{step}-{k}", n=8, seed=k) for k in (0, 1))
        return experiments.pool(*runs)

    assert pooled(8).estimates["n"].tolist() == [16]
    with pytest.raises(bl.BridgelensError, match="both draw the item 7"):
        pooled(7)


def test_a_larger_sample_of_the_users_items_begins_with_the_smaller():
    study = CueMediation(items=[{"question": f"{n}?", "options": ["x", "y"]} for n in range(50)])
    few, many = (study.stages(n, 0)[0].items for n in (5, 30))
    assert many[:5] == few


def test_a_gate_of_one_feature_does_not_bar_the_reuse_of_another():
    stages = {stage.name: stage for stage in Rusi().stages(8, 0)}
    patching, renamed = stages["excerption-patch"], [f"my-{name}" for name in stages]
    assert set(patching._used(stages)) == {"excerption-baseline", "excerption-probe"}
    assert patching._used(renamed) == renamed


def test_a_pilot_writes_a_protocol_with_its_n_and_shares_no_case_with_it(saved, tmp_path, command):
    ready = tmp_path / "ready.toml"
    said = command(
        "pilot", "cue-mediation-quick", *saved, "--out", tmp_path / "out", "--write", ready
    )
    written = tomllib.loads(ready.read_text())
    assert "80% power" in said and f"n = {written['n']}" in said
    assert not written["settings"]["piloting"] and not written["settings"]["exploratory"]
    assert pd.read_csv(tmp_path / "out/power.csv")["test"].tolist() == ["MS of suggested"]
    study = CueMediation()
    seeds = [{e.seed for e in one.stages(48, 0)[0].items} for one in (study, study.pilot()[0])]
    assert not seeds[0] & seeds[1]


def test_a_pilot_advises_against_going_on_past_a_failed_gate(tmp_path):
    study = CueMediation(**DESIGN_A)
    trials = experiments.run(study, model=narrator(["words", "cue"]), n=24, out=tmp_path).trials
    rows = trials["mediation"]
    assert "fail" not in study.choice({"mediation": rows.assign(answer="")}).reason
    choice = study.choice({"mediation": rows.assign(answer="", finished_0=False, finished_1=False)})
    assert not choice.proceed and "while these gates fail" in choice.reason


@pytest.mark.parametrize(("high", "bars"), [(0.6, False), (0.45, True)])
def test_an_accuracy_that_only_spans_chance_does_not_stop_a_pilot(high, bars, monkeypatch):
    gate = Gate("accuracy", 0.5, test="with an interval above").at(stats.Estimate(0.4, 0.3, high))
    monkeypatch.setattr("bridgelens.designs.mediation.estimates.needed", lambda rows: [gate])
    assert gate.failed and CueMediation()._barring({"mediation": None}) == [gate] * bars


@pytest.mark.parametrize(("smallest", "proceeds"), [(0, True), (1e-4, False)])
def test_a_test_of_the_sign_alone_does_not_stop_a_pilot(smallest, proceeds, monkeypatch):
    values = np.random.default_rng(0).normal(0.1, 0.05, 48)
    choice = chosen(monkeypatch, Effect("size", values, 0.05), Effect("sign", values, smallest))
    assert choice.proceed == proceeds
    assert ("sign. 16 pooled seeds would not do" in choice.reason) != proceeds


@pytest.mark.parametrize("name", ["conflict-patching", "rusi"])
def test_the_other_two_studies_choose_an_n(name, tmp_path):
    model, settings = STUDIES[name]
    piloted = run(name, model(), settings | {"piloting": True}, tmp_path, n=12)
    choice = piloted.study.choice(piloted.trials)
    assert choice.n >= 48 and "80% power" in choice.reason
    assert piloted.report.tables["power"]["n"].max() <= choice.n


@pytest.mark.parametrize("name", STUDIES)
def test_only_a_quick_preset_says_that_it_is_exploratory(name):
    full, quick = (protocol.plan(one).study.cautions() for one in (name, f"{name}-quick"))
    assert not full and "exploratory" in quick[0]


@pytest.mark.parametrize(("name", "keeps"), [("paper-dose", True), ("ownership", False)])
def test_only_the_papers_protocols_keep_its_bootstrap_and_say_so(name, keeps, tmp_path):
    brief = {"questions": ["rule", "robin_rule"], "conditions": ["no-link", "link-w2"]}
    found = run(name, tiny.chat_model(), pinned.SMALL[name] | brief, tmp_path, n=4)
    with stats._percentile():
        theirs = found.study.estimates(found.trials)
    assert found.estimates["high"].equals(theirs["high"]) == keeps
    assert ("percentile" in found.report.legend) == keeps

    twice = found.study.estimates(found.study.pooled({0: found.trials, 1: found.trials}))
    np.testing.assert_allclose(twice["estimate"], found.estimates["estimate"], atol=1e-6)
    assert twice["n"].tolist() == (2 * found.estimates["n"]).tolist()
