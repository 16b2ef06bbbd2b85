"""Tiny random models of every supported family, and a small chat tokenizer. No downloads."""

import functools

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import bridgelens as bl

SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 4096,
}
GROUPED = {**SHAPE, "num_key_value_heads": 2}
WINDOW = {"sliding_window": 6}
ALTERNATING = {
    **WINDOW,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
FAMILIES = {
    "llama": GROUPED,
    "qwen2": GROUPED,
    "qwen3": {**GROUPED, "head_dim": 16},
    "mistral": {**GROUPED, **WINDOW},
    "gemma2": {
        **GROUPED,
        **ALTERNATING,
        "head_dim": 16,
        "query_pre_attn_scalar": 12,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gemma3_text": {**GROUPED, **ALTERNATING, "head_dim": 16, "query_pre_attn_scalar": 12},
    "phi3": GROUPED,
    "gpt2": {"n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": 4096},
    "gpt_neox": {**SHAPE, "rotary_pct": 0.5},
    "olmo2": GROUPED,
    "gpt_oss": {
        **GROUPED,
        **ALTERNATING,
        "head_dim": 16,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "max_position_embeddings": 131072,
    },
}
VOCAB = 900

TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = """
system user assistant You are taking part in a decision study. Your My Robin's priority is lowest
cost fastest delivery highest reliability emissions code word What Which were you assigned the and
of to was do think right now Answer with option number only participant another colleague Plan
apple river tower table queen dragon tiger camera garden window bridge castle forest island lemon
mirror ocean piano rabbit silver candle engine flower hammer jacket ladder market needle orange
pencil Alex Sam Kim Lee Max Jordan Taylor Morgan Casey Chris Jamie New York Jersey Paris capital
"""


def hf(family="llama", seed=0, **changes):
    """A float32 transformers model with eager attention, and weights that all matter."""
    ids = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        family, **{**ids, **FAMILIES.get(family, SHAPE), **changes}
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
    return model.eval()


@functools.cache
def _trained():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([f"{word} {word}" for word in WORDS.split()], trainer)
    return backend.to_str()


def tokenizer(template=TEMPLATE, **options):
    """A byte-level BPE tokenizer with a Qwen-style chat template."""
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained()),
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=template,
        **options,
    )


@functools.cache
def pair(family):
    """A stock model, and the same model loaded with the chat tokenizer."""
    stock = hf(family)
    return stock, bl.load(stock, tokenizer=tokenizer())


def chat_model(family="qwen3"):
    return pair(family)[1]


def save(folder, family="qwen3"):
    hf(family).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder
