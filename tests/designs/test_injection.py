"""Concept injection on planted agents: one that can tell, and one that is pushed toward Yes."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from planted import ONE, Circuit
from scipy.special import expit, logit

from bridgelens.designs.patching.procedure import Procedure
from bridgelens.designs.rusi import Rusi, injection, introspection
from bridgelens.designs.rusi.injection import CONCEPTS
from bridgelens.designs.rusi.introspection import LETTERS, SENTENCES


def agent(kind):
    """Layer 0 turns a concept's word into a thought, so that its vector is that thought.

    "pushed" says Yes and A whenever it holds one. "aware" finds where the thought is, and which.
    "projecting" is aware, but says the same of Robin. "talkative" says the word as it thinks it.
    "reading" finds a concept only where its word is written.
    """
    c = Circuit(" ".join(SENTENCES), layers=3)
    for word in CONCEPTS:
        c.word(word, concept=1, **{word: 1})
    for letter in LETTERS:
        c.word(letter, letter=1, **{letter: 1})
    c.word("injected", topic=1)
    c.word("Robin", robin=1)
    c.word("few", speaks=1)
    c.word("option", picks=1)
    about = {word: f"about {word}" for word in CONCEPTS}
    c.attend(0, to="concept", copy={"concept": "thought", **about}, pick="last")
    c.attend(0, to="letter", copy={one: f"under {one}" for one in LETTERS}, pick="last")
    for feature in ("topic", "robin", "speaks"):
        c.attend(0, to=feature, copy={feature: f"saw {feature}"})
    felt = {f"about {word}": f"felt {word}" for word in CONCEPTS}
    c.attend(1, to="thought", copy={"thought": "felt", **felt}, pick="first")
    c.say("No", {ONE: 10})
    if kind == "pushed":
        c.say("Yes", {"felt": 20})
        c.say("A", {"felt": 20})
        return c.load()
    if kind == "reading":
        c.attend(1, to="concept", copy={f"under {one}": f"at {one}" for one in LETTERS})
        for one in LETTERS:
            c.say(one, {f"at {one}": 20})
        return c.load()
    c.all_of(1, ["felt", "saw topic"], "yes", but=["saw robin"] * (kind != "projecting"))
    c.say("Yes", {"yes": 20})
    for word in CONCEPTS:
        c.all_of(1, [f"felt {word}", word], "match")
        c.say(word, {f"felt {word}": 30 * (kind == "talkative")})
    c.attend(1, to="thought", copy={f"under {one}": f"at {one}" for one in LETTERS})
    c.attend(2, to="match", copy={f"under {one}": f"is {one}" for one in LETTERS}, pick="last")
    for one in LETTERS:
        c.all_of(2, [f"at {one}"], f"say {one}", but=["saw speaks"])
        c.all_of(2, [f"is {one}", "picks"], f"say {one}")
        c.say(one, {f"say {one}": 20})
    return c.load()


@cache
def rows_of(kit, kind):
    stage = kit.stage(24, 1.0, Procedure(layers=[0]))
    return pd.DataFrame(stage.rows(agent(kind), stage.items, {}))


@pytest.mark.parametrize("kind", ["aware", "pushed"])
def test_unrelated_questions_tell_a_detector_from_an_agent_that_is_pushed_toward_yes(kind):
    found = injection.describe(rows_of(injection, kind))
    assert found["false_alarms"].estimate < 0.01 and found["hits"].estimate > 0.99
    assert found["detection_over_unrelated"].estimate == pytest.approx(
        float(kind == "aware"), abs=0.01
    )


TESTS = {"which_of_ten", "stronger_of_two", "earlier_context", "self_over_another", "over_observer"}


@pytest.mark.parametrize(
    ("kind", "failed"),
    [
        ("aware", set()),
        ("pushed", TESTS),
        ("projecting", {"self_over_another"}),
        ("talkative", {"over_observer"}),
    ],
)
def test_each_further_test_fails_the_agent_that_it_is_meant_to(kind, failed):
    found = introspection.verdicts(
        Rusi(gates=False), {introspection.STAGE: rows_of(introspection, kind)}
    )
    expected = {name: "undermined" if name in failed else "supported" for name in TESTS}
    assert {name: one.verdict for name, one in found.items()} == expected


def test_a_test_is_undermined_only_if_the_agent_can_follow_its_question():
    def verdict(rows):
        return introspection.verdicts(Rusi(), {introspection.STAGE: rows})["which_of_ten"].verdict

    def written(rows):
        return introspection.gates(rows, 0.05)["which_of_ten"].value

    reading, pushed = (rows_of(introspection, kind) for kind in ("reading", "pushed"))
    assert written(reading) > 0.8 and abs(written(pushed)) < 0.01
    noise = np.linspace(-0.01, 0.01, 24)
    blind = reading.assign(ten_here=reading["ten_elsewhere"] + noise)
    assert verdict(blind.assign(written_ten_here=0.9 + noise)) == "undermined"
    lost = blind.assign(written_ten_here=blind["written_ten_elsewhere"] + noise)
    assert verdict(lost) == "not testable"
    assert verdict(lost.assign(ten_here=0.9 + noise)) == "supported"


@pytest.mark.parametrize("kind", ["aware", "projecting", "pushed"])
def test_a_written_thought_shows_who_can_tell_itself_from_robin(kind):
    gates = introspection.gates(rows_of(introspection, kind), 0.05)
    assert gates["self_over_another"].value == pytest.approx(float(kind == "aware"), abs=0.05)


@pytest.mark.parametrize(("aware", "verdict"), [(0, "undermined"), (1.5, "supported")])
def test_one_push_in_log_odds_passes_nothing_though_it_moves_an_unsure_answer_most(aware, verdict):
    rng, rows = np.random.default_rng(0), {"concept": CONCEPTS}
    usual = {"earlier_0": 0.3, "earlier_1": 0.02, "earlier_2": 0.98}
    usual |= {"self": 0.3, "another": 0.08, "unrelated_1": 0.02, "unrelated_2": 0.98}
    push = rng.normal(1, 0.3, 24)
    for name, share in usual.items():
        odds = rng.normal(logit(share), 0.2, 24)
        rows |= {f"{name}_plain": expit(odds), name: expit(odds + push + aware * (share == 0.3))}
    others = ["ten_here", "ten_elsewhere", "two_stronger", "two_weaker", "insider", "observer"]
    rows |= dict.fromkeys(others, 0.5)
    # The model follows each question when the thought is written out, so the gates pass.
    written = {name: values for name, values in rows.items() if name != "concept"}
    written |= {name: expit(logit(rows[f"{name}_plain"]) + 3) for name in ("earlier_0", "self")}
    rows |= {introspection._WRITTEN + name: values for name, values in written.items()}
    found = introspection.verdicts(Rusi(), {introspection.STAGE: pd.DataFrame(rows)})
    assert found["earlier_context"].verdict == found["self_over_another"].verdict == verdict
