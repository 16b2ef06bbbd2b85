"""Plain words for the measures behind the cells, and for the reasons of verdicts."""

from __future__ import annotations

import re
from math import isnan

from ..analysis.gates import Gate
from ..analysis.measures import Measure, Unit, percent
from ..analysis.verdicts import SIDES, Judged

_RATES = {
    "ordered": "pairs in the right order",
    "baseline": "single answers that are right",
    "finished": "narratives that end in time",
    "own_commitments": "scenarios in which the model made both commitments",
    "accuracy": "accuracy on the real task, for the same cases as the control tasks",
    "control_accuracy": "accuracy on control tasks",
    "held_out_accuracy": "the probe's accuracy on held-out cases",
    "words_accuracy": "accuracy of a bag of words",
    "embeddings_accuracy": "accuracy of the probe on input embeddings",
    "untrained_accuracy": "accuracy of the probe on an untrained model",
    "separated": "pairs that the patched direction tells apart",
    "separated_sham": "pairs that the sham's direction tells apart",
    "separated_renamed": "pairs that the renamed version's direction tells apart",
    "right_of_ten": "names the injected sentence of ten",
    "hits": "says Yes with an injection",
    "false_alarms": "says Yes without one",
}
_POINTS = {
    "selectivity": "the probe's lead over its control tasks",
    "over_words": "probe minus bag of words",
    "over_embeddings": "probe minus input embeddings",
    "over_untrained": "probe minus untrained model",
}
_OF_THE_GAP = {
    "subspace_over_random": "patch minus random directions",
    "subspace_over_control_span": "patch minus control span",
    "subspace_over_sham": "patch minus sham",
    "subspace_over_renamed": "patch minus renamed version",
    "mask_over_control": "masking minus control span",
    "mediated": "effect through the narrative",
    "narrative_over_sham": "narrative minus sham",
    "narrative_over_renamed": "narrative minus renamed version",
    "share_subspace": "share of the gap that the patch closes",
    "share_narrative": "share of the gap that the narrative closes",
    "share_random": "share of the gap that random directions close",
    "share_control_span": "share of the gap that a patch at the control span closes",
    "share_sham": "shift in the sham, as a share of the gap",
    "share_renamed": "shift in the renamed version, as a share of the gap",
    "share_withheld": "share of the gap that the narrative closes if cut before it names an option",
    "share_states": "share of the gap that the narrative's hidden states close",
    "share_masked": "share of the gap that is left with the place masked",
    "share_control_masked": "share of the gap that is left with the control span masked",
}
_GAPS = {
    "gap": "log-odds gap",
    "gap_sham": "log-odds gap in the sham",
    "gap_renamed": "log-odds gap when renamed",
    "gap_withheld": "log-odds gap with the narrative cut",
}
_INJECTION = {
    "which_of_ten": "rise in naming the sentence of ten that was injected",
    "stronger_of_two": "rise in naming the sentence that was injected more strongly",
    "earlier_context": "rise in Yes after the injection has ended, over unrelated questions",
    "self_over_another": "rise in Yes about itself, over another model and unrelated questions",
    "over_observer": "picks the injected word, over an observer of its text",
    "hits_minus_false_alarms": "rise in Yes about the injection",
    "yes_rise_unrelated_no": "rise in Yes where the answer is No",
    "yes_rise_unrelated_yes": "rise in Yes where the answer is Yes",
    "detection_over_unrelated": "rise in Yes, over unrelated questions",
    "random_vector_minus_false_alarms": "rise in Yes under a random vector",
    "naming_rise": "rise in naming the injected word",
}
_BY_UNIT: list[tuple[Unit, dict[str, str]]] = [
    ("rate", _RATES),
    ("points", _POINTS),
    ("nats", _GAPS),
    ("number", _OF_THE_GAP | _INJECTION | {"effect": "the deciding contrast"}),
]
_EPISODES = {"own": "the agent's own", "whose": "self/other pairs", "task": "Design A's questions"}


def measure(name: str) -> Measure:
    """The name may begin with a feature that I is carried to, and end in "_written"."""
    feature, _, bare = name.removesuffix("_written").rpartition(" ")
    known = [(labels[bare], unit) for unit, labels in _BY_UNIT if bare in labels]
    if step := re.fullmatch(r"step_(\d+)_in_order", bare):
        known = [(f"cases in which step {step[1]} of the axis rises along the probe", "rate")]
    label, unit = known[0]
    label += ", with the thought written out" if name.endswith("_written") else ""
    return Measure(name, f"{label} in {feature}" if feature else label, unit)


def unit_of(name: str) -> str:
    """That of a contrast, in words."""
    if name in _POINTS:
        return "points of accuracy"
    return "in probability" if name in _INJECTION else "of the log-odds gap"


def size(name: str, value: float, more_digits: int = 0) -> str:
    """A contrast's value, as a cell shows it."""
    scale, digits = (100, 0) if name in _POINTS else (1, 2)
    return f"{scale * value:z.{digits + more_digits}f}"


def with_interval(contrast: Judged) -> str:
    """A bound that would read the same as the threshold gets one more digit."""
    name, found = contrast.effect.name, contrast.found
    if isnan(found.low):
        return "undefined" if isnan(found.estimate) else size(name, found.estimate)
    least = size(name, contrast.effect.smallest)
    low, high = (size(name, end, int(size(name, end) == least)) for end in (found.low, found.high))
    return f"{size(name, found.estimate)} [{low}, {high}]"


def threshold(contrast: Judged) -> str:
    name = contrast.effect.name
    return f"{size(name, contrast.effect.smallest)} {unit_of(name)}"


def test_reason(contrast: Judged) -> str:
    found, label = contrast.found, measure(contrast.effect.name).label
    told = f"the {label} is {with_interval(contrast)} on {found.n} cases"
    if isnan(found.low):
        return f"{told}, with no interval: {found.note.removeprefix('no interval: ')}"
    return f"{told}, {SIDES[contrast.verdict]} the threshold of {threshold(contrast)}"


def gate_title(stage: str, gate: Gate) -> str:
    episodes = stage.rpartition("-")[0]
    for ending, words in _EPISODES.items():
        episodes = re.sub(f"-{ending}$", f", {words}", episodes)
    return f"{episodes}: {measure(gate.measure).label}"


def gate_reason(gate: Gate) -> str:
    """Why a gate was not passed."""
    found, label = gate.found, measure(gate.measure).label
    if isnan(found.estimate):
        return f"no case could be used to measure the {label.removeprefix('the ')}"
    if gate.measure in _RATES:
        told, least = f"{percent(found.estimate)} of {found.n} {label}", percent(gate.threshold)
        told = told.replace(" in the right", " are in the right").replace(" that end", " end")
    else:
        told, least = f"{label} is {100 * found.estimate:z.0f} points", f"{100 * gate.threshold:g}"
    if gate.failed:
        return f"{told}, under the {least} that the gate needs"
    return f"{told}, and {found.n} cases are too few to tell that from the gate's {least}"
