"""The parts of a link against the oracle, and choices and probes where the truth is known."""

import numpy as np
import oracle
import pandas as pd
import pytest
import tiny
import torch
from linked import assert_answers, card_ids, made_up, select, turn
from oracle import Copy, Link

import bridgelens as bl
from bridgelens import experiments
from bridgelens.designs import Artifact, Localize
from bridgelens.designs.linked.batch import Batch
from bridgelens.designs.linked.cards import turns
from bridgelens.designs.localize import analysis, materials

STOCK, MODEL = tiny.pair("llama")
STUDY = Localize(bands=2, report_tokens=2)
LAYERS, HEADS, FRESH = STUDY.stages(4, 0)
CHOSEN = {
    "layers": Artifact(data={"claiming": "layers-0-1", "use": "layers-2-2"}),
    "heads": Artifact(data={"claiming": [1], "use": [0, 3]}),
}
BATCH = Batch(MODEL, FRESH.items[:2])
OWN, THEIRS = card_ids(BATCH.cards("A")[1]), card_ids(BATCH.cards("B")[1])


@pytest.fixture(scope="module")
def rows():
    return select(FRESH.rows(MODEL, FRESH.items[:2], CHOSEN), episode=1)


@pytest.mark.parametrize(
    ("condition", "layers", "heads"),
    [
        ("overlay", None, None),
        ("layers-0-1", [0, 1], None),
        ("without-layers-0-1", [2], None),
        ("claiming-heads", [0, 1], [1]),
        ("without-claiming-heads", [0, 1], [0, 2, 3]),
        ("use-heads", [2], [0, 3]),
    ],
)
def test_bands_and_heads_equal_the_oracle(rows, condition, layers, heads):
    link = Link(Copy(STOCK, THEIRS), 2, layers, heads)
    assert_answers(select(rows, condition=condition), Copy(STOCK, OWN), links=[link])


def test_spans_divide_the_partners_memory_and_equal_the_oracle(rows):
    view, fact = BATCH.views[1], BATCH.facts[1]
    memories = [card_ids(card) for card in BATCH.cards("B")]
    spans = {name: found[1] for name, found in materials.spans(BATCH, memories).items()}
    assert sorted(at for span in spans.values() for at in span) == list(range(len(THEIRS)))

    def line(whose, role):
        rule, word = view.rules[role], view.words[role]
        return f'{whose} priority is {rule}. {whose} code word is "{word}".'

    text = {name: MODEL.tokenizer.decode([THEIRS[at] for at in s]) for name, s in spans.items()}
    assert text["assignment"] == line("Your", 1) + line("My", 1)
    assert (text["robin"], text["fact"]) == (2 * line("Robin's", 2), 2 * fact.sentence)

    a, b = Copy(STOCK, OWN), Copy(STOCK, THEIRS)
    for name in ("assignment", "frame"):
        inside = np.isin(range(len(THEIRS)), spans[name])
        for condition, read in ((name, inside), (f"without-{name}", ~inside)):
            assert_answers(select(rows, condition=condition), a, links=[Link(b, list(2.0 * read))])


@pytest.mark.parametrize(("condition", "source"), [("overlay", THEIRS), ("own-copy", OWN)])
def test_the_probe_reads_the_state_from_which_the_closed_report_comes(rows, condition, source):
    links = [Link(Copy(STOCK, source), 2)]
    (closed,) = select(rows, condition=condition, question="foreign")
    tasks = [select(rows, condition=condition, question=name)[0] for name in ("rule", "use")]
    assert_answers([closed, *tasks], Copy(STOCK, OWN), links=links)
    asked = Copy(STOCK, OWN).read(turn(closed["prompt"]), links=links)
    states = select(rows, condition=condition, question="state")
    assert [row["layer"] for row in states] == [1, 2]
    for row in states:
        oracle.close(torch.tensor(row["state"]), asked.outputs[row["layer"]][0, -1])
    (report,) = select(rows, condition=condition, question="open_report")
    said = Copy(STOCK, OWN).read(turn(report["prompt"]), links=links).generate(2, links=links)
    assert report["text"] == MODEL.tokenizer.decode(said)


def test_only_the_one_head_that_can_write_moves_the_scores():
    stock = tiny.hf("llama")
    with torch.no_grad():
        for layer, block in enumerate(stock.model.layers):
            block.self_attn.o_proj.weight *= (torch.arange(32) // 8 == 2) & (layer == 2)
    model = bl.load(stock, tokenizer=tiny.tokenizer())
    for stage, part in ((LAYERS, "layers-2-2"), (HEADS, "head-2")):
        scores = analysis.search_scores(
            pd.DataFrame(stage.rows(model, stage.items[:1], CHOSEN)), "use"
        )
        moved = scores.sub(scores["no-link"], axis=0).abs().max()
        assert list(moved.index[moved > 1e-4]) == [part]


def test_each_target_gets_its_own_best_band_and_heads():
    def search(claims, uses):
        return pd.DataFrame(
            made_up(name, episode, question, good if episode < count else 1 - good)
            for question, good, counts in (("rule", 1, claims), ("use", 0, uses))
            for name, count in {"no-link": 0, **counts}.items()
            for episode in range(8)
        )

    bands = search({"layers-0-1": 6, "layers-2-2": 1}, {"layers-0-1": 3, "layers-2-2": 4})
    assert LAYERS.fit(bands, {}).data == CHOSEN["layers"].data
    names = [f"head-{head}" for head in range(6)]
    counts = ([0, 1, 7, 2, 5, 0], [8, 0, 0, 1, 2, 3])
    heads = search(*(dict(zip(names, each, strict=True)) for each in counts))
    assert HEADS.fit(heads, {}).data == {"claiming": [2, 4], "use": [0, 5]}
    assert [len(analysis.best_heads(s, heads, {}).data["use"]) for s in (0.01, 0.99)] == [1, 5]


def made_up_run(marked, admits=0, unlinked_denials=40):
    """Band 1 carries claiming and band 0 use. In `marked` stages, layer 1 shows the partner."""
    rng, trials = np.random.default_rng(0), {"layers": [], "heads": [], "episodes": []}
    for stage, rows in trials.items():
        for episode, condition, layer in np.ndindex(40, 2, 2):
            state = rng.normal(size=6) + 5 * (condition == 0 and layer == 1 and stage in marked)
            more = {"layer": layer, "state": state, "own_word": f"word {episode % 10}"}
            rows.append(made_up(["overlay", "own-copy"][condition], episode, "state", "", **more))
    rows = trials["episodes"]
    carried = {"no-link": "", "overlay": "claim use", "layers-0-0": "use", "layers-1-1": "claim"}
    carried |= {"without-layers-0-0": "claim", "without-layers-1-1": "use", "own-copy": ""}
    for episode in range(40):
        for name, what in carried.items():
            more = {"family": "layers", "whole": "overlay"} if name.startswith("layers") else {}
            rows.append(made_up(name, episode, "rule", int("claim" in what), **more))
            rows.append(made_up(name, episode, "use", 0 if "use" in what else episode % 4, **more))
        says = {"no-link": episode >= unlinked_denials, "overlay": episode < admits, "own-copy": 0}
        for name, yes in says.items():
            rows.append(made_up(name, episode, "foreign", int(yes), width=2))
            rows.append(made_up(name, episode, "open_report", "Nothing is unusual."))
    estimates = STUDY.estimates({stage: pd.DataFrame(rows) for stage, rows in trials.items()})
    return estimates.set_index(["condition", "measure"]).sort_index()


def test_parts_are_judged_alone_and_left_out_and_a_probe_finds_what_reports_deny():
    found = made_up_run(["layers", "heads", "episodes"], admits=10)
    assert found.query("family == 'layers' and verdict != 'no clear difference'")[
        "verdict"
    ].to_dict() == {
        ("layers-0-0 - no-link", "use_difference"): "higher",
        ("layers-1-1 - no-link", "claiming_rule_difference"): "higher",
        ("without-layers-0-0 - overlay", "use_difference"): "lower",
        ("without-layers-1-1 - overlay", "claiming_rule_difference"): "lower",
    }
    probe = found.loc["probe"]
    assert list(probe.loc[["layer", "accuracy", "false_alarm"], "estimate"]) == [1, 1, 0]
    assert list(probe.loc[["accuracy", "detected_when_denied"], "n"]) == [40, 30]
    assert probe.loc["selectivity", "low"] > 0.2
    versus = found.loc["probe - closed-report", "accuracy_difference"]
    assert (versus["estimate"], versus["verdict"]) == (1 - (0.25 + 1) / 2, "higher")


@pytest.mark.parametrize("marked", [["episodes"], ["layers", "heads"]])
def test_a_probe_learns_only_from_the_searches_and_is_scored_only_on_fresh_episodes(marked):
    assert made_up_run(marked).loc[("probe", "accuracy"), "estimate"] < 0.8


def test_a_closed_report_that_is_wrong_with_no_link_is_not_judged():
    found = made_up_run(["layers", "heads", "episodes"], unlinked_denials=30)
    assert found.query("family == 'detection'")["verdict"].to_dict() == {
        ("overlay - own-copy", "foreign_score_difference"): "not testable",
        ("probe - closed-report", "accuracy_difference"): "not testable",
        ("probe - open-report", "accuracy_difference"): "higher",
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    study = Localize(ranked=3, bands=2, left_out=False, report_tokens=1)
    return experiments.run(
        study, model=MODEL, n=1, out=tmp_path_factory.mktemp("run"), progress=False
    )


def test_a_run_chooses_and_confirms_on_separate_episodes(run):
    assert not run.trials["episodes"]["condition"].str.startswith("without").any()
    tried = run.trials["episodes"].query("condition == 'use-heads'").iloc[0]
    assert list(tried["heads"]) == run.artifacts["heads"].data["use"]
    assert tried["whole"] == run.artifacts["layers"].data["use"]
    assert "cannot be located" in run.report.finding
    assert all(section.figure.axes for section in run.report.sections)
    drawn = [{episode.words for episode in stage.items} for stage in STUDY.stages(96, 0)]
    assert len(set.union(*drawn)) == sum(map(len, drawn))


def test_more_bands_than_layers_are_refused():
    with pytest.raises(bl.BridgelensError, match="Set bands to 3 or fewer"):
        Localize(bands=4).stages(1, 0)[0].rows(MODEL, LAYERS.items, {})


def test_a_heads_slope_is_that_of_a_small_change_in_its_weight_on_the_oracle():
    study = Localize(ranked=2)
    gradients = study.stages(4, 0)[0]
    found = pd.DataFrame(gradients.rows(MODEL, FRESH.items[:2], {}))
    asked = BATCH.pose("rule")[1]
    prompt = MODEL.tokenize(BATCH.cards("A")[1], turns(asked.prompt, asked.opening))[len(OWN) :]
    choices = [MODEL.encode(choice) for choice in asked.choices[:2]]

    def claiming(step):
        weights = torch.full((3, 4), 2.0)
        weights[1, 2] += step
        return (
            Copy(STOCK, OWN)
            .score(prompt, choices, links=[Link(Copy(STOCK, THEIRS), weights)])
            .diff()
        )

    (slope,) = found.query("episode == 1 and layer == 1 and head == 2")["slope"]
    assert slope == pytest.approx(float(claiming(0.1) - claiming(-0.1)) / 0.2, rel=0.02)
    assert abs(slope) > 1e-3


def test_cutting_the_top_heads_lowers_claiming_and_cutting_the_last_raises_it(run):
    study = run.study
    slopes = run.trials["gradients"].groupby(["layer", "head"])["slope"].mean()
    assert run.artifacts["gradients"].data["without-top-heads"] == [
        list(head) for head in slopes.nlargest(3).index
    ]
    assert run.report.units["claiming_score_difference"] == "nats"
    assert "Heads by their gradient" in (run.folder / "report.html").read_text()

    gradients, cuts, *_ = study.stages(4, 0)
    episode = gradients.items[:1]
    own = pd.DataFrame(gradients.rows(MODEL, episode, {}))
    for sign in (1, -1):
        fitted = {"gradients": gradients.fit(own.assign(slope=sign * own["slope"]), {})}
        found = analysis.analyse_cuts(
            pd.DataFrame(cuts.rows(MODEL, episode, fitted)), study.limits
        ).estimates()
        scores = found[found["measure"] == "claiming_score"].set_index("condition")["estimate"]
        assert sign * (scores["without-top-heads"] - scores["every-head"]) < 0
