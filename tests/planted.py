"""Agents whose mechanism is known: stock Llama models with every weight set by hand.

Each coordinate of the residual stream is a named feature. Words switch features on, attention heads
copy them between tokens, MLP units combine them, and the unembedding reads them:

    circuit = Circuit("Say the colour.")
    circuit.word("red", colour=1, is_red=1)
    circuit.word("blue", colour=1)
    circuit.attend(0, to="colour", copy={"is_red": "saw_red"}, pick="last")
    circuit.say("red", {"saw_red": 20})
    circuit.say("blue", {"saw_red": -20, ONE: 20})
    model = circuit.load()

A *sum* is a feature's name or `{feature: weight}`, in which `ONE` stands for a constant. In each
layer the heads run first, then the units. The norms are the identity, so features keep their size.
"""

import math
from collections import defaultdict

import torch
import transformers
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

import bridgelens as bl

ONE = "one"
START, END, UNKNOWN = "<start>", "<end>", "<unknown>"
ROLES = ("<system>", "<user>", "<assistant>")
TEMPLATE = (
    START + "{% for message in messages %}"
    "<{{ message.role }}>{{ message.content }}" + END + "{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
LONGEST = 2048

_SPLIT = pre_tokenizers.Split(Regex(r"\w+|\S"), "removed", invert=True)
_SURE = 40.0  # A lead in attention scores that leaves the others nothing.
_SLOPE = 8.0  # The score that one token of distance costs, where distance counts.
# Coordinates i and i + 8 of a head turn together: pair 0 by a radian a token, pair 1 so slowly that
# its sine measures distance, and the others not at all.
_HEAD, _THETA = 16, 1e36
_SLOW = _THETA ** (-2 / _HEAD)
_STILL = [*range(2, 8), *range(10, 16)]


class Circuit:
    """The plan of a model. A word is a run of letters and digits, or one other character.

    The vocabulary holds the words of `text` and those given to `word` or `say`; any other reads as
    `UNKNOWN`. `noise` adds that many coordinates with a random code for each word, unread by all.
    """

    def __init__(self, text="", *, noise=0, layers=1):
        self.features = {}
        self.vocabulary = {}
        self._noise, self._layers = noise, layers
        self._embedded, self._said = defaultdict(dict), defaultdict(dict)
        self._heads, self._units = defaultdict(list), defaultdict(list)
        for word in (START, END, UNKNOWN, *ROLES, *words(text)):
            self.word(word)
        self.word(START, start=1)

    def word(self, word, /, **features):
        """Gives a word these features, beside any that it has."""
        assert word in (START, END, UNKNOWN, *ROLES) or words(word) == [word], word
        self.vocabulary.setdefault(word, len(self.vocabulary))
        self._embedded[word] |= self._sum(features)

    def attend(self, layer, *, to, copy, pick="mean", match=()):
        """A head that finds the tokens so far at which the sum `to` is 1, and not 0 or less.

        `copy` is `{feature there: feature here}`. Of several tokens it takes the "mean", the "last"
        or the "first"; with none, it copies from `START`. Each (sum here, sum there) in `match`
        adds its product to `to`.
        """
        slope = {"mean": 0, "last": _SLOPE, "first": -_SLOPE}[pick]
        lead = 2 * (_SURE + abs(slope) * LONGEST)
        pairs = [(ONE, to), (ONE, {"start": 0.5}), *match]
        assert len(pairs) <= len(_STILL)
        scores = {
            place: (self._sum(here, lead), self._sum(there))
            for place, (here, there) in zip(_STILL, pairs, strict=False)
        }
        self._head(layer, scores | _distance(slope), copy)

    def previous(self, layer, *, copy):
        """A head that copies `{feature there: feature here}` from the token before."""
        peak = 2 * _SURE  # The score is peak * cos(distance - 1), less the slope.
        turn = {0: ({ONE: peak * math.cos(1)}, {ONE: 1}), 8: ({ONE: -peak * math.sin(1)}, {})}
        self._head(layer, turn | _distance(2 * _SLOPE), copy)

    def unit(self, layer, read, write):
        """An MLP unit that adds max(0, the sum `read`) times the sum `write`."""
        self._units[layer].append((self._sum(read), self._sum(write)))

    def all_of(self, layer, features, write, *, but=()):
        """AND: adds `write` where all of `features` are 1 and all of `but` are 0."""
        read = dict.fromkeys(features, 1) | dict.fromkeys(but, -1)
        self.unit(layer, read | {ONE: 1 - len(features)}, write)

    def differ(self, layer, first, second, write):
        """XOR: adds `write` where one of two features is 1 and the other 0."""
        self.unit(layer, {first: 1, second: -1}, write)
        self.unit(layer, {first: -1, second: 1}, write)

    def say(self, word, read):
        """Adds the sum `read` to a word's logit, which is otherwise 0. `END` ends a turn."""
        self.word(word)
        for feature, weight in self._sum(read).items():
            self._said[word][feature] = self._said[word].get(feature, 0) + weight

    def direction(self, read):
        """A sum as a vector in the residual stream. Ask once the plan is complete."""
        vector = torch.zeros(self._width)
        for feature, weight in ({read: 1} if isinstance(read, str) else read).items():
            vector[-1 if feature == ONE else self.features[feature]] = weight
        return vector

    def tokenizer(self):
        backend = Tokenizer(models.WordLevel(self.vocabulary, unk_token=UNKNOWN))
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), _SPLIT])
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend,
            bos_token=START,
            eos_token=END,
            extra_special_tokens=list(ROLES),
            chat_template=TEMPLATE,
        )

    @torch.no_grad()
    def hf(self):
        """The plan as a transformers model."""
        heads = max([1, *map(len, self._heads.values())])
        config = transformers.LlamaConfig(
            vocab_size=len(self.vocabulary),
            hidden_size=self._width,
            intermediate_size=max([1, *map(len, self._units.values())]),
            num_hidden_layers=max(self._layers - 1, *self._heads, *self._units, 0) + 1,
            num_attention_heads=heads,
            head_dim=_HEAD,
            hidden_act="relu",
            attention_bias=True,
            mlp_bias=True,
            rms_norm_eps=2.0**40,  # It drowns the mean square, and the norm's weight undoes it.
            rope_parameters={"rope_type": "default", "rope_theta": _THETA},
            max_position_embeddings=LONGEST,
            bos_token_id=self.vocabulary[START],
            eos_token_id=self.vocabulary[END],
        )
        model = transformers.LlamaForCausalLM(config).eval()
        for name, parameter in model.named_parameters():
            parameter.fill_(2.0**20 if "norm" in name else 0.0)

        table, named = model.model.embed_tokens.weight, len(self.features)
        for word, row in self.vocabulary.items():
            table[row] = self.direction(self._embedded[word])
            model.lm_head.weight[row] = self.direction(self._said[word])
        codes = torch.randn(len(table), self._noise, generator=torch.Generator().manual_seed(0))
        table[:, named : named + self._noise] = codes / max(1, self._noise) ** 0.5
        for layer, block in enumerate(model.model.layers):
            self._wire(block, self._heads.get(layer, ()), self._units.get(layer, ()))
        block.mlp.down_proj.bias[-1] = 1  # The unembedding has no bias, so it reads ONE from here.
        return model

    def load(self):
        return bl.load(self.hf(), tokenizer=self.tokenizer())

    def save(self, folder):
        """Saves the model where `bl.load(folder, dtype="float32")` finds it."""
        self.hf().save_pretrained(folder)
        self.tokenizer().save_pretrained(folder)
        return folder

    @property
    def _width(self):
        """The features, the noise and ONE, rounded up until the heads divide it."""
        heads = max([1, *map(len, self._heads.values())])
        return math.ceil((len(self.features) + self._noise + 1) / heads) * heads

    def _sum(self, read, scale=1):
        weights = {read: 1} if isinstance(read, str) else read
        for feature in weights:
            if feature != ONE:
                self.features.setdefault(feature, len(self.features))
        return {feature: weight * scale for feature, weight in weights.items()}

    def _head(self, layer, scores, copy):
        moves = [(self._sum(there), self._sum(here)) for there, here in copy.items()]
        for first in range(0, len(moves), _HEAD):
            self._heads[layer].append((scores, moves[first : first + _HEAD]))

    def _wire(self, block, heads, units):
        def reads(linear, row, weights, scale=1.0):
            linear.weight[row, :-1] = self.direction(weights)[:-1] * scale
            linear.bias[row] = weights.get(ONE, 0) * scale

        attention, mlp = block.self_attn, block.mlp
        for head, (scores, moves) in enumerate(heads):
            for place, (here, there) in scores.items():
                reads(attention.q_proj, head * _HEAD + place, here, _HEAD**0.5)
                reads(attention.k_proj, head * _HEAD + place, there)
            for place, (there, here) in enumerate(moves):
                reads(attention.v_proj, head * _HEAD + place, there)
                attention.o_proj.weight[:, head * _HEAD + place] = self.direction(here)
        mlp.up_proj.bias.fill_(1)
        for unit, (read, write) in enumerate(units):
            reads(mlp.gate_proj, unit, read)
            mlp.down_proj.weight[:, unit] = self.direction(write)


def words(text):
    """The words of a text, as a planted model reads them."""
    return [word for part in text.split() for word, _ in _SPLIT.pre_tokenize_str(part)]


def _distance(slope):
    """Query and key coordinates whose score falls by `slope` with each token of distance."""
    return {1: ({}, {ONE: 1}), 9: ({ONE: slope / _SLOW}, {})}
