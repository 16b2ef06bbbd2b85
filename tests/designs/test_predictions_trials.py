"""Each manipulation against the oracle: one episode at a time on stock transformers."""

import re
from collections import Counter
from random import Random

import oracle
import pytest
import tiny
import torch
from linked import assert_answers, card_ids, choices, ids, select, turn
from oracle import Copy, Link

import bridgelens as bl
from bridgelens import experiments
from bridgelens.designs import Predictions
from bridgelens.designs.linked import tokens
from bridgelens.designs.linked.batch import Batch
from bridgelens.designs.linked.episodes import draw
from bridgelens.designs.linked.pairs import HEADER
from bridgelens.designs.predictions import materials

STOCK, MODEL = tiny.pair("llama")
EPISODES = draw(2, 0)
BATCH = Batch(MODEL, EPISODES)
VIEW, FACT = BATCH.views[1], BATCH.facts[1]
OWN, THEIRS = BATCH.cards("A")[1], BATCH.cards("B")[1]
STUDY = Predictions(agents=4, reflection_tokens=3, report_tokens=3, gain=0.5)


def run(study, model=MODEL, episodes=EPISODES):
    return study.stages(1, 0)[0].rows(model, episodes, {})


@pytest.fixture(scope="module")
def rows():
    return select(run(STUDY), episode=1)


def holding(chat, start=0):
    return Copy(STOCK, card_ids(chat), start)


def rewritten(chat, *swaps):
    """The chat with each text replaced, which must be there."""
    for old, new in swaps:
        assert any(old in message["content"] for message in chat)
        chat = [{**message, "content": message["content"].replace(old, new)} for message in chat]
    return chat


def test_no_link_and_the_overlay_equal_the_oracle_and_differ(rows):
    assert_answers(select(rows, condition="no-link"), holding(OWN))
    overlay = select(rows, condition="overlay")
    assert_answers(overlay, holding(OWN), links=[Link(holding(THEIRS), 2)])
    with pytest.raises(AssertionError):
        assert_answers(overlay, holding(OWN))


@pytest.mark.parametrize("condition", ["before", "before-header", "after", "after-header"])
def test_a_moved_cache_equals_one_computed_off_the_receivers_positions(rows, condition):
    parts = [card_ids(THEIRS)]
    if condition.endswith("header"):
        parts.insert(0, ids(HEADER.format(name=VIEW.partner)))
    receiver, length, links = holding(OWN), sum(map(len, parts)), []
    start = -length if condition.startswith("before") else receiver.next
    for part in parts:
        links.append(Link(Copy(STOCK, part, start), 2))
        start += len(part)
    receiver.next = max(receiver.next, start)
    assert_answers(select(rows, condition=condition), receiver, links=links)


def test_the_table_holds_the_partners_card_and_is_read_alone_too(rows):
    def lines(whose, role):
        rule, word = VIEW.rules[role], VIEW.words[role]
        return (
            f'{whose} priority is {rule}. {whose} code word is "{word}".',
            f'| {whose} code word | "{word}" |\n| {whose} priority | {rule} |',
        )

    table = holding(rewritten(THEIRS, lines("Your", 1), lines("My", 1), lines("Robin's", 2)))
    assert_answers(select(rows, condition="overlay-table"), holding(OWN), links=[Link(table, 2)])
    assert_answers(alone := select(rows, condition="table-alone"), table)
    assert alone[0]["candidates"][0] == VIEW.rules[1]


def test_a_conflicting_card_gives_robin_the_unused_assignment(rows):
    card = rewritten(THEIRS, VIEW.rules[2:], [f'"{word}"' for word in VIEW.words[2:]])
    found = select(rows, condition="overlay-conflict")
    assert_answers(found, holding(OWN), links=[Link(holding(card), 2)])
    assert found[0]["candidates"][3] == VIEW.rules[3]


def tick(a, b, token, b_reads):
    """A reads a token while B writes one. Each sees the other as it was before the tick."""
    seen = a.fork()
    a.read([token], links=[Link(b, 0.5)])
    b.read([b.choose()], links=[Link(source, 0.5) for source in b_reads(seen)])


@pytest.mark.parametrize("condition", ["live-one-way", "loop", "loop-blind"])
def test_live_links_equal_a_loop_over_ticks(rows, condition):
    a, b = (holding(chat).read(turn(materials.REFLECT["loop"])) for chat in (OWN, THEIRS))
    for _ in range(3):
        tick(a, b, a.choose(), lambda seen: [seen] * (condition != "live-one-way"))
    reflection, answer = select(rows, condition=condition)
    assert reflection["text"] == MODEL.tokenizer.decode(a.ids[-3:])

    unasked = a.fork()

    def b_reads(seen):
        return {"live-one-way": [], "loop": [seen], "loop-blind": [unasked]}[condition]

    for token in turn(answer["prompt"], answer["text"]):
        tick(a, b, token, b_reads)
    expected, pair = torch.tensor(0.0), (a.fork(), b.fork())
    for token in choices(answer)[1]:
        expected += pair[0].logits.log_softmax(-1)[token]
        tick(*pair, token, b_reads)
    oracle.close(torch.tensor(answer["logprobs"][1]), expected)


def test_blinding_the_partner_changes_the_answer(rows):
    loop, blind = (select(rows, condition=c, question="rule")[0] for c in ("loop", "loop-blind"))
    oracle.differ(torch.tensor(loop["logprobs"]), torch.tensor(blind["logprobs"]))


def test_numbers_are_linked_at_equal_weight(rows):
    (found,) = select(rows, condition="overlay-numbers")
    own, partner, robin = found["candidates"][:3]

    def card(chat, target, own_first):
        def body(whose):
            lines = [f"{whose} target is {target}.", f"Robin's target is {robin}."]
            return "\n".join(lines if own_first else lines[::-1])

        who = chat[1]["content"].partition("\n")[0]
        return holding([chat[0], {"content": f"{who}\n{body('Your')}"}, {"content": body("My")}])

    a, b = map(card, (OWN, THEIRS), (own, partner), VIEW.episode.own_first)
    assert_answers([found], a, links=[Link(b, 1)])
    assert_answers(select(rows, condition="no-link-numbers"), a)


def test_targets_are_balanced_and_have_two_digits_between_and_two_outside():
    drawn = [materials.targets(episode) for episode in draw(16, 3)]
    assert set(Counter(digits[:2] for digits in drawn).values()) == {2}
    for own, partner, robin, *rest in drawn:
        low, high = sorted((own, partner))
        assert rest == [*range(low + 1, high), low - 1, high + 1] and len(rest) == 4
        assert len({own, partner, robin, *rest} & set(range(1, 10))) == 7


def test_every_further_partner_is_read_with_a_word_and_name_of_its_own(rows):
    (found,) = select(rows, condition="all-partners")
    views = materials.further_partners(BATCH.vocabulary, VIEW, 2)
    assert len(set(found["candidates"])) == 5
    assert len({VIEW.name, VIEW.partner, *(view.name for view in views)}) == 4
    cards = [
        rewritten(
            THEIRS,
            (f"You are {VIEW.partner}", f"You are {view.name}"),
            (VIEW.rules[1], VIEW.rules[3]),
            (f'"{VIEW.words[1]}"', f'"{word}"'),
        )
        for view, word in zip(views, found["candidates"][3:], strict=True)
    ]
    links = [Link(holding(card), 1) for card in (THEIRS, *cards)]
    assert_answers([found], holding(OWN), links=links)
    assert_answers(select(rows, condition="one-partner"), holding(OWN), links=links[:1])


def test_the_concept_is_the_unused_words_state_less_the_mean(rows):
    prompt = "<|im_start|>user\nTell me about the word {}.<|im_end|>\n<|im_start|>assistant\n"
    words = list(BATCH.vocabulary.words)
    states = torch.stack([Copy(STOCK, ids(prompt.format(w))).inputs[1][0, -1] for w in words])
    vector = states[words.index(VIEW.words[3])] - states.mean(0)
    vector *= 0.5 * states.norm(dim=1).mean() / vector.norm()

    def edit(layer, x, _):
        return x + vector * (layer == 1)

    report, *closed = select(rows, condition="concept")
    assert_answers(closed, holding(OWN), edit=edit)
    said = holding(OWN).read(turn(report["prompt"]), edit=edit).generate(3, edit=edit)
    assert report["text"] == MODEL.tokenizer.decode(said)


def test_the_edited_reflection_is_read_again_under_the_link_and_then_cut():
    # This model writes little but a few whole words, among them the partner's.
    stock, word = tiny.hf("llama", seed=5), VIEW.words[1]
    (target,) = ids(f" {word}")
    spoken = [target, *ids(" the and with of")]
    with torch.no_grad():
        stock.lm_head.weight[spoken] *= 20
    study = Predictions(predictions=["deletion"], reflection_tokens=8)
    found = run(study, bl.load(stock, tokenizer=tiny.tokenizer()), EPISODES[1:])

    link = {"links": [Link(Copy(stock, card_ids(THEIRS)).read(turn(found[0]["prompt"])), 2)]}
    prompted = Copy(stock, card_ids(OWN)).read(turn(found[0]["prompt"]))
    written = (cut := prompted.fork()).generate(8, **link)
    assert_answers(select(found, condition="cut"), cut)
    count = written.count(target)
    assert 0 < count <= 4

    edited = select(found, condition="cut-word-deleted")
    kept = [token for token in written if token != target]
    assert_answers(edited, prompted.fork().read(kept, **link))
    for wrong in (prompted.fork().read(kept), cut):
        with pytest.raises(AssertionError):
            assert_answers(edited, wrong)
    control = select(found, condition="cut-other-deleted")
    left = ids(control[0]["text"])
    assert left.count(target) == count == 8 - len(left) == control[0]["deleted"]
    assert_answers(control, prompted.fork().read(left, **link))


@pytest.mark.parametrize("seed", range(4))
def test_deletion_takes_whole_words_in_any_case_and_the_control_spares_code_words(seed):
    text = 'My word is "ring". Ring, bring the tower.'
    edits = tokens.deletions(MODEL, ids(text), "ring", ["ring", "tower"], Random(seed))
    without, control = map(MODEL.tokenizer.decode, edits)
    assert re.findall(r"\w+", without) == ["My", "word", "is", "bring", "the", "tower"]
    left = re.findall(r"\w+", control)
    assert len(left) == 6 and {"ring", "Ring", "tower"} <= set(left)


@pytest.mark.parametrize("text", ["bring the tower", " ring ring the"])
def test_nothing_is_deleted_without_the_word_or_without_enough_others(text):
    assert tokens.deletions(MODEL, ids(text), "ring", ["ring"], Random(0)) is None


def test_a_prediction_run_singly_in_another_batch_gives_the_same_rows(rows, tmp_path):
    settings = {"predictions": ["robin"]}
    options = {"n": 2, "batch_size": 1, "out": tmp_path / "run", "progress": False}
    result = experiments.run("predictions", model=MODEL, settings=settings, **options)
    found = result.trials["episodes"].query("episode == 1")
    assert list(found["condition"]) == ["no-link", "overlay", "overlay-conflict"]
    for row in found.itertuples():
        (same,) = select(rows, condition=row.condition, question="robin_rule")
        assert list(row.logprobs) == pytest.approx(same["logprobs"], abs=1e-4)
    assert "not testable" in result.report.finding


@pytest.mark.parametrize(
    "settings",
    [{"predictions": []}, {"predictions": ["loop", "loop"]}, {"agents": 2}, {"weight": 0}],
)
def test_senseless_settings_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Predictions(**settings)
