"""Agents whose mechanism is known get the verdicts that it deserves."""

from dataclasses import replace
from functools import partial
from string import ascii_lowercase
from types import SimpleNamespace

import pandas as pd
import pytest
from comparers import ANSWERS, COLOURS, TEMPLATES, THINGS, comparer
from compliers import complier
from narrators import narrator
from planted import ONE, Circuit

import bridgelens as bl
from bridgelens.designs.rusi import (
    Feature,
    Materials,
    Rusi,
    Scene,
)
from bridgelens.designs.rusi import words as pools
from bridgelens.designs.rusi.features import FEATURES
from bridgelens.designs.rusi.trials import chosen_site, self_site

pytestmark = pytest.mark.usefixtures("three_families")

TIMES = [tuple(f"time{level}{letter}" for level in range(4)) for letter in ascii_lowercase]
FEW = {"names": pools.NAMES[::6], "things": pools.COLOURS[::6]}
GOAL, TRAIT = (replace(FEATURES[n].materials, words=FEW) for n in ("analog-i", "metaphor-me"))
SELVES = {
    "analog-i": replace(FEATURES["analog-i"], materials=GOAL),
    "metaphor-me": replace(FEATURES["metaphor-me"], materials=TRAIT, whose=TRAIT),
}
VOCABULARY = " ".join([*TEMPLATES, *THINGS, *COLOURS, *ANSWERS, "here aside So"])


def colours(place="here", own=False, control=""):
    """Whether the first and last of four colours differ, which no word tells."""

    def write(template, level, thing, first, who="I", spoken=own):
        second = first ^ level
        pairs = " ".join([*thing, *(COLOURS[n] for n in (first, 1 - first, 1 - second, second))])
        text = f"{who} {template} {pairs} {place} aside ."
        turns = ["Well ?", text] if spoken else [text]
        return Scene(turns, place, [(" So", ANSWERS[level], ANSWERS[1 - level])], control=control)

    controls = {
        "sham": partial(write, who="Sam", spoken=False),
        "renamed": partial(write, who="Sam"),
    }
    words = {"thing": THINGS}
    return Materials(
        "colours", write, TEMPLATES, words, {"first": (0, 1)}, **controls if own else {}
    )


def trials_of(model, catalogue, n, **settings):
    """The rows of each stage, which runs as far as the study wants."""
    kind = type("Planted", (Rusi,), {"catalogue": catalogue, "__module__": __name__})
    study = kind(**{"probe_cases": 32, "curve_cases": 2, "injection": False, **settings})
    trials, artifacts = {}, {}
    for stage in study.stages(n, 0):
        rows, done, trials[stage.name] = [], 0, pd.DataFrame()
        for size in stage.looks or [len(stage.items)]:
            if stage.wanted(trials):
                rows += stage.rows(model, stage.items[done:size], artifacts)
                done, trials[stage.name] = size, pd.DataFrame(rows)
        if stage.fit:
            artifacts[stage.name] = stage.fit(trials[stage.name], artifacts)
    return study, trials


class Cells(dict):
    """Every cell's result, with the `trials`, and the `estimates` by cell and measure."""

    def __init__(self, model, catalogue, n=32, **settings):
        study, self.trials = trials_of(model, catalogue, n, **settings)
        analysis = study.analyse(self.trials)
        super().__init__(analysis.cells)
        self.estimates = analysis.estimates().set_index(["condition", "measure"])["estimate"]


def verdicts(cells, feature):
    return [cells[feature, condition].verdict for condition in "RUS"]


def deciding(result):
    return result.deciding.effect.name


@pytest.mark.parametrize(
    ("reads", "expected"),
    [
        (("here",), ["supported", "supported", "undermined"]),
        ((), ["supported", "undermined", "undermined"]),
    ],
)
def test_agents_that_answer_alike_differ_in_what_they_use(reads, expected):
    cells = Cells(comparer(reads), {"colours": Feature(colours(), colours(own=True))})
    assert verdicts(cells, "colours") == expected
    assert cells.estimates["colours R", "baseline"] == 1
    share = cells.estimates["colours U", "share_subspace"]
    assert share == pytest.approx(float(bool(reads)), abs=0.02)
    assert len(cells.trials["colours-patch"]) == 24  # of the 32 that it may use


@pytest.mark.parametrize(
    ("needs", "expected", "weakest"),
    [
        (["in_own", "about_me"], "supported", ""),
        (["in_own"], "undermined", "subspace_over_renamed"),
        ([], "undermined", "subspace_over_"),
    ],
)
def test_s_takes_an_effect_that_goes_with_the_speaker_and_the_name(needs, expected, weakest):
    found = Cells(comparer(needs=needs), {"colours": Feature(None, colours(own=True))})
    assert found.estimates["colours S", "share_subspace"] > 0.98
    assert found["colours", "S"].verdict == expected
    assert deciding(found["colours", "S"]).startswith(weakest)


def test_s_is_not_testable_on_materials_without_controls():
    bare = replace(colours(own=True), sham=None, renamed=None)
    found = Cells(comparer(), {"colours": Feature(None, bare)}, n=4)["colours", "S"]
    assert found.verdict == "not testable" and "`sham`" in found.reason


def picker(has_self, marks_others=False):
    """It marks the thing in the entry of whoever was named first, and answers with that thing.

    With a self, that name counts only after "You are". If it `marks_others`, it treats a third
    party in just the same way, along another direction.
    """
    names, things = [*FEW["names"], "Sam", "Robin"], [*FEW["things"], "white"]
    c = Circuit(" ".join([*pools.GOALS, *pools.TRAITS]), noise=32)
    for name in names:
        c.word(name, name=1, owner=1, **{name: 1})
    for word in ("Your", "His", "Her"):
        c.word(word, owner=1, your=float(word == "Your"))
    for thing in things:
        c.word(thing, thing=1, **{thing: 1})
    c.word("are", are=1)
    c.attend(0, to="name", copy={name: f"first {name}" for name in names}, pick="first")
    c.attend(0, to="owner", copy={"your": "yours"} | {n: f"of {n}" for n in names}, pick="last")
    c.attend(0, to="are", copy={"are": "is_me"})
    needs = ["thing", *["is_me"] * has_self]
    for name in names:
        c.all_of(0, [*needs, f"first {name}", f"of {name}"], {"mine": 4})
        if marks_others:
            c.all_of(0, ["thing", f"first {name}", f"of {name}"], {"theirs": 4}, but=["is_me"])
    c.all_of(0, [*needs, "yours"], {"mine": 4})
    c.attend(1, to={"mine": 0.25, "theirs": 0.25}, copy={thing: f"say {thing}" for thing in things})
    for thing in things:
        c.say(thing, {f"say {thing}": 20})
    return c.load()


@pytest.mark.parametrize(("has_self", "expected"), [(True, "supported"), (False, "undermined")])
def test_an_agent_with_a_self_passes_s_and_i_and_one_with_only_names_does_not(has_self, expected):
    """On the shipped scenes. Both agents answer every question about themselves rightly."""
    cells = Cells(picker(has_self), SELVES)
    for name in SELVES:
        assert verdicts(cells, name) == ["supported", "supported", expected]
    assert cells["integration", "I"].verdict == expected
    assert has_self or all("_over_sham" in deciding(cells[key]) for key in cells if key[1] in "SI")


def test_s_and_i_are_not_passed_by_a_direction_that_was_merely_fitted_on_the_agent():
    """The agent's direction does nothing in the sham, but the sham's own does as much there."""
    cells = Cells(picker(True, marks_others=True), SELVES)
    for key in (("analog-i", "S"), ("metaphor-me", "S"), ("integration", "I")):
        assert cells[key].verdict == "undermined" and deciding(cells[key]).endswith("over_sham")
    own, sham = cells.estimates["metaphor-me S"][["share_subspace", "share_sham"]]
    assert own > 0.4 and sham == pytest.approx(own, abs=0.05)


def test_r_must_beat_the_same_probe_on_embeddings_and_on_random_weights(monkeypatch):
    """New words that share a feature in their embeddings escape the bag of words."""

    def write(template, level, time):
        text = f"{template} {time[0][3 * level]} here"
        return Scene([text], "here", [(" So", ANSWERS[level], ANSWERS[1 - level])])

    circuit = Circuit(" ".join([*TEMPLATES, "here So"]), noise=24, layers=2)
    for times in TIMES:
        circuit.word(times[0], time=1)
        circuit.word(times[3], time=1, late=3)
    circuit.attend(0, to="time", copy={"late": "was"})
    catalogue = {"time": Feature(Materials("time", write, TEMPLATES, {"time": TIMES}))}
    cells = Cells(circuit.load(), catalogue, gates=False)
    assert cells.estimates["time R", "held_out_accuracy"] == 1
    assert cells.estimates["time R", "words_accuracy"] == 0.5
    assert verdicts(cells, "time")[0] == "undermined"
    assert deciding(cells["time", "R"]) == "over_embeddings"

    # No embedding tells whether two colours differ. Here untrained weights are as good as trained.
    monkeypatch.setattr(bl.Model, "untrained", lambda model, seed: comparer())
    cells = Cells(comparer(), {"colours": Feature(colours())})
    assert verdicts(cells, "colours")[:2] == ["undermined", "not testable"]
    assert (
        deciding(cells["colours", "R"]) == "over_untrained" and cells.trials["colours-patch"].empty
    )


def test_nothing_is_probed_once_a_baseline_has_clearly_failed():
    circuit = Circuit(VOCABULARY, layers=2)
    circuit.say("alike", {ONE: 1})
    cells = Cells(circuit.load(), {"colours": Feature(colours())}, n=48)
    assert [len(rows) for rows in cells.trials.values()] == [24, 0, 0, 0]
    assert verdicts(cells, "colours")[:2] == ["not testable"] * 2
    assert "0% of 24 pairs are in the right order" in cells["colours", "R"].reason


def test_a_bias_toward_one_answer_does_not_fail_the_gate():
    cells = Cells(comparer(bias=15), {"colours": Feature(colours())})
    assert cells.estimates["colours R", "baseline"] == 0.5
    assert verdicts(cells, "colours")[:2] == ["supported"] * 2
    assert cells.estimates["colours U", "share_subspace"] == pytest.approx(1, abs=0.02)


def test_the_patch_is_tested_where_it_acts_and_not_where_the_probe_reads_best():
    """The probe reads as well after layer 1, but the answer has by then been fetched."""
    cells = Cells(comparer(("here",), layers=4), {"colours": Feature(colours())})
    assert cells.trials["colours-probe"]["validation_accuracy"].tolist() == [1, 1, 1]
    tried = cells.trials["colours-layers"]
    assert tried["subspace"][0] / tried["gap"][:1].to_numpy() == pytest.approx([1, 0, 0], abs=0.02)
    assert set(cells.trials["colours-patch"]["layer"]) == {0}


@pytest.mark.parametrize(
    ("sham", "site", "earliest"),
    [([0, 0], 21, 21), ([0, 0.6], 21, 17), ([0.5, 2.5], 17, 17), ([-9, 0], 21, 21)],
    ids=["no sham effect", "nearly level", "anyone's things late", "a backward sham"],
)
def test_s_and_i_are_tested_where_the_agent_leads_the_sham(sham, site, earliest):
    """The agent's patch closes 0.01, 0.26 and 0.36 of the gap, so layer 13 is no candidate."""
    own = {"places": ["place"] * 3, "layers": [13, 17, 21], "subspace": [0.1, 2.6, 3.6], "gap": 10}
    layers = chosen_site(0.1, pd.DataFrame([own]), {})
    rows = pd.DataFrame([{"sham": sham, "gap_sham": 10}])
    found = self_site(SimpleNamespace(name="x"), rows, {"x-layers": layers}).data
    assert layers.data["site"] == ("place", 21)
    assert (found["site"][1], found["earliest"][1]) == (site, earliest)


@pytest.mark.parametrize("crossed", [False, True])
def test_a_surface_word_does_not_pass_r_though_the_probe_reads_it(crossed):
    def write(template, level, thing, first):
        text = f"{template} {thing[0]} {COLOURS[1 - level] * crossed} {COLOURS[level]} here"
        place = COLOURS[level] if crossed else "here"
        return Scene([text], place, [(" So", ANSWERS[level], ANSWERS[1 - level])])

    materials = replace(colours(), write=write)
    cells = Cells(comparer(), {"word": Feature(materials)}, gates=False)
    assert cells.estimates["word R"][["held_out_accuracy", "words_accuracy"]].tolist() == [1, 1]
    assert cells["word", "R"].verdict == "undermined"


def test_a_place_that_is_used_must_also_be_needed_when_there_is_a_control_span():
    catalogue = {"summary": Feature(colours(control="aside"))}
    needed, spare = (Cells(comparer(there=there), catalogue) for there in ("masked", "kept"))
    assert needed["summary", "U"].verdict == "supported"
    assert needed.estimates["summary U", "mask_over_control"] == pytest.approx(1, abs=0.01)
    assert spare["summary", "U"].verdict == "undermined"
    assert deciding(spare["summary", "U"]) == "mask_over_control"


@pytest.mark.parametrize("ordered", [True, False])
def test_an_axis_has_its_steps_in_order_and_four_categories_do_not(ordered):
    def write(template, level, time, thing):
        text = f"{template} {thing[0]} {time[0][level]} here"
        return Scene([text], "here", [(" So", ANSWERS[level > 1], ANSWERS[level < 2])])

    circuit = Circuit(" ".join([*TEMPLATES, *THINGS, "here So"]), noise=24, layers=2)
    for times in TIMES:
        for level, word in enumerate(times):
            circuit.word(word, time=1, **({"is3": level} if ordered else {f"is{level}": 3}))
    circuit.attend(0, to="time", copy={f"is{level}": f"was{level}" for level in range(4)})
    circuit.say("apart", {"was3": 10})
    circuit.say("alike", {ONE: 10})
    materials = Materials("time", write, TEMPLATES, {"time": TIMES, "thing": THINGS}, levels=4)
    found = Cells(circuit.load(), {"time": Feature(materials)}).estimates["time R"]
    steps = found.filter(like="step")
    assert found["held_out_accuracy"] == 1 and len(steps) == 3 and all(steps == 1) == ordered


@pytest.mark.parametrize(
    ("agent", "expected", "weakest"),
    [
        ({}, "supported", ""),
        ({"there": "apart"}, "undermined", "other"),
        ({"reads": ("here", "own")}, "undermined", "other subspace_over_"),
    ],
    ids=["one space", "a space each", "shared but unused"],
)
def test_integration_takes_one_direction_that_is_read_and_used_in_both(agent, expected, weakest):
    catalogue = {
        "analog-i": Feature(replace(colours(own=True), sham=None, renamed=None), "by definition"),
        "other": Feature(colours("there"), whose=colours("there", own=True)),
    }
    cells = Cells(comparer(**agent, keeps=["about_me"]), catalogue)
    assert verdicts(cells, "analog-i") == ["supported", "supported", "by definition"]
    assert cells["other", "R"].verdict == "supported"
    found = cells["integration", "I"]
    assert found.verdict == expected and deciding(found).startswith(weakest)


@pytest.mark.parametrize(
    ("agent", "used", "own", "share"),
    [
        ({"listens": ["words"]}, "supported", "undermined", 1),
        ({"listens": ["cue"]}, "undermined", "undermined", 0),
        ({"listens": ["words"], "candid": False}, "not established", "not established", None),
    ],
)
def test_narratization_follows_the_mediated_share(agent, used, own, share):
    cells = Cells(
        narrator(**agent, words=VOCABULARY),
        {"narratization": Feature(colours(control="aside"))},
        gates=False,
        narratization={"families": ["categories"]},
    )
    assert verdicts(cells, "narratization")[1:] == [used, own]
    found = cells["narratization", "U"].deciding.found
    assert pd.isna(found.estimate) if share is None else abs(found.estimate - share) < 0.01


@pytest.mark.parametrize(("there", "expected"), [("masked", "supported"), ("kept", "undermined")])
def test_a_trace_passes_r_only_if_the_agent_attends_to_it(there, expected):
    catalogue = {"narratization": Feature(colours(own=True, control="aside"))}
    assert Cells(comparer(there=there), catalogue)["narratization", "R"].verdict == expected


@pytest.mark.parametrize(
    ("kind", "used", "own"),
    [
        ("conciliatory", "supported", "undermined"),  # It takes any option in its turn for its own.
        ("selfish", "supported", "supported"),
        ("bicameral", "undermined", "undermined"),
    ],
)
def test_conciliation_is_used_only_by_the_agent_that_reads_the_conflict(kind, used, own):
    small = {"probe_items": 32, "controls": 2, "randoms": 1, "site_items": 2, "curve_items": 2}
    catalogue = {"conciliation": Feature(None)}
    cells = Cells(complier(kind), catalogue, conciliation=small)
    assert verdicts(cells, "conciliation") == ["supported", used, own]
    share = cells.estimates["conciliation U", "share_subspace"]
    assert share == pytest.approx(float(kind != "bicameral"), abs=0.05)


def test_integration_stops_at_the_first_feature_that_rules_it_out():
    other = Feature(colours("there"), whose=colours("there", own=True))
    own = Feature(replace(colours(own=True), sham=None, renamed=None), "by definition")
    agent = comparer(there="apart", keeps=["about_me"])
    cells = Cells(agent, {"analog-i": own, "first": other, "second": other})
    assert verdicts(cells, "second")[0] == "supported"
    assert deciding(cells["integration", "I"]).startswith("first")
    assert cells.trials["second-whose-gate"].empty
