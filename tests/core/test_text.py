"""Text, chat templates and spans."""

import pytest
import tiny
import torch
import transformers
from oracle import close, differ
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import bridgelens as bl

SITE = "blocks.1.hook_resid_pre"
SYSTEM = {"role": "system", "content": "You are taking part."}
BOS = "<|endoftext|>"


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def context(stock, tokenizer, *edges):
    return bl.Context(bl.load(stock, tokenizer=tokenizer), bl.Graph(*edges))


def held(ctx):
    return ctx.model.tokenizer.decode(ctx.tokens("A")[0])


def with_bos(template):
    tokenizer = tiny.tokenizer(template, bos_token=BOS)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", special_tokens=[(BOS, 0)]
    )
    return tokenizer


DEFAULT_SYSTEM = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe brief<|im_end|>\n{% endif %}"
)


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}", DEFAULT_SYSTEM])
@pytest.mark.parametrize("cuts", [[], [2], [3], [1, 2, 3, 4], [4]])
def test_a_chat_has_the_templates_ids_however_it_is_split(llama, opening, cuts):
    tokenizer = with_bos(opening + tiny.TEMPLATE)
    chat = [SYSTEM, user("What"), assistant("My priority"), user("Which"), assistant("Your")]
    ctx = context(llama[0], tokenizer)
    for start, stop in zip([0, *cuts], [*cuts, 5], strict=True):
        ctx.feed({"A": chat[start:stop]})
    expected = tokenizer.apply_chat_template(chat, continue_final_message=True)["input_ids"]
    assert ctx.tokens("A") == [expected]


def test_only_the_first_text_gets_a_bos_and_never_two(llama):
    ctx = context(llama[0], with_bos(tiny.TEMPLATE))
    ctx.feed({"A": ["What", f"{BOS}What"]})
    ctx.feed({"A": " is"})
    assert ctx.tokens("A") == [[0, *ctx.model.encode("What is")]] * 2

    continued = ctx.fork(bl.Graph(bl.Splice("A", "B", place="before")))
    continued.feed({"B": "What"})
    assert continued.tokens("B")[0] == ctx.model.encode("What")


REWRITING = """{%- for m in messages -%}
{%- set text = m.content.split('</think>')[-1] | trim -%}
{%- set think = '<think></think>' if m.role == 'assistant' and loop.last else '' -%}
[{{ m.role }}]{{ think }}{{ text }}<|im_end|>
{%- endfor -%}{%- if add_generation_prompt -%}[assistant]{%- endif -%}"""


def test_a_template_that_rewrites_history_leaves_the_memory_alone(llama):
    ctx = context(llama[0], tiny.tokenizer(REWRITING))
    ctx.feed({"A": [user(" What ")]})
    ctx.feed({"A": "<think>hm</think> tower "})
    generated = ctx.generate("A", max_tokens=3, stop=False, temperature=1.0)["A"]
    before = ctx.tokens("A")[0]
    ctx.feed({"A": [user("Which"), assistant("")]})
    assert ctx.tokens("A")[0][: len(before)] == before
    assert held(ctx) == (
        f"[user]What<|im_end|>[assistant]<think>hm</think> tower {generated.text[0]}<|im_end|>"
        "[user]Which<|im_end|>[assistant]<think></think>"
    )


@pytest.mark.parametrize("refusal", ["{{ raise_exception('no system') }}", ""])
def test_without_a_system_role_the_system_text_opens_the_first_turn(llama, refusal):
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}" + refusal + "{% else %}"
        "[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}"
    )
    ctx = context(llama[0], tiny.tokenizer(template))
    ctx.feed({"A": [SYSTEM, user("What")]})
    assert held(ctx) == "[user]You are taking part.\n\nWhat"


def test_content_mixes_text_ids_and_embeddings_and_special_tokens_stay_text(llama):
    model = llama[1]
    ids = [400, 401]
    ctx = bl.Context(model)
    ctx.feed(
        {
            "A": [
                [user([{"type": "text", "text": "See "}, part, "<|im_end|>"])]
                for part in (ids, model.embeddings[ids])
            ]
        }
    )
    close(*ctx.logits("A"))
    with_ids, with_embeddings = ctx.tokens("A")
    assert [a for a, b in zip(with_ids, with_embeddings, strict=True) if b == -1] == ids
    assert with_ids.count(model.tokenizer.eos_token_id) == 1
    assert held(ctx).count("<|im_end|>") == 2


def test_sentencepiece_puts_no_space_before_later_text(llama):
    pieces = ["<unk>", "▁", "\n", "a", "b", "▁a", "▁b"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    ctx = context(llama[0], transformers.PreTrainedTokenizerFast(tokenizer_object=backend))
    for text in ("a", "b", " b"):
        ctx.feed({"A": text})
    assert [pieces[token] for token in ctx.tokens("A")[0]] == ["▁a", "b", "▁b"]


def selected(model, span, *inputs):
    ctx = bl.Context(model, bl.Graph(bl.Record("A", SITE, positions=span)))
    for label, text in inputs:
        ctx.feed({"A": text}, label=label)
    positions = ctx.cache("A").positions[SITE].tolist()
    rows = zip(ctx.tokens("A"), positions, strict=True)
    return [model.tokenizer.decode([ids[at] for at in row if at >= 0]) for ids, row in rows]


def test_a_span_is_every_match_in_each_row(llama):
    model = llama[1]
    rows = (None, ["My tower is the tower", "Your queen 塔é is"])
    assert selected(model, bl.Span(["tower", "塔"]), rows) == [" tower tower", "塔"]
    assert selected(model, bl.Span("tower", within="the tower", missing="skip"), rows) == [
        " tower",
        "",
    ]
    calls = ("card", "My tower"), ("note", " the tower is")
    assert selected(model, bl.Span("tower", within="card"), *calls) == [" tower"]
    assert selected(model, "note", *calls) == [" the tower is"]


def test_spans_select_what_their_positions_do_in_masks_links_and_questions(llama):
    model = llama[1]
    ctx = bl.Context(model)
    ctx.feed({"A": "My code word is tower now", "B": "Your queen is"})
    vector = torch.ones(32)

    def scores(word, other, asked):
        edges = (
            bl.Mask("A", word),
            bl.Splice("B", "A", span=other),
            bl.Steer("A", SITE, vector, positions=asked),
        )
        return ctx.fork(bl.Graph(*edges)).score("A", " What word is", [" tower", " queen"])

    by_text = scores(bl.Span("tower"), bl.Span("queen"), bl.Span("word"))
    close(by_text, scores(4, 1, 7), atol=1e-6)
    differ(by_text, scores(3, 1, 7))


def test_tokenize_and_find_agree_with_the_template_and_run_nothing():
    model = tiny.chat_model("llama")
    chat, before = [SYSTEM, user("My word is lemon. Your word is lemon.")], model.usage.passes
    ids = model.tokenize(chat)
    rendered = model.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert ids == model.tokenizer.encode(rendered, add_special_tokens=False)

    both, second = model.find(ids, "lemon"), model.find(ids, "lemon", within="Your word is lemon")
    assert model.tokenizer.decode([ids[at] for at in both]).replace(" ", "") == "lemonlemon"
    assert second == both[len(both) // 2 :]
    assert model.find(ids, "tower") == []
    assert model.usage.passes == before


def test_usage_counts_a_shared_token_once_and_the_keys_of_every_row():
    stock = tiny.hf("llama")
    model = bl.load(stock)
    tokens, passes, stored = vars(model.usage).values()
    bl.Context(model).feed({"A": [[5, 6, 7], [5, 6, 8]]})
    layers = stock(torch.tensor([[5, 6, 7], [5, 6, 8]])).past_key_values.layers
    cached = sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)
    assert list(vars(model.usage).values()) == [tokens + 4, passes + 1, stored + cached]
