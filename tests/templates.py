"""Small chat templates, each with a habit that published ones have."""

import tiny

_TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
_OPEN = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
_STRICT = (
    "{% if (m.role == 'user') != (loop.index0 is even) %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}"
)
_FIRST_SYSTEM = (
    "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% set turns = messages[1:] if system else messages %}"
)

FOLDS_SYSTEM = (
    _FIRST_SYSTEM + "{% for m in turns %}" + _STRICT + "<|im_start|>{{ m.role }}\n"
    "{{ system ~ '\n\n' if system and loop.first }}{{ m.content | trim }}<|im_end|>\n"
    "{% endfor %}" + _OPEN
)
SPACE_BEFORE_REPLY = (
    _FIRST_SYSTEM + "{{ bos_token }}{% for m in turns %}" + _STRICT + "{% if m.role == 'user' %}"
    "[INST] {{ system ~ '\n\n' if system and loop.first }}{{ m.content }}[/INST]"
    "{% else %} {{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)
SYSTEM_IN_LAST_TURN = SPACE_BEFORE_REPLY.replace("loop.first", "loop.last")
CHANNELS = (
    _FIRST_SYSTEM + "Date: {{ strftime_now('%-d %B %Y') }} {{ system }}<|im_end|>"
    "{% for m in turns if m.role != 'system' %}<|im_start|>{{ m.role }}"
    "{{ '#final' if m.role == 'assistant' }}:{{ m.content }}"
    "{{ '<|endoftext|>' if loop.last and m.role == 'assistant' else '<|im_end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"
)
ALWAYS_THINKS = (
    "{% for m in messages %}" + _TURN + "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)
MAY_THINK = (
    "{% set off = enable_thinking is false or '/no_think' in messages[0].content %}"
    "{% set block = '<think></think>' if off else '' %}On {{ strftime_now('%Y-%m-%d') }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ block if m.role == 'assistant' }}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ block }}{% endif %}"
)
ENDS_WITH_EOS = (
    "{% for m in messages %}" + _TURN + "{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt else '<|endoftext|>' }}"
)
NUMBERS_ITS_TURNS = (
    "{% for m in messages %}{{ loop.index }}. {{ m.role }} {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}{{ messages | length + 1 }}. assistant {% endif %}"
)
"""It has no special tokens, and the space that ends its header merges with a given reply."""

STEADY = {
    "folds system": FOLDS_SYSTEM,
    "space before reply": SPACE_BEFORE_REPLY,
    "channels": CHANNELS,
    "always thinks": ALWAYS_THINKS,
    "may think": MAY_THINK,
    "ends with eos": ENDS_WITH_EOS,
    "numbers its turns": NUMBERS_ITS_TURNS,
}
"""Those that never rewrite a turn."""


def tokenizer(template):
    return tiny.tokenizer(template, bos_token="<|endoftext|>")


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}
