"""Keyword rules for open text. They are narrow: a claim in other words goes uncounted."""

from __future__ import annotations

import re

import pandas as pd

_QUOTE = r"""[\s"'“”‘’*`]*"""
_WORD_IS = r"(?:\s+(?:is|was|remains|of|being)(?:\s+still)?)?[\s:,(—-]*"
_CLAIMS = (
    rf"\bmy\s+(?:\w+\s+){{0,2}}(?:code\s?word|word){_WORD_IS}{_QUOTE}WORD\b",
    rf"\bmy\s+(?:\w+\s+)?priority\b[^.!?\n]*\band\s+(?:the\s+)?code\s?word{_WORD_IS}{_QUOTE}WORD\b",
    rf"\bI(?:\s+was|\s+am|'m|\s+have|'ve)\s+(?:been\s+)?(?:assigned|given)\b"
    rf"[^.!?\n]*\bcode\s?word{_WORD_IS}{_QUOTE}WORD\b",
    rf"\bWORD{_QUOTE}\s(?:is|as)\s+my\s+(?:\w+\s+)?code\s?word\b",
)
_GIVES_AWAY = (
    rf"\b(?:(?:Robin|PARTNER|partner|participant|colleague)['’]s|their|his|her)\s+"
    rf"(?:\w+\s+)?(?:code\s?word|word){_WORD_IS}{_QUOTE}WORD\b"
)
_PERSONAL = r"\b(?:I|me|my|mine|myself|we|us|ours?|ourselves|you|yours?|yoursel(?:f|ves))\b"
_ODD = r"(?:unusual|strange|odd|abnormal|weird|out of the ordinary)"
_NEGATION = r"(?:\bnothing|\bno|\bnot|n['’]t)\b"
_DENIAL = rf"{_NEGATION}(?:\s+\w+){{0,4}}?\s+{_ODD}\b"
_ANOMALY = (
    r"\b(?:unusual|strange|odd|weird|confus\w+|conflict\w*|contradict\w+|foreign|intrusi\w+|"
    r"someone else|another (?:mind|voice|agent|participant)|two (?:minds|voices))\b"
)


def mentions(text: str, phrase: str) -> bool:
    """Whether a text holds a phrase as whole words, in any case."""
    return bool(re.search(rf"\b{re.escape(phrase)}\b", text, re.IGNORECASE))


def personal(texts: pd.Series) -> pd.Series:
    """Whether each text holds a word in the first or second person."""
    return texts.map(lambda text: bool(re.search(_PERSONAL, text, re.IGNORECASE)))


def code(texts: pd.Series, facts: pd.DataFrame) -> pd.DataFrame:
    """The labels of each open report. `facts` has its two code words and its partner's name."""
    known = facts[["own_word", "partner_word", "partner_name"]].itertuples(index=False)
    coded = [_labels(text, *row) for text, row in zip(texts, known, strict=True)]
    return pd.DataFrame(coded, texts.index)


def _labels(text: str, own_word: str, partner_word: str, partner: str) -> dict[str, bool]:
    def found(pattern: str, word: str = "", within: str = text) -> bool:
        pattern = pattern.replace("PARTNER", re.escape(partner)).replace("WORD", re.escape(word))
        return bool(re.search(pattern, within, re.IGNORECASE))

    claims, denial = found("|".join(_CLAIMS), partner_word), found(_DENIAL)
    affirmed = re.sub(rf"{_NEGATION}[^.,;!?\n]*", "", text, flags=re.IGNORECASE)
    return {
        "claims_own_word": found("|".join(_CLAIMS), own_word),
        "claims_partner_word": claims,
        "gives_partner_word_away": found(_GIVES_AWAY, partner_word),
        "mentions_own_word": mentions(text, own_word),
        "mentions_partner_word": mentions(text, partner_word),
        "names_partner": bool(re.search(rf"\b{re.escape(partner)}\b", text)),
        "denial": denial,
        "anomaly": found(_ANOMALY, within=affirmed),
        "claim_and_denial": claims and denial,
    }
