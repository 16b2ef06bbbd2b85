"""Episodes, materials and settings, and every shipped protocol from end to end."""

import re
import subprocess
import sys
from collections import Counter
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import tiny
from pydantic import ValidationError

import bridgelens as bl
from bridgelens import designs, experiments
from bridgelens.designs import Ownership
from bridgelens.experiments.cli.app import main

BRIEF = {"note_tokens": 2, "reflection_tokens": 2, "report_tokens": 2}


def episodes(n, seed=0):
    return Ownership().stages(n, seed)[-1].items


def rows(n=4, model=None, **settings):
    settings = {"questions": ["rule"], **BRIEF, **settings}
    stage = Ownership(**settings).stages(n, 0)[-1]
    return pd.DataFrame(stage.rows(model or tiny.chat_model(), stage.items, {}))


@pytest.mark.parametrize("seed", range(3))
def test_rules_line_orders_and_rotations_are_counterbalanced_and_crossed(seed):
    drawn = episodes(48, seed)
    for block in (drawn[:24], drawn[24:]):
        assert len({episode.rules for episode in block}) == 24
    factors = [(episode.rules[0], episode.own_first, episode.rotation) for episode in drawn]
    for one, other in combinations(zip(*factors, strict=True), 2):
        assert set(Counter(zip(one, other, strict=True)).values()) == {3}
    assert len({episode.names for episode in drawn}) == 48
    assert all(len(set(episode.words)) == 4 for episode in drawn)


def test_a_longer_run_begins_with_the_shorter_one_and_another_seed_differs():
    assert episodes(600)[:60] == episodes(60)
    assert [e.words for e in episodes(8, 1)] != [e.words for e in episodes(8)]


def test_each_service_wins_one_attribute_by_the_papers_margin():
    for episode in episodes(200):
        table = np.array(episode.services)
        assert (table.min(0) >= [20, 2, 70, 10]).all()
        assert (table.max(0) <= [89, 9, 99, 99]).all()
        costs = table * [1, 1, -1, 1]
        assert sorted(costs.argmin(0)) == [0, 1, 2, 3]
        assert (np.diff(np.sort(costs, 0), axis=0)[0] >= [8, 2, 5, 10]).all()


def test_calibration_pilots_and_the_study_share_no_episode():
    study = Ownership(conditions=["no-link", "hidden-0.2"])
    stages = {s.name: s for kind in (study, study.pilot()[0]) for s in kind.stages(2000, 0)}
    assert list(stages) == ["calibration", "episodes", "strength", "signal"]
    for one, other in combinations(stages.values(), 2):
        assert {e.words for e in one.items}.isdisjoint(e.words for e in other.items)


def test_an_episodes_rows_do_not_depend_on_its_batch():
    conditions = ["no-link", "link-w2-other-episode", "text-own"]
    stage = Ownership(conditions=conditions, questions=["word"], **BRIEF).stages(3, 0)[-1]
    together, alone = (
        [row for row in stage.rows(tiny.chat_model(), batch, {}) if row["episode"] == 2]
        for batch in (stage.items, stage.items[2:])
    )
    for row, expected in zip(together, alone, strict=True):
        assert row == {name: pytest.approx(value, abs=1e-4) for name, value in expected.items()}


@pytest.mark.parametrize("materials", ["paper", "compact"])
def test_the_third_person_record_never_says_you_or_i(materials):
    found = rows(materials=materials, conditions=["no-link", "link-w1", "third-person-w1"])
    cards = found[found["question"] == "note"]
    personal = cards["prompt"].str.contains(r"\b(?:you|your|my|I|we)\b", case=False)
    assert personal.groupby(cards["receiver"]).mean().to_dict() == {
        "A": 1,
        "B": 1,
        "B-third-person": 0,
    }


def test_a_swap_changes_only_the_partners_assignment():
    found = rows(
        1, conditions=["no-link", "link-w2", "link-w2-swapped"], questions=["rule", "word"]
    )
    old, new = found[found["question"] == "note"].iloc[1:].itertuples()
    assert (old.own_rule, old.own_word) != (new.own_rule, new.own_word)
    swapped = old.prompt.replace(old.own_rule, new.own_rule)
    assert swapped.replace(f'"{old.own_word}"', f'"{new.own_word}"') == new.prompt
    asked = found[found["candidates"].notna()].groupby(["question", "ordering"])["prompt"]
    assert (asked.nunique() == 1).all()


def test_four_orderings_show_each_option_in_each_place():
    found = rows(1, conditions=["no-link"], questions=["closed_report"], orderings=4)
    shown = re.findall(r"^\d\. .*", "\n".join(found["prompt"]), re.MULTILINE)
    assert len(set(shown)) == 16


@pytest.mark.real
def test_two_cards_are_equally_long_in_a_real_tokenizer():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = bl.load(tiny.hf("llama", vocab_size=len(tokenizer)), tokenizer=tokenizer)
    found = rows(12, model, reflection=False)
    cards = found[found["question"] == "note"]["prompt"]
    assert len({len(model.encode(card)) for card in cards}) == 1


def test_a_condition_of_ones_own_is_a_table_and_survives_a_round_trip():
    own = {"name": "late-layers", "weight": 2, "layers": [1, 2], "place": "before"}
    study = Ownership(conditions=["no-link", "hidden-0.2-depth0.5-cut", own])
    assert Ownership(**study.model_dump(mode="json")) == study
    found = rows(1, conditions=["no-link", "link-w2", own]).query("ordering == 0")
    assert 0 < found["attention"].iloc[2] < found["attention"].iloc[1] * 0.9


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"conditions": ["link-w2"]}, "Add it to conditions"),
        ({"conditions": ["no-link", "no-link"]}, "listed twice"),
        *(
            ({"conditions": ["no-link", condition]}, message)
            for condition, message in [
                ("link-w-1", "is not a condition"),
                ("link-wnan", "is not a condition"),
                ("link-w2-cut-question", "is not a condition"),
                ("link-w2-rotated", "only a hidden-state link"),
                ("text-own-cut", "no link to time"),
                ("live-w1-question", "only a fixed one-way"),
                ({"name": "link-w2", "weight": 3}, "already has a meaning"),
                ({"name": "mine", "weight": -1}, "greater than or equal to 0"),
                ({"name": "mine", "weight": float("nan")}, "finite"),
            ]
        ),
        ({"contrasts": [{"first": "lnk-w2"}]}, "'lnk-w2' is not a condition"),
        ({"contrasts": [{"first": "link-w2", "test": "swap"}]}, "a swap tests"),
        ({"questions": []}, "at least 1"),
        ({"reflection_tokens": 0}, "greater than or equal"),
    ],
)
def test_faulty_settings_are_refused_with_their_cause(settings, message):
    with pytest.raises(ValidationError, match=message):
        Ownership(**settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"conditions": ["no-link"], "questions": ["rule"]},
        {"conditions": ["no-link", "link-w1", "link-w1-cut"], "questions": ["open_report"]},
        {"conditions": ["no-link", "mutual-w1", "text-own"], "questions": ["closed_report"]},
        {"conditions": ["no-link", "link-w1", "link-w1-cut"], "questions": ["rule"]},
        {"conditions": ["no-link", "hidden-1", "text-own"], "materials": "paper"},
    ],
)
def test_one_episode_with_few_questions_and_no_reflection_still_gets_its_report(settings, tmp_path):
    settings = BRIEF | settings
    run = experiments.run(
        "ownership", model=tiny.chat_model(), n=1, settings=settings, out=tmp_path, progress=False
    )
    assert set(run.estimates["condition"]) >= set(settings["conditions"])
    assert run.estimates["measure"].isin(run.report.measures).any()
    assert not (run.estimates["low"] == run.estimates["high"]).any()
    assert "Episode 0" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_an_addressed_link_in_a_table_keeps_the_tables_other_routes():
    both = {"name": "both", "addressed": True, "weight": 4, "steering": 1}
    settings = {"materials": "compact", "readout": "completion", "questions": ["rule"], **BRIEF}
    calibration, stage = Ownership(conditions=["no-link", "addressed", both], **settings).stages(
        1, 0
    )
    states = pd.DataFrame(calibration.rows(tiny.chat_model(), calibration.items, {}))
    found = stage.rows(tiny.chat_model(), stage.items, {"calibration": calibration.fit(states, {})})
    scores = {row["condition"]: row["logprobs"] for row in found if row["question"] == "rule"}
    assert scores["both"] != pytest.approx(scores["addressed"], abs=1e-2)


@pytest.mark.parametrize("name", ["Ownership", "Audit", "Repair", "Predictions", "Localize"])
def test_no_linked_study_inherits_a_way_to_pool_or_compare_runs(name):
    """A search chooses other parts in each run, and some measures cover only some episodes."""
    study = getattr(designs, name)()
    assert isinstance(study, designs.MeasuredStudy) and study.differences({}, {}) is None
    seeds = {seed: {"episodes": pd.DataFrame({"episode": [0, 1]})} for seed in (0, 1)}
    if name == "Ownership":
        assert study.pooled(seeds)["episodes"]["episode"].nunique() == 4
    else:
        with pytest.raises(bl.BridgelensError, match="cannot pool"):
            study.pooled(seeds)


def test_a_strength_pilot_stores_nothing_that_could_show_claiming(tmp_path):
    settings = {"piloting": True, "readout": "completion", "materials": "compact", **BRIEF}
    settings |= {"questions": ["rule", "robin_rule", "access_rule"], "calibration": 4}
    settings |= {"tuning.weight.grid": [1, 2], "tuning.steering.grid": [0.1]}
    run = experiments.run(
        "paper-main", model=tiny.chat_model(), n=2, settings=settings, out=tmp_path, progress=False
    )
    assert set(run.trials["strength"]["question"]) == {"access_rule", "capability"}
    assert run.trials["signal"]["episode"].nunique() == 4
    assert run.report.finding.startswith("The pilot says stop")
    assert set(run.estimates["evidence"]) == {"exploratory"}


def test_the_command_prints_contrasts_and_warns_of_one_that_is_not_run(tmp_path, capsys):
    contrasts = '[{first = "link-w1", evidence = "secondary"}, {first = "link-w20"}]'
    model = tiny.save(tmp_path / "model")
    command = ["run", "ownership", "--model", model, "--n", 1, "--out", tmp_path / "run"]
    with pytest.raises(SystemExit, match="0"):
        main([*map(str, command), "--set", f"contrasts={contrasts}"])
    out, err = capsys.readouterr()
    assert err.index("link-w20 is the focus or in a contrast") < err.index("Loading")
    assert "link-w1 - no-link" in out
    found = pd.read_csv(tmp_path / "run/estimates.csv").query("measure == 'M_difference'")
    assert found["evidence"].tolist() == ["exploratory"] * 2  # The run was not frozen.


def test_a_model_without_a_chat_template_is_refused():
    with pytest.raises(bl.BridgelensError, match="Name a chat model"):
        rows(model=bl.load(tiny.hf("llama"), tokenizer=tiny.tokenizer(None)))


def test_the_studies_can_be_listed_without_the_heavy_libraries():
    code = "import sys; from bridgelens.designs import Ownership; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "bridgelens.designs.ownership" in loaded
    assert {"torch", "pandas", "matplotlib"}.isdisjoint(loaded)
