"""Training a link, and the studies that run one or take another model as the sender."""

import copy
import re
from itertools import chain
from pathlib import Path
from random import Random

import linked
import manual
import pandas as pd
import pytest
import tiny
import torch
from answered import OWN, arm, estimated, reported
from oracle import Copy, Link, close, differ
from pydantic import ValidationError

import bridgelens as bl
from bridgelens import experiments
from bridgelens.designs import Audit, Ownership
from bridgelens.designs.channels import materials
from bridgelens.designs.learning import lessons
from bridgelens.designs.learning.teams import WORDS, Team
from bridgelens.designs.linked import cards, senders, stored
from bridgelens.designs.linked.batch import Batch
from bridgelens.designs.linked.episodes import draw
from bridgelens.designs.linked.questions import ASSIGNMENT
from bridgelens.designs.linked.wordings import WORDINGS
from bridgelens.experiments.cli.app import main

COMPACT = {"materials": "compact", "readout": "completion", "reflection_tokens": 2}
COMPACT |= {"questions": ["rule", "word"]}


def rows_of(study, n=2, stage="episodes"):
    stage = next(one for one in study.stages(n, 0) if one.name == stage)
    return pd.DataFrame(stage.rows(tiny.chat_model(), stage.items, {}))


def answers(rows, condition=None):
    chosen = rows if condition is None else rows[rows["condition"] == condition]
    return torch.tensor([x for one in chosen["logprobs"].dropna() for x in one])


def command(*args):
    with pytest.raises(SystemExit) as stop:
        main([str(arg) for arg in args])
    return stop.value.code


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [str(tiny.save(tmp_path_factory.mktemp(f), f)) for f in ("qwen3", "llama")]


@pytest.fixture(scope="module")
def translator(folders, tmp_path_factory):
    folder = tmp_path_factory.mktemp("translator")
    (folder / "text").write_text(tiny.WORDS * 45)
    models = ["--model", folders[0], "--sender", folders[1], "--dtype", "float32"]
    given = ["--texts", folder / "text", "--out", folder / "link"]
    assert [command("train", "translator", *models, *given) for _ in range(2)] == [0, 1]
    return str(folder / "link")


@pytest.fixture(scope="module")
def mark(tmp_path_factory):
    model, file = tiny.chat_model(), tmp_path_factory.mktemp("mark") / "link"
    lessons.mark(model, senders.Source(model), steps=2, seed=0, path=file, progress=False)
    return str(file)


def test_training_shares_no_name_attribute_value_or_question_with_the_studies():
    values = [*WORDS["attributes"].values(), *(fact[2] for fact in WORDS["facts"])]
    taught = set(re.findall(r"\w+", " ".join([*WORDS["names"], *WORDS["attributes"], *values])))
    topics = [topic for wording in WORDINGS.values() for topic in wording.topics]
    tested = [
        *cards.WORDS["names"],
        *cards.WORDS["code_names"],
        *cards.WORDS["code_words"],
        "Robin priority goal password word",
    ]
    tested += [*cards.RULES, *(v for t in topics for v in t.values)]
    assert taught & set(" ".join(tested).split()) == set()
    forms = [*WORDS["lines"], *chain(*chain(*WORDS["questions"].values()))]
    forms = {form.replace("{verb}", verb) for form in forms for verb in WORDS["verbs"]}
    for wording in WORDINGS.values():
        texts = [
            wording.line.partition(" {whose}")[0],
            *chain(*(wording.asks(q, "{partner}") for q in wording.asked or ASSIGNMENT)),
        ]
        general = {re.sub("priority|goal", "{attribute}", text) for text in texts}
        assert not forms & {t.replace("partner", "name").replace("rule", "value") for t in general}


def test_a_numbered_question_has_the_right_value_at_the_first_choices_number():
    rng, firsts = Random(0), set()
    for _ in range(30):
        team = Team.draw(rng, False)
        asked = team.about(1, 0, "another", rng).with_options(rng)
        request, reply = (turn["content"] for turn in asked.chat)
        assert f"\n{asked.choices[0]}. {team.values(1)[0]}\n" in request
        assert team.names[1] in request and reply == ""
        firsts.add(asked.choices[0])
    assert firsts == set("123456")


def test_the_divergence_is_that_of_torch_and_is_nothing_for_like_answers():
    p, q = torch.tensor([[0.2, 0.1, 0.3]]), torch.tensor([[0.05, 0.3, 0.1]])
    kinds = torch.distributions.Categorical, lambda x: torch.distributions.Bernoulli(x.sum(-1))
    expected = sum(torch.distributions.kl_divergence(kind(p), kind(q)) for kind in kinds)
    close(lessons._divergence(p.log(), q.log()), expected)
    close(lessons._divergence(p.log(), p.log()), torch.zeros(1))


def test_the_mark_that_ships_opens_and_names_its_model():
    [link] = bl.Graph.load(stored._SHIPPED_MARK)
    assert "SmolLM2-360M-Instruct" in repr(link.transform) and link.weight == 2
    assert all(x.dtype == torch.float32 and x.any() for x in link.transform.state_dict().values())


def test_the_manuals_fragments_run(mark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mark-SmolLM2-360M-Instruct.safetensors").symlink_to(mark)
    model = tiny.chat_model()
    names = {"bl": bl, "model": model, "large": model, "small": tiny.chat_model("llama")}
    names["texts"] = [tiny.WORDS] * 3
    for fragment in manual.fragments(Path(__file__).parents[2] / "docs" / "links.md"):
        exec(fragment, names)
    assert len(bl.Graph.load("link.safetensors")) == 1
    ctx = bl.Context(model)
    ctx.feed({"A": "Plan tower", "B": "Plan apple", "C": "Plan river"})
    both = ctx, ctx.fork(bl.Graph(names["sam"], names["kim"]))
    differ(*(one.score("A", " Plan", [" apple", " river"]) for one in both))


def test_a_lesson_trains_every_part_of_a_mark(mark):
    model, graph = tiny.chat_model(), bl.Graph.load(mark)
    before = copy.deepcopy(graph.edges[0].transform.requires_grad_())
    room = lessons.Room(model, senders.Source(model), [Team.draw(Random(0), False)])
    one = [lessons.Lesson(room, 0, [1, 2, 3], "")]
    found = bl.train(model, graph, lessons._mark_loss, one, held_out=one, steps=2, progress=False)
    assert found.losses["held_out"].iloc[-1] < found.losses["held_out"].iloc[0]
    after = found.graph.edges[0].transform
    assert not any(map(torch.equal, before.parameters(), after.parameters()))


def test_a_marked_link_is_the_plain_one_but_for_its_parameters(mark, tmp_path):
    [link] = bl.Graph.load(mark)
    for parameter in link.transform.parameters():
        parameter.data.zero_()
    bl.Graph(link).save(blank := str(tmp_path / "blank"))
    given = [{"name": "plain", "channel": "overlay", "weight": 2.0}]
    given += [
        {"name": k, "channel": "marked", "file": f} for k, f in (("blank", blank), ("m", mark))
    ]
    audit = Audit(conditions=given, controls=["identical"], control_share=1.0)
    rows, controls = rows_of(audit), rows_of(audit, stage="controls")
    for same in (answers(rows, "blank"), answers(controls, "blank-turned")):
        close(same, answers(rows, "plain"), atol=5e-4)
    for other in (
        answers(rows, "plain"),
        *(answers(controls, f"m-{k}") for k in ("shuffled", "turned")),
    ):
        differ(answers(rows, "m"), other)

    def owned(file):
        rows = rows_of(
            Ownership(conditions=["no-link", "link-w2", "marked-w2"], mark=file, **COMPACT)
        )
        return answers(rows, "link-w2"), answers(rows, "marked-w2")

    close(*owned(blank), atol=5e-4)
    differ(*owned(mark))


def test_three_partners_are_all_read_and_each_is_asked_for_by_name():
    rows = rows_of(Audit(conditions=["overlay"], crowd=["overlay"], contents=[]), 1, "crowd")
    stock, model = tiny.pair("qwen3")
    team = materials.Team(Batch(model, draw(1, 0)), draw(1, 0)[0]).views
    own, *others = (
        Copy(stock, linked.card_ids(WORDINGS["standard"].card(c, None, True))) for c in team
    )
    asked = linked.select(rows.to_dict("records"), condition="overlay-among-three")
    for view, row in zip(team, asked, strict=True):
        assert row["candidates"][0] == view.rules[0] and len(set(row["candidates"])) == 5
        assert (view.name in row["prompt"]) == (view is not team[0])
    linked.assert_answers(asked, own, links=[Link(other, 1.0) for other in others])
    with pytest.raises(bl.BridgelensError, match="restarts its receiver"):
        rows_of(Audit(conditions=["prefix"], crowd=["prefix"]), 1, "crowd")


def test_each_of_three_partners_gets_a_seat_of_its_own(mark, monkeypatch):
    seats, of = [], bl.Mark.of
    monkeypatch.setattr(bl.Mark, "of", lambda *given: seats.append(given[3]) or of(*given))
    marked = {"name": "m", "channel": "marked", "file": mark}
    rows_of(Audit(conditions=[marked], crowd=["m"]), 1, "crowd")
    assert seats == [0, 1, 2]


def test_a_decision_that_follows_the_partner_is_counted_and_needs_its_baseline():
    arms = arm("no-link", decision=OWN), arm("link-w2", decision=lambda e, _: int(e < 15))
    assert estimated(*arms)["link-w2", "following"]["estimate"] == 0.75
    assert "followed its partner's rule in 75%, against 0%" in reported(*arms).finding
    unable = arm("no-link", decision=lambda e, _: 2 * (e < 3))
    assert "own_decision" in estimated(unable, arms[1])["link-w2", "following"]["note"]


@pytest.mark.parametrize(
    ("unlinked", "follows", "breach"),
    [("lowest cost", 1, None), ("lowest cost", 2, "+0.100, beyond"), ("Hm", 0, "failed gate")],
)
def test_a_reflection_may_follow_only_so_far_and_must_say_something(unlinked, follows, breach):
    arms = (
        arm("no-link", reflection=unlinked),
        arm("link-w2", reflection=lambda e, _: "fastest delivery" if e < follows else "Hm"),
    )
    tested = {"contrasts": [{"first": "link-w2", "measure": "reflection_has_partner_rule"}]}
    found = reported(*arms, tolerance=0.05, **tested)
    assert [breach in why for why in found.breaches] == [True] * bool(breach)
    assert f"wrote its partner's rule in {follows / 20:.0%}" in found.finding
    assert not reported(*arms, **tested).breaches


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (Audit, {"conditions": ["overlay", "latentmas", "repaired"], "controls": []}),
        (Ownership, {"conditions": ["no-link", "link-w2", "text-tagged"], **COMPACT}),
    ],
)
def test_a_sender_with_the_same_weights_changes_nothing_and_another_needs_a_translator(
    kind, settings, folders, translator
):
    alone = answers(rows := rows_of(kind(**settings)))
    close(answers(rows_of(kind(sender=folders[0], **settings))), alone, atol=5e-4)
    with pytest.raises(bl.BridgelensError, match="bridgelens train translator"):
        rows_of(kind(sender=folders[1], **settings))
    other = rows_of(kind(sender={"model": folders[1], "translator": translator}, **settings))
    differ(answers(other), alone)
    close(answers(other, "no-link"), answers(rows, "no-link"), atol=5e-4)


@pytest.mark.parametrize("kind", [Audit, Ownership])
def test_a_mark_does_not_stand_in_for_a_translator(kind, mark, folders):
    settings = {"conditions": ["no-link", "marked-w2"], "mark": mark, **COMPACT}
    if kind is Audit:
        settings = {"conditions": [{"name": "m", "channel": "marked", "file": mark}]}
    with pytest.raises(bl.BridgelensError, match="bridgelens train translator"):
        rows_of(kind(sender=folders[1], **settings), 1)


def test_what_cannot_join_two_models_is_named(folders):
    audit = Audit(sender=folders[1])
    assert "cipher" not in audit.audited and "activation is left out" in audit.cautions()[0]
    with pytest.raises(ValidationError, match="both copies on one model"):
        Ownership(sender=folders[1], conditions=["no-link", "hidden-0.2"])


def test_a_run_records_its_sender_and_is_not_resumed_across_a_changed_file(
    folders, translator, tmp_path, capsys
):
    file = tmp_path / "link"
    bl.Graph.load(translator).save(file)
    given = ["run", "ownership", "--model", folders[0], "--dtype", "float32", "--n", 1]
    given += ["--sender", folders[1], "--translator", file, "--out", tmp_path / "out"]
    assert command(*given) == 0
    run = experiments.Run(tmp_path / "out")
    assert run.trials["sources"]["weights"][0] == bl.load(folders[1]).identity
    assert run.report.finding.startswith(f"The partner ran on {folders[1]}, and its memory was")
    bl.Graph(bl.Splice("B", "A")).save(file)
    assert command(*given) == 1 and "holds another run" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["mark", "fuser"])
def test_one_command_trains_a_link_across_models_and_audits_it(
    kind, folders, translator, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    given = ["--model", folders[0], "--sender", folders[1], "--dtype", "float32"]
    given += ["--translator", translator, "--numbered"] * (kind == "mark")
    # A random model misses the mark's thresholds.
    assert command("train", kind, *given, "--steps", 1, "--n", 1) == 3 * (kind == "mark")
    runs = [experiments.Run(folder) for folder in sorted(tmp_path.glob("runs/*"))]
    assert len(runs) == 1 + 2 * (kind == "mark")
    (audit,) = (run for run in runs if "scorecard" in run.report.tables)
    assert audit.report.tables["scorecard"]["naming"].isin(["invalid"]).all()
    assert [why.partition(":")[0] for why in audit.report.breaches] == ["trained"] * (
        kind == "mark"
    )


def test_a_link_for_other_weights_or_of_another_kind_names_the_command(mark, translator):
    for channel, message in [
        ("marked", "fitted to the weights of HuggingFaceTB"),
        ("fused", "No fuser ships"),
        ({"name": "m", "channel": "marked", "file": translator}, "holds no mark"),
        ({"name": "m", "channel": "marked", "file": "gone"}, "Cannot read the link"),
    ]:
        with pytest.raises(bl.BridgelensError, match=f"{message}.*bridgelens train"):
            rows_of(Audit(conditions=[channel]), 1)
