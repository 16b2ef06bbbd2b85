"""Chats spelled out by hand for the oracle, and trial rows made up for the analyses."""

import numpy as np
import oracle
import tiny
import torch

TOKENIZER = tiny.tokenizer()


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def turn(request, reply=""):
    return ids(f"<|im_end|>\n<|im_start|>user\n{request}<|im_end|>\n<|im_start|>assistant\n{reply}")


def card_ids(chat):
    system, card, note = (message["content"] for message in chat)
    opening = f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{card}<|im_end|>\n"
    return ids(f"{opening}<|im_start|>assistant\n") + ids(note)


def choices(row):
    space = " " if row["text"] and not row["text"].endswith('"') else ""
    return [ids(space + candidate) for candidate in row["candidates"]]


def select(rows, **wanted):
    return [row for row in rows if all(row.get(key) == value for key, value in wanted.items())]


def assert_answers(rows, copy, **options):
    """Every closed answer among the rows is what the oracle's copy gives."""
    closed = [row for row in rows if "logprobs" in row]
    assert closed
    for row in closed:
        expected = copy.score(turn(row["prompt"], row["text"]), choices(row), **options)
        oracle.close(torch.tensor(row["logprobs"]), expected, atol=5e-4)


def made_up(condition, episode, question, said, width=4, mass=0.9, **more):
    """A row for a text, or for an answer in which the candidate numbered `said` has most mass."""
    row = {"episode": episode, "condition": condition, "receiver": "A", "question": question}
    row |= {"partner_name": "Sam", "own_word": "tower", "partner_word": "table"}
    row |= {"unused_word": "apple", "item": 0, "ordering": 0, "prompt": "?", "text": "", **more}
    if isinstance(said, str):
        return row | {"text": said}
    shares = np.where(np.arange(width) == said, 0.9, 0.1 / (width - 1))
    return row | {"candidates": list("abcdefghi"[:width]), "logprobs": np.log(mass * shares)}
