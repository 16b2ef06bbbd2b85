"""A translator against scikit-learn's ridge regression, and on models whose answer is known."""

import random

import numpy as np
import pytest
import tiny
import torch
from oracle import Copy, close, differ
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import bridgelens as bl
from bridgelens.links import lexicon, translator

RNG = random.Random(0)
IDS = [RNG.choices(range(3, 300), k=RNG.randint(5, 60)) for _ in range(60)]
TEXTS = [" ".join(RNG.choices(tiny.WORDS.split(), k=12)) for _ in range(30)]


def fit(source, target, texts=IDS, **options):
    return bl.Translator.fit(source, target, texts, progress=False, **options)


def entries(stock, ids):
    """GPT-2's keys have no rotation. `[token, layer, keys and values]`."""
    memory = Copy(stock, ids).memory.values()
    return torch.stack([torch.cat(pair, 1)[0].transpose(0, 1).flatten(1) for pair in memory], 1)


def continued(models, link, opening=(7, 8, 9, 10, 11), *more):
    ctx = bl.Context(models, bl.Graph(bl.Splice("B", "A", place="before", transform=link), *more))
    ctx.feed({"B": list(opening)})
    return ctx.score("A", [12, 13], [[14, 15], [16]])


@pytest.fixture(scope="module")
def by_byte():
    """A model with another tokenizer and another chat template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    template = "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}#{% endfor %}"
    template += "{% if add_generation_prompt %}[a]{% endif %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)
    return bl.load(tiny.hf("gpt2", n_layer=2), tokenizer=tokenizer)


def test_each_layer_equals_a_ridge_regression_that_is_given_back_its_spread(gpt2):
    source = tiny.hf("gpt2", seed=5, n_layer=5, n_embd=16)
    source.transformer.wpe.weight.data.zero_()  # So layer 0 shows each token exactly.
    fitted = fit(bl.load(source), gpt2[1], near=2, ridge=7)
    x, y = (torch.cat([entries(m, ids)[1:] for ids in IDS]) for m in (source, gpt2[0]))
    table = gpt2[0].transformer.wte.weight.detach()
    table = table / table.square().mean(1, keepdim=True).sqrt()
    new, tokens = entries(source, [5, 6, 7]), [token for ids in IDS for token in ids[1:]]
    with torch.no_grad():
        keys, values = fitted(*new.view(3, 5, 2, 4, 4).unbind(2), index=torch.arange(3))
    found = torch.cat([keys, values], 2).flatten(2)
    for layer, read in enumerate([[0, 1, 2], [0, 1, 2], [0, 3, 4]]):
        seen, unseen = (
            torch.cat([memory[:, read].flatten(1), table[ids]], 1).double().numpy()
            for memory, ids in ((x, tokens), (new[1:], [6, 7]))
        )
        wanted = y[:, layer].double().numpy()
        ridge = make_pipeline(StandardScaler(), Ridge(7)).fit(seen, wanted)
        gain = (wanted.std(0) / ridge.predict(seen).std(0)).clip(max=2)
        expected = wanted.mean(0) + gain * (ridge.predict(unseen) - wanted.mean(0))
        close(found[1:, layer], torch.tensor(expected).float(), atol=0.01)  # Embeddings are 16-bit.
    close(found[0], torch.stack([entries(gpt2[0], ids)[0] for ids in IDS]).mean(0))


@pytest.mark.parametrize("name", [name for name in tiny.FAMILIES if name != "gpt2"])
def test_layer_0_shows_each_token_where_positions_are_rotary(name):
    stock, model = tiny.pair(name)
    values = Copy(stock, [9, 200, 31]).memory[0][1][0].transpose(0, 1).flatten(1)
    assert lexicon.nearest(values, lexicon.first_values(model)).tolist() == [9, 200, 31]


def test_a_bridge_has_the_same_values_in_layer_0(llama):
    held = bl.load(bl.load(tiny.hf("llama"), tokenizer=tiny.tokenizer()).bridge())
    close(lexicon.first_values(held), lexicon.first_values(llama[1]))


def test_a_token_is_embedded_as_the_last_of_those_that_spell_it(llama, by_byte):
    [*_, token], [letter] = llama[1].encode(" apple"), by_byte.encode("e")
    found = lexicon.embed_tokens(llama[1], by_byte)[token]
    close(torch.cosine_similarity(found, by_byte.embeddings[letter], 0), torch.tensor(1.0))


def test_the_token_is_read_from_the_memory_and_so_follows_an_edit(llama, gpt2):
    models, fitted = {"A": gpt2[1], "B": llama[1]}, fit(llama[1], gpt2[1])
    table = llama[1].embeddings
    edited = bl.Hook("B", "hook_embed", lambda x, hook: table[[7, 20, 21]][None])
    close(continued(models, fitted, [7, 8, 9], edited), continued(models, fitted, [7, 20, 21]))
    differ(continued(models, fitted, [7, 8, 9]), continued(models, fitted, [7, 20, 21]))


def test_one_that_was_saved_with_no_embeddings_is_its_linear_map(tmp_path):
    weight, scales = torch.tensor([[[0.0, 2], [3, 0]]]), torch.tensor([0.0, 1, 5]).view(3, 1, 1)
    made = bl.Translator(weight, torch.zeros(1, 2), [[0]], scales[:2], scales, 1, ("a", "b"))
    bl.Graph(bl.Splice("B", "A", transform=made)).save(tmp_path / "link")
    [edge] = bl.Graph.load(tmp_path / "link")
    assert [x.item() for x in edge.transform(*torch.ones(2, 1, 1, 1, 1))] == [3, 2]


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gpt_neox"])
def test_a_model_translated_to_itself_continues_its_own_text(name):
    stock, model = tiny.pair(name)
    fitted = fit(model, model, [[7, *ids] for ids in IDS], ridge=0.01)
    expected = Copy(stock, [7, 8, 9, 10, 11]).score([12, 13], [[14, 15], [16]])
    close(continued(model, fitted)[0], expected, atol=0.01)
    assert (continued(model, fitted, [7, 20, 21, 22, 23])[0] - expected).abs().max() > 0.1


def test_tokens_are_paired_by_their_last_character_across_tokenizers(llama, by_byte):
    model, text = llama[1], "apple 🦙 river"
    for given in (f"Plan {text}", [{"role": "user", "content": f"Plan {text}"}]):
        ours, theirs = model.tokenize(given), by_byte.tokenize(given)
        pairs = translator._pair_tokens(model, by_byte, ours, theirs)
        ends = [
            [each.tokenizer.decode(ids[: at + 1]).partition("Plan")[2] for at in places]
            for each, ids, places in zip((model, by_byte), (ours, theirs), pairs.T, strict=True)
        ]
        assert ends[0] == ends[1] and {" apple", " apple 🦙", f" {text}"} <= set(ends[0])
        assert np.all(pairs > 0)


def test_a_target_with_other_words_begins_its_own_chat_after_the_memory(llama, by_byte):
    link = bl.Splice("B", "A", place="before", transform=fit(by_byte, llama[1], TEXTS))
    asked = [{"role": "user", "content": "Which word?"}]

    def after(word):
        ctx = bl.Context({"A": llama[1], "B": by_byte}, bl.Graph(link))
        ctx.feed({"B": [{"role": "user", "content": word}], "A": asked})
        assert ctx.tokens("A") == [llama[1].tokenize(asked)]
        assert word in ctx.graph.describe(ctx)["reads"][0]
        return ctx.logits("A")

    differ(after("apple"), after("river"))


def test_a_saved_translator_fits_its_models_in_any_dtype_and_refuses_others(llama, gpt2, tmp_path):
    fitted = fit(gpt2[1], llama[1])
    bl.Graph(bl.Splice("B", "A", transform=fitted)).save(tmp_path / "link")
    [edge] = bl.Graph.load(tmp_path / "link")
    models = {"A": llama[1], "B": gpt2[1]}
    assert torch.equal(continued(models, edge.transform), continued(models, fitted))
    narrow = models | {"A": bl.load(tiny.hf("llama").bfloat16())}
    close(continued(narrow, edge.transform), continued(models, fitted), atol=0.2)
    for other in ({"A": bl.load(tiny.hf("llama", seed=1))}, {"B": llama[1]}):
        with pytest.raises(bl.BridgelensError, match="fitted to the weights of"):
            continued(models | other, edge.transform)
    with pytest.raises(bl.BridgelensError, match="give it to a Splice"):
        bl.Context(models, bl.Graph(bl.Patch("B", "A", "hook_embed", transform=fitted)))


def test_ids_are_refused_where_they_mean_other_words_to_each_model(llama, by_byte):
    with pytest.raises(bl.BridgelensError, match="Give texts"):
        fit(by_byte, llama[1], [by_byte.tokenize(text) for text in TEXTS])


def test_too_little_or_too_long_is_refused_before_any_work(llama):
    model, passes = llama[1], llama[1].usage.passes
    for texts, message in [
        (IDS[0], "tokens to pair"),
        ([[5] * 5000], "past the 4096"),
        ([], "empty"),
    ]:
        with pytest.raises(bl.BridgelensError, match=message):
            fit(model, model, texts)
    assert model.usage.passes == passes
