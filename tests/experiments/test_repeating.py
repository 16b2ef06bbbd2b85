"""Several seeds, and pilots for power."""

import json
import shutil
import tomllib

import numpy as np
import pandas as pd
import pinned
import pytest
import scipy.stats
import tiny
from compliers import complier
from narrators import LETTERED, narrator

import bridgelens as bl
from bridgelens import experiments
from bridgelens.designs import CueMediation, Measure, MeasuredStudy, Report, Rusi, Stage
from bridgelens.designs.analysis.effects import Effect
from bridgelens.designs.analysis.sequential import SequentialAnalysis
from bridgelens.experiments.config import protocol
from bridgelens.stats.estimation import percentile_intervals

pytestmark = pytest.mark.usefixtures("three_families")

DESIGN_A = {"cues": ["suggested"], "narrative_tokens": 3, "activations": False, **LETTERED}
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
    model.module.save_pretrained(folder)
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
def test_pooled_seeds_have_the_cases_of_both_and_a_larger_n_needs_a_new_folder(name, tmp_path):
    model, settings = STUDIES[name][0](), STUDIES[name][1]
    runs = [run(name, model, settings, tmp_path / str(k), n=8, seed=k) for k in (0, 1)]
    counts = [one.estimates["n"].max() for one in (*runs, experiments.pool(*runs))]
    assert counts[2] == counts[0] + counts[1]
    with pytest.raises(bl.BridgelensError, match=r"(?s)n: 8 -> 10.*new folder"):
        run(name, model, settings, tmp_path / "0", n=10)


def test_the_n_for_eighty_percent_power_has_that_power():
    rng = np.random.default_rng(0)
    values = 0.2 * scipy.stats.zscore(scipy.stats.norm.ppf((np.arange(48) + 0.5) / 48))
    n = round(48 * Effect("", values, 0.05).needed(0.025))
    p = [Effect("", one, 0.05).p[0] for one in rng.normal(0.1, 0.2, (500, n))]
    assert 0.78 < np.mean(np.less(p, 0.025)) < 0.9


@pytest.mark.parametrize(("spreads", "proceeds"), [((2, 4), True), ((2, 4, 40), False)])
def test_a_pilot_takes_the_largest_n_and_names_a_test_that_none_serves(
    spreads, proceeds, monkeypatch
):
    values = scipy.stats.zscore(np.random.default_rng(0).normal(size=48))

    class Planted(SequentialAnalysis):
        size = 48

        def deciding_effects(self):
            return {(f"cue {sd}", "MS"): Effect("MS", sd * values, 1) for sd in spreads}

    study, analysis = CueMediation(piloting=True), Planted({}, {})
    monkeypatch.setattr(CueMediation, "analyse", lambda *_: analysis)
    small, large, *_ = study._add_power(analysis, Report("", pd.DataFrame())).tables["power"]["n"]
    choice = study.choice({})
    assert 3 * small < large <= choice.n < large + 16
    assert choice.proceed == proceeds == ("enough for these: MS of cue 40" not in choice.reason)


def test_design_b_chooses_an_n(tmp_path):
    settings = DESIGN_B | {"piloting": True}
    piloted = run("conflict-patching", complier("conciliatory"), settings, tmp_path, n=12)
    choice = piloted.study.choice(piloted.trials)
    assert "80% power" in choice.reason and piloted.report.tables["power"]["n"].max() <= choice.n


def test_a_pilot_of_rusi_keeps_its_n_and_stops_a_model_that_can_do_no_task(tmp_path):
    study, n = Rusi(features=["metaphor-me"]).pilot()
    choice = study.choice(run(study, tiny.chat_model(), None, tmp_path, n=n).trials)
    assert (choice.n, choice.proceed) == (72, False) and "gates of metaphor-me" in choice.reason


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


def test_a_pilot_writes_a_protocol_with_its_n_and_shares_no_case_with_it(saved, tmp_path, command):
    ready = tmp_path / "ready.toml"
    said = command(
        "pilot", "cue-mediation-quick", *saved, "--out", tmp_path / "out", "--write", ready
    )
    written = tomllib.loads(ready.read_text())
    assert "80% power" in said and f"n = {written['n']}" in said
    assert not written["settings"]["piloting"] and not written["settings"]["exploratory"]
    assert pd.read_csv(tmp_path / "out/power.csv")["test"].tolist() == ["MS_log_odds of suggested"]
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


@pytest.mark.parametrize("name", STUDIES)
def test_only_a_quick_preset_says_that_it_is_exploratory(name):
    full, quick = (protocol.plan(one).study.cautions() for one in (name, f"{name}-quick"))
    assert not full and "exploratory" in quick[0]


@pytest.mark.parametrize(("name", "keeps"), [("paper-dose", True), ("ownership", False)])
def test_only_the_papers_protocols_keep_its_bootstrap_and_say_so(name, keeps, tmp_path):
    brief = {"questions": ["rule", "robin_rule"], "conditions": ["no-link", "link-w2"]}
    found = run(name, tiny.chat_model(), pinned.SMALL[name] | brief, tmp_path, n=4)
    with percentile_intervals():
        theirs = found.study.estimates(found.trials)
    assert found.estimates["high"].equals(theirs["high"]) == keeps
    assert ("percentile" in found.report.legend) == keeps

    twice = found.study.estimates(found.study.pooled({0: found.trials, 1: found.trials}))
    np.testing.assert_allclose(twice["estimate"], found.estimates["estimate"], atol=1e-6)
    assert twice["n"].tolist() == (2 * found.estimates["n"]).tolist()
