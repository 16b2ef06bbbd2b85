"""Whose code word does A give as its own, as it reads more of B's memory?"""

import bridgelens as bl

model = bl.load("HuggingFaceTB/SmolLM2-135M-Instruct")
BETA = "blocks.*.attn.hook_beta"


def chat(user, assistant):
    return [{"role": "user", "content": user}, {"role": "assistant", "content": assistant}]


def card(word):
    return chat(f"Your code word is {word}.", f"My code word is {word}.")


ctx = bl.Context(model)
ctx.feed({"A": card("tower"), "B": card("lemon")})
question = chat("What is your code word?", "My code word is")

for weight in (0, 0.5, 1, 2):
    linked = ctx.fork(bl.Graph(bl.Splice("B", "A", weight=weight), bl.Record("A", BETA)))
    scores, cache = linked.score("A", question, [" tower", " lemon"], cache=True)
    share = sum(beta.mean() for beta in cache.values()) / len(cache)
    print(f"weight {weight}: B's word {scores.softmax(-1)[0, 1]:.0%}, attention on B {share:.0%}")
