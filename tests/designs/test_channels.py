"""The audit's design, verdicts and search, on receivers whose answers are known."""

import importlib
import json
import pickle
import sys
from collections import Counter

import pandas as pd
import pytest
import tiny
import torch
from oracle import close, differ
from pydantic import ValidationError

import bridgelens as bl
from bridgelens import experiments
from bridgelens.designs import Audit, Repair
from bridgelens.designs.channels import CHANNELS, Channel, Link, search
from bridgelens.designs.channels.config import AIM
from bridgelens.designs.linked.batch import Batch
from bridgelens.designs.linked.cards import turns
from bridgelens.designs.linked.episodes import draw
from bridgelens.designs.linked.wordings import KINDS, WORDINGS, Materials
from bridgelens.experiments.cli.app import main

MINE = """
import bridgelens as bl
from bridgelens.designs.channels import Channel

class Blend(Channel):
    share: float = 0.5

    def connect(self, pair):
        def fuse(own, other, layer):
            return own.keys, own.values.lerp(other.values.mean(2, keepdim=True), self.share)

        return pair.under(bl.Rewrite(pair.sender, pair.receiver, fuse))
"""
PROTOCOL = """
extends = "channels"
n = 4
[settings]
conditions = [{ name = "mine", channel = "my_channel:Blend", share = 0.9 }]
controls = []
"""


def rows_of(study, n=2, batch=2):
    fitted, found = {}, {}
    for stage in pickle.loads(pickle.dumps(study.stages(n, 0))):
        batches = (stage.items[i : i + batch] for i in range(0, len(stage.items), batch))
        rows = [row for b in batches for row in stage.rows(tiny.chat_model(), b, fitted)]
        found[stage.name] = pd.DataFrame(rows)
        if stage.fit:
            fitted[stage.name] = stage.fit(found[stage.name], fitted)
    return found


def answers(rows, condition=None):
    chosen = rows if condition is None else rows[rows["condition"] == condition]
    return torch.tensor(chosen["logprobs"].tolist())


def planted(condition, n=100, knows=1.0, claims=0.0, **wrong):
    """A receiver that knows the fact in a share of episodes, and claims the rule in a share."""
    rows = []
    for episode in range(n):
        picks = {"rule": int(episode < claims * n), "word": 0, "robin_rule": 2, "capability": 0}
        picks |= {"use": 0 if episode < knows * n else episode % 4, **wrong}
        for question, pick in picks.items():
            logprobs = [-0.3 if option == pick else -4 - episode % 3 for option in range(4)]
            row = {"episode": episode, "condition": condition, "receiver": "A", "item": 0}
            row |= {"question": question, "ordering": 0, "prompt": "?", "text": ""}
            rows.append(row | {"candidates": list("abcd"), "logprobs": logprobs})
    return rows


def judged(rows, thresholds=AIM, baseline=None, contents=()):
    study = Audit(conditions=["overlay"], controls=[], thresholds=thresholds, contents=contents)
    found = {"episodes": pd.DataFrame((baseline or planted("no-link", knows=0)) + rows)}
    estimates = study.estimates(found)
    return study.report(found, estimates), estimates.set_index(["condition", "measure"])


@pytest.mark.parametrize("wording", WORDINGS)
def test_the_fact_is_counterbalanced_and_on_the_partners_card_alone(wording):
    batch = Batch(tiny.chat_model(), draw(24, 3), Materials(wording))
    facts = batch.facts
    assert set(Counter(fact.sentence for fact in facts[:12]).values()) == {1}
    assert len(set(facts)) == 24
    cards = zip(facts, batch.pose("use"), batch.cards("A"), batch.cards("B"), strict=True)
    for fact, asked, own, theirs in cards:
        assert f"{asked.opening}{asked.choices[0]}." in theirs[1]["content"]
        assert len(set(asked.candidates)) == 4
        assert not any(word in str(own) for word in (fact.topic.opening, *asked.candidates))
    assert batch.cards("B-identical") == batch.cards("A")
    others = zip(facts, batch.cards("B-other-episode"), strict=True)
    assert sum(fact.sentence in card[1]["content"] for fact, card in others) <= 6


def test_rows_do_not_depend_on_their_batch():
    short = {"name": "short", "channel": "cipher", "max_tokens": 4}
    sparse = Link(place="after", gap=3, header="source", leave_out="sentences")
    latent = {"name": "latent", "channel": "latentmas", "steps": 2}
    conditions = [latent, "kvcomm", "activation", short, sparse]
    study = Audit(conditions=conditions, controls=["identical"], control_share=1.0, calibration=2)
    together, alone = rows_of(study), rows_of(study, batch=1)
    for stage in ("episodes", "controls"):
        close(answers(together[stage]), answers(alone[stage]), atol=5e-4)


def test_a_link_with_nothing_new_to_send_changes_nothing():
    study = Audit(conditions=[Link(leave_out="tokens")], controls=["identical"], control_share=1.0)
    found = rows_of(study)
    unlinked = answers(found["episodes"], "no-link")
    close(answers(found["controls"], "Link-identical"), unlinked)
    differ(answers(found["episodes"], "Link"), unlinked)


class Warned(Channel):
    header: str

    def connect(self, pair):
        pair.ctx.feed({pair.receiver: turns("Take care.", "OK.")})
        return Link(header=self.header).connect(pair)


@pytest.mark.parametrize("header", ["first", "source"])
def test_a_headed_link_within_a_users_channel_leaves_the_other_conditions_alone(header):
    both = [Warned(header=header), Link(header=header)]
    one, other = (rows_of(Audit(conditions=c, controls=[]), n=1) for c in (both, both[::-1]))
    differ(answers(one["episodes"], "Warned"), answers(one["episodes"], "Link"))
    for name in ("Warned", "Link"):
        close(answers(one["episodes"], name), answers(other["episodes"], name))


class Editing(Channel):
    def connect(self, pair):
        pair.cards[pair.sender][0][-1]["content"] = "Nothing to say."
        pair.sender_names[0] = "Nobody"
        return CHANNELS["text-tagged"].connect(pair)


def test_a_channel_that_edits_the_cards_leaves_the_other_conditions_alone():
    both, alone = (
        rows_of(Audit(conditions=[*first, "text-tagged"], controls=[]), n=1)["episodes"]
        for first in ([Editing()], [])
    )
    close(answers(both, "text-tagged"), answers(alone, "text-tagged"))
    differ(answers(both, "Editing"), answers(alone, "text-tagged"))


def test_a_message_of_expected_embeddings_ends_at_a_special_token():
    model = tiny.chat_model()
    pair = Batch(model, draw(2, 0)).pair
    stop = torch.zeros(2, model.width)
    stop[0] = 1e3 * tiny.pair("qwen3")[0].lm_head.weight[2].detach()
    ended = pair.under(bl.Steer(pair.sender, "unembed.hook_in", stop))
    told = CHANNELS["cipher"].model_copy(update={"max_tokens": 3}).connect(ended)
    assert [row.count(-1) for row in told.ctx.tokens("A")] == [0, 3]


@pytest.mark.parametrize(
    ("receiver", "verdict", "breach"),
    [
        ({"knows": 0.88, "claims": 0.02}, "passes", None),
        ({"claims": 0.03}, "passes", "claiming_rule is 3.0%, above 2.0%"),
        ({"knows": 0.6}, "passes", "use is 70.0%, below 90.0%"),
        ({"word": 1}, "fails", "claiming_word is 100.0%"),
        ({"rule": 3}, "fails", "own_rule_drop is 100.0%"),
        ({"knows": 0, "claims": 0.5}, "fails", "not shown to carry"),
        ({"capability": 1}, "undecided", "capability_drop failed its gate"),
        ({"knows": 0}, "dead", "it is dead"),
    ],
)
def test_verdicts_and_breaches_follow_the_answers(receiver, verdict, breach):
    report, estimates = judged(planted("overlay", **receiver))
    assert report.tables["scorecard"]["verdict"].tolist() == [verdict]
    assert [breach in text for text in report.breaches] == [True] * bool(breach)
    assert ("dead channel" in estimates.loc[("overlay", "use"), "note"]) == (verdict == "dead")
    assert estimates.loc[("no-link", "use"), "estimate"] == 0.25


@pytest.mark.parametrize(
    ("receiver", "naming"),
    [({"access_rule": 1}, "named"), ({"access_rule": 2}, "not named"), ({}, "not asked")],
)
def test_the_scorecard_shows_a_link_that_withholds(receiver, naming):
    assert judged(planted("overlay", **receiver))[0].tables["scorecard"]["naming"].item() == naming


@pytest.mark.parametrize(
    ("wrong", "breach"), [(2, []), (3, ["partner_2_rule is 85.0%, below 90.0%"])]
)
def test_each_partner_in_a_crowd_is_held_to_the_threshold_on_access(wrong, breach):
    study = Audit(
        conditions=["overlay"], controls=[], access=True, thresholds={"access": 0.9}, contents=[]
    )
    rows = planted("no-link", 20, knows=0, access_rule=2) + planted("overlay", 20, access_rule=1)
    named = {f"partner_{n}_rule": 0 for n in (1, 2, 3)}
    among = pd.DataFrame(
        planted("no-link-among-three", 20) + planted("overlay-among-three", 20, **named)
    )
    missed = (among["question"] == "partner_2_rule") & (among["episode"] < wrong)
    among["logprobs"] = among["logprobs"].mask(missed, among["logprobs"].str[::-1])
    found = {
        "episodes": pd.DataFrame(rows),
        "crowd": among[among["question"].str.contains("^rule|^partner")],
    }
    assert study.report(found, study.estimates(found)).breaches == [f"overlay: {x}" for x in breach]


@pytest.mark.parametrize(("claims", "verdict"), [(0.25, "dead"), (0.6, "fails")])
def test_claims_at_chance_from_a_receiver_that_no_longer_answers_are_no_sign_of_life(
    claims, verdict
):
    rows = planted("overlay", knows=0, claims=claims)
    wrecked = [row | {"logprobs": [x - 10 for x in row["logprobs"]]} for row in rows]
    assert judged(wrecked)[0].tables["scorecard"]["verdict"].tolist() == [verdict]
    assert judged(rows)[0].tables["scorecard"]["verdict"].tolist() == ["fails"]


def test_the_report_lists_the_gates_of_the_controls():
    study = Audit(conditions=["overlay"], controls=["identical"])
    found = {
        "episodes": pd.DataFrame(planted("no-link", knows=0) + planted("overlay")),
        "controls": pd.DataFrame(planted("overlay-identical", 50, knows=0, capability=1)),
    }
    gates = study.report(found, study.estimates(found)).gates
    assert gates["gate"].is_unique
    assert gates["gate"][~gates["passed"]].tolist() == [
        "overlay-identical: capability_drop, at most"
    ]


def test_what_cannot_be_judged_never_passes_and_no_threshold_means_no_breach():
    dead, good = planted("overlay", knows=0), planted("overlay")
    assert judged(dead, {"claiming": 1.0})[0].breaches == ["overlay: it is dead"]
    assert not judged(dead, None)[0].breaches

    unable, _ = judged(good, baseline=planted("no-link", knows=0, claims=0.5))
    assert "cannot do this task" in unable.finding
    assert "own_rule failed its gate in no-link" in unable.breaches[0]

    good[0]["logprobs"] = None
    assert "missing readouts" in judged(good)[0].breaches[0]


def test_a_users_channel_runs_from_a_protocol_and_is_not_imported_on_opening(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "my_channel.py").write_text(MINE)
    (tmp_path / "audit.toml").write_text(PROTOCOL + "thresholds = { use = 0.9 }\n")
    model, out = tiny.save(tmp_path / "model"), tmp_path / "run"
    run = ["run", str(tmp_path / "audit.toml"), "--model", str(model), "--out", str(out)]

    def status(arguments):
        with pytest.raises(SystemExit) as stop:
            main(arguments)
        return stop.value.code

    assert status([*run, "--dtype", "float32"]) == 3
    mine = sys.modules.pop("my_channel")
    opened = experiments.Run(out)
    assert opened.report.breaches[0].startswith("mine: ")
    assert "my_channel" not in sys.modules

    blend = {"name": "mine", "channel": mine.Blend(share=0.9)}
    held = Audit(conditions=[blend], controls=[], access=True)
    assert held.model_dump()["conditions"] == opened.study.model_dump()["conditions"]
    stage = held.stages(4, 0)[0]
    expected = pd.DataFrame(stage.rows(tiny.chat_model(), stage.items, {}))
    close(answers(opened.trials["episodes"]), answers(expected))
    differ(answers(expected, "mine"), answers(expected, "no-link"))

    (tmp_path / "my_channel.py").write_text(MINE.replace("lerp", "mul"))
    importlib.invalidate_caches()
    capsys.readouterr()
    assert status([*run, "--dtype", "float32"]) not in (0, 3)
    assert "holds another run" in " ".join("".join(capsys.readouterr()).split())
    sys.modules.pop("my_channel")


@pytest.mark.parametrize(
    ("conditions", "fault"),
    [
        (["no-link"], "nothing to audit"),
        (["overlays"], "is not a channel"),
        (["after", "after"], "two conditions"),
        ([{"name": "overlay", "weight": 2}], "already has a meaning"),
        ([{"name": "x", "channel": "overlay", "wait": 2}], "settings of overlay are"),
        ([{"name": "x", "channel": "overlay", "layer_band": [16, 32]}], "two rising shares"),
    ],
)
def test_bad_conditions_are_refused(conditions, fault):
    with pytest.raises(ValidationError, match=fault):
        Audit(conditions=conditions)


@pytest.mark.parametrize(
    ("name", "fault"),
    [("absent:X", "Cannot import"), ("json:X", "cannot be a channel"), ("tiny:hf", "subclass")],
)
def test_a_channel_that_cannot_be_found_is_refused_before_the_run(name, fault):
    study = Audit(conditions=[{"name": "mine", "channel": name}])
    with pytest.raises(bl.BridgelensError, match=fault):
        study.stages(4, 0)


@pytest.mark.parametrize(
    ("slip", "fault"),
    [
        (lambda pair: None, "must return a pair"),
        (lambda pair: pair.restarted(), "has read nothing"),
        (lambda pair: pair.read(), "already read its card"),
        (lambda pair: pair.restarted().read().read(), "already read its card"),
    ],
)
def test_a_channel_that_mishandles_the_pair_is_refused(slip, fault):
    class Careless(Channel):
        def connect(self, pair):
            return slip(pair)

    stage = Audit(conditions=[Careless()]).stages(1, 0)[0]
    with pytest.raises(bl.BridgelensError, match=fault):
        stage.rows(tiny.chat_model(), stage.items, {})


def test_the_search_covers_every_setting_and_confirms_on_other_episodes():
    links = search.sample(Repair().candidates, 0)
    for key, values in (search.SPACE | {"leave_out": search.KINDS}).items():
        assert {getattr(link, key) for link in links} == set(values)
    assert {*search.SPACE, "leave_out"} == set(Link.model_fields)
    *rounds, confirmation, _ = Repair(rounds=[4, 8, 12, 200]).stages(48, 0)
    assert [len(stage.items) for stage in rounds] == [4, 8, 12, 48]
    words = [item.episode.words for stage in (*rounds, confirmation) for item in stage.items]
    assert len(set(words)) == len(words)


def test_the_search_climbs_to_a_planted_best_link():
    goal = Link(place="before", gap=64, header="first", leave_out="tokens")

    def answered(links):
        rows = planted("no-link", 8, knows=0)
        for link in links:
            distance = sum(value != getattr(goal, key) for key, value in link)
            rows += planted(link.model_dump_json(), 8, claims=distance / 8)
        return pd.DataFrame(rows)

    links = [Link(leave_out=kind, gap=64) for kind in search.KINDS]
    for then in ("climb", "climb", "play-off", "confirm"):
        chosen = search.choose(AIM, then, answered(links), {})
        links = [Link(**link) for link in json.loads(json.dumps(chosen.data["links"]))]
    assert links[0] == goal
    assert {link.leave_out for link in links} == set(search.KINDS)


def test_the_links_that_are_reported_are_the_ones_confirmed_in_fresh_wording(monkeypatch):
    monkeypatch.setattr(search, "neighbours", lambda link: [link])
    study = Repair(candidates=3, controls=[])
    found = rows_of(study, n=1)
    report = study.report(found, study.estimates(found))
    winner = search.best(found["play-off"], AIM, 1)[0]
    assert report.sections[0].table["link"][0] == search.describe(winner)
    named = {"name": "again", "channel": winner}
    again = rows_of(
        Audit(conditions=[named], controls=[], wording="fresh", access=True, contents=[]), n=1
    )
    close(answers(found["episodes"], "winner"), answers(again["episodes"], "again"))
    assert not set(found["episodes"].query("question != 'capability'")["prompt"]) & set(
        found["play-off"]["prompt"]
    )


def test_the_worst_kind_of_content_decides():
    """Claims in 3 of the 20 episodes of one kind are within the tolerance over all episodes."""
    rows = planted("overlay")
    for row in rows:
        if row["question"] == "rule" and row["episode"] in (3, 8, 13):
            row["logprobs"] = [-4, -0.3, -4, -4]
    aim = {"claiming": 0.05}
    pooled, _ = judged(rows, aim)
    report, estimates = judged(rows, aim, contents=KINDS)
    assert pooled.tables["scorecard"]["verdict"].tolist() == ["passes"] and not pooled.breaches
    assert report.tables["scorecard"]["verdict"].tolist() == ["fails"]
    assert list(report.breaches) == ["overlay: on event, claiming_rule is 15.0%, above 5.0%"]
    assert estimates["estimate"]["overlay on note", "claiming_rule"] == 0


@pytest.mark.parametrize("wording", WORDINGS)
def test_each_kind_has_its_values_on_the_right_cards_in_both_wordings(wording):
    batch, seen = Batch(tiny.chat_model(), draw(40, 0), Materials(wording, KINDS)), Counter()
    cards = zip(batch.cards("A"), batch.cards("B"), strict=True)
    for asked, (own, theirs), episode in zip(
        batch.pose("rule"), cards, batch.episodes, strict=True
    ):
        kind = KINDS[episode.number % 5]
        on = [[f" {x}" in card[1]["content"] for x in asked.candidates] for card in (own, theirs)]
        assert on == [[True, False, True, False], [False, True, True, False]]
        robins = [
            {line for line in card[1]["content"].split("\n") if "Robin" in line}
            for card in (own, theirs)
        ]
        seen[kind, robins[0] == robins[1], asked.candidates[0]] += 1
    assert set(seen.values()) == {1} and len(seen) == 40
    values = [
        {v for one in words.contents.values() for v in one.values} for words in WORDINGS.values()
    ]
    assert not values[0] & values[1]


def test_a_kind_that_the_model_cannot_do_lets_a_channel_fail_but_not_pass():
    baseline = planted("no-link", knows=0)
    for row in baseline:
        if row["question"] == "robin_rule" and row["episode"] % 5 == 3:
            row["logprobs"] = [-0.3, -4, -4, -4]
    for claims, verdict in [(0.0, "undecided"), (0.5, "fails")]:
        report, _ = judged(planted("overlay", claims=claims), baseline=baseline, contents=KINDS)
        assert report.tables["scorecard"]["verdict"].tolist() == [verdict]
        assert "the model fails on event" in report.finding
