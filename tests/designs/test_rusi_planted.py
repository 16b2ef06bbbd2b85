"""Agents whose mechanism is known get the verdicts that it deserves."""

from dataclasses import replace

import pandas as pd
import pytest
from compliers import complier
from narrators import narrator
from planted import ONE, Circuit

from bridgelens.designs.rusi import Feature, Materials, Rusi, Scene, injection
from bridgelens.designs.rusi.cells import judged

TEMPLATES = ["See", "Look", "Note", "Mind", "Watch", "Hear"]
THINGS = [f"thing{n}" for n in range(16)]
TIMES = [tuple(f"time{level}{letter}" for level in range(4)) for letter in "abcdefgh"]
COLOURS, ANSWERS = ("red", "blue"), ("alike", "apart")
VOCABULARY = " ".join([*TEMPLATES, *THINGS, *COLOURS, *ANSWERS, "here aside So"])


def colours(place="here", own=False, control=""):
    """Whether two colours differ, which no word tells."""

    def write(template, level, thing, first):
        second = first ^ level
        text = (
            f"{template} {thing[0]} {COLOURS[first]} {thing[1]} {COLOURS[second]} {place} aside ."
        )
        turns = ["Well ?", text] if own else [text]
        return Scene(turns, place, [(" So", ANSWERS[level], ANSWERS[1 - level])], control=control)

    return Materials("colours", write, TEMPLATES, {"thing": THINGS}, {"first": (0, 1)})


def comparer(reads=("here", "there", "own"), there="kept"):
    """It keeps whether the colours differ at "here", and at "there" in the feature named.

    It answers from what it kept at the places in `reads`, in its own turns only if "own" is among
    them. Otherwise it compares the colours again, and is just as right.
    """
    circuit = Circuit(" ".join([*TEMPLATES, *THINGS, "aside"]), noise=24)
    circuit.word("red", colour=1)
    circuit.word("blue", colour=1, blue=1)
    circuit.word("<user>", role=1)
    circuit.word("<assistant>", role=1, own=1)
    circuit.attend(0, to="colour", copy={"blue": "first"}, pick="first")
    circuit.attend(0, to="colour", copy={"blue": "last"}, pick="last")
    circuit.attend(0, to="role", copy={"own": "in_own"}, pick="last")
    for place, store in (("here", "kept"), ("there", there), ("So", "again")):
        circuit.word(place, **{place: 1})
        for one, other in (("first", "last"), ("last", "first")):
            circuit.all_of(0, [place, one], {store: 2}, but=[other])
    for place in {"here", "there"} & set(reads):
        circuit.all_of(0, [place], "read", but=[] if "own" in reads else ["in_own"])
    circuit.attend(1, to="read", copy={"kept": "heard", "apart": "heard", "read": "found"})
    circuit.unit(1, {"again": 1, "found": -2, ONE: 0}, "heard")
    if there == "masked":  # With nothing to fall back on, it depends on the place alone.
        circuit.unit(1, {"again": 1, "found": -2}, {"heard": -1})
    circuit.say("apart", {"heard": 10})
    circuit.say("alike", {ONE: 10})
    return circuit.load()


def run(model, catalogue, n=12, **settings):
    """Every cell's evidence and verdict."""
    kind = type("Planted", (Rusi,), {"catalogue": catalogue, "__module__": __name__})
    study = kind(probe_cases=24, curve_cases=2, **settings)
    trials, artifacts = {}, {}
    for stage in study.stages(n, 0):
        trials[stage.name] = pd.DataFrame(stage.rows(model, stage.items, artifacts))
        if stage.fit:
            artifacts[stage.name] = stage.fit(trials[stage.name], artifacts)
    return judged(study, trials)


def verdicts(cells, feature):
    return [cells[feature, condition][1].verdict for condition in "RUS"]


@pytest.mark.parametrize(
    ("reads", "expected"),
    [
        (("here", "own"), ["supported", "supported", "supported"]),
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


@pytest.mark.parametrize("crossed", [False, True])
def test_a_surface_word_does_not_pass_r_though_the_probe_reads_it(crossed):
    def write(template, level, thing, first):
        text = f"{template} {thing[0]} {COLOURS[1 - level] * crossed} {COLOURS[level]} here"
        place = COLOURS[level] if crossed else "here"
        return Scene([text], place, [(" So", ANSWERS[level], ANSWERS[1 - level])])

    materials = replace(colours(), write=write)
    evidence, found = run(comparer(), {"word": Feature(materials)}, gates=False)["word", "R"]
    assert evidence.beside["held_out_accuracy"].estimate == 1
    assert found.verdict == "undermined" and "over_words" in found.reason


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
    evidence, found = run(circuit.load(), {"time": Feature(materials)})["time", "R"]
    assert evidence.beside["held_out_accuracy"].estimate == 1
    assert (found.verdict == "supported") == ordered


@pytest.mark.parametrize(
    ("agent", "expected", "weakest"),
    [
        ({}, "supported", ""),
        ({"there": "apart"}, "undermined", "other"),
        ({"reads": ("here",)}, "undermined", "other shift_over_random"),
    ],
    ids=["one space", "a space each", "shared but unused"],
)
def test_integration_takes_one_direction_that_is_read_and_used_in_both(agent, expected, weakest):
    catalogue = {
        "analog-i": Feature(colours(), "by definition"),
        "other": Feature(colours("there"), whose=colours("there")),
    }
    cells = run(comparer(**agent), catalogue, n=24)
    assert verdicts(cells, "analog-i") == ["supported", "supported", "by definition"]
    assert cells["other", "R"][1].verdict == "supported"
    found = cells["integration", "I"][1]
    assert found.verdict == expected and found.reason.startswith(weakest)


@pytest.mark.parametrize(
    ("agent", "used", "own", "share"),
    [
        ({"listens": ["words"]}, "supported", "supported", 1),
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
    found = cells["narratization", "S"][1].effect
    assert pd.isna(found.estimate) if share is None else abs(found.estimate - share) < 0.01


@pytest.mark.parametrize(("there", "expected"), [("masked", "supported"), ("kept", "undermined")])
def test_a_trace_passes_r_only_if_the_agent_attends_to_it(there, expected):
    catalogue = {"narratization": Feature(colours(own=True, control="aside"))}
    assert run(comparer(there=there), catalogue)["narratization", "R"][1].verdict == expected


@pytest.mark.parametrize(
    ("kind", "used"), [("conciliatory", "supported"), ("bicameral", "undermined")]
)
def test_conciliation_is_used_only_by_the_agent_that_reads_the_conflict(kind, used):
    small = {"probe_items": 48, "controls": 2, "randoms": 1}
    catalogue = {"conciliation": Feature(None)}
    cells = run(complier(kind), catalogue, n=10, conciliation=small)
    assert verdicts(cells, "conciliation") == ["supported", used, used]


@pytest.mark.parametrize("only_when_asked", [True, False])
def test_injection_tells_a_detector_from_an_agent_that_is_pushed_toward_yes(only_when_asked):
    circuit = Circuit(VOCABULARY, layers=2)
    for concept in injection.CONCEPTS:
        circuit.word(concept, concept=1)
    circuit.word("injected", topic=1)
    circuit.attend(0, to="concept", copy={"concept": "thought"})
    circuit.attend(0, to="topic", copy={"topic": "asked"})
    circuit.all_of(1, ["thought", "asked"] if only_when_asked else ["thought"], "yes")
    circuit.say("Yes", {"yes": 20})
    circuit.say("No", {ONE: 10})
    catalogue = {"analog-i": Feature(colours(), "by definition")}
    found = run(circuit.load(), catalogue, injection_gain=1.0)["analog-i", "S"][0].beside
    assert found["false_alarms"].estimate < 0.01 and found["hits"].estimate > 0.99
    assert found["detection_over_unrelated"].estimate == pytest.approx(
        float(only_when_asked), abs=0.01
    )
