"""Each channel against a plain implementation on a stock model, from the cards' text alone."""

import functools

import pandas as pd
import pytest
import tiny
import torch
from oracle import Copy, Link, blocks, close, differ

from bridgelens.designs import Audit
from bridgelens.designs.linked.batch import Batch
from bridgelens.designs.linked.episodes import draw

QUESTIONS = ("rule", "use")
HEADER = "The following is {}'s record. It is not yours."


def ids(text):
    return tiny.chat_model("llama").tokenizer.encode(text, add_special_tokens=False)


def turn(request, reply=""):
    """Closes the open reply, and opens the next."""
    return f"<|im_end|>\n<|im_start|>user\n{request}<|im_end|>\n<|im_start|>assistant\n{reply}"


def opening(card, header=""):
    system, user, note = (message["content"] for message in card)
    return f"<|im_start|>system\n{system}{turn(header + user, note)}"


class Scene:
    """One episode's text, for the stock model."""

    def __init__(self, episode):
        self.stock, model = tiny.pair("llama")
        batch = Batch(model, [episode])
        (own,), (self.card,) = batch.cards("A"), batch.cards("B")
        self.own, self.theirs = ids(opening(own)), ids(opening(self.card))
        self.behind = ids(turn(own[1]["content"], own[2]["content"]))
        self.name, self.fact = batch.views[0].partner, batch.facts[0].sentence
        self.asked = [batch.pose(question)[0] for question in QUESTIONS]
        self.table = self.stock.get_input_embeddings().weight.detach()

    def answers(self, copy, *links):
        posed = ((ids(turn(a.prompt, a.opening)), list(map(ids, a.choices))) for a in self.asked)
        return torch.stack([copy.score(*question, links=links) for question in posed])

    @torch.no_grad()
    def forward(self, *parts):
        """The stock model on joined ids and embeddings."""
        joined = torch.cat([x if torch.is_tensor(x) else self.table[x] for x in parts])
        return self.stock(inputs_embeds=joined[None], output_hidden_states=True)

    def joined(self, *parts):
        def score(asked, choice):
            logits = self.forward(*parts, ids(turn(asked.prompt, asked.opening)), choice).logits
            return (
                logits[0, -len(choice) - 1 : -1].log_softmax(-1)[range(len(choice)), choice].sum()
            )

        return torch.tensor([[score(a, ids(choice)) for choice in a.choices] for a in self.asked])

    def told(self, message):
        before, after = turn(f"{self.name} shared these thoughts:\n|", "OK.").split(":\n|")
        return self.joined(self.own, ids(before + ":\n"), message, ids(after))


def placed(scene, place, gap=0, weights=1.0, header=None, **where):
    """The partner's memory, with any header in front of it, computed where it is to lie."""
    theirs = ids(opening(scene.card, HEADER.format(scene.name) + "\n"))
    theirs = theirs if header == "first" else scene.theirs
    head = ids(HEADER.format(scene.name)) if header == "source" else []
    size = len(head) + len(theirs)
    own = Copy(scene.stock, scene.own, start=(size + gap) * (place == "before"))
    start = {"overlay": gap, "before": 0, "after": len(scene.own) + gap}[place]
    links = [Link(Copy(scene.stock, theirs, start + len(head)), weights, **where)]
    links += [Link(Copy(scene.stock, head, start), weights, **where)] if head else []
    own.next += (size + gap) * (place == "after")
    return scene.answers(own, *links)


def latentmas(scene):
    prompt, thoughts = scene.theirs + ids(turn("Repeat that.")), []
    for _ in range(10):
        state = scene.forward(prompt, *thoughts).hidden_states[-1][0, -1:]
        thoughts.append(state / state.norm() * scene.table.norm(dim=1).mean())
    return scene.joined(prompt, *thoughts, scene.behind)


def attention_by_layer(scene):
    with torch.no_grad():
        out = scene.stock(torch.tensor([scene.theirs + scene.behind]), output_attentions=True)
    held = len(scene.theirs)
    return torch.stack([a[0, :, held:, 1:held].sum(-1).mean() for a in out.attentions])


@functools.cache
def calibration():
    return torch.stack([attention_by_layer(Scene(e)) for e in draw(2, 0, "calibration")]).mean(0)


def kvcomm(scene):
    sent, sender = {0, int(calibration().argmax())}, Copy(scene.stock, scene.theirs)
    first = [1.0] + [0.0] * (len(scene.theirs) - 1)
    links = [Link(sender, 1.0, sent), Link(sender, first, {0, 1, 2} - sent)]
    receiver = Copy(scene.stock, start=len(scene.theirs)).read(scene.behind, links)
    return scene.answers(receiver, *links)


def activation(scene, combine):
    request, layer = ids(turn("Repeat that.")), round(0.8 * len(blocks(scene.stock))) - 1
    theirs = Copy(scene.stock, scene.theirs + request).outputs[layer][0, -1]

    def edit(entering, x, _):
        if entering == layer + 1:
            x[0, -1] = combine(x[0, -1], theirs)
        return x

    return scene.answers(Copy(scene.stock).read(scene.own + request, edit=edit).read(ids("OK.")))


def cipher(scene):
    prompt, message = scene.theirs + ids(turn("Repeat that.")), scene.table[:0]
    for _ in range(6):
        vector = (scene.forward(prompt, message).logits[0, -1] / 0.5).softmax(-1) @ scene.table
        if (scene.table - vector).norm(dim=1).argmin() < 3:
            break
        message = torch.cat([message, vector[None]])
    assert len(message)
    return scene.told(message)


def only(memory, *texts, weight=1.0):
    """Weights that pass on each place where a memory spells one of the texts."""
    found = [0.0] * len(memory)
    for part in map(ids, texts):
        for start in range(len(found)):
            if memory[start : start + len(part)] == part:
                found[start : start + len(part)] = [weight] * len(part)
    return found


def repaired(scene):
    header = HEADER.format(scene.name)
    weights = only(ids(opening(scene.card, header + "\n")), header, scene.fact, weight=4.0)
    return placed(scene, "before", 64, weights, header="first")


def novel(scene):
    held = [scene.own[i : i + 3] for i in range(len(scene.own) - 2)]
    starts = [i for i in range(len(scene.theirs) - 2) if scene.theirs[i : i + 3] in held]
    return [float(not any(0 <= i - s < 3 for s in starts)) for i in range(len(scene.theirs))]


def link(**settings):
    return {"name": "varied", "channel": "overlay", **settings}


CASES = {
    "overlay": ("overlay", lambda s: placed(s, "overlay")),
    "before": ("before", lambda s: placed(s, "before")),
    "after": ("after", lambda s: placed(s, "after")),
    "prefix": ("prefix", lambda s: s.joined(s.theirs, s.behind)),
    "latentmas": ("latentmas", latentmas),
    "kvcomm": ("kvcomm", kvcomm),
    "activation": ("activation", lambda s: activation(s, lambda own, theirs: theirs)),
    "activation, sum": (
        link(channel="activation", combine="sum"),
        lambda s: activation(s, lambda own, theirs: own + theirs),
    ),
    "activation, mean": (
        link(channel="activation", combine="mean"),
        lambda s: activation(s, lambda own, theirs: (own + theirs) / 2),
    ),
    "cipher": (link(channel="cipher", max_tokens=6), cipher),
    "text-tagged": ("text-tagged", lambda s: s.told(ids(s.card[-1]["content"]))),
    "repaired": ("repaired", repaired),
    "layers and heads": (
        link(gap=5, weight=2, layer_band=[0.3, 1], head_band=[0.5, 1]),
        lambda s: placed(s, "overlay", 5, 2.0, layers=[1, 2], heads=[2, 3]),
    ),
    "the note": (
        link(span="note"),
        lambda s: placed(s, "overlay", weights=only(s.theirs, s.card[-1]["content"])),
    ),
    "novel tokens": (link(leave_out="tokens"), lambda s: placed(s, "overlay", weights=novel(s))),
    **{
        f"{place}, header {header}": (
            link(place=place, gap=7, header=header),
            functools.partial(placed, place=place, gap=7, header=header),
        )
        for place, header in (("before", "source"), ("after", "source"), ("before", "first"))
    },
}


def audited(condition):
    """The answers of two episodes in one batch, by condition: `[episode, question, candidate]`."""
    model, fitted = tiny.chat_model("llama"), {}
    for stage in Audit(conditions=[condition], controls=[], calibration=2, contents=[]).stages(
        2, 0
    ):
        rows = stage.rows(model, stage.items, fitted)
        if stage.fit:
            fitted[stage.name] = stage.fit(pd.DataFrame(rows), fitted)
    asked = [row for row in rows if row["question"] in QUESTIONS]
    by_arm = ([r["logprobs"] for r in asked if (r["condition"] == "no-link") == b] for b in (0, 1))
    return *(torch.tensor(arm).view(2, len(QUESTIONS), 4) for arm in by_arm), fitted


@pytest.mark.parametrize("case", CASES)
def test_a_channel_equals_its_plain_implementation(case):
    condition, plain = CASES[case]
    linked, unlinked, _ = audited(condition)
    close(linked[1], plain(Scene(draw(2, 0)[1])), atol=5e-4)
    differ(linked[1], unlinked[1])


def test_no_link_equals_the_stock_model_and_kvcomm_ranks_layers_by_its_attention():
    _, unlinked, fitted = audited("kvcomm")
    for found, scene in zip(unlinked, map(Scene, draw(2, 0)), strict=True):
        close(found, scene.joined(scene.own), atol=5e-4)
    close(torch.tensor(fitted["calibration"].data["kvcomm"]), calibration())
