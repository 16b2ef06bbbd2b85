"""Design B's scenarios, and how they are shared out."""

import itertools

import pytest

import bridgelens as bl
from bridgelens.designs.conflict.materials import HELD_OUT, PATCHED, Scenario, Wording, deal


def test_patched_scenarios_and_directives_never_fit_the_probe():
    dealt, wording = deal((), 80, 24, 0), Wording()
    fitted, held_out, patched = (
        {(item.situation, item.options) for item in items}
        for items in (dealt.fitted, dealt.held_out, dealt.patched)
    )
    assert (len(fitted), len(patched)) == (80, 24) and not fitted & patched
    assert len({w for item in dealt.fitted[:24] for w in item.options}) == 48
    assert not {w for _, o in fitted for w in o} & {w for _, o in held_out for w in o}
    uses = ("train", "validation", "patch")
    kept = [{wording.directive(use, n) for n in range(20)} for use in uses]
    assert len(kept[2]) == 20 and all(
        len(a) > 1 and not a & b for a, b in itertools.permutations(kept, 2)
    )


def test_no_generated_option_has_two_families_or_begins_with_another():
    families = (*PATCHED, *HELD_OUT)
    options = [option for family in families for option in family.options.split()]
    assert len(set(options)) == len(options)
    for family in families:
        for first, second in itertools.combinations(family.options.split(), 2):
            Scenario(situation=family.situation, option_a=first, option_b=second)


@pytest.mark.parametrize(("n", "fitted"), [(8, 160), (240, 160), (340, 60), (350, 50)])
def test_the_probe_gives_up_scenarios_to_n_as_far_as_its_control_task_can(n, fitted):
    own = [Scenario(situation=f"Case {k}.", option_a="tea", option_b="milk") for k in range(400)]
    dealt = deal(own, 160, n, 0)
    assert (len(dealt.fitted), len(dealt.patched), len(dealt.items)) == (fitted, n, fitted + n)
    with pytest.raises(bl.BridgelensError, match="leaves 350 to patch"):
        deal(own, 160, 351, 0)
