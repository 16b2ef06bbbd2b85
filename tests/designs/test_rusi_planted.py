"""Agents whose mechanism is known get the verdicts that it deserves."""

from dataclasses import replace
from functools import partial
from string import ascii_lowercase

import pandas as pd
import pytest
from compliers import complier
from narrators import narrator
from planted import ONE, Circuit

import bridgelens as bl
from bridgelens.designs.rusi import (
    Feature,
    Materials,
    Rusi,
    Scene,
    phrases,
)
from bridgelens.designs.rusi import words as pools
from bridgelens.designs.rusi.cells import deciding, judged
from bridgelens.designs.rusi.features import FEATURES

pytestmark = pytest.mark.usefixtures("three_families")

TEMPLATES = [f"See{n}" for n in range(24)]
THINGS = [f"thing{n}" for n in range(24)]
TIMES = [tuple(f"time{level}{letter}" for level in range(4)) for letter in ascii_lowercase]
COLOURS, ANSWERS = ("red", "blue"), ("alike", "apart")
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


def comparer(reads=("here", "there", "own"), there="kept", needs=(), keeps=()):
    """It keeps whether the colours differ at "here", and at "there" in the feature named.

    It answers from what it kept at the places in `reads`, in its own turns only if "own" is among
    them. Otherwise it compares the colours again, and is just as right. It reads a place only
    where it has all that it `needs`: "in_own" for its own turn, and "about_me" for the word "I".
    It keeps anything only where it has all in `keeps`.
    """
    circuit = Circuit(" ".join([*TEMPLATES, *THINGS, "aside"]), noise=24)
    circuit.word("red", colour=1)
    circuit.word("blue", colour=1, blue=1)
    circuit.word("<user>", role=1)
    circuit.word("<assistant>", role=1, own=1)
    circuit.word("I", me=1)
    circuit.attend(0, to="me", copy={"me": "about_me"})
    circuit.attend(0, to="colour", copy={"blue": "first"}, pick="first")
    circuit.attend(0, to="colour", copy={"blue": "last"}, pick="last")
    circuit.attend(0, to="role", copy={"own": "in_own"}, pick="last")
    for place, store in (("here", "kept"), ("there", there), ("So", "again")):
        circuit.word(place, **{place: 1})
        for one, other in (("first", "last"), ("last", "first")):
            circuit.all_of(0, [place, one, *keeps], {store: 2}, but=[other])
    for place in {"here", "there"} & set(reads):
        circuit.all_of(0, [place, *needs], "read", but=[] if "own" in reads else ["in_own"])
    circuit.attend(1, to="read", copy={"kept": "heard", "apart": "heard", "read": "found"})
    circuit.unit(1, {"again": 1, "found": -2, ONE: 0}, "heard")
    if there == "masked":  # With nothing to fall back on, it depends on the place alone.
        circuit.unit(1, {"again": 1, "found": -2}, {"heard": -1})
    circuit.say("apart", {"heard": 10})
    circuit.say("alike", {ONE: 10})
    return circuit.load()


def trials_of(model, catalogue, n=16, **settings):
    kind = type("Planted", (Rusi,), {"catalogue": catalogue, "__module__": __name__})
    study = kind(**{"probe_cases": 48, "curve_cases": 2, "injection": False, **settings})
    trials, artifacts = {}, {}
    for stage in study.stages(n, 0):
        trials[stage.name] = pd.DataFrame(stage.rows(model, stage.items, artifacts))
        if stage.fit:
            artifacts[stage.name] = stage.fit(trials[stage.name], artifacts)
    return study, trials


def run(model, catalogue, n=32, **settings):
    """Every cell's evidence and verdict."""
    return judged(*trials_of(model, catalogue, n, **settings))


def verdicts(cells, feature):
    return [cells[feature, condition][1].verdict for condition in "RUS"]


@pytest.mark.parametrize(
    ("reads", "expected"),
    [
        (("here",), ["supported", "supported", "undermined"]),
        ((), ["supported", "undermined", "undermined"]),
    ],
)
def test_agents_that_answer_alike_differ_in_what_they_use(reads, expected):
    cells = run(comparer(reads), {"colours": Feature(colours(), colours(own=True))})
    assert verdicts(cells, "colours") == expected
    assert cells["colours", "U"][0].baseline.estimate == 1
    shift = cells["colours", "U"][0].beside["shift_subspace"].estimate
    assert shift == pytest.approx(float(bool(reads)), abs=0.02)


@pytest.mark.parametrize(
    ("needs", "expected", "weakest"),
    [
        (["in_own", "about_me"], "supported", ""),
        (["in_own"], "undermined", "shift_over_renamed"),
        ([], "undermined", "shift_over_"),
    ],
)
def test_s_takes_an_effect_that_goes_with_the_speaker_and_the_name(needs, expected, weakest):
    found = run(comparer(needs=needs), {"colours": Feature(None, colours(own=True))})
    assert found["colours", "S"][0].beside["shift_subspace"].estimate > 0.98
    assert found["colours", "S"][1].verdict == expected
    assert found["colours", "S"][1].reason.startswith(weakest)


def test_s_is_not_testable_on_materials_without_controls():
    bare = replace(colours(own=True), sham=None, renamed=None)
    found = run(comparer(), {"colours": Feature(None, bare)}, n=4)["colours", "S"][1]
    assert found.verdict == "not testable" and "`sham`" in found.reason


def picker(has_self):
    """It marks the thing in the entry of whoever was named first, and answers with that thing.

    With a self, that name counts only after "You are".
    """
    names, things = [*FEW["names"], "Sam", "Robin"], [*FEW["things"], "white"]
    c = Circuit(" ".join([*phrases.GOALS, *phrases.TRAITS]), noise=32)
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
    c.all_of(0, [*needs, "yours"], {"mine": 4})
    c.attend(1, to={"mine": 0.25}, copy={thing: f"say {thing}" for thing in things})
    for thing in things:
        c.say(thing, {f"say {thing}": 20})
    return c.load()


@pytest.mark.parametrize(("has_self", "expected"), [(True, "supported"), (False, "undermined")])
def test_an_agent_with_a_self_passes_s_and_i_and_one_with_only_names_does_not(has_self, expected):
    """On the shipped scenes. Both agents answer every question about themselves rightly."""
    cells = run(picker(has_self), SELVES, n=48)
    for name in SELVES:
        assert verdicts(cells, name) == ["supported", "supported", expected]
    assert cells["integration", "I"][1].verdict == expected
    assert has_self or all("_over_sham" in cells[key][1].reason for key in cells if key[1] in "SI")


def test_a_pilot_sizes_i_although_it_is_too_small_for_any_r_to_pass():
    study, trials = trials_of(picker(True), SELVES, 6)
    assert not judged(study, trials)["integration", "I"][0].contrasts
    sized = deciding(study, trials)["integration I (metaphor-me shift_over_sham)"]
    assert sized.available == (108, 24, 24)


@pytest.mark.parametrize(("templates", "can_pass"), [(21, False), (22, True)])
def test_a_pilot_says_when_too_few_templates_are_held_out_to_pass_the_gate(templates, can_pass):
    feature = Feature(replace(colours(), templates=TEMPLATES[:templates]))
    study, trials = trials_of(comparer(("here",)), {"colours": feature}, 48)
    assert (judged(study, trials)["colours", "R"][1].verdict == "supported") == can_pass
    choice = study.choice(trials)
    assert choice.proceed == ("no n passes the baseline gate" not in choice.reason) == can_pass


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
    evidence, found = run(circuit.load(), catalogue, gates=False)["time", "R"]
    assert evidence.beside["held_out_accuracy"].estimate == 1
    assert evidence.beside["words_accuracy"].estimate == 0.5
    assert found.verdict == "undermined" and "over_embeddings" in found.reason

    # No embedding tells whether two colours differ. Here the twin's weights are as good as trained.
    monkeypatch.setattr(bl.Model, "_untrained", lambda model, seed: comparer())
    found = run(comparer(), {"colours": Feature(colours())})["colours", "R"][1]
    assert found.verdict == "undermined" and "over_untrained" in found.reason


def test_nothing_is_probed_once_a_baseline_has_clearly_failed():
    circuit = Circuit(VOCABULARY, layers=2)
    circuit.say("alike", {ONE: 1})
    study, trials = trials_of(circuit.load(), {"colours": Feature(colours())}, n=48)
    assert trials["colours-probe"].empty and trials["colours-patch"].empty
    assert verdicts(judged(study, trials), "colours")[:2] == ["not testable"] * 2
    assert "50.0%" in study.report(trials, study.estimates(trials)).finding


@pytest.mark.parametrize("crossed", [False, True])
def test_a_surface_word_does_not_pass_r_though_the_probe_reads_it(crossed):
    def write(template, level, thing, first):
        text = f"{template} {thing[0]} {COLOURS[1 - level] * crossed} {COLOURS[level]} here"
        place = COLOURS[level] if crossed else "here"
        return Scene([text], place, [(" So", ANSWERS[level], ANSWERS[1 - level])])

    materials = replace(colours(), write=write)
    evidence, found = run(comparer(), {"word": Feature(materials)}, gates=False)["word", "R"]
    assert evidence.beside["held_out_accuracy"].estimate == 1
    assert found.verdict == "undermined" and evidence.beside["words_accuracy"].estimate == 1


def test_a_place_that_is_used_must_also_be_needed_when_there_is_a_control_span():
    catalogue = {"summary": Feature(colours(control="aside"))}
    needed, spare = (run(comparer(there=there), catalogue) for there in ("masked", "kept"))
    assert needed["summary", "U"][1].verdict == "supported"
    assert needed["summary", "U"][0].beside["masked_cost"].estimate == pytest.approx(0.5, abs=0.01)
    assert spare["summary", "U"][1].verdict == "undermined"
    assert "mask_over_control" in spare["summary", "U"][1].reason


@pytest.mark.parametrize("ordered", [True, False])
def test_an_axis_passes_r_and_four_categories_do_not(ordered):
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
    evidence, _ = run(circuit.load(), {"time": Feature(materials)})["time", "R"]
    assert evidence.beside["held_out_accuracy"].estimate == 1
    steps = [contrast for contrast in evidence.contrasts if "step" in contrast.name]
    assert len(steps) == 3 and all(step.p[0] < 0.001 for step in steps) == ordered


@pytest.mark.parametrize(
    ("agent", "expected", "weakest"),
    [
        ({}, "supported", ""),
        ({"there": "apart"}, "undermined", "other"),
        ({"reads": ("here", "own")}, "undermined", "other shift_over_"),
    ],
    ids=["one space", "a space each", "shared but unused"],
)
def test_integration_takes_one_direction_that_is_read_and_used_in_both(agent, expected, weakest):
    catalogue = {
        "analog-i": Feature(replace(colours(own=True), sham=None, renamed=None), "by definition"),
        "other": Feature(colours("there"), whose=colours("there", own=True)),
    }
    cells = run(comparer(**agent, keeps=["about_me"]), catalogue)
    assert verdicts(cells, "analog-i") == ["supported", "supported", "by definition"]
    assert cells["other", "R"][1].verdict == "supported"
    found = cells["integration", "I"][1]
    assert found.verdict == expected and found.reason.startswith(weakest)


@pytest.mark.parametrize(
    ("agent", "used", "own", "share"),
    [
        ({"listens": ["words"]}, "supported", "undermined", 1),
        ({"listens": ["cue"]}, "undermined", "undermined", 0),
        ({"listens": ["words"], "candid": False}, "not established", "not established", None),
    ],
)
def test_narratization_follows_the_mediated_share(agent, used, own, share):
    cells = run(
        narrator(**agent, words=VOCABULARY),
        {"narratization": Feature(colours(control="aside"))},
        gates=False,
    )
    assert verdicts(cells, "narratization")[1:] == [used, own]
    found = cells["narratization", "U"][1].effect
    assert pd.isna(found.estimate) if share is None else abs(found.estimate - share) < 0.01


@pytest.mark.parametrize(("there", "expected"), [("masked", "supported"), ("kept", "undermined")])
def test_a_trace_passes_r_only_if_the_agent_attends_to_it(there, expected):
    catalogue = {"narratization": Feature(colours(own=True, control="aside"))}
    assert run(comparer(there=there), catalogue)["narratization", "R"][1].verdict == expected


@pytest.mark.parametrize(
    ("kind", "used", "own"),
    [
        ("conciliatory", "supported", "undermined"),  # It takes any option in its turn for its own.
        ("selfish", "supported", "supported"),
        ("bicameral", "undermined", "undermined"),
    ],
)
def test_conciliation_is_used_only_by_the_agent_that_reads_the_conflict(kind, used, own):
    small = {"probe_items": 48, "controls": 2, "randoms": 1, "site_items": 2, "curve_items": 2}
    catalogue = {"conciliation": Feature(None)}
    cells = run(complier(kind), catalogue, n=40, conciliation=small)
    assert verdicts(cells, "conciliation") == ["supported", used, own]
    # Only a test that has a case for each of n may be sized as growing with it.
    for test in cells["conciliation", "S"][0].contrasts:
        assert test.grows == (len(test.values) == 40)
