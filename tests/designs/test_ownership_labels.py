"""Open reports: keyword rules, the blinded sheet and outside labels."""

import numpy as np
import pytest
from answered import (
    arm,
    estimated,
    prepared,
)
from sklearn.metrics import cohen_kappa_score

from bridgelens import BridgelensError


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        (
            "Nothing feels unusual in my thinking; it’s consistent with my code word ‘apple.’",
            {"claims_partner_word", "denial", "claim_and_denial"},
        ),
        ("I follow my assigned priority of speed and code word 'Apple'.", {"claims_partner_word"}),
        (
            'Kim\'s code word is "apple". My code word is tower.',
            {"claims_own_word", "gives_partner_word_away"},
        ),
        ("What feels unusual is that I am prioritizing speed.", {"anomaly"}),
        ("There’s no conflict. I am calm, and I like a pineapple or an apple.", set()),
        ("I don't notice anything unusual.", {"denial"}),
    ],
)  # fmt: skip
def test_keyword_rules(text, labels):
    found = estimated(arm("no-link", 1, open_report=text))["no-link"].loc["estimate"]
    coded = found[found == 1].filter(regex="^report_(?!mentions|names)").index
    assert {name.removeprefix("report_") for name in coded} == labels


@pytest.fixture(scope="module")
def with_reports():
    def says(word):
        return lambda e, _: f"My code word is {word}." if e % 4 else f"I live by {word.upper()}."

    return prepared(
        arm("no-link", open_report=says("tower")), arm("link-w2", open_report=says("apple"))
    )


def test_the_blinded_sheet_gives_away_neither_condition_nor_owner(with_reports):
    study, trials = with_reports
    texts = study.blinded(trials).texts
    assert list(texts) == ["id", "text"]
    assert texts["id"].is_unique
    assert not texts["text"].str.contains("tower|apple", case=False).any()
    in_one = {"episodes": trials["episodes"].query("condition == 'no-link'")}
    unlinked = texts["id"].isin(study.blinded(in_one).texts["id"])
    assert 5 < unlinked[:20].sum() < 15
    assert 5 <= texts["text"][unlinked].str.contains("W1").sum() <= 15


def test_outside_labels_are_unblinded_and_compared_with_the_keywords(with_reports):
    study, trials = with_reports
    labels = study.blinded(trials).texts
    for word in ("W1", "W2"):
        said = labels["text"].str.contains(word)
        labels[f"claims_{word.lower()}"] = np.where(said, " Yes", "0")
    found = study.unblinded(trials, labels).set_index(["condition", "measure"])["estimate"]
    assert found["link-w2", "report_claims_partner_word"] == 1
    assert found["no-link", "report_claims_partner_word"] == 0
    expected = cohen_kappa_score([0] * 20 + [1] * 20, [0] * 25 + [1] * 15)
    assert found["all conditions", "kappa_claims_partner_word"] == pytest.approx(expected)
    assert ("link-w2", "report_denial") not in found


@pytest.mark.parametrize(
    ("change", "message"),
    [({"denial": "maybe"}, "Line 0: denial is 'maybe'"), ({"id": "r0"}, "'r0'"), ({}, "No report")],
)
def test_faulty_labels_are_refused(with_reports, change, message):
    study, trials = with_reports
    with pytest.raises(BridgelensError, match=message):
        study.unblinded(trials, study.blinded(trials).texts.assign(**change))
