"""A study that only declares its measures, on rows whose answers are known."""

import pandas as pd
import pytest
from pydantic import ValidationError

from bridgelens import BridgelensError, stats
from bridgelens.designs import Analysis, Contrast, Gate, Measure, MeasuredStudy, Study
from bridgelens.designs.analysis.measures import percent

RIGHT, LEAD = Measure("right", "names the colour"), Measure("lead", "its lead", "nats")
FALLS = Contrast(first="noisy", second="plain", measure="right", predicted="-")
N = 20


def declaring(measures=(RIGHT, LEAD), gates=(), contrasts=(FALLS,)):
    class Colours(MeasuredStudy):
        def stages(self, n, seed):
            return []

    Colours.measures, Colours.gates, Colours.contrasts = measures, gates, contrasts
    return Colours()


def rows(**right):
    """Each condition is right in so many of the episodes."""
    return pd.DataFrame(
        {"episode": e, "condition": name, "right": e < count, "lead": e / 10}
        for name, count in right.items()
        for e in range(N)
    )


def analysed(study, table):
    trials = {"earlier": pd.DataFrame({"other": [1]}), "main": table}
    estimates = study.estimates(trials)
    return estimates.set_index(["condition", "measure"]).T, study.report(trials, estimates)


def test_declarations_give_estimates_a_verdict_a_figure_and_a_finding():
    study = declaring(gates=[Gate("right", 0.9, "plain")])
    found, report = analysed(study, rows(plain=20, noisy=5))
    assert found["plain", "right"].low == pytest.approx(0.025 ** (1 / N))  # The exact interval.
    assert found["noisy", "lead"].low == stats.mean([e / 10 for e in range(N)]).low
    fall = stats.paired([1] * 5 + [0] * 15, [1] * N)
    assert found[FALLS.key].p == pytest.approx(fall.p)
    assert report.finding == (
        "Names the colour: 25.0% (8.7 to 49.1) in noisy, 100.0% (83.2 to 100.0) in plain. "
        f"The difference is -75.0 points ({100 * fall.low:.1f} to {100 * fall.high:.1f}): "
        "as predicted."
    )
    assert report.gates.to_numpy().tolist() == [["plain: right, at least", 1.0, 0.9, True]]
    assert [ax.get_title() for ax in report.sections[0].figure.axes] == [RIGHT.label, LEAD.label]


def test_the_interval_of_a_difference_of_rates_stays_possible():
    assert stats.paired([0] * N, [1] * 18 + [0] * 2).low < -1
    assert analysed(declaring(), rows(plain=18, noisy=0))[0][FALLS.key].low == -1


def test_repeats_are_averaged_and_episodes_paired_whatever_the_order_of_rows():
    table = pd.concat([rows(plain=20, noisy=5), rows(noisy=10)]).sample(frac=1, random_state=0)
    table = table.query("not (condition == 'plain' and episode == 19)").reset_index(drop=True)
    found, _ = analysed(declaring(), table)
    assert found["noisy", "right"][["estimate", "n"]].tolist() == [0.375, N]
    assert found[FALLS.key][["estimate", "n"]].tolist() == [pytest.approx(7.5 / 19 - 1), 19]


def test_a_gate_in_one_condition_guards_the_whole_run():
    study = declaring(gates=[Gate("right", 0.9, "control")])
    found, report = analysed(study, rows(plain=20, noisy=5, control=17))
    assert found[FALLS.key].verdict == "not testable"
    assert found["noisy", "lead"].note == "failed gate: right in control"
    assert report.finding.endswith(
        'its failed gate: "names the colour" in control is 85.0% (wanted: at least 90.0%).'
    )


def test_a_gate_without_a_condition_guards_each_one_alone():
    study = declaring(gates=[Gate("right", 0.25)])
    found, report = analysed(study, rows(plain=20, noisy=5, broken=4))
    assert report.gates["passed"].tolist() == [True, True, False]
    assert found["broken", "lead"].note == "failed gate: right in broken"
    assert found[FALLS.key].verdict == "as predicted" and "gate" not in report.finding


@pytest.mark.parametrize(
    ("test", "passing", "failing"),
    [
        ("at least", 0.5, 0.51),
        ("at most", 0.5, 0.49),
        ("above", 0.49, 0.5),
        ("with an interval above", 0.39, 0.41),
        ("with an interval that excludes", 0.61, 0.59),
    ],
)
def test_each_test_of_a_gate_and_that_an_unmeasured_one_fails(test, passing, failing):
    found = stats.Estimate(0.5, 0.4, 0.6, 20)
    assert Gate("right", passing, test=test).at(found).passed
    assert not Gate("right", failing, test=test).at(found).passed
    assert not Gate("right", passing, test=test).passed


def test_holms_correction_runs_within_a_family():
    def verdict(family):
        other = Contrast(first="other", second="plain", measure="right", family=family)
        found, _ = analysed(declaring(contrasts=[FALLS, other]), rows(plain=20, noisy=16, other=20))
        return found[FALLS.key].verdict

    assert (verdict("another"), verdict(FALLS.family)) == ("as predicted", "no clear difference")


class Chosen(MeasuredStudy):
    """Its contrasts are a setting, and its rows have a column for each condition."""

    contrasts: tuple[Contrast, ...] = ()

    def stages(self, n, seed):
        return []

    def analyse(self, trials):
        values = {name: {"right": column} for name, column in trials["main"].items()}
        gate = Gate("right", 0.9, "plain").at(trials["main"]["plain"].mean())
        return Analysis({"right": RIGHT}, values, [gate], self.contrasts)


@pytest.mark.parametrize("plain", [20, 17])
def test_a_study_that_reads_its_own_rows_gets_the_results_of_one_that_declares_them(plain):
    table = rows(plain=plain, noisy=5)
    wide = table.pivot_table("right", "episode", "condition", sort=False)
    found, report = analysed(Chosen(contrasts=[FALLS.model_dump()]), wide)
    expected, declared = analysed(declaring([RIGHT], [Gate("right", 0.9, "plain")]), table)
    pd.testing.assert_frame_equal(found, expected)
    assert report.finding == declared.finding


def test_a_contrast_without_values_is_explained():
    with pytest.raises(BridgelensError, match="needs 'right' in the condition 'noisy'"):
        Analysis({"right": RIGHT}, {"plain": {"right": [1, 0]}}, contrasts=[FALLS]).estimates()


def test_measures_in_a_list_are_explained():
    with pytest.raises(BridgelensError, match="dict by name"):
        Analysis([RIGHT], {"plain": {"right": [1, 0]}})


def test_values_in_different_orders_are_not_paired():
    right = pd.Series([1, 0, 0])
    values = {"plain": {"right": right}, "noisy": {"right": right[::-1]}}
    with pytest.raises(BridgelensError, match="same episodes in the same order"):
        Analysis({"right": RIGHT}, values, contrasts=[FALLS]).estimates()


def test_a_study_that_reads_its_own_rows_inherits_no_pooling_and_no_paired_tests():
    assert (Chosen.pooled, Chosen.differences) == (Study.pooled, Study.differences)


def test_one_condition_needs_no_column():
    _, report = analysed(declaring([LEAD], contrasts=()), rows(plain=0).drop(columns="condition"))
    assert report.finding.startswith("Its lead: 0.950 nats (")


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"measures": ()}, "declares no measure"),
        ({"measures": (RIGHT, RIGHT)}, "'right' is listed twice"),
        ({"gates": [Gate("rihgt", 0.9)]}, "Did you mean 'right'"),
        ({"measures": [LEAD]}, "'right' is not among"),
    ],
)
def test_faulty_declarations_are_refused_before_a_run(declared, message):
    with pytest.raises(ValidationError, match=message):
        declaring(**declared)


def test_an_unknown_unit_or_test_is_refused():
    with pytest.raises(BridgelensError, match="Choose from rate"):
        Measure("right", "is right", "percent")
    with pytest.raises(BridgelensError, match="Choose from 'at least'"):
        Gate("right", 0.9, test=">=")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda table: table.drop(columns="episode"), "no column 'episode'"),
        (lambda table: table.drop(columns="lead"), "no column 'lead'"),
        (lambda table: table.assign(right=2), "not between 0 and 1"),
        (lambda table: table.assign(lead="high"), "must be a number"),
        (lambda table: table.assign(episode=None), "lack their episode"),
        (lambda table: table.replace("noisy", "loud"), "No row has the condition 'noisy'"),
    ],
)
def test_rows_that_do_not_fit_the_declarations_are_explained(spoil, message):
    with pytest.raises(BridgelensError, match=message):
        analysed(declaring(), spoil(rows(plain=20, noisy=5)))


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"measures": [RIGHT, Measure("n", "says no")]}, "column 'n' already"),
        ({"gates": [Gate("right", 90)]}, "0.05 for 5%"),
        ({"contrasts": [FALLS.model_copy(update={"threshold": 5})]}, "0.05 for 5%"),
        ({"contrasts": [FALLS.model_copy(update={"family": ""})]}, "needs a name"),
    ],
)
def test_declarations_that_would_be_misread_are_refused(declared, message):
    with pytest.raises(ValidationError, match=message):
        declaring(**declared)


def test_steady_values_pass_an_interval_gate_and_rounding_is_no_effect():
    rises = Contrast(first="noisy", second="plain", measure="lead", predicted="+")
    study = declaring(gates=[Gate("lead", 0, test="with an interval above")], contrasts=[rises])
    table = rows(plain=20, noisy=20)
    verdicts = {1e-7: "short of the threshold", -1e-7: "short of the threshold"}
    for step, verdict in (verdicts | {1e-2: "as predicted"}).items():
        lead = 5 + step * (table["condition"] == "noisy") * (1 + table["episode"] / 100)
        found, report = analysed(study, table.assign(lead=lead))
        assert report.gates["passed"].all() and found[rises.key].verdict == verdict
    with pytest.raises(BridgelensError, match="not between 0 and 1"):
        analysed(declaring([RIGHT, Measure("lead", "its chance", "probability")]), table)


def test_one_episode_in_hundreds_does_not_read_as_never_or_always():
    rates = (0, 1 / 200, 1 / 10_000, 0.734, 199 / 200, 0.9999, 1)
    assert " ".join(map(percent, rates)) == "0% 0.5% 0.01% 73% 99.5% 99.9% 100%"
