"""Logits and log-probabilities for each token, and the sampler, against stock transformers."""

import pytest
import tiny
import torch
import transformers
from oracle import Copy, Link, close, differ

import bridgelens as bl
from bridgelens.engine.calls import readout

SITE = "blocks.1.hook_resid_pre"
OWN, ROWS = [5, 6, 7], [list(range(10, 20)), list(range(30, 37))]


def fed(model, rows, *edges):
    ctx = bl.Context(model, bl.Graph(*edges))
    ctx.feed({"A": rows})
    return ctx


def stock_logprobs(logits, ids):
    return logits[:-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]


@pytest.mark.parametrize("edges", [[], [bl.Hook("A", SITE, lambda x, hook: x)]])
def test_every_token_has_its_logits_and_its_log_probability(edges):
    stock, model = tiny.pair("gemma2")
    ctx = fed(model, OWN, *edges)
    logits, logs = ctx.logits("A", ROWS), ctx.logprobs("A", ROWS)
    for row, ids in enumerate(ROWS):
        whole = Copy(stock, OWN + ids).all_logits
        close(logits[row, : len(ids)], whole[3:])
        close(logs[row, : len(ids)], stock_logprobs(whole, OWN + ids)[2:])
    assert not logits[1, 7:].any() and logs[1, 7:].isnan().all()
    assert ctx.tokens("A") == [OWN]


def test_a_new_agent_has_no_log_probability_for_its_first_token_and_a_slip_is_refused(llama):
    stock, model = llama
    logs = bl.Context(model).logprobs("A", ROWS[0])[0]
    assert logs[0].isnan() and bl.Context(model).logprobs("A", [5]).isnan().all()
    close(logs[1:], stock_logprobs(Copy(stock, ROWS[0]).all_logits, ROWS[0]))
    with pytest.raises(bl.BridgelensError, match="no agent 'a'"):
        fed(model, OWN).logprobs("a", ROWS)


def test_log_probabilities_under_a_link_come_a_few_tokens_at_a_time(llama, monkeypatch):
    (stock, model), sizes = llama, []
    ctx = bl.Context(model, bl.Graph(bl.Splice("B", "A", weight=2)))
    ctx.feed({"B": OWN})
    monkeypatch.setattr(readout, "_LOGITS", 3 * tiny.VOCAB)
    run = model._backend.run
    monkeypatch.setattr(
        model._backend,
        "run",
        lambda callbacks: sizes.append(len(callbacks.reads)) or run(callbacks),
    )
    theirs = Copy(stock).read(ROWS[0], [Link(Copy(stock, OWN), 2)]).all_logits
    close(ctx.logprobs("A", ROWS[0])[0, 1:], stock_logprobs(theirs, ROWS[0]))
    assert sizes == [3, 3, 3, 1]


def stock_tokens(stock, ids, **options):
    whole = stock.generate(torch.tensor([ids]), max_new_tokens=12, eos_token_id=None, **options)
    return whole[0, len(ids) :].tolist()


def test_a_penalty_and_a_processor_give_the_tokens_of_stock_generate(llama):
    stock, model = llama
    plain = fed(model, ROWS).generate("A", max_tokens=12, stop=[2])["A"].tokens
    processors = transformers.LogitsProcessorList(
        [transformers.SuppressTokensLogitsProcessor([plain[0][1], plain[1][0]])]
    )
    for options in ({"repetition_penalty": 0.5}, {"logits_processor": processors}):
        found = fed(model, ROWS).generate("A", max_tokens=12, stop=[2], **options)["A"]
        assert found.tokens == [stock_tokens(stock, ids, **options) for ids in ROWS] != plain
        for ids, new, logs in zip(ROWS, found.tokens, found.logprobs, strict=True):
            expected = stock_logprobs(Copy(stock, ids + new).all_logits, ids + new)
            close(torch.tensor(logs), expected[-12:])


@pytest.mark.parametrize("cut", [{"top_k": 3}, {"top_p": 0.3}, {"min_p": 0.05}])
def test_samples_follow_the_distribution_of_stock_generate(llama, cut):
    stock, model = llama
    options = {"temperature": 0.4, "top_k": 0} | cut
    step = stock.generate(
        torch.tensor([OWN]),
        max_new_tokens=1,
        do_sample=True,
        output_scores=True,
        return_dict_in_generate=True,
        **options,
    )
    expected = step.scores[0][0].softmax(-1)
    drawn = fed(model, OWN).generate("A", max_tokens=1, stop=False, seed=range(1000), **options)
    shares = torch.tensor(drawn["A"].tokens)[:, 0].bincount(minlength=tiny.VOCAB) / 1000
    assert not shares[expected == 0].any() and 1 < (expected > 0).sum() < 50
    close(shares, expected, atol=0.05)


def test_a_row_ends_with_the_token_that_completes_a_stop_string(llama):
    stock, model = llama
    text = " tower queen apple river"
    ids = model.encode(text)

    def script(held, logits):
        return 1e4 * torch.eye(tiny.VOCAB)[[ids[held.shape[1] % len(ids)]]]

    for stop, count in (("en app", 2), ("tower qu", 1), ("tower", 4)):
        ctx = fed(model, ids[:1])
        found = ctx.generate("A", max_tokens=12, stop_strings=stop, logits_processor=script)["A"]
        options = {"stop_strings": stop, "tokenizer": model.tokenizer, "logits_processor": [script]}
        assert found.tokens == [stock_tokens(stock, ids[:1], **options)]
        assert len(found.tokens[0]) == count
        close(ctx.logits("A")[0], Copy(stock, ids[:1] + found.tokens[0]).logits)


def test_a_processors_ids_keep_growing_once_the_longest_row_has_ended(llama):
    def script(held, logits):
        return 1e4 * torch.eye(tiny.VOCAB)[[2, 100 + held.shape[1]]]

    found = fed(llama[1], ROWS).generate("A", max_tokens=3, logits_processor=script)
    assert found["A"].tokens == [[], [110, 111, 112]]


def test_a_stop_token_is_added_to_the_models_own(llama):
    model = llama[1]

    def script(held, logits):
        return 1e4 * torch.eye(tiny.VOCAB)[[2, 9]]

    for stop, counts in ((True, [0, 2]), ([9], [2, 0]), ([*model.stop_ids, 9], [0, 0])):
        found = fed(model, ROWS).generate("A", max_tokens=2, stop=stop, logits_processor=script)
        assert list(map(len, found["A"].tokens)) == list(map(len, found["A"].logprobs)) == counts


def test_a_sampling_loop_keeps_steering_at_generated_or_is_told(llama):
    steer = bl.Steer("A", SITE, torch.linspace(-3, 3, 32), positions="generated")
    generating, labelled, unlabelled = (fed(llama[1], OWN, steer) for _ in range(3))
    (tokens,) = generating.generate("A", max_tokens=1, stop=False)["A"].tokens
    labelled.feed({"A": tokens}, label="generated")
    close(labelled.logits("A"), generating.logits("A"))
    prompted = unlabelled.fork()
    unlabelled.feed({"A": tokens})
    for next_step in (lambda: unlabelled.logits("A"), lambda: unlabelled.feed({"A": [5]})):
        with pytest.raises(bl.BridgelensError, match="label='generated'"):
            next_step()
    prompted.feed({"A": tokens}, label="prompt")
    differ(prompted.logits("A"), generating.logits("A"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_p": 1.5}, "between 0 and 1"),
        ({"top_k": 0.5}, "whole number"),
        ({"stop_strings": [""]}, "none empty"),
        ({"logits_processor": lambda ids, logits: None}, "must return a tensor"),
        ({"logits_processor": lambda ids, logits: logits - torch.inf}, "rule out every token"),
    ],
)
def test_bad_sampler_settings_are_refused(llama, options, message):
    with pytest.raises(bl.BridgelensError, match=message):
        fed(llama[1], OWN).generate("A", max_tokens=1, temperature=1, **options)


@pytest.mark.parametrize("place", ["before", "after"])
def test_penalties_processors_and_stop_strings_see_a_placed_memory(llama, place):
    model, first, second, third = llama[1], list(range(100, 400)), [5, 6], [7]
    whole = first + second + third if place == "before" else second + first + third

    def said(ctx):
        seen = []
        watch = lambda ids, logits: seen.append(ids.tolist()) or logits  # noqa: E731
        how = {"max_tokens": 12, "stop": False, "repetition_penalty": 5.0}
        return ctx.generate("A", logits_processor=watch, **how)["A"].tokens, seen

    def linked(weight):
        ctx = bl.Context(model)
        ctx.feed({"B": first} | ({"A": second} if place == "after" else {}))
        ctx = ctx.fork(bl.Graph(bl.Splice("B", "A", place=place, weight=weight)))
        ctx.feed({"A": third if place == "after" else second + third})
        return ctx

    assert said(linked(1))[1][0] == [whole] and said(linked(0))[1][0] == [second + third]
    if place == "before":
        assert said(linked(1)) == said(fed(model, whole))


@pytest.mark.parametrize("options", [{}, {"temperature": 1}, {"temperature": 1, "top_p": 0.5}])
def test_a_processor_can_force_a_token_with_infinity(llama, options):
    def force(ids, logits):
        return logits.index_fill(1, torch.tensor([9]), torch.inf)

    said = fed(llama[1], OWN).generate("A", max_tokens=2, logits_processor=force, **options)
    assert said["A"].tokens == [[9, 9]]


def test_a_sampling_filter_without_a_temperature_is_refused_unless_it_is_off(llama):
    ctx = fed(llama[1], OWN)
    with pytest.raises(bl.BridgelensError, match="Give a temperature"):
        ctx.generate("A", max_tokens=2, top_p=0.9)
    off = ctx.fork().generate("A", max_tokens=2, top_p=1, top_k=0, min_p=0)
    assert off == ctx.generate("A", max_tokens=2)
