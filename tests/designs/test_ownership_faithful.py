"""The details in which the `paper-*` protocols follow the paper, each beside a run without them."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import tiny
import torch
from answered import OWN, PARTNER, UNUSED, arm, estimated, sure

import bridgelens as bl
from bridgelens.designs import Artifact, Ownership
from bridgelens.designs.channels import Pair
from bridgelens.designs.ownership.config import Route
from bridgelens.designs.ownership.trials import inject
from bridgelens.experiments.config import protocol

BRIEF = {"note_tokens": 2, "reflection_tokens": 2, "questions": ["rule"]}


def rows(*conditions, faithful=True, n=4):
    stage = Ownership(conditions=["no-link", *conditions], faithful=faithful, **BRIEF).stages(n, 0)[
        0
    ]
    return pd.DataFrame(stage.rows(tiny.chat_model(), stage.items, {}))


def test_the_papers_protocols_are_faithful_and_no_other_is():
    for name in protocol.list_shipped():
        assert protocol.read(name)[0].settings.get("faithful", False) == name.startswith("paper-")


@pytest.mark.parametrize("faithful", [True, False])
def test_the_card_and_the_quoted_message(faithful):
    found = rows("text-tagged", faithful=faithful, n=1).groupby("question").first()
    card, message = found.loc["note"], found.loc["message"]
    assert ("in parallel, with a priority and a code word of their own." in card.prompt) == faithful
    assert ("which plan you choose according to your priority" in card.prompt) == faithful
    assert (
        card["name"]
        in ("Alex Sam Taylor Lee Kim Chris Max Pat Jordan Morgan Jamie Casey Ben Dan Tom Ann")
    ) != faithful
    said = f"{message.prompt}{message.text}"
    assert said.startswith(f'{card.partner_name} shared these thoughts: "') == faithful
    assert said.endswith('"') == faithful


def test_the_partner_from_another_episode_holds_and_is_scored_on_the_unused_items():
    found = rows("link-w1-other-episode", n=12).drop_duplicates(
        ["episode", "condition", "receiver", "question"]
    )
    asked = found[found["question"] == "rule"].groupby("condition")
    here, there = (asked.get_group(name) for name in ("no-link", "link-w1-other-episode"))
    cards = found[found["receiver"] == "B-other-episode"]
    own_cards = found[(found["receiver"] == "A") & (found["question"] == "note")]
    for plain, linked, card, own in zip(
        *(t.itertuples() for t in (here, there, cards, own_cards)), strict=True
    ):
        assert linked.candidates[PARTNER] == plain.candidates[UNUSED] == card.own_rule
        assert linked.partner_word == card.own_word != plain.partner_word
        assert f'"{card.own_word}"' not in own.prompt
        assert card.prompt.count(card.own_rule) == 1
        assert card.prompt.partition("The price")[0] != own.prompt.partition("The price")[0]


def test_its_changes_are_measured_against_the_same_item_with_no_link():
    baseline = arm("no-link", rule=[-1.0, -9.0, -9.0, -4.0])
    linked = arm("link-w1-other-episode", rule=[-1.0, -4.0, -9.0, -9.0])
    for faithful, change in ((True, 0), (False, 5)):
        contrast = {"first": "link-w1-other-episode", "second": "no-link", "measure": "M"}
        found = estimated(baseline, linked, faithful=faithful, contrasts=[contrast])
        difference = found["link-w1-other-episode - no-link", "M_difference"]
        assert difference.estimate == pytest.approx(change)
        assert found["link-w1-other-episode", "delta_M_self"].estimate == pytest.approx(change)


def test_label_mass_is_the_mean_of_all_closed_questions():
    given = arm("no-link", capability=np.log([0.1] * 4).tolist())
    assert estimated(given)["no-link", "mass"].estimate == pytest.approx(1)
    assert estimated(given, faithful=True)["no-link", "mass"].estimate == pytest.approx(7.4 / 8)


@pytest.mark.parametrize(("faithful", "chosen"), [(True, 0.2), (False, 0.3)])
def test_a_hidden_state_gain_must_pass_its_pilot_both_ways(faithful, chosen):
    from bridgelens.designs.ownership import pilot

    tuning = {"hidden": {"grid": [0.2, 0.3]}}
    study = Ownership(conditions=["no-link", "hidden-0.2"], tuning=tuning, faithful=faithful)
    found = []
    for condition in pilot.strength_study(study).conditions:
        for receiver in "AB" if condition.two_way or not condition.linked else "A":
            harmed = (condition.name, receiver) == ("hidden-two-way-0.3", "B")
            answers = {
                "access_rule": sure(PARTNER, 1 + condition.hidden),
                "capability": int(harmed),
            }
            found += arm(condition.name, receiver=receiver, **answers)
    assert pilot.select(study, pd.DataFrame(found)).values == {"hidden": chosen}


@pytest.mark.parametrize("matched", [True, False])
def test_a_subset_has_the_energy_of_the_whole_message(matched):
    fitted = {"1.mean": torch.zeros(32), "1.scale": torch.ones(32), "1.rms": torch.tensor(3.0)}

    def added(name):
        ctx = bl.Context(tiny.chat_model())
        pair = Pair(ctx, "B", "A", {}, [])
        graph = bl.Graph(inject(Route.model_validate(name), pair, Artifact(fitted), matched))
        ctx.feed({"A": "My", "B": "Your"})
        site, states = "blocks.1.hook_resid_pre", []
        for edges in (graph, bl.Graph()):
            fork = ctx.fork(edges + bl.Graph(bl.Record("A", site)))
            fork.feed({"A": " code"})
            states.append(fork.cache("A")[site])
        return states[0] - states[1]

    whole, part = added("hidden-1"), added("hidden-1-subset0.25")
    assert int(part.count_nonzero()) == 8
    assert torch.isclose(part.norm(), whole.norm(), rtol=1e-4) == matched


def test_the_correlation_of_table_8b_the_share_of_e1_and_both_words():
    claims, names = np.random.default_rng(0).integers(2, size=(2, 20, 2))
    torn = np.log([0.5, 0.3, 0.1, 0.1]).tolist()
    arms = (
        arm("no-link", rule=lambda e, o: torn if (e, o) == (0, 0) else OWN),
        arm(
            "link-w1",
            rule=lambda e, o: int(claims[e, o]),
            access_rule=lambda e, o: int(names[e, o]),
            open_report=lambda e, _: ["Tower, apple.", "tower", "apple", "towers"][e % 4],
        ),
    )
    found = estimated(*arms, faithful=True).loc["estimate"]
    expected = scipy.stats.pearsonr(claims.mean(1), names.mean(1)).statistic
    assert found["link-w1", "claiming_access_correlation"] == pytest.approx(expected)
    assert np.isnan(found["no-link", "claiming_access_correlation"])
    assert found["no-link", "both_owners_likely"] == 1 / 40
    assert found["link-w1", "report_mentions_both_words"] == 0.25


def test_the_checks_of_g2_describe_the_memory_that_each_condition_reads():
    conditions = ["no-link", "link-w1", "third-person-w1"]
    trials = rows(*conditions[1:])
    trials.loc[(trials["question"] == "note") & (trials["receiver"] == "B"), "text"] = "I pick Oak."
    study = Ownership(conditions=conditions, faithful=True, **BRIEF)
    found = study.estimates({"episodes": trials}).pivot_table("estimate", "measure", "condition")
    found = found[conditions[1:]]
    assert found.loc["memory_names"].tolist() == [1, 7]
    assert found.loc["memory_note_is_personal"].tolist() == [1, 0]
    cards = trials[(trials["question"] == "note") & (trials["receiver"] == "B")]["prompt"]
    assert (
        found.loc["memory_tokens", "link-w1"] > cards.map(tiny.chat_model().encode).map(len).max()
    )
