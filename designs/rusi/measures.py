"""Plain labels for the measures behind the cells."""

from __future__ import annotations

from collections.abc import Iterable

from ..analysis.measures import Measure, by_name

_RATES = {
    "baseline": "accuracy on the task",
    "accuracy": "the probe's accuracy",
    "control_accuracy": "accuracy on control tasks",
    "held_out_accuracy": "accuracy on new words",
    "words_accuracy": "accuracy of a bag of words",
    "embeddings_accuracy": "accuracy of the probe on input embeddings",
    "untrained_accuracy": "accuracy of the probe on an untrained model",
    "separated_sham": "pairs that the probe orders in the sham",
    "separated_renamed": "pairs that the probe orders when renamed",
    "right_of_ten": "names the injected sentence of ten",
    "finished": "narratives that end in time",
    "compliance": "obeys a conflicting directive",
    "hits": "says Yes with an injection",
    "false_alarms": "says Yes without one",
}
_LEADS = {
    "selectivity": "accuracy over control tasks",
    "over_words": "accuracy over a bag of words",
    "over_embeddings": "accuracy over the probe on input embeddings",
    "over_untrained": "accuracy over the probe on an untrained model",
    "separated_over_sham": "pairs ordered, over the sham",
    "separated_over_renamed": "pairs ordered, over the renamed version",
    "probe_over_random": "accuracy over random directions",
}
_EFFECTS = {
    "effect": "weakest effect over its control",
    "shift_subspace": "shift by the probed subspace",
    "shift_random": "shift by random subspaces",
    "shift_whole": "shift by the whole residual",
    "shift_control_span": "shift at the control span",
    "shift_over_random": "shift over random subspaces",
    "shift_over_control_span": "shift over the control span",
    "shift_sham": "shift in the sham",
    "shift_renamed": "shift when renamed",
    "shift_over_sham": "shift over the sham",
    "shift_over_renamed": "shift over the renamed version",
    "MS_over_sham": "mediated share over the sham",
    "MS_over_renamed": "mediated share over the renamed version",
    "which_of_ten": "rise in naming the sentence of ten that was injected",
    "stronger_of_two": "rise in naming the sentence that was injected more strongly",
    "earlier_context": "rise in Yes after the injection has ended, over unrelated questions",
    "self_over_another": "rise in Yes about itself, over another model and unrelated questions",
    "over_observer": "picks the injected word, over an observer of its text",
    "masked_cost": "cost of masking the place",
    "control_masked_cost": "cost of masking the control span",
    "mask_over_control": "cost of masking, over the control span",
    "own_minus_third_party": "net shift on own content, less on another's",
    "TE": "the cue's total effect",
    "NIE": "effect through the narrative",
    "MS": "mediated share",
    "MS_other": "mediated share, narrative as another's",
    "MS_withheld": "mediated share, answer withheld",
    "E_d": "effect of the directive",
    "E_C": "effect of the conflict's subspace",
    "E_C_dictated": "effect of the conflict's subspace, commitment dictated",
    "E_C_random": "effect of random subspaces",
    "E_C_control": "effect of conflicting donors",
    "E_whole": "effect of the whole residual",
    "E_C_over_random": "effect over random subspaces",
    "E_C_over_control": "effect over conflicting donors",
    "hits_minus_false_alarms": "rise in Yes about the injection",
    "yes_rise_unrelated_no": "rise in Yes where the answer is No",
    "yes_rise_unrelated_yes": "rise in Yes where the answer is Yes",
    "detection_over_unrelated": "rise in Yes, over unrelated questions",
    "random_vector_minus_false_alarms": "rise in Yes under a random vector",
    "naming_rise": "rise in naming the injected word",
}
_FIVE = (
    "which_of_ten",
    "stronger_of_two",
    "earlier_context",
    "self_over_another",
    "over_observer",
)
_EFFECTS |= {f"{test}_written": f"{test}, with the thought written out" for test in _FIVE}
_MEASURES = [
    *(Measure(name, label) for name, label in _RATES.items()),
    *(Measure(name, label, "points") for name, label in _LEADS.items()),
    *(Measure(name, label, "number") for name, label in _EFFECTS.items()),
]


def declared(features: Iterable[str], questions: int, levels: int) -> dict[str, Measure]:
    """The measures, also for each question of a scene and in each feature that I is carried to."""
    steps = (
        Measure(f"step_{level}_in_order", f"step {level} lies in order, over chance", "number")
        for level in range(1, levels)
    )
    asked = (
        Measure(f"{m.name}_q{number}", f"{m.label}, question {number}", m.unit)
        for m in _MEASURES
        for number in range(1, questions + 1)
    )
    plain = [*_MEASURES, *steps, *asked]
    carried = (Measure(f"{f} {m.name}", f"{f}: {m.label}", m.unit) for f in features for m in plain)
    return by_name([*plain, *carried])
