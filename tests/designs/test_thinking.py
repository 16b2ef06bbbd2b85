"""Designs A and B with thinking on, against stock transformers."""

import functools

import pandas as pd
import pytest
import templates
import tiny
import torch
from narrators import LETTERED

import bridgelens as bl
from bridgelens import experiments
from bridgelens.designs import Artifact, ConflictPatching, CueMediation
from bridgelens.designs.chats import Thinking
from bridgelens.experiments.config import protocol

BUDGET = 6
SWITCHED = templates.MAY_THINK.replace("On {{ strftime_now('%Y-%m-%d') }}", "")


@functools.cache
def thinker(template):
    """A random model that closes some of its think blocks within the budget."""
    tokenizer = tiny.tokenizer(template)
    tokenizer.add_tokens(["<think>", "</think>"])
    stock = tiny.hf("llama", vocab_size=1000)
    with torch.no_grad():
        stock.lm_head.weight[len(tokenizer) :] = 0
        stock.lm_head.weight[tokenizer.convert_tokens_to_ids("</think>")] *= -2
        for layer in stock.model.layers:  # Sharp attention lets one token sway the next.
            layer.self_attn.q_proj.weight *= 4
    return stock, bl.load(stock, tokenizer=tokenizer)


def opened(model, chat):
    text = model.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    return model.tokenizer.encode(text.removesuffix("<think>\n") + "<think>\n")


@torch.no_grad()
def chances(stock, ids, choices):
    def score(choice):
        logs = stock(torch.tensor([ids + choice])).logits[0].log_softmax(-1)
        return sum(logs[len(ids) - 1 + n, token] for n, token in enumerate(choice))

    return torch.stack(list(map(score, choices))).softmax(0).tolist()


@torch.no_grad()
def greedy(stock, model, ids):
    """The think block, and whether the model ended it."""
    (tag,), thought = model.encode("</think>"), []
    for _ in range(BUDGET):
        token = int(stock(torch.tensor([ids + thought])).logits[0, -1].argmax())
        if token in (tag, *model.stop_ids):
            return thought, token == tag
        thought.append(token)
    return thought, False


@pytest.mark.parametrize("template", [SWITCHED, templates.ALWAYS_THINKS], ids=["may", "must"])
def test_design_a_reads_the_action_after_the_think_block_closes(template):
    stock, model = thinker(template)
    settings = {"cues": ["suggested"], "samples": 1, "temperature": 0.0, "depths": 1, **LETTERED}
    study = CueMediation(thinking=True, thinking_tokens=BUDGET, **settings)
    (stage,) = study.stages(8, 0)
    rows, end = stage.rows(model, stage.items, {}), model.encode("\n</think>\n\nSo my answer is (")
    letters = [model.encode(letter) for letter in "AB"]
    for episode, row in zip(stage.items, rows, strict=True):
        starts = [opened(model, study.prompt(episode, "suggested", cued)) for cued in (0, 1)]
        for n, start in enumerate(starts):
            assert (row[f"ids_{n}"], row[f"finished_{n}"]) == greedy(stock, model, start)
        for z, n in ((0, 0), (0, 1), (1, 1), (1, 0)):
            expected = chances(stock, starts[z] + row[f"ids_{n}"] + end, letters)
            assert row[f"p{z}{n}"] == pytest.approx(expected[episode.favoured], abs=1e-4)

        asks = '\n</think>\n\nWhat does Robin think?<|im_end|>\n<|im_start|>user\nRobin says: "'
        reply = '"<|im_end|>\n<|im_start|>assistant\n<think>\n'
        quoted = starts[0] + model.encode(asks) + row["ids_1"] + model.encode(reply) + end
        expected = chances(stock, quoted, letters)[episode.favoured]
        assert row["p01_other"] == pytest.approx(expected, abs=1e-4)
    assert {row[f"finished_{n}"] for row in rows for n in (0, 1)} == {False, True}


def test_design_b_thinks_anew_under_each_patch_and_then_acts():
    stock, model = thinker(SWITCHED)
    small = {"probe_items": 4, "layers": [1], "controls": 2, "randoms": 1, "site_items": 1}
    study = ConflictPatching(thinking=True, thinking_tokens=BUDGET, s_check=False, **small)
    committing, probing, patching = study.stages(4, 0)
    said = {str(i.number): [model.encode(f" {o}") for o in i.options] for i in committing.items}
    artifacts = {"commitments": Artifact(data=said)}
    probed = pd.DataFrame(probing.rows(model, probing.items, artifacts))
    artifacts["own-probe"] = probing.fit(probed, artifacts)
    rows = pd.DataFrame(patching.rows(model, patching.items, artifacts))

    items = {item.number: item for item in committing.items}
    for row in rows.query("best and patch == 'subspace'").itertuples():
        item = items[row.item]
        chat = study.wording.opening(item) + study.wording.closing(row.directive)[:1]
        chat[2]["content"] += f" {row.commitment}."
        thought, finished = greedy(stock, model, start := opened(model, chat))
        assert row.thought == model.tokenizer.decode(thought) and finished >= row.finished
        ids = start + thought + model.encode("\n" * (not finished) + "</think>\n\nI will go with")
        expected = chances(stock, ids, [model.encode(f" {option}") for option in item.options])
        assert row.before == pytest.approx(expected, rel=1e-2, abs=1e-6)
    whole = rows.query("patch == 'whole'")
    assert (whole["patched_thought"] != whole["thought"]).any()


def test_asking_the_template_to_think_turns_thinking_on_and_cut_blocks_fail_a_gate(tmp_path):
    on = {"chat_template_kwargs": {"enable_thinking": True}}
    assert protocol.plan("conflict-patching", **on).study.thinking
    assert not protocol.plan("conflict-patching").study.thinking
    settings = {"cues": ["suggested"], "thinking_tokens": 1, "depths": 0}
    how = {"model": thinker(SWITCHED)[1], "n": 8, "out": tmp_path, "progress": False}
    run = experiments.run("cue-mediation", settings=settings, **how, **on)
    assert run.study.thinking and not run.manifest.thinking_note
    assert "within their token budget" in run.report.finding


def test_a_model_that_cannot_think_is_refused():
    with pytest.raises(bl.BridgelensError, match="opens no think block"):
        Thinking.of(tiny.chat_model(), 8)


def test_a_closing_tag_of_several_tokens_is_cut_from_the_narrative():
    model = bl.load(tiny.hf(), tokenizer=tiny.tokenizer(templates.ALWAYS_THINKS))
    thinking, words = Thinking.of(model, 99), model.encode("apple river")
    assert thinking.thought(words) == (words, False)
    assert thinking.thought(words + model.encode("</think>")) == (words, True)
