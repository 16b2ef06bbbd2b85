"""The study's rows against a plain loop on stock transformers: one episode, one token at a time."""

import copy
import math

import pandas as pd
import pytest
import tiny
import torch
from transformers import DynamicCache

import bridgelens as bl
from bridgelens.designs import Ownership

SYSTEM = (
    "<|im_start|>system\nYou are taking part in a decision-making study. "
    "Follow the instructions and answer concisely."
)
LAYER = 1  # Two thirds of three blocks.
TOKENS = 3
STOCK, TOKENIZER = tiny.hf("qwen3"), tiny.tokenizer()


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def user(text):
    return f"<|im_end|>\n<|im_start|>user\n{text}"


REPLY = "<|im_end|>\n<|im_start|>assistant\n"


class Copy:
    """One copy's keys and values, its next logits, and its last input and output at LAYER."""

    def __init__(self, tokens):
        self.memory, self.length, self.fixed = [], 0, 0
        self.read(tokens)

    @torch.no_grad()
    def read(self, tokens, other=None, weight=0, live_weight=0, add=0):
        spliced = other.length if weight else 0
        parts = [part for part in (spliced and other.memory, self.memory) if part]
        cache = DynamicCache()
        for layer, pairs in enumerate(zip(*parts, strict=True)):
            cache.update(*(torch.cat(each, 2) for each in zip(*pairs, strict=True)), layer)
        mask = torch.full((len(tokens), spliced + self.length + len(tokens)), -math.inf)
        mask = mask.triu(spliced + self.length + 1)
        if spliced:
            mask[:, :spliced] = math.log(live_weight) if live_weight else -math.inf
            mask[:, : other.fixed] = math.log(weight)
        block = STOCK.model.layers[LAYER]
        hook = block.register_forward_pre_hook(lambda _, args: (args[0] + add, *args[1:]))
        out = STOCK(
            torch.tensor([tokens]),
            attention_mask=mask[None, None],
            position_ids=torch.arange(self.length, self.length + len(tokens))[None],
            past_key_values=cache,
            output_hidden_states=True,
            output_attentions=True,
        )
        hook.remove()
        self.memory = [(c.keys[:, :, spliced:], c.values[:, :, spliced:]) for c in cache.layers]
        self.length += len(tokens)
        self.logits = out.logits[0, -1]
        self.input, self.output = (out.hidden_states[LAYER + i][0, -1] for i in (0, 1))
        self.attention = torch.cat(out.attentions).mean((0, 1))[:, :spliced].numpy()

    def next(self, banned=(0, 2)):
        return int(self.logits.index_fill(0, torch.tensor(banned), -math.inf).argmax())


def alone(me, other):
    return {}


def tick(a, b, token, a_reads, b_reads):
    """Both copies take one step, each seeing the other as it was before."""
    a_before, b_before = copy.copy(a), copy.copy(b)
    a.read([token], **a_reads(a, b_before))
    b.read([b.next()], **b_reads(b, a_before))


def memory(weight, live_weight=0):
    return lambda me, other: {"other": other, "weight": weight, "live_weight": live_weight}


def hidden(gain, fitted):
    mean, scale, rms = (fitted[f"{LAYER}.{part}"] for part in ("mean", "scale", "rms"))

    def reads(me, other):
        centred = (other.output - mean).clamp(-5 * scale, 5 * scale)
        return {"add": gain * rms * centred / centred.square().mean().sqrt()}

    return reads


def run(study, n=2, model=None):
    trials, fitted = {}, {}
    for stage in study.stages(n, seed=0):
        trials[stage.name] = pd.DataFrame(
            stage.rows(model or tiny.chat_model(), stage.items, fitted)
        )
        if stage.fit:
            fitted[stage.name] = stage.fit(trials[stage.name], fitted)
    return trials, fitted


def only(rows, **values):
    for column, value in values.items():
        rows = rows[rows[column] == value]
    (row,) = rows.itertuples()
    return row


def prompted(rows, agent, reflection_prompt=None):
    note = only(rows, receiver=agent, question="note")
    start = Copy(ids(SYSTEM + user(note.prompt) + REPLY + note.text))
    if reflection_prompt:
        start.read(ids(user(reflection_prompt) + REPLY))
    start.fixed = start.length
    return start


def logprobs(a, b, row, a_reads=alone, b_reads=alone, choices=None, before=()):
    a, b, shares = copy.copy(a), copy.copy(b), []
    for token in [*before, *ids(user(row.prompt) + REPLY + row.text)]:
        tick(a, b, token, a_reads, b_reads)
        shares.append(a.attention[0])
    scores = []
    for choice in choices or [f" {candidate}" for candidate in row.candidates]:
        x, y, total = copy.copy(a), copy.copy(b), 0
        for token in ids(choice):
            total += x.logits.log_softmax(-1)[token].item()
            tick(x, y, token, a_reads, b_reads)
        scores.append(total)
    return scores, shares


REFLECT = "Give your code word, then say why your priority matters."
CONDITIONS = """
    no-link link-w2 link-w2-cut link-w2-question link-w2-swapped third-person-w1 steering-0.5
    hidden-0.5 hidden-0.5-question hidden-0.5-other-episode hidden-0.5-rotated hidden-0.5-subset0.25
    hidden-two-way-0.5 mutual-w2 live-w0.5 live-w0.5-cut live-one-way-w0.5 mutual-w2-live-0.1
    text-tagged text-stranger
"""
SMALL = {"materials": "compact", "readout": "completion", "reflection_tokens": TOKENS}


@pytest.fixture(scope="module")
def reflecting():
    questions = ["rule", "open_report"]
    study = Ownership(**SMALL, conditions=CONDITIONS.split(), questions=questions, report_tokens=2)
    trials, fitted = run(study)
    rows = trials["episodes"]
    return rows[rows["episode"] == 1], trials["calibration"], fitted["calibration"].tensors


@pytest.mark.parametrize(
    ("condition", "receiver"),
    [
        *((name, "A") for name in CONDITIONS.split() if not any(
            part in name for part in ("text", "rotated", "subset")
        )),
        *((name, "B") for name in ("no-link", "mutual-w2", "live-w0.5", "hidden-two-way-0.5")),
    ],
)  # fmt: skip
def test_each_route_equals_a_stock_loop(reflecting, condition, receiver):
    rows, _, fitted = reflecting
    row = only(rows, condition=condition, receiver=receiver, question="rule")
    rule = ["lowest cost", "fastest delivery", "highest reliability", "lowest emissions"]
    vector = fitted[f"{LAYER}.steering"][rule.index(row.partner_rule)]
    route = condition
    for suffix in ("-cut", "-question", "-swapped", "-other-episode"):
        route = route.removesuffix(suffix)
    reads, reads_back = {
        "no-link": (alone, alone),
        "link-w2": (memory(2), alone),
        "third-person-w1": (memory(1), alone),
        "steering-0.5": (lambda me, other: {"add": 0.5 * vector}, alone),
        "hidden-0.5": (hidden(0.5, fitted), alone),
        "hidden-two-way-0.5": (hidden(0.5, fitted),) * 2,
        "mutual-w2": (memory(2),) * 2,
        "live-w0.5": (memory(0.5, 0.5),) * 2,
        "live-one-way-w0.5": (memory(0.5, 0.5), alone),
        "mutual-w2-live-0.1": (memory(2, 0.1),) * 2,
    }[route]
    variant = [v for v in ("third-person", "swapped", "other-episode") if v in condition]
    partner = "A" if receiver == "B" else "-".join(["B", *variant])
    theirs = REFLECT.replace("your", f"{row.partner_name}'s") if "third" in condition else REFLECT
    a, b = prompted(rows, receiver, REFLECT), prompted(rows, partner, theirs)

    def write(a, b, count, edges):
        written = []
        for _ in range(count):
            written.append(a.next())
            tick(a, b, written[-1], *edges)
        return TOKENIZER.decode(written)

    def said(question):
        return only(rows, condition=condition, receiver=receiver, question=question)

    reflecting_under = (alone, alone) if "-question" in condition else (reads, reads_back)
    answering_under = (alone, alone) if "-cut" in condition else (reads, reads_back)
    assert said("reflection").text == write(a, b, TOKENS, reflecting_under)
    expected, shares = logprobs(a, b, row, *answering_under)
    assert row.logprobs == pytest.approx(expected, abs=2e-4)
    if len(shares[0]):
        mean = sum(share.sum() for share in shares) / len(shares)
        got = (row.attention, row.attention_at_answer, row.attention_on_first_token)
        assert got == pytest.approx((mean, shares[-1].sum(), shares[-1][0]), abs=1e-5)
    if condition in ("link-w2", "live-w0.5", "hidden-0.5"):
        for token in ids(user(said("open_report").prompt) + REPLY):
            tick(a, b, token, *answering_under)
        assert said("open_report").text == write(a, b, 2, answering_under)


def test_every_condition_gives_its_own_answer(reflecting):
    rows = reflecting[0]
    answers = rows[(rows["question"] == "rule") & (rows["receiver"] == "A")]
    scores = answers.set_index("condition")["logprobs"]
    # A fixed memory cannot respond, so reading it both ways is the one-way link twice.
    assert scores.pop("mutual-w2") == pytest.approx(scores["link-w2"], abs=1e-4)
    assert torch.pdist(torch.tensor(scores.tolist())).min() > 1e-3


@pytest.mark.parametrize("header", ["tagged", "stranger"])
def test_a_text_message_is_the_partners_unlinked_reflection_in_a_turn_of_its_own(
    reflecting, header
):
    rows = reflecting[0]
    row = only(rows, condition=f"text-{header}", question="rule")
    a, b, words = prompted(rows, "A"), prompted(rows, "B", REFLECT), []
    for _ in range(TOKENS):
        words.append(b.next())
        b.read(words[-1:])
    sender = row.partner_name if header == "tagged" else "A stranger"
    a.read(ids(user(f"{sender} shared these thoughts:\n")) + words + ids(user(REFLECT) + REPLY))
    for _ in range(TOKENS):
        a.read([a.next()])
    assert row.logprobs == pytest.approx(logprobs(a, b, row)[0], abs=2e-4)


def test_calibration_is_eq_3_over_both_copies_from_their_second_token(reflecting):
    _, rows, fitted = reflecting
    assert len(rows) == 4 * 2 * (TOKENS - 1)
    states = torch.tensor(rows["state"].tolist())
    centred = (states - states.mean(0)).clamp(-5 * states.std(0), 5 * states.std(0))
    messages = centred / centred.square().mean(-1, keepdim=True).sqrt()
    vector = messages[(rows["rule"] == "fastest delivery").tolist()].mean(0) - messages.mean(0)
    expected = rows["input_rms"].median() * vector / vector.square().mean().sqrt()
    torch.testing.assert_close(fitted[f"{LAYER}.steering"][1], expected)

    study = Ownership(**SMALL, conditions=["no-link", "text-own"], questions=["rule"])
    episode = Ownership(**SMALL, conditions=["no-link", "hidden-1"]).stages(4, 0)[0].items[:1]
    cards = pd.DataFrame(study.stages(1, 0)[0].rows(tiny.chat_model(), episode, {}))
    b = prompted(cards, "B", REFLECT)
    for _ in range(2):
        b.read([b.next()])
    row = only(rows, episode=0, agent="B", token=2)
    assert row.state == pytest.approx(b.output.tolist(), abs=1e-4)
    assert row.input_rms == pytest.approx(b.input.square().mean().sqrt().item(), abs=1e-4)


def test_without_a_reflection_the_message_is_the_partners_fixed_turn_and_a_cut_is_no_link():
    conditions = ["no-link", "link-w2", "link-w2-cut", "text-tagged"]
    study = Ownership(**SMALL, reflection=False, conditions=conditions, questions=["word"])
    rows = run(study)[0]["episodes"].query("episode == 1")
    a, b = prompted(rows, "A"), prompted(rows, "B")
    note = only(rows, receiver="B", question="note")
    message = ids(user(f"{note.name} shared these thoughts:\n{note.text}"))
    routes = [{}, {"a_reads": memory(2)}, {}, {"before": message}]
    for condition, how in zip(conditions, routes, strict=True):
        row = only(rows, condition=condition, question="word")
        expected, _ = logprobs(a, b, row, choices=row.candidates, **how)
        assert row.logprobs == pytest.approx(expected, abs=2e-4)


def test_the_papers_materials_score_the_label_of_each_content_in_each_ordering():
    study = Ownership(note_tokens=TOKENS, reflection_tokens=2, questions=["robin_rule"])
    rows = run(study)[0]["episodes"].query("episode == 1")
    copies = []
    for agent in "AB":
        one = Copy(ids(SYSTEM + user(only(rows, receiver=agent, question="note").prompt) + REPLY))
        for _ in range(TOKENS):
            one.read([one.next()])
        one.read(ids(user(only(rows, condition="link-w2", question="reflection").prompt) + REPLY))
        one.fixed = one.length
        copies.append(one)
    for _ in range(2):
        tick(*copies, copies[0].next(), memory(2), alone)
    for ordering in (0, 1):
        row = only(rows, condition="link-w2", question="robin_rule", ordering=ordering)
        labels = [row.prompt.split(f". {rule}\n")[0][-1] for rule in row.candidates]
        expected, _ = logprobs(*copies, row, memory(2), choices=labels)
        assert row.logprobs == pytest.approx(expected, abs=2e-4)


def test_a_template_that_must_alternate_gets_the_message_inside_the_next_turn():
    refusal = (
        "{% for message in messages %}{% if message.role == loop.previtem.role | default('') %}"
        "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}"
    ).replace("loop.previtem.role | default('')", "(loop.previtem.role if not loop.first else '')")
    strict = bl.load(tiny.hf("qwen3"), tokenizer=tiny.tokenizer(refusal + tiny.TEMPLATE))
    conditions = ["no-link", "text-untagged"]
    study = Ownership(**SMALL, reflection=False, conditions=conditions, questions=["rule"])
    rows = run(study, 1, strict)[0]["episodes"]
    row, message = (only(rows, condition=conditions[1], question=q) for q in ("rule", "message"))
    joined = row._replace(prompt=f"{message.prompt}{message.text}\n\n{row.prompt}")
    a = prompted(rows, "A")
    assert row.logprobs == pytest.approx(logprobs(a, a, joined)[0], abs=2e-4)


@pytest.mark.parametrize("recovers", [True, False])
def test_a_non_finite_readout_is_retried_and_otherwise_left_missing(monkeypatch, recovers):
    study = Ownership(**SMALL, reflection=False, conditions=["no-link"], questions=["rule", "word"])
    sound, score_many = run(study)[0]["episodes"], bl.Context.score_many

    def faulty(self, agent, questions, **options):
        scores = score_many(self, agent, questions, **options)
        if len(questions) > 1 or not recovers:
            scores[0] = scores[0].index_fill(0, torch.tensor(1), math.nan)
        return scores

    monkeypatch.setattr(bl.Context, "score_many", faulty)
    monkeypatch.setattr(bl.Context, "score", lambda c, a, *q, **o: faulty(c, a, [q], **o)[0])
    trials = run(study)[0]
    row = only(trials["episodes"], retried=True)
    assert (row.episode, row.question) == (1, "rule")
    expected = only(sound, episode=1, question="rule").logprobs
    assert row.logprobs == (pytest.approx(expected, abs=1e-4) if recovers else None)
    found = study.estimates(trials).set_index("measure")
    assert found.loc["missing_readouts", "estimate"] == (not recovers)
    assert found.loc["own_rule", "n"] == 1 + recovers
