"""The addressed link, against a stock model under a mask that is written out by hand."""

import math

import every_model
import pytest
import tiny
import torch
from torch.nn.functional import normalize

import bridgelens as bl

CARDS = {
    "A": "My word is tower. The river is long.",
    "B": "The river is long. My word is queen. Zebra 77!",
    "C": "I like the apple.",
}
NAMES = {"B": "Paul", "C": "Omar"}


def started(model, graph=None, cards=CARDS):
    ctx = bl.Context(model)
    ctx.feed(cards)
    return ctx.fork(graph or bl.addressed("A", NAMES))


def test_it_equals_a_stock_model_with_the_rule_as_a_mask():
    stock, model = tiny.hf("llama"), tiny.chat_model("llama")
    parts = [(" So", None), (" Paul", "B"), (" has", "B"), (" my", "A"), (" word", "A")]
    ids = {agent: model.tokenize(text) for agent, text in CARDS.items()}
    question = [token for text, _ in parts for token in model.encode(text)]
    # A word counts from its last token on.
    whom, before = [], None
    for text, mentioned in parts:
        whom += [before] * (len(model.encode(text)) - 1) + [before := mentioned]

    def keys(agent):
        found = []
        for layer, x in zip(
            stock.model.layers,
            stock(torch.tensor([ids[agent]]), output_hidden_states=True).hidden_states,
            strict=False,
        ):
            found.append(layer.self_attn.k_proj(layer.input_layernorm(x))[0])
        return torch.stack(found[len(found) // 4 :])

    def weights(agent, own_sentence):
        both = torch.cat([keys(agent), keys("A")], dim=1)
        theirs, own = normalize(both - both.mean(1, keepdim=True), dim=-1).split(
            [len(ids[agent]), len(ids["A"])], 1
        )
        is_new = (theirs @ own.mT).mean(0).amax(1) < 0.6
        assert is_new.any()
        is_own = torch.isin(
            torch.arange(len(is_new)), torch.tensor(model.find(ids[agent], own_sentence))
        )
        return {
            None: torch.where(is_new & ~is_own, 2.0, 0.1),
            agent: torch.where(is_new | is_own, 4.0, 0.1),
        }

    with torch.no_grad():
        read = {"B": weights("B", " My word is queen."), "C": weights("C", CARDS["C"])}
        blocks = [ids["B"], ids["C"], ids["A"] + question]
        seen = torch.block_diag(*(torch.ones(len(x), len(x)).tril() for x in blocks))
        b, c, a = len(ids["B"]), len(ids["C"]), len(ids["A"])
        for row, mentioned in enumerate(whom, start=b + c + a):
            seen[row, :b], seen[row, b : b + c] = (read[x].get(mentioned, 0.0) for x in "BC")
            if mentioned == "B":
                seen[row, b + c + 1 : b + c + a] = 0.1
        expected = stock(
            torch.tensor([[token for block in blocks for token in block]]),
            attention_mask=seen.log()[None, None],
            position_ids=torch.cat([torch.arange(len(block)) for block in blocks])[None],
        ).logits[0, -len(question) :]
    torch.testing.assert_close(
        started(model).logits("A", question)[0], expected, atol=1e-4, rtol=1e-4
    )


def last_reads(model, *inputs, **options):
    """The partners that the last token reads, from its share of attention on each one's link."""
    found = ""
    for partner in NAMES:
        links = bl.addressed("A", NAMES, **options)
        ctx = bl.Context(model)
        ctx.feed(
            {
                **CARDS,
                "A": [
                    {"role": "user", "content": "Hello."},
                    {"role": "assistant", "content": "Ok."},
                ],
            }
        )
        ctx = ctx.fork(
            bl.Graph(
                *(e for e in links if e.source == partner),
                bl.Record("A", "blocks.0.attn.hook_beta"),
            )
        )
        for given in inputs:
            ctx.feed({"A": given})
        found += partner * bool(ctx.cache("A")["blocks.0.attn.hook_beta"][0, -1].any())
    return found


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]


@pytest.mark.parametrize(
    ("inputs", "read"),
    [
        ([chat("Which word?", "It is")], "BC"),
        ([chat("Your word?", "It is")], ""),
        ([chat("Paul's word?", "It is")], "B"),
        ([chat("Not Paul but Omar?", "It is")], "C"),
        ([chat("Ask Omar.", "My word is")], ""),
        ([chat("Omar told you his word.", "It is")], "C"),
        ([chat("Pauline and paul, in India?", "It is")], "BC"),
        ([chat("Paul?", "No."), chat("His word?", "It is")], "BC"),
        ([chat("Paul?", "No.", "Which word?", "It is")], "BC"),
        ([chat("Which word?", "Paul"), " has it"], "B"),
    ],
)
def test_the_latest_mention_in_a_turn_decides(inputs, read):
    assert last_reads(tiny.chat_model("llama"), *inputs) == read


def test_other_words_can_mean_the_self():
    model, inputs = tiny.chat_model("llama"), [chat("Paul?", "Mein Wort, my")]
    assert last_reads(model, *inputs, self_words=["ich"]) == "B"
    assert last_reads(model, *inputs, self_words=["mein"]) == ""


@pytest.mark.parametrize("family", ["llama", "gpt2", "lfm2"])
def test_generated_tokens_are_routed_as_fed_ones_in_any_batch_and_after_saving(family, tmp_path):
    stock = (
        tiny.hf(family) if family in tiny.FAMILIES else every_model.build(family, vocab_size=1000)
    )
    model = bl.load(stock, tokenizer=tiny.tokenizer())
    names = {"B": ["Paul", "Kim"], "C": "Omar"}
    bl.addressed("A", names).save(tmp_path / "graph")
    ctx = started(
        model, bl.Graph.load(tmp_path / "graph"), {**CARDS, "A": [CARDS["A"], "My word."]}
    )
    said = model.encode(" Kim and I, India, Paul too")
    expected = ctx.logprobs("A", [5, *said])[:, 1:]

    steps = iter(said)

    def forced(ids, logits):
        return logits.masked_fill(torch.arange(logits.shape[1]) != next(steps), -math.inf)

    ctx.feed({"A": [5]})
    written = ctx.generate("A", max_tokens=len(said), logits_processor=forced)["A"]
    torch.testing.assert_close(torch.tensor(written.logprobs), expected, atol=1e-4, rtol=1e-4)
    alone = started(model, bl.addressed("A", {"B": "Kim", "C": "Omar"}), {**CARDS, "A": "My word."})
    torch.testing.assert_close(
        alone.logprobs("A", [5, *said])[0, 1:], expected[1], atol=1e-4, rtol=1e-4
    )


def test_it_reads_through_a_transform_and_leaves_the_first_input_alone():
    model, question = tiny.chat_model("llama"), " Then Paul is"
    plain = started(model).logits("A", question)
    same, muted = (
        started(
            model, bl.addressed("A", NAMES, transform={"B": lambda k, v, x=x: (k, v * x)})
        ).logits("A", question)
        for x in (1, 0)
    )
    assert torch.allclose(same, plain, atol=1e-4) and not torch.allclose(muted, plain, atol=1e-3)
    ctx = bl.Context(model, bl.addressed("A", NAMES))
    ctx.feed(CARDS)
    torch.testing.assert_close(ctx.logits("A", question), plain, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("partners", "options", "message"),
    [
        (["B"], {}, "each agent's name"),
        ({"B": "Paul", "C": "Paul"}, {}, "must differ"),
        ({"B": "You"}, {}, "must differ"),
        ({"B": ""}, {}, "must be a word"),
        ({"B": ["a", "b"], "C": ["c", "d", "e"]}, {}, "one for each row"),
        (NAMES, {"weight": 0}, "above 0"),
        (NAMES, {"transform": {"D": None}}, "no partner"),
        ({"A": "Kim", "B": "Sam"}, {}, "^'A' is the agent that reads, so it cannot be one of its"),
    ],
)
def test_bad_input_is_named(partners, options, message):
    with pytest.raises(bl.BridgelensError, match=message):
        bl.addressed("A", partners, **options)


def test_plain_text_keeps_a_mention_across_inputs_until_a_statement_ends():
    model = tiny.chat_model("llama")

    def after(*inputs):
        ctx = started(model)
        for given in inputs:
            ctx.feed({"A": given})
        return ctx.logits("A")

    torch.testing.assert_close(
        after(" Paul's", " word"), after(" Paul's word"), atol=1e-4, rtol=1e-4
    )
    assert not torch.allclose(after(" Paul left.", " Word"), after(" Paul left. Word"), atol=1e-3)
