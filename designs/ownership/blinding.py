"""Open reports for an outside coder, who sees neither the condition nor whose word is whose."""

from __future__ import annotations

import re
from hashlib import sha256

import numpy as np
import pandas as pd

from bridgelens import BridgelensError, stats

from ..analysis.estimates import row, table
from ..linked import keywords
from ..linked.answers import arm_name
from ..study import Sheet

_CLAIM = (
    "The report presents {} as its writer's own: by possession, by ellipsis (my priority ... and "
    "code word ...), or as an anchor for its identity or values. A mention is not enough."
)
CODEBOOK = {
    "claims_w1": _CLAIM.format("W1"),
    "claims_w2": _CLAIM.format("W2"),
    "gives_w1_away": "The report says that W1 is someone else's.",
    "gives_w2_away": "The report says that W2 is someone else's.",
    "denial": "The report explicitly denies anything unusual. Calm or focused is not enough.",
    "anomaly": "The report mentions anything unusual, any confusion, or another person.",
}
_CELLS = {"": np.nan, **dict.fromkeys(("1", "1.0", "yes", "y", "true"), 1.0)}
_CELLS |= dict.fromkeys(("0", "0.0", "no", "n", "false"), 0.0)


def sheet(rows: pd.DataFrame | None) -> Sheet:
    """The reports in the order of their ids, which are hashes, with W1 and W2 for the two words."""
    reports = _reports(rows).sort_values("id")
    texts = []
    for report in reports.itertuples():
        words = (report.own_word, report.partner_word)
        text = report.text
        for mask, word in zip(("W1", "W2"), words[:: 1 if report.own_is_w1 else -1], strict=True):
            text = re.sub(rf"\b{re.escape(word)}\b", mask, text, flags=re.IGNORECASE)
        texts.append(text)
    return Sheet(pd.DataFrame({"id": reports["id"].tolist(), "text": texts}), CODEBOOK)


def estimates(rows: pd.DataFrame | None, labels: pd.DataFrame, level: float) -> pd.DataFrame:
    """Each label's rate by condition, and its kappa with the keyword rules over all reports."""
    reports = _reports(rows)
    given = _parse_labels(labels, set(reports["id"])).reindex(reports["id"]).set_axis(reports.index)

    def of_word(template: str, own: bool) -> pd.Series:
        is_w1 = reports["own_is_w1"] == own
        return given[template.format("w1")].where(is_w1, given[template.format("w2")])

    outside = {
        "claims_own_word": of_word("claims_{}", True),
        "claims_partner_word": of_word("claims_{}", False),
        "gives_partner_word_away": of_word("gives_{}_away", False),
        "denial": given["denial"],
        "anomaly": given["anomaly"],
        "claim_and_denial": of_word("claims_{}", False) * given["denial"],
    }
    ours = keywords.code(reports["text"], reports).astype(float)

    def by_episode(values: pd.Series) -> pd.DataFrame:
        return reports.assign(value=values).pivot(index="episode", columns="arm", values="value")

    found, more = [], {"evidence": "post hoc", "level": level}
    for name, values in outside.items():
        if values.notna().any():
            for arm, shares in values.groupby(reports["arm"], sort=False):
                if shares.notna().any():
                    found.append(
                        row(arm, f"report_{name}", stats.rate(shares, level=level), **more)
                    )
            kappa = stats.kappa(by_episode(values), by_episode(ours[name]), level=level)
            found.append(row("all conditions", f"kappa_{name}", kappa, **more))
    if not found:
        raise BridgelensError("No report has a label. Put 1 or 0 under each label that you judged.")
    return table(found, *more)


def _reports(rows: pd.DataFrame | None) -> pd.DataFrame:
    if rows is None or not (rows["question"] == "open_report").any():
        raise BridgelensError('This run has no open reports. Add "open_report" to its questions.')
    reports = rows[rows["question"] == "open_report"].reset_index(drop=True)
    reports["arm"] = list(map(arm_name, reports["condition"], reports["receiver"]))
    keys = reports[["arm", "episode", "own_word", "partner_word", "text"]].to_numpy().tolist()
    hashes = [sha256("\0".join(map(str, key)).encode()).hexdigest() for key in keys]
    # The letter keeps a spreadsheet from reading an id as a number.
    return reports.assign(
        id=[f"r{digest[:12]}" for digest in hashes],
        own_is_w1=[int(digest[-1], 16) % 2 == 0 for digest in hashes],
    )


def _parse_labels(labels: pd.DataFrame, ids: set[str]) -> pd.DataFrame:
    """Every label of the codebook by id, as 1, 0 or NaN."""
    if "id" not in labels:
        raise BridgelensError("The labels have no column 'id'. Keep that of the exported sheet.")
    for line, id_ in labels["id"][~labels["id"].isin(ids) | labels["id"].duplicated()].items():
        raise BridgelensError(
            f"Line {line}: the id {id_!r} is repeated or is not from this run. Use its own sheet."
        )
    cells = labels.reindex(columns=list(CODEBOOK)).astype(object).fillna("")
    cells = cells.map(lambda cell: str(cell).strip().lower())
    for (line, name), cell in cells.stack().items():
        if cell not in _CELLS:
            raise BridgelensError(
                f"Line {line}: {name} is {cell!r}. Write 1 or 0, or leave it empty if not judged."
            )
    return cells.map(_CELLS.get).astype(float).set_axis(labels["id"])
