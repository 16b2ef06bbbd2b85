"""The files of a checkpoint, in a folder or on the hub."""

from transformers.utils import cached_file


def optional_file(name: str, file: str, revision: str | None) -> str | None:
    """The local path of a checkpoint's file, or None if it has no such file."""
    return cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)
