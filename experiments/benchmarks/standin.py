"""Stand-ins that need no download: the paper's model, SmolLM2 and GPT-2, with random weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from tempfile import TemporaryDirectory

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import bridgelens as bl
from bridgelens.designs.linked import cards, questions
from bridgelens.designs.linked.episodes import draw
from bridgelens.designs.ownership import materials

_QWEN3_4B = {
    "vocab_size": 151_936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
_GPT2 = {"n_layer": 12, "n_head": 12, "n_embd": 768, "vocab_size": 50_257}
_SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
_SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49_152}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_PIECE = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\n*|\s+"


def model(dtype: str, device: str) -> bl.Model:
    torch.manual_seed(0)
    with torch.device(device):
        config = AutoConfig.for_model("qwen3", **_QWEN3_4B)
        made = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    return bl.load(made.eval(), tokenizer=tokenizer())


@cache
def folder(family: str, *texts: str) -> TemporaryDirectory[str]:
    """A folder from which other processes can load it too. It lasts until this one ends."""
    saved, words = TemporaryDirectory(), tokenizer(texts)
    torch.manual_seed(0)
    ends = dict.fromkeys(["bos_token_id", "eos_token_id"], words.eos_token_id)
    config = AutoConfig.for_model(family, **{"gpt2": _GPT2, "llama": _SMOLLM2}[family], **ends)
    AutoModelForCausalLM.from_config(config).save_pretrained(saved.name)
    words.save_pretrained(saved.name)
    return saved


def tokenizer(more_texts: Sequence[str] = ()) -> PreTrainedTokenizerFast:
    """Each word of the study, and each digit, is one token: about what a large vocabulary gives."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_PIECE), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([*_texts(), *more_texts], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=_TEMPLATE
    )


def _texts() -> Iterator[str]:
    yield from (cards.SYSTEM, "system", "user", "assistant")
    vocabulary = cards.Vocabulary.of(lambda _: (), code_names=True)
    for word in (*vocabulary.names, *vocabulary.words):
        yield f"{word} {word}"
    for view in map(vocabulary.render, draw(24, 0)):
        for person in (False, True):
            script = materials.paper(view, third_person=person, balanced=False, faithful=True)
            yield from vars(script).values()
        asked = questions.pose(view, questions.CLOSED, readout="options", orderings=1, facts=4)
        yield from (each.prompt for each in asked)
