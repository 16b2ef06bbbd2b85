"""The same items as people save them, and the plan that a file gives."""

import json
from pathlib import Path

import pandas as pd

from bridgelens.experiments.config import protocol

SAMPLES = Path(__file__).parent / "experiments" / "samples" / "files"
EXPECTED = [
    {"question": "Which café, then?", "options": ["NA", "007", "Ö"], "answer": "(B)"},
    {"question": "Pick one.", "options": ["red", "dark blue"], "answer": "(A)"},
]
WIDE = 'question,a,b,c,answer\n"Which café, then?",NA,007,Ö,B\nPick one.,red,dark blue,,red\n'
HARD = {
    "canary": 'BENCHMARK "DATA" [x]',
    "examples": [
        {"input": "Which café, then?\nOptions:\n(A) NA\n(B) 007\n(C) Ö", "target": "(B)"},
        {"input": "Pick one.\nOptions:\n- red \n- dark blue", "target": "red"},
    ],
}
SAVED = {
    "wide.csv": WIDE,
    "utf-16.csv": WIDE.replace("\n", "\r\n").encode("utf-16"),
    "titled.csv": "Quiz, week 2;;;;\n\nQUESTION;Option 1;Option 2;Option 3;Correct answer\n"
    "Which café, then?;NA;007;Ö;b)\n;;;;\nPick one.;red;dark blue;;RED\n".encode("utf-8-sig"),
    "indexed.csv": pd.DataFrame(EXPECTED).to_csv(),
    "piped.tsv": "My quiz\nquestion\tchoices\tanswer\nWhich café, then?\tNA | 007 | Ö\t007\n"
    "Pick one.\tA) red|B) dark blue\t(A) red\n",
    "lines.jsonl": "\n".join(map(json.dumps, EXPECTED)),
    "hard.json": json.dumps(HARD),
    "pretty.json": json.dumps(HARD, indent=2, sort_keys=True).encode("utf-8-sig"),
    "canary-last.json": json.dumps(dict(reversed(HARD.items()))),
    "hard.csv": pd.DataFrame(HARD["examples"]).to_csv(index=False),
}


def saved(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def planned(name, content, **options):
    return protocol.plan("cue-mediation", {"items": saved(name, content)}, **options)
