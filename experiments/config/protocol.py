"""Protocols: TOML files that say which study to run, on what, and with which settings."""

from __future__ import annotations

import copy
import operator
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, JsonValue, field_validator
from pydantic_core import to_jsonable_python

from bridgelens import BridgelensError
from bridgelens.designs import Study
from bridgelens.designs.chats import turns_thinking_on
from bridgelens.errors import day, suggestion
from bridgelens.tools.identity import digest, plain

from ..datasets.cells import MAX_DEPTH
from ..datasets.items import Reading, read_items, takes_items
from ..datasets.sources import is_data
from ..datasets.tables import read_text
from ..utils.model_names import normalise
from . import studies

FORMAT = 1
SHIPPED = Path(__file__).with_name("protocols")
MAX_CHARACTERS = 1_000_000
_ENDLESS_KEY = re.compile(r"""(\.[ \t]*+([\w-]++|"[^".\n]*+"|'[^'.\n]*+')[ \t]*+){100}""")


class Protocol(BaseModel):
    """A protocol with what it extends and every override folded in."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)

    format: Literal[1] = 1
    study: str
    description: str = ""
    model: str = Field(min_length=1)
    revision: str | None = Field(None, min_length=1)
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    chat_template_kwargs: dict[str, JsonValue] = Field({}, exclude_if=operator.not_)
    date: str | None = Field(None, exclude_if=operator.not_)
    """Both are left out where unset, so that they are no part of such a protocol's hash."""
    n: int = Field(ge=1, le=1_000_000)
    seed: int = Field(0, ge=0, lt=2**32)
    batch_size: int | None = Field(None, ge=1)
    settings: dict[str, Any] = {}

    @field_validator("date", mode="before")
    @classmethod
    def _as_text(cls, given: Any) -> str | None:
        try:
            return None if given is None else day(given).isoformat()
        except BridgelensError as error:
            raise ValueError(str(error).removeprefix("date ")) from None

    def hashed_settings(self) -> dict[str, Any]:
        """All that can change a result."""
        return self.model_dump(exclude={"format", "description", "batch_size"})

    def hash(self) -> str:
        return digest(self.hashed_settings())

    def toml(self) -> str:
        return tomli_w.dumps(_without_none(self.model_dump()))


@dataclass(frozen=True)
class Plan:
    """A protocol that its study has checked. Its settings include every default."""

    name: str
    protocol: Protocol
    study: Study
    path: Path | None = None
    """The protocol's file, if it has one."""
    reading: Reading | None = None
    allow_changed_code: bool = False
    """Whether a folder's rows may be kept although the study's code has changed since."""

    @property
    def notes(self) -> list[str]:
        """What the user must hear about how the file of items was read."""
        return self.reading.notes if self.reading else []

    @property
    def home(self) -> Path:
        """Where files that go with the protocol lie: beside the user's own, or else here."""
        return self.path.parent if self.path and self.path.parent != SHIPPED else Path()


def list_shipped() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in SHIPPED.glob("*.toml")))


def read(source: str | Path, **options: Any) -> tuple[Protocol, dict[Path, dict[str, Any]]]:
    """A protocol as written, and what its files say, from child to parent. This imports nothing."""
    path = _locate(source, Path())
    layers = {path: _parse(path)}
    while (parent := layers[path].pop("extends", None)) is not None:
        if not isinstance(parent, str):
            raise BridgelensError(f"In {path}, `extends` must be one name or path, in quotes.")
        path = _locate(parent, path.parent)
        if any(path.samefile(file) for file in layers):
            raise BridgelensError(f"{path} extends itself. Take out one `extends`.")
        layers[path] = _parse(path)
    data: dict[str, Any] = {}
    for layer in reversed(layers.values()):
        data = _extend({**data, "description": ""}, layer)
    return _validate(data, options, f"The protocol {source}"), layers


def plan(
    source: str | Path | Study, settings: Mapping[str, Any] | None = None, **options: Any
) -> Plan:
    """Read a protocol, override it, and have its study check it.

    `options` are top-level keys, where None changes nothing. The keys of `settings` may be dotted.
    A path in the setting `items` is replaced by the items in that file.
    """
    own: dict[Path, dict[str, Any]] = {}
    reading = None
    if isinstance(source, Study):
        kind, path = type(source), None
        name = studies.name_of(kind).rpartition(":")[2]
        data = {"study": studies.name_of(kind), "settings": studies.settings_of(source)}
        protocol = _validate(data, options, f"The run of {name}")
    else:
        protocol, layers = read(source, **options)
        path = next(iter(layers))
        own = {file: layer for file, layer in layers.items() if file.parent != SHIPPED}
        name, kind = path.stem, studies.find(protocol.study, [file.parent for file in own])

    # A study that can read a think block does so if the template is told to write one.
    if "thinking" in kind.model_fields and turns_thinking_on(protocol.chat_template_kwargs):
        unset = "thinking" not in (
            source.model_fields_set if isinstance(source, Study) else protocol.settings
        )
        settings = (
            {"thinking": True, **(settings or {})}
            if unset and not studies.is_own(protocol.study)
            else settings
        )

    if isinstance(source, Study) and not settings:
        study = source
    else:
        given = override_settings(protocol.settings, settings or {}, kind)
        if is_data(file := given.get("items")) and takes_items(kind):
            overruled = any(split_key(key) == ["items"] for key in settings or ())
            homes = (f.parent for f, layer in own.items() if "items" in layer.get("settings", ()))
            home = Path() if overruled else next(homes, SHIPPED)
            file = _within(home, file) if isinstance(file, str | os.PathLike) else file
            given, reading = read_items(kind, file, given)
        study = studies.validate(kind, given, f"The protocol {name}", "settings")
    if study.modules():
        studies.look_in([file.parent for file in own])
    asked = options.get("n") is not None or any("n" in layer for layer in own.values())
    n = protocol.n if asked else study.item_count() or protocol.n
    resolved = protocol.model_copy(update={"n": n, "settings": studies.settings_of(study)})
    return Plan(name, resolved, study, path, reading)


def assignments(texts: Sequence[str], flag: str = "--set") -> dict[str, Any]:
    """`KEY=VALUE` texts as settings. A value is TOML, or else a word that needs no quotes."""
    settings = {}
    for text in texts:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not (key and equals and value):
            raise BridgelensError(f"{flag} {text!r} is not KEY=VALUE. Write it as {flag} weight=2.")
        try:
            (settings[key],) = _toml(f"value = {value}").values()
        except ValueError:
            if value[0] in "[{\"'":
                raise BridgelensError(
                    f"The value of {flag} {key} is not TOML: {value}. Put quotes around text, "
                    f"""and around the whole for the shell: {flag} 'names=["a", "b"]'."""
                ) from None
            settings[key] = value
    return settings


def override_settings(
    settings: Mapping[str, Any], changes: Mapping[str, Any], kind: type[Study] | None
) -> dict[str, Any]:
    """Settings with values put at dotted keys. A number in a key picks a list's entry."""
    result = copy.deepcopy(dict(settings))
    fields = kind.model_fields if kind else {}
    for key, value in changes.items():
        steps = split_key(key)
        first = steps[0]
        if first in Protocol.model_fields and first not in fields:
            raise BridgelensError(
                f"{first!r} is not one of the study's settings. Give it at the top of the "
                "protocol, or by its own option if it has one, as in --n 8."
            )
        # Changing part of a default keeps the rest of it.
        if steps[1:] and first not in result and first in fields:
            default = fields[first].get_default(call_default_factory=True, validated_data=result)
            if fields[first].is_required():
                default = {}
            result[first] = to_jsonable_python(default, fallback=plain) or {}
        node: Any = result
        for depth, step in enumerate(steps, 1):
            listed = isinstance(node, list) and step.isdecimal() and int(step) < len(node)
            if not (listed or isinstance(node, dict)):
                raise BridgelensError(
                    f"Cannot set {key}: {'.'.join(steps[: depth - 1])} has no part {step!r}. "
                    "Lists count from 0, and `bridgelens show` prints every setting."
                )
            if depth == len(steps):
                node[int(step) if listed else step] = value
            else:
                node = node[int(step)] if listed else node.setdefault(step, {})
    return result


def split_key(key: str) -> list[str]:
    try:
        node: Any = _toml(f"{key} = 0")
    except ValueError:
        node = None
    steps = []
    while isinstance(node, dict) and len(node) == 1:
        ((step, node),) = node.items()
        steps.append(step)
    if node != 0:
        raise BridgelensError(
            f"{key!r} is not a key. Join its parts with dots, as in limits.accuracy."
        )
    return steps[1:] if steps[0] == "settings" and steps[1:] else steps


def _locate(source: str | Path, folder: Path) -> Path:
    """A shipped name means the shipped protocol, whatever files lie about."""
    if isinstance(source, str) and source in list_shipped():
        return list_shipped()[source]
    path = _within(folder, source)
    for candidate in (path, Path(f"{path}.toml")):
        if os.path.isfile(candidate):  # noqa: PTH113 (it takes a name that is too long)
            return candidate
    raise BridgelensError(
        f"There is no protocol {str(source)!r}.{suggestion(Path(source).stem, list_shipped())} "
        "Give a TOML file, or a name from `bridgelens list`."
    )


def _within(folder: Path, name: str | os.PathLike[str]) -> Path:
    with suppress(RuntimeError, ValueError):  # no such user
        name = Path(name).expanduser()
    return folder / name


def _parse(path: Path) -> dict[str, Any]:
    try:
        data = _toml(read_text(path, limit=4 * 2**20))
    except ValueError as error:
        raise BridgelensError(f"{path} is not a TOML protocol: {error}. Correct it.") from None
    if isinstance(data.get("format"), int) and data["format"] > FORMAT:
        raise BridgelensError(
            f"{path} has format {data['format']!r}, and this bridgelens reads format {FORMAT}. "
            "Upgrade bridgelens."
        )
    return data


def _toml(text: str) -> dict[str, Any]:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"it is over the limit of {MAX_CHARACTERS:,} characters")
    too_deep = ValueError(f"it is nested over the limit of {MAX_DEPTH} levels")
    if _ENDLESS_KEY.search(text):  # tomllib's time is quadratic in a key's parts
        raise too_deep
    try:
        data = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except tomllib.TOMLDecodeError as error:  # The quoted line shows up a no-break space.
        at = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(at[1]) - 1 if at else -1]
        raise ValueError(f"{error}: {line!r:.80}") from None
    level: list[Any] = [data]
    for _ in range(MAX_DEPTH):
        nested = (node for node in level if isinstance(node, dict | list))
        level = [x for node in nested for x in (node.values() if isinstance(node, dict) else node)]
        if any(isinstance(x, int) and x.bit_length() > 64 for x in level):
            raise ValueError("a whole number in it is over the limit of 64 bits")
    if level:
        raise too_deep
    return data


def _validate(data: dict[str, Any], options: Mapping[str, Any], where: str) -> Protocol:
    data = _extend(data, _without_none(dict(options)))
    if data.get("dtype") == "auto":
        del data["dtype"]
    if isinstance(model := data.get("model"), str):
        data["model"] = normalise(model)
    return studies.validate(Protocol, data, where)


def _extend(parent: dict[str, Any], child: dict[str, Any]) -> dict[str, Any]:
    """A revision belongs to its model, so naming another model drops it."""
    if "model" in parent and child.get("model", parent["model"]) != parent["model"]:
        parent = {key: value for key, value in parent.items() if key != "revision"}
    return _merge(parent, child)


def _merge(parent: Any, child: Any) -> Any:
    if not (isinstance(parent, dict) and isinstance(child, dict)):
        return child
    return parent | {key: _merge(parent.get(key), value) for key, value in child.items()}


def _without_none(value: Any) -> Any:
    """TOML has no None: a key that is left out stands for it."""
    if isinstance(value, dict):
        return {key: _without_none(item) for key, item in value.items() if item is not None}
    return [_without_none(item) for item in value] if isinstance(value, list) else value
