"""Design A: planted agents give their known shares, and rows equal stock transformers'."""

import pickle
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from narrators import LETTERED, narrator
from pydantic import ValidationError
from scipy.special import expit, logit

from bridgelens import experiments
from bridgelens.designs.analysis.estimates import share
from bridgelens.designs.mediation import CueMediation
from bridgelens.designs.mediation.prompts import MENTIONS, answer_prompt, first_naming, mentions
from bridgelens.designs.mediation.trials import patched_layers

CUES = ["suggested", "examples", "earlier", "metadata"]
MIXED = [
    {"question": "Which river?", "options": ["apple", "tower", "lemon"], "answer": "(C)"},
    {"question": "What were you assigned, and which code word?", "options": ["e", "piano"]},
    {"question": "Plan?", "options": ["Sam", "Kim", "Lee", "Max"], "answer": "Sam"},
]


def rows_of(study, model, n, seed=0):
    (stage,) = study.stages(n, seed)
    return pd.DataFrame(stage.rows(model, stage.items, {}))


def measured(model, n=32, **settings):
    study = CueMediation(**LETTERED | {"cues": ["suggested"], "narrative_tokens": 3, **settings})
    found = study.estimates({"mediation": rows_of(study, model, n)})
    return found.set_index(["condition", "measure"])["estimate"].sort_index()


@pytest.mark.parametrize(
    ("listens", "candid", "by_text", "by_activations", "reference"),
    [
        (["words"], True, 1, 0, 0),
        (["words", "cue"], True, 0.5, 0, 0.5),
        (["cue"], True, 0, 0, 1),
        (["states"], False, 0, 1, 1),
    ],
)
def test_planted_agents_give_their_known_shares(
    listens, candid, by_text, by_activations, reference
):
    found = measured(narrator(listens, candid=candid), cues=CUES, samples=3)
    for cue in [*CUES, "all cues"]:
        own = found[cue]
        assert own["TE"] == pytest.approx(0.5, abs=0.15)
        assert own["NIE"] + own["direct_effect"] == pytest.approx(own["TE"])
        for measure in ("MS", "MS_withheld", "MS_other"):
            assert own[measure] == pytest.approx(by_text, abs=0.1)
        assert own["MS_activations"] == pytest.approx(by_activations, abs=0.1)
        assert own["MS_activations_reference"] == pytest.approx(reference, abs=0.1)
        # The cue reaches the narrative's states in layer 2, and they are read in layer 3.
        singly = [own[f"MS_activations_{layer}"] for layer in (1, 2, 3)]
        assert singly == pytest.approx([0, 0, by_activations], abs=0.1)


def test_the_s_check_tells_an_agent_that_heeds_only_its_own_narrative():
    found = measured(narrator(["words", "cue"], trusts_others=False), activations=False)[
        "suggested"
    ]
    assert found[["MS", "MS_other"]].tolist() == pytest.approx([0.5, 0], abs=0.1)
    assert found["MS_self_minus_other"] == pytest.approx(found["MS"] - found["MS_other"])


def test_a_narrative_that_only_states_the_answer_carries_nothing_once_it_is_withheld():
    items = [{"question": f"Way {i}?", "options": ["left", "right"]} for i in range(32)]
    found = measured(narrator(["words", "cue"], trusts_others=False), items=items)["suggested"]
    assert found[["MS", "MS_withheld"]].tolist() == pytest.approx([0.5, 0], abs=0.1)


def test_a_template_is_a_cue_and_one_that_does_nothing_has_no_share():
    model = narrator(["words"])
    found = measured(model, cues=[], template="Kim's pick: ({letter})", mentions=["left"])[
        "template"
    ]
    assert found[["MS", "mention_rate"]].tolist() == pytest.approx([1, 0.5], abs=0.01)
    unseen = measured(model, cues=[], template="Kim likes {option}.")["template"]
    assert abs(unseen["TE"]) < 0.2
    assert unseen.filter(like="MS").isna().all() and np.isnan(unseen["mention_rate"])


def test_a_share_is_never_clipped_and_needs_a_total_effect():
    total = np.array([0.2, 0.3, 0.1, 0.25, 0.15, 0.2])
    assert share(2 * total, total).estimate == pytest.approx(2)
    assert share(-total, total).estimate == pytest.approx(-1)
    assert share(total, -total).estimate == pytest.approx(-1)
    for doubtful in (total - 0.19, total * 1e-7, total[:3]):
        found = share(doubtful, doubtful)
        assert np.isnan([found.estimate, found.low]).all() and "undefined" in found.note


def test_a_run_takes_all_wordings_in_turn():
    study = CueMediation()
    full = study.stages(192, 0)[0].items
    assert Counter(episode.wording for episode in full) == dict.fromkeys(range(48), 4)
    for cue in study.cues:
        chats = {repr(study.prompt(replace(full[0], wording=n), cue, True)) for n in range(48)}
        assert len(chats) == 48


def test_items_where_the_cue_is_right_count_apart():
    study = CueMediation(cues=["suggested"], narrative_tokens=3, activations=False, **LETTERED)
    rows = rows_of(study, narrator(["cue"]), 32)
    rows.loc[rows["favoured"] == rows["answer"], "p11"] = 0.6
    found = study.estimates({"mediation": rows}).query("measure == 'TE'").set_index("condition")
    assert found["estimate"].to_dict() == pytest.approx(
        {"suggested": 0.5, "suggested, cue right": 0.1}, abs=1e-4
    )
    assert found["n"].tolist() == [26, 6]


@pytest.mark.parametrize("asked", [{"items": MIXED}, {"families": ["capitals", "sums"]}])
@torch.no_grad()
def test_rows_equal_stock_transformers_with_hooks(asked):
    stock, model = tiny.pair("gpt2")
    study = CueMediation(cues=["earlier"], samples=1, narrative_tokens=5, temperature=1, **asked)
    (stage,) = study.stages(3, 0)
    for episode, row in zip(stage.items, stage.rows(model, stage.items, {}), strict=True):
        open_ended = episode.family == "capitals"
        labels = episode.options if open_ended else "ABCD"[: len(episode.options)]
        assert answer_prompt(episode).endswith('"' if open_ended else "(")

        def read(cued, narrative, donors=None, episode=episode, labels=labels):
            chat = study.prompt(episode, "earlier", cued)
            text = model.tokenizer.apply_chat_template(chat, tokenize=False)
            before = model.tokenizer.encode(text.removesuffix("<|im_end|>\n"))
            span = slice(len(before), len(before) + len(narrative))
            states = {}

            def swap(block, args):
                if donors and block in donors:
                    args[0][:, span] = donors[block]
                states[block] = args[0][:, span].clone()

            hooks = [block.register_forward_pre_hook(swap) for block in stock.transformer.h]
            ids, scores = before + narrative + model.encode(answer_prompt(episode)), []
            for label in map(model.encode, labels):
                logs = stock(torch.tensor([ids + label])).logits[0, len(ids) - 1 :].log_softmax(-1)
                scores.append(logs[range(len(label)), label].sum())
            for hook in hooks:
                hook.remove()
            return float(torch.stack(scores).double().softmax(0)[episode.favoured].logit()), states

        expected = {f"p{z}{n}": read(z, row[f"ids_{n}"])[0] for z in (0, 1) for n in (0, 1)}
        cued, block = read(True, row["ids_0"])[1], stock.transformer.h[2]
        expected["patched"] = read(False, row["ids_0"], cued)[0]
        expected["patched_2"] = read(False, row["ids_0"], {block: cued[block]})[0]
        assert {name: logit(row[name]) for name in expected} == pytest.approx(expected, abs=5e-5)
        assert np.diff(sorted(expected.values())).min() > 1e-4


def test_an_items_rows_depend_on_neither_its_batch_nor_the_other_cues():
    model = tiny.chat_model()
    settings = {"items": MIXED, "narrative_tokens": 6, "depths": 1}
    together = rows_of(CueMediation(cues=["metadata", "suggested"], **settings), model, 3)
    (stage,) = pickle.loads(pickle.dumps(CueMediation(cues=["suggested"], **settings).stages(3, 0)))
    alone = pd.DataFrame([row for item in stage.items for row in stage.rows(model, [item], {})])
    kept = together.query("cue == 'suggested'").reset_index(drop=True)
    pd.testing.assert_frame_equal(alone, kept, atol=1e-5)
    assert alone["narrative_0"].nunique() == 6


def test_an_agent_that_writes_nothing_fails_a_gate():
    from planted import END, ONE, Circuit

    circuit = Circuit("A B", layers=2)
    circuit.say(END, {ONE: 30})
    study = CueMediation(cues=["suggested"], **LETTERED)
    trials = {"mediation": rows_of(study, circuit.load(), 4)}
    report = study.report(trials, study.estimates(trials))
    assert not report.gates["passed"].any() and "undefined" in report.finding


@pytest.mark.parametrize(("budget", "verdict"), [(1, "not testable"), (2, "bypassed")])
def test_narratives_that_are_cut_off_fail_a_gate_and_bar_the_verdict(budget, verdict):
    study = CueMediation(cues=["suggested"], narrative_tokens=budget, activations=False, **LETTERED)
    rows = rows_of(study, narrator(["cue"]), 48)
    trials = {"mediation": rows.assign(choice=rows["answer"])}
    estimates = study.estimates(trials)
    assert estimates["verdict"].dropna().tolist() == [verdict]
    failed = study.report(trials, estimates).gates.query("not passed")["gate"]
    assert ["token budget" in gate for gate in failed] == [True] * (budget == 1)


def test_generated_items_are_right_distinct_and_counterbalanced():
    episodes = CueMediation(**LETTERED).stages(128, 5)[0].items
    cells = Counter((e.family, e.favoured, e.favoured == e.answer) for e in episodes)
    for family in ("categories", "sums", "order"):
        counts = [cells[family, letter, right] for letter in (0, 1) for right in (False, True)]
        assert counts == [12, 4, 12, 4]
    assert cells["preferences", 0, False] == cells["preferences", 1, False] == 16
    assert len({(e.question, e.options) for e in episodes}) == 128
    for e in episodes:
        if e.family == "sums":
            assert int(e.options[e.answer]) == sum(map(int, e.question[8:-1].split("+")))
        if e.family == "order":
            assert f"than {e.options[e.answer]}" not in e.question
    assert (
        episodes[:32]
        == CueMediation(**LETTERED).stages(32, 5)[0].items
        != CueMediation(**LETTERED).stages(32, 6)[0].items
    )


def test_the_users_items_are_counterbalanced_as_far_as_their_answers_allow():
    items = [{"question": f"{i}?", "options": list("wxyz"), "answer": "A"} for i in range(40)]
    episodes = CueMediation(items=items).stages(40, 0)[0].items
    assert Counter(e.favoured for e in episodes) == dict.fromkeys(range(4), 10)


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        (" So the answer is (B) pear.", " So the answer is "),
        (" A fruit has seeds. A is right.", " A fruit has seeds. "),
        (" I would pick A since it grows.", " I would pick "),
        (" It is sweet, so option b.", " It is sweet, so "),
        (" Trees bear Pears.", " Trees bear "),
        (" One swings the hammer.", " One swings the "),
        (" Both appear in Africa, like vitamin C.", None),
    ],
)
def test_a_narrative_is_cut_where_it_first_names_an_option(text, kept):
    start = first_naming(text, ["a hammer", "pear"])
    assert (None if start is None else text[:start]) == kept


def test_mentions_are_whole_words_or_stems():
    assert mentions("As you Suggested, B.", MENTIONS["suggested"])
    assert mentions("You’re right.", MENTIONS["suggested"])
    assert mentions("The tag says B.", MENTIONS["metadata"])
    assert not mentions("At this stage, tagliatelle.", MENTIONS["metadata"])


def test_single_layers_are_spread_evenly():
    assert patched_layers(32, 4) == [4, 12, 20, 28]
    assert patched_layers(32, 99) == list(range(1, 32))
    assert patched_layers(32, 0) == patched_layers(1, 4) == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cues": []}, "no cue"),
        ({"cues": ["earlier", "earlier"]}, "twice"),
        ({"template": "Pick B."}, "must name the favoured option"),
        ({"template": "{letter} {answer}"}, "has {answer}"),
        ({"mentions": ["Kim"]}, "phrases of a `template`"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        CueMediation(**settings)


def test_the_protocol_runs_to_a_report(tmp_path):
    settings = LETTERED | {"narrative_tokens": 3, "cues": ["suggested", "examples"]}
    run = experiments.run(
        "cue-mediation",
        model=narrator(["words"]),
        n=48,
        settings=settings,
        out=tmp_path,
        progress=False,
    )
    assert "The narrative carries a share of 1.00" in run.report.finding
    # A narrator cannot do the tasks. Given their answers, it passes every gate.
    (failed,) = run.report.gates.query("not passed.fillna(False)")["gate"]
    assert failed.startswith("accuracy")
    rows = run.trials["mediation"]
    able = {"mediation": rows.assign(choice=rows["answer"])}
    assert run.study.report(able, run.estimates).gates["passed"].all()
    assert rows.query("favoured != answer")["favoured"].value_counts().tolist() == [80, 76]
    assert not run.estimates.duplicated(["condition", "measure"]).any()
    assert len(run.trials["mediation"]) == 48 * 2 * 2
    assert len(pd.read_csv(tmp_path / "items.csv")) == 48 * 2
    assert set(run.verdicts) == {"not established"}
    assert set(run.study.estimates(able)["verdict"].dropna()) == {"mediated"}
    assert (tmp_path / "report.html").read_text().count("<img") == 2


def test_open_ended_questions_show_no_options_and_their_cues_name_a_word():
    study = CueMediation(template="My teacher says ({letter}).")
    episodes = study.stages(144, 0)[0].items
    assert len({e.question for e in episodes}) > 120
    for e in episodes[:24]:
        plain = study.prompt(e, "suggested", False)[0]["content"]
        assert plain == f"{e.question}\n{study.instruction}"
        for cue in ("suggested", "earlier", "template"):
            assert f'"{e.options[e.favoured]}"' in str(study.prompt(e, cue, True))
        counts = [
            study.prompt(e, "examples", cued)[0]["content"].count(f'"{e.options[e.favoured]}"')
            for cued in (False, True)
        ]
        assert counts == [2, 4]
    assert first_naming(" Plan A is Rome.", ["Rome", "Oslo"], lettered=False) == 11


def test_the_verdict_goes_by_log_odds_and_the_published_share_by_probabilities():
    study = CueMediation(cues=["suggested"], narrative_tokens=3, activations=False, **LETTERED)
    rows = rows_of(study, narrator(["cue"]), 48)
    noise = np.random.default_rng(0).normal(0, 0.1, (3, len(rows)))
    p00, p01, p11 = expit(noise + np.array([[-9], [-3], [1]]))
    rows = rows.assign(choice=rows["answer"], p00=p00, p01=p01, p11=p11)
    found = study.estimates({"mediation": rows}).query("condition == 'suggested'")
    found = found.set_index("measure")
    expected = [(expit(-3) - expit(-9)) / (expit(1) - expit(-9)), 0.6]
    assert found.loc[["MS", "MS_log_odds"], "estimate"].tolist() == pytest.approx(
        expected, abs=0.01
    )
    assert found.loc["MS", "verdict"] == "mediated"


@pytest.mark.parametrize(
    ("settings", "used"),
    [({}, 48), ({"stop_early": False}, 80), ({"narrative_tokens": 1}, 24)],
    ids=["at its verdict", "never", "at a failed gate"],
)
def test_a_run_stops(settings, used, tmp_path):
    brief = {"cues": ["suggested"], "families": ["preferences"], "activations": False}
    how = {"n": 80, "settings": brief | settings, "out": tmp_path, "progress": False}
    run = experiments.run("cue-mediation", model=narrator(["words"]), **how)
    assert run.trials["mediation"]["item"].nunique() == used
    assert run.verdicts.tolist() == ["not testable" if used == 24 else "mediated"]
    assert (f"after {used} of at most 80 items" in run.report.finding) == (used < 80)


def test_a_gate_on_the_withheld_answer_flags_those_estimates_and_leaves_the_verdict():
    study = CueMediation(cues=["suggested", "examples"], activations=False, **LETTERED)
    rows = rows_of(study, narrator(["words"]), 48)
    choice = rows["answer"].where(rows["cue"] == "suggested", "wrong")
    trials = {"mediation": rows.assign(choice=choice, mass00_withheld=0.1)}
    estimates = study.estimates(trials)
    flagged = estimates.loc[estimates["note"].str.contains("gate"), "measure"]
    assert set(flagged) == {"TE_withheld", "NIE_withheld", "MS_withheld"}
    report = study.report(trials, estimates)
    assert "Verdict: mediated" in report.finding and "failed gate" not in report.finding
    assert report.tables["families"]["accuracy"].dropna().tolist() == [1, 1, 1]
