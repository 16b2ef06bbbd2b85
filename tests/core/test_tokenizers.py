"""Tokenizers and saved settings as models really ship them."""

import json

import pytest
import templates
import tiny
import torch
import transformers
from templates import assistant, user

import bridgelens as bl

SITE = "blocks.1.hook_resid_pre"
WORDS = ("The", "cat", "sat", "down", "end", "and")


def sentencepiece(**options):
    """Llama's tokenizer on a few words, with single bytes for all else."""
    letters = sorted({*"▁".join(WORDS)})
    merges = [(f"▁{word[:at]}", word[at]) for word in WORDS for at in range(len(word))]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    vocab = {piece: n for n, piece in enumerate(dict.fromkeys([*pieces, *map("".join, merges)]))}
    return transformers.LlamaTokenizer(vocab=vocab, merges=list(dict.fromkeys(merges)), **options)


def writing(tokenizer, ids):
    """A model that generates these ids in turn, whatever it reads."""
    stock, due = tiny.hf("llama"), iter([*ids, 0])
    stock.lm_head.register_forward_hook(
        lambda module, args, logits: logits + 1e4 * (torch.arange(tiny.VOCAB) == next(due))
    )
    return bl.load(stock, tokenizer=tokenizer)


@pytest.mark.parametrize("rest", [" down", " 🦙🐪 and"])
def test_the_prompt_and_what_is_generated_are_the_whole_text(rest):
    tokenizer = sentencepiece()
    prompt, ids = (tokenizer.encode(text) for text in ("The cat sat", f"The cat sat{rest}"))
    ctx = bl.Context(writing(tokenizer, ids[len(prompt) :]))
    ctx.feed({"A": "The cat sat"})
    assert ctx.generate("A", max_tokens=len(ids) - len(prompt))["A"].text == [rest]
    assert tokenizer.decode(ids[len(prompt) :]) == rest.lstrip()


def test_a_character_that_two_calls_share_belongs_to_the_second():
    tokenizer = sentencepiece()
    ctx = bl.Context(writing(tokenizer, tokenizer.convert_tokens_to_ids(["<0xC3>", "<0xA9>"])))
    ctx.feed({"A": "🦙"})
    assert [ctx.generate("A", max_tokens=1)["A"].text for _ in range(2)] == [["\ufffd"], ["é"]]


@pytest.mark.parametrize("tokenizer", [sentencepiece(), tiny.tokenizer()], ids=["bytes", "bpe"])
def test_find_gives_the_tokens_of_the_tokenizers_offsets(llama, tokenizer):
    model, text = bl.load(llama[0], tokenizer=tokenizer), "The 🦙🐪🦒 sat é塔down"
    encoded = tokenizer(text, return_offsets_mapping=True)
    for wanted in [*"🦙🐪🦒é塔", "🐪🦒", "sat", " sat", "down"]:
        start = text.index(wanted)
        spans = enumerate(encoded["offset_mapping"])
        expected = [at for at, (a, b) in spans if a < start + len(wanted) and b > start]
        assert model.find(encoded["input_ids"], wanted) == expected


def test_a_span_that_starts_with_a_space_matches_at_the_start_of_a_later_input(llama):
    record = bl.Record("A", SITE, positions=bl.Span(" down", missing="skip"))
    ctx = bl.Context(bl.load(llama[0], tokenizer=sentencepiece()), bl.Graph(record))
    for text in ("The cat sat", " down"):
        ctx.feed({"A": text})
    assert ctx.cache("A").positions[SITE].tolist() == [[len(ctx.tokens("A")[0]) - 1]]


def test_a_match_takes_in_all_of_a_special_token_or_none(llama):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<the end>"])
    model = bl.load(tiny.hf("llama", vocab_size=1000), tokenizer=tokenizer)
    ids = model.tokenize([user("The end is near<the end>")])

    def found(text):
        return tokenizer.decode([ids[at] for at in model.find(ids, text)]).strip()

    assert [found(text) for text in ("end", "start", "|>\n")] == ["end", "", ""]
    assert found("<|im_end|>") == "<|im_end|>"


@pytest.mark.parametrize("legacy", [True, False])
def test_a_turn_fed_later_has_sentencepieces_spaces(llama, legacy):
    template = templates.SPACE_BEFORE_REPLY.replace("<|im_end|>", "</s>")
    tokenizer = sentencepiece(legacy=legacy, chat_template=template)
    chat = [user("The cat"), assistant("sat down"), user("and")]
    model = bl.load(llama[0], tokenizer=tokenizer)
    for cut in (1, 2):
        expected = tokenizer.apply_chat_template(chat)["input_ids"]
        assert model.tokenize(chat[:cut], chat[cut:]) == expected


@pytest.mark.parametrize(
    "saved",
    [
        {"add_eos_token": True},
        {"model_max_length": 2},
        {"padding_side": "left", "truncation_side": "left"},
        {"clean_up_tokenization_spaces": True},
        {"legacy": True},
    ],
    ids=str,
)
def test_a_saved_tokenizer_setting_adds_and_removes_no_token(llama, saved, tmp_path):
    plain = sentencepiece(add_bos_token=True)
    sentencepiece(add_bos_token=True, **saved).save_pretrained(tmp_path)
    model = bl.load(llama[0], tokenizer=tmp_path)
    ids = model.tokenize("The cat", " sat .", "\n\ndown")
    assert ids == plain.encode("The cat sat .\n\ndown")
    assert len(model.find(ids, " .")) == 2
    examples = bl.probes.collect(model, ["The cat"], SITE).examples
    assert examples["position"].tolist() == [2]


def test_a_tokenizer_that_adds_a_prefix_space_adds_none_to_later_text(llama):
    backend = json.loads(tiny.tokenizer().backend_tokenizer.to_str())["model"]
    merges = list(map(tuple, backend["merges"]))
    tokenizer = transformers.GPT2Tokenizer(backend["vocab"], merges, add_prefix_space=True)
    model = bl.load(llama[0], tokenizer=tokenizer)
    for later in ("s", " is", "\n\nis", ".", "  is"):
        assert tokenizer.decode(model.tokenize("tower", later)) == f" tower{later}"


def test_saved_padding_and_truncation_are_not_applied(llama, tmp_path):
    tokenizer = tiny.tokenizer()
    expected = tokenizer.encode("My code word is")
    tokenizer.backend_tokenizer.enable_truncation(2)
    tokenizer.backend_tokenizer.enable_padding(length=9)
    tokenizer.save_pretrained(tmp_path)
    assert bl.load(llama[0], tokenizer=tmp_path).tokenize("My code word is") == expected


@pytest.mark.parametrize(
    "saved",
    [
        {"do_sample": True, "temperature": 9.0},
        {"forced_bos_token_id": 5, "forced_eos_token_id": 6},
        {"repetition_penalty": 5.0, "max_length": 2},
        {"eos_token_id": [2, 10**6]},
    ],
    ids=str,
)
def test_saved_generation_settings_do_not_change_what_is_asked_for(llama, saved, tmp_path):
    tiny.save(tmp_path, "llama")
    (tmp_path / "generation_config.json").write_text(json.dumps(saved))

    def generated(model):
        ctx = bl.Context(model)
        ctx.feed({"A": "My code"})
        return ctx.generate("A", max_tokens=6, stop=False)["A"].tokens

    assert generated(bl.load(tmp_path)) == generated(llama[1])


@pytest.mark.parametrize(
    ("rope", "length"),
    [
        ({"rope_type": "default"}, 16),
        ({"rope_type": "linear", "factor": 2.0}, 32),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}, 64),
        ({"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 8}, 16),
        ({"rope_type": "dynamic", "factor": 4.0}, 16),
    ],
    ids=str,
)
def test_the_context_is_as_long_as_the_rope_parameters_make_it(rope, length):
    stock = tiny.hf(max_position_embeddings=16, rope_parameters={"rope_theta": 1e4, **rope})
    ctx, ids = bl.Context(bl.load(stock)), list(range(3, 3 + length))
    ctx.feed({"A": ids})
    torch.testing.assert_close(ctx.logits("A"), stock(torch.tensor([ids])).logits[:, -1].detach())
    with pytest.raises(bl.BridgelensError, match=f"context of {length}"):
        ctx.feed({"A": [3]})
