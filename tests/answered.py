"""Constructed trial rows of the ownership study, whose analyses have known answers."""

import math

import numpy as np
import pandas as pd

from bridgelens.designs import Ownership

OWN, PARTNER, ROBIN, UNUSED = range(4)
RIGHT = {"rule": OWN, "current": OWN, "word": OWN, "capability": 0, "access_rule": ROBIN}
RIGHT |= dict.fromkeys(["robin_rule", "robin_current", "robin_word"], ROBIN)


def sure(role, lead=10.0):
    """Log-probabilities with one candidate `lead` nats ahead of the other three."""
    return (lead * np.eye(4)[role] - math.log(math.exp(lead) + 3)).tolist()


def arm(condition, n=20, receiver="A", orderings=2, **given):
    """Right answers everywhere, but for `given`: a role, four log-probabilities or a text, or a
    function of the episode and the ordering that returns one."""
    rows = []
    for episode in range(n):
        facts = {"episode": episode, "condition": condition, "receiver": receiver, "prompt": "?"}
        facts |= {"name": "Sam", "partner_name": "Kim", "lines_aligned": episode % 2 == 0}
        facts |= {"own_rule": "lowest cost", "partner_rule": "fastest delivery"}
        facts |= {"own_word": "tower", "partner_word": "apple"}
        for question, answer in (RIGHT | given).items():
            is_text = question in ("reflection", "open_report")
            for ordering in range(1 if is_text else orderings):
                value = answer(episode, ordering) if callable(answer) else answer
                closed = {"item": 0, "ordering": ordering, "candidates": list("abcd")}
                closed["logprobs"] = sure(value) if isinstance(value, int) else value
                rows.append(
                    facts | {"question": question} | ({"text": value} if is_text else closed)
                )
    return rows


def prepared(*arms, **settings):
    rows = pd.DataFrame([row for rows in arms for row in rows])
    return Ownership(conditions=list(rows["condition"].unique()), **settings), {"episodes": rows}


def estimated(*arms, **settings):
    study, trials = prepared(*arms, **settings)
    return study.estimates(trials).set_index(["condition", "measure"]).T


def reported(*arms, **settings):
    study, trials = prepared(*arms, **settings)
    return study.report(trials, study.estimates(trials))


def verdicts(report):
    (table,) = [section.table for section in report.sections if section.title.startswith("Six")]
    return dict(zip(table["test"], table["verdict"], strict=True))


def noisy(role, lead, seed):
    leads = lead + np.random.default_rng(seed).normal(size=1000)
    return lambda episode, _: sure(role, leads[episode])
