"""Live links and injection against a loop that ticks two stock copies by hand."""

import pytest
import tiny
import torch
from oracle import Copy, Link, close, differ

import bridgelens as bl

FIRST = {"A": [[11, 12, 13, 14, 15], [21, 22]], "B": [[31, 32, 33], [41, 42, 43, 44, 45, 46]]}
QUESTION = [[71, 72, 73, 74], [81, 82]]
CHOICES = [[5], [6, 7, 8]]
READ, WRITE = "blocks.1.hook_resid_post", "blocks.1.hook_resid_pre"
ROUTES = {
    "live": lambda source, target: bl.Splice(source, target, weight=2, live_weight=0.7),
    "inject": lambda source, target: bl.Inject(
        source, target, read=READ, write=WRITE, gain=0.8, transform=torch.tanh
    ),
}
WAYS = {"one way": ["BA"], "two way": ["BA", "AB"], "to itself": ["AA"]}
CASES = [(r, w) for r in ROUTES for w in WAYS if (r, w) != ("live", "to itself")]


class Pair:
    """One row. In a tick, each copy reads its partner as it was before the tick."""

    def __init__(self, stock, row, route, arrows):
        self.copies = {name: Copy(stock, rows[row]) for name, rows in FIRST.items()}
        self.held = {name: len(rows[row]) for name, rows in FIRST.items()}
        self.route, self.sources = route, {target: source for source, target in arrows}

    def tick(self, **tokens):
        before = {name: copy.fork() for name, copy in self.copies.items()}
        for name, token in tokens.items():
            options = self.options(before, self.sources[name]) if name in self.sources else {}
            token = before[name].choose() if token is None else token
            self.copies[name] = before[name].fork().read([token], **options)

    def options(self, before, name):
        source, held = before[name], self.held[name]
        if self.route == "live":
            return {"links": [Link(source, [2] * held + [0.7] * (len(source.ids) - held))]}
        message = 0.8 * source.outputs[1][0, -1].tanh()
        return {"edit": lambda layer, x, _: x + message * (layer == 1)}

    def score(self, prompt, choice, partner):
        start, total = dict(self.copies), 0
        for token in prompt:
            self.tick(A=token, **partner)
        for token in choice:
            total += self.copies["A"].logits.log_softmax(-1)[token]
            self.tick(A=token, **partner)
        self.copies = start
        return total


def linked(model, route, arrows):
    ctx = bl.Context(model)
    ctx.feed(FIRST)
    return ctx.fork(bl.Graph(*(ROUTES[route](*arrow) for arrow in arrows)))


@pytest.mark.parametrize(
    ("name", "route", "way"),
    # Two ways hold one way twice, so that is what every family is given.
    [(f, *case) for f in tiny.FAMILIES for case in CASES if f == "gpt2" or "two way" in case],
)
def test_generating_feeding_and_scoring_equal_a_loop_by_hand(name, route, way):
    stock, model = tiny.pair(name)
    ctx = linked(model, route, WAYS[way])
    ctx.generate("A", "B", max_tokens=3, stop=False)
    beside, idle = (ctx.score("A", QUESTION, CHOICES, alongside=a) for a in (["B"], []))
    ctx.feed({"A": QUESTION}, alongside=["B"])
    for row, question in enumerate(QUESTION):
        pair = Pair(stock, row, route, WAYS[way])
        for _ in range(3):
            pair.tick(A=None, B=None)
        for scores, partner in ((beside, {"B": None}), (idle, {})):
            close(scores[row], torch.stack([pair.score(question, c, partner) for c in CHOICES]))
        for token in question:
            pair.tick(A=token, B=None)
        for name, copy in pair.copies.items():
            assert ctx.tokens(name)[row] == copy.ids
            close(ctx.logits(name)[row], copy.logits)
    if way != "to itself":
        differ(beside, idle)


@pytest.mark.parametrize(("route", "way"), CASES)
def test_agents_fed_together_under_a_live_edge_go_tick_by_tick(llama, route, way):
    stock, model = llama
    ctx = linked(model, route, WAYS[way])
    inputs = {"A": QUESTION, "B": QUESTION[::-1]}
    ctx.feed(inputs)
    for row in range(2):
        pair = Pair(stock, row, route, WAYS[way])
        for t in range(4):
            pair.tick(**{n: rows[row][t] for n, rows in inputs.items() if t < len(rows[row])})
        for name, copy in pair.copies.items():
            close(ctx.logits(name)[row], copy.logits)


@pytest.mark.parametrize("route", ROUTES)
def test_the_order_of_agents_and_edges_leaks_no_tick(llama, route):
    forward, backward = (linked(llama[1], route, arrows) for arrows in (["BA", "AB"], ["AB", "BA"]))
    forward.generate("A", "B", max_tokens=4, temperature=1.0)
    backward.generate("B", "A", max_tokens=4, temperature=1.0)
    for name in "AB":
        assert forward.tokens(name) == backward.tokens(name)
        close(forward.logits(name), backward.logits(name))


def test_a_partner_that_stops_is_read_as_idle(llama):
    stock, model = llama
    ctx = linked(model, "inject", ["BA"])
    stop = ctx.fork().generate("B", max_tokens=2, stop=False)["B"].tokens[0][1]
    ctx.generate("A", "B", max_tokens=4, stop=[stop])
    pair = Pair(stock, 0, "inject", ["BA"])
    for step in range(4):
        pair.tick(A=None, **{"B": None} if step < 1 else {})
    assert [ctx.tokens(name)[0] for name in "AB"] == [pair.copies[name].ids for name in "AB"]
    close(ctx.logits("A")[0], pair.copies["A"].logits)


def test_a_live_pattern_keeps_each_key_in_one_column(llama):
    site = "blocks.0.attn.hook_pattern"
    ctx = linked(llama[1], "live", ["BA"])
    ctx = ctx.fork(ctx.graph + bl.Record("A", site))
    ctx.generate("A", "B", max_tokens=3, stop=False)
    seen = (ctx.cache("A")[site][0, 0] > 0).int().tolist()
    assert seen[0] == [1, 1, 1, 0, 0, *[1] * 6, 0, 0]
    assert seen[2] == [1] * 13


def test_the_normaliser_is_equation_3():
    torch.manual_seed(0)
    outputs, inputs = torch.randn(51, 8) * 3 + 1, torch.randn(51, 8) * 2
    normaliser = bl.Normaliser.fit(outputs, inputs)
    sigma = inputs.pow(2).mean(1).sqrt().median()
    state = outputs.mean(0) + torch.tensor([900.0, -900, 1, 1, 1, 1, 1, 1])
    clipped = torch.tensor([5 * outputs[:, 0].std(), -5 * outputs[:, 1].std(), 1, 1, 1, 1, 1, 1])
    close(normaliser(state), sigma * clipped / clipped.pow(2).mean().sqrt())
    close(normaliser(outputs.mean(0) + 1e-4), torch.full((8,), 0.1), atol=1e-3)


def test_a_live_span_is_read_only_once_its_match_is_complete(llama):
    site = "blocks.0.attn.hook_beta"
    ctx = bl.Context(llama[1])
    ctx.feed({"A": "My word", "B": "Your"})
    link = bl.Splice("B", "A", weight=0, live_weight=5, span=bl.Span("queen is the"))
    ctx = ctx.fork(bl.Graph(link, bl.Record("A", site)))
    ctx.feed({"A": [21] * 6, "B": " code queen is the tower"})
    assert (ctx.cache("A")[site][0, :, 0] > 0).tolist() == [False] * 4 + [True] * 2


def test_a_patch_follows_a_partner_alongside_a_score(llama):
    ctx = bl.Context(llama[1])
    ctx.feed({"A": [5, 6], "B": [7, 8]})
    ctx = ctx.fork(bl.Graph(bl.Patch("B", "A", "blocks.2.hook_resid_post")))
    scores = ctx.score("A", [9, 10], [[3]], alongside=["B"])
    ctx.feed({"A": [9, 10]}, alongside=["B"])
    close(scores[0, 0], ctx.logits("B")[0].log_softmax(-1)[3])


@pytest.mark.parametrize("positions", [None, -3, -2])
def test_questions_that_share_an_opening_in_a_live_loop_equal_each_alone(llama, positions):
    ctx = linked(llama[1], "live", ["BA", "AB"])
    edges = bl.Steer("A", WRITE, torch.ones(32), positions=positions), bl.Record("A", READ)
    ctx = ctx.fork(ctx.graph + bl.Graph(*edges))
    questions = [(prompt, CHOICES) for prompt in ([7, 8, 9, 10], [7, 8, 9], [7, 8, 9, 11, 12])]
    options = {"alongside": ["B"], "cache": True}
    together = ctx.score_many("A", questions, **options)
    for question, (scores, cache) in zip(questions, together, strict=True):
        alone, its_cache = ctx.score("A", *question, **options)
        close(scores, alone)
        close(cache[READ], its_cache[READ])
