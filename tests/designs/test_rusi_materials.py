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
    watched = replace(materials, write=write)
    for case in [*watched._fitting(96, seed), *watched._held_out(16, seed)]:
        splits.setdefault(case.split, []).append((case, *calls[id(case.scenes[0])][1:]))
    return splits


@pytest.mark.parametrize("name", SHIPPED)
@pytest.mark.parametrize("seed", [0, 1])
def test_held_out_words_and_templates_are_never_fitted_on(name, seed):
    materials = SHIPPED[name]
    splits = drawn(materials, seed)
    templates = {split: {template for _, template, _ in some} for split, some in splits.items()}
    assert not templates["train"] & templates["validation"]
    assert not templates["held-out"] & (templates["train"] | templates["validation"])
    assert templates["test"] <= templates["validation"]
    for pool in materials.words:
        used = {split: {w for *_, d in some for w in d[pool]} for split, some in splits.items()}
        assert not used["held-out"] & (used["train"] | used["validation"])
        assert not used["train"] & used["validation"]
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
        counts = Counter(draws[factor] for *_, draws in held)
        assert len(counts) == len(values) and len(set(counts.values())) == 1
    for case, *_ in held:
        low, high = case.scenes[0], case.scenes[-1]
        assert [(p, wrong, right) for p, right, wrong in low.questions] == list(high.questions)
        if low.place == high.place:  # Then only the order of the words may tell the level.
            assert sorted(" ".join(low.turns).split()) == sorted(" ".join(high.turns).split())


@pytest.mark.parametrize("name", SHIPPED)
def test_each_of_72_cases_has_its_own_template_and_words_and_more_cases_keep_the_first(name):
    materials = SHIPPED[name]
    draw = materials._sample if len(materials.templates) == 72 else materials._held_out
    cases = draw(72, 3)
    assert [len({case.clusters[kind] for case in cases}) for kind in range(3)] == [72] * 3
    assert cases == draw(144, 3)[:72]


@pytest.mark.parametrize("pool", [words.COLOURS, words.PLACES, words.word_list("topics")])
def test_no_answer_begins_with_another(pool):
    assert not [(a, b) for a, b in pairwise(sorted(pool)) if b.startswith(a)]


@pytest.mark.parametrize(
    "pool", [words.word_list("events"), words.word_list("gists"), words.word_list("qualities")]
)
def test_no_word_of_a_level_stands_in_two_entries(pool):
    assert len({word for entry in pool for word in entry}) == 2 * len(pool)


@pytest.mark.parametrize("name", [name for name, materials in SHIPPED.items() if materials.sham])
def test_the_sham_has_no_agent_and_the_renamed_version_differs_in_a_name(name):
    for case in SHIPPED[name]._sample(32, 0, controlled=True):
        own, sham, renamed = (
            " ".join(scenes[0].turns).split() for scenes in (case.scenes, *case.controls.values())
        )
        assert not {"I", "You", "Your"} & set(sham)
        changed = {new for old, new in zip(own, renamed, strict=True) if old != new}
        assert changed and changed <= {"Sam", "Sam.", "Sam's"}


@pytest.mark.parametrize("name", SHIPPED)
def test_each_place_and_control_span_stands_once_in_its_scene(name):
    for case in SHIPPED[name]._sample(400, 0):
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
