"""Two copies pass each other a normalised hidden state at every tick."""

import bridgelens as bl

model = bl.load("HuggingFaceTB/SmolLM2-135M-Instruct")
read, write = "blocks.19.hook_resid_post", "blocks.19.hook_resid_pre"

# Calibrate on unlinked text. The first token is left out: its state is far larger than the rest.
plain = bl.Context(model, bl.Graph(bl.Record("A", read, write)))
plain.feed({"A": "We walked to the market, bought some bread and talked about the weather."})
cache = plain.cache("A")
normaliser = bl.Normaliser.fit(cache[read][0, 1:], cache[write][0, 1:])

ctx = bl.Context(model)
ctx.feed({"A": "Today I am thinking about", "B": "The ocean is full of whales and"})
for gain in (0.0, 0.5):
    link = {"read": read, "write": write, "gain": gain, "transform": normaliser}
    loop = ctx.fork(bl.Graph(bl.Inject("B", "A", **link), bl.Inject("A", "B", **link)))
    for agent, said in loop.generate("A", "B", max_tokens=10).items():
        print(f"gain {gain}, {agent}: {said.text[0]!r}")
