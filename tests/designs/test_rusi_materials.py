"""The R/U/S/I evaluation's materials, and those that users add."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest
import tiny
from features import GOOD, SHIPPED, extended, write, written
from pydantic import ValidationError

import bridgelens as bl
from bridgelens import experiments
from bridgelens.designs.rusi import Materials, words


def drawn(materials, seed):
    """By split, each case with the template and the draws that wrote it."""
    calls = {}

    def write(template, level, **draws):
        scene = materials.write(template, level, **draws)
        calls[id(scene)] = scene, template, draws
        return scene

    splits = {}
    for case in replace(materials, write=write).cases(96, 16, seed):
        splits.setdefault(case.split, []).append((case, *calls[id(case.scenes[0])][1:]))
    return splits


@pytest.mark.parametrize("name", SHIPPED)
@pytest.mark.parametrize("seed", [0, 1])
def test_held_out_words_and_templates_are_never_fitted_on(name, seed):
    materials = SHIPPED[name]
    splits = drawn(materials, seed)
    templates = {split: {template for _, template, _ in some} for split, some in splits.items()}
    assert not templates["train"] & templates["validation"]
    fitted = templates["train"] | templates["validation"]
    assert not fitted & (templates["test"] | templates["held-out"])
    for pool in materials.words:
        used = {split: {w for *_, d in some for w in d[pool]} for split, some in splits.items()}
        assert not used["held-out"] & (used["train"] | used["validation"])
    types = {split: {case.words for case, *_ in some} for split, some in splits.items()}
    assert types["test"] <= types["train"]


@pytest.mark.parametrize("name", SHIPPED)
def test_cases_that_read_the_same_have_one_control_task_type(name):
    types = {}
    for case, *_ in drawn(SHIPPED[name], 0)["train"]:
        assert types.setdefault(repr(case.scenes), case.words) == case.words


@pytest.mark.parametrize("name", SHIPPED)
def test_materials_are_balanced(name):
    materials = SHIPPED[name]
    held = drawn(materials, 0)["held-out"]
    assert all(len({case.clusters[kind] for case, *_ in held}) == 16 for kind in (0, 1))
    for factor, values in materials.crossed.items():
        counts = Counter((draws[factor], case.target) for case, _, draws in held)
        assert len(counts) == 2 * len(values) and len(set(counts.values())) == 1
    assert Counter(case.target for case, *_ in held) == {0: 8, -1: 8}
    for case, *_ in held:
        low, high = case.scenes[0], case.scenes[-1]
        assert [(p, wrong, right) for p, right, wrong in low.questions] == list(high.questions)
        if low.place == high.place:  # Then only the order of the words may tell the level.
            assert sorted(" ".join(low.turns).split()) == sorted(" ".join(high.turns).split())


@pytest.mark.parametrize("name", SHIPPED)
def test_held_out_cases_span_many_templates_and_more_cases_keep_the_first(name):
    materials = SHIPPED[name]
    few, many = ([c for c in materials.cases(8, n, 3) if c.split == "held-out"] for n in (10, 144))
    assert few == many[:10] and materials.sample(10, 3) == materials.sample(144, 3)[:10]
    cases = materials.sample(144, 3) if len(materials.templates) == 72 else many
    assert Counter(Counter(case.clusters[0] for case in cases).values()) == {2: 72}


@pytest.mark.parametrize("sampled", [False, True])
def test_a_pilot_repeats_a_few_templates_and_words_and_knows_how_many_there_are(sampled):
    def counts(materials, n):
        cases = materials.sample(n, 0) if sampled else materials.cases(8, n, 0)
        shared = (case.clusters for case in cases if case.split == "held-out")
        return tuple(len(set(kind)) for kind in zip(*shared, strict=True))

    materials = SHIPPED["metaphor-me materials"]
    assert counts(replace(materials, _piloting=True), 192) == (24, 16, 16)
    assert counts(materials, 1500) == materials._available(sampled)


@pytest.mark.parametrize("pool", [words.COLOURS, words.PLACES, words.TOPICS])
def test_no_answer_begins_with_another(pool):
    assert not [(a, b) for a, b in pairwise(sorted(pool)) if b.startswith(a)]


@pytest.mark.parametrize("pool", [words.EVENTS, words.GISTS, words.QUALITIES])
def test_no_word_of_a_level_stands_in_two_entries(pool):
    assert len({word for entry in pool for word in entry}) == 2 * len(pool)


@pytest.mark.parametrize("name", [name for name, materials in SHIPPED.items() if materials.sham])
def test_the_sham_has_no_agent_and_the_renamed_version_differs_in_a_name(name):
    cases = [case for case in SHIPPED[name].sample(32, 0) if case.controls]
    assert len(cases) >= 16
    for case in cases:
        own, sham, renamed = (
            " ".join(scenes[0].turns).split() for scenes in (case.scenes, *case.controls.values())
        )
        assert not {"I", "You", "Your"} & set(sham)
        changed = {new for old, new in zip(own, renamed, strict=True) if old != new}
        assert changed and changed <= {"Sam", "Sam.", "Sam's"}


@pytest.mark.parametrize("name", SHIPPED)
def test_each_place_and_control_span_stands_once_in_its_scene(name):
    for case in SHIPPED[name].sample(400, 0):
        for scene in case.scenes:
            text = "\n".join([scene.system, *scene.turns])
            assert all(text.count(span) == 1 for span in (scene.place, scene.control) if span)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"templates": GOOD["templates"][:2]}, "three or more"),
        ({"templates": GOOD["templates"] * 2}, "all different"),
        ({"words": {"colours": ["red", "blue", "pink"]}}, "pools of 4"),
        ({"words": {}}, "pools of 4"),
        ({"words": {"colours": ["red", "blue", "pink", "red", "grey"]}}, "given twice"),
        ({"sham": write}, "both controls"),
        ({"levels": 1}, "two or more levels"),
        ({"crossed": {"first": []}}, "every crossed factor"),
        ({"write": lambda template, level, colours: template}, "must return a Scene"),
        ({"write": written(turns="Compare.")}, "list of texts"),
        ({"write": written(turns=["Compare."])}, "read the same"),
        ({"write": written(questions=[])}, "give each scene questions"),
        ({"write": written(questions=[("Alike?", " yes", " no")])}, "not balanced"),
    ],
)
def test_bad_materials_are_refused_before_a_model_is_needed(changes, message):
    with pytest.raises(bl.BridgelensError, match=f"'sameness'.*{message}"):
        extended(materials=Materials(**(GOOD | changes))).stages(4, 0)


@pytest.mark.parametrize("part", ["place", "control"])
def test_a_span_that_is_not_in_its_scene_is_named(part, tmp_path):
    study = extended(materials=Materials(**(GOOD | {"write": written(**{part: "Effect"})})))
    with pytest.raises(bl.BridgelensError, match=r"'Effect'.*is not in its"):
        experiments.run(study, model=tiny.chat_model(), n=2, out=tmp_path / "out", progress=False)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"name": "integration"}, "cannot be called"),
        ({"name": "My feature"}, "cannot be called"),
        ({"own": "by defintion"}, "Give Materials or"),
        ({"whose": Materials(**GOOD, levels=3)}, "two levels"),
    ],
)
def test_bad_features_are_refused(parts, message):
    with pytest.raises(ValidationError, match=message):
        extended(**parts)


# The verdict rule
