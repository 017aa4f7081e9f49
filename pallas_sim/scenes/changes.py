"""The settings that hold in each stage: the scene's tables, with the changes of all stages so far."""

import copy
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from pallas_sim.io.table import BadLine, quote
from pallas_sim.scenes.sections import Section, suggestion

SINGLE = ("system", "law", "thermostat", "bond", "conduction", "fields")
NAMED = ("walls", "sources", "sinks", "meters", "outputs")
_OPTIONAL = ("thermostat", "conduction")
_UNSET = "none"  # TOML has no word of its own for it
_RIVALS = [{"every", "interval"}, {"mass_rate", "count"}]
_SOURCE_RIVALS = [*_RIVALS, {"density", "mass"}]
# If any stage has such a key, all get it, with a value that does nothing. The state then has room from the
# start for what it remembers, and the stages share their compiled code.
_IN_ALL_OR_NONE = {
    "law": {"rolling_friction": 0, "twisting_friction": 0},
    "walls": {"archard": 0, "finnie": 0, "active": True},
}


def names_of(scene: Section) -> dict[str, str]:
    """The `name` of each table that has one, by a label such as "wall2"."""
    names: dict[str, str] = {}
    for kind in NAMED:
        for section in scene.tables(kind):
            if (name := section.values.get("name")) is None:
                continue
            if not (isinstance(name, str) and re.fullmatch(r"[^\W\d][\w -]{0,60}", name)):
                raise section.wrong("name", "a word in quotes that begins with a letter, such as 'gate'")
            if name in names.values():
                raise section.bad(
                    "name", f"an earlier table is called {quote(name)} too; choose another name"
                )
            names[f"{kind[:-1]}{section.index}"] = name
    return names


def _number(stage: Section, scene: Section, kind: str, address: str) -> int:
    """Of the table that a stage means by a name, or by a number from 0."""
    names = [section.values.get("name") for section in scene.tables(kind)]
    if address in names:
        return names.index(address)
    if address.isdecimal() and int(address) < len(names):
        return int(address)
    if not names:
        cure = "the scene has none. Describe it before the stages, with `active = false` until it is needed"
    else:
        known = [name or str(k) for k, name in enumerate(names)]
        cure = suggestion(address, known)
    raise BadLine(_line(stage, kind, address), f"there is no {quote(address)} among the {kind}; {cure}")


def _addressed(stage: Section, scene: Section, kind: str) -> Iterator[tuple[int, str, dict[str, Any]]]:
    """A stage's changes to the tables of one kind, each with that table's number and the word for it."""
    given = stage.values.get(kind, {})
    if isinstance(given, list) and all(isinstance(x, dict) and "name" in x for x in given):
        given = {str(x["name"]): {key: y for key, y in x.items() if key != "name"} for x in given}
    if not isinstance(given, dict) or not all(isinstance(x, dict) for x in given.values()):
        raise stage.bad(kind, f"say which of the {kind} changes, by name or number: `{kind}.NAME.key = ...`")
    for address, changes in given.items():
        yield _number(stage, scene, kind, address), address, changes


def _is_unset(value: Any) -> bool:
    return isinstance(value, str) and value.lower() == _UNSET


def _change(table: dict[str, Any], changes: dict[str, Any], kind: str) -> None:
    if (
        kind == "law"
        and str(changes.get("kind", table.get("kind"))).lower() != str(table.get("kind")).lower()
    ):
        table.clear()  # another law has other parameters
    for rivals in _SOURCE_RIVALS if kind == "sources" else _RIVALS:
        for key in rivals if rivals & set(changes) else ():
            table.pop(key, None)
    if all(isinstance(x.get("fields"), dict) for x in (table, changes)):  # those not named stay as they are
        _change(table["fields"], changes["fields"], "fields")
        changes = {key: x for key, x in changes.items() if key != "fields"}
    table.update(changes)
    for key in [key for key, value in changes.items() if _is_unset(value)]:
        del table[key]


def _line(stage: Section, address: str, key: str) -> int:
    """Where a stage sets a key, however that is spelt: with dots, in braces or under a heading."""
    heads = [k for k, line in enumerate(stage.lines) if re.match(r"\s*\[+\s*stages\s*\]", line)]
    first, end = ([*heads[stage.index or 0 :], len(stage.lines)] if heads else [0, len(stage.lines)])[:2]
    found = [k for k in range(first, end) if re.search(rf"\b{re.escape(key)}[\"']?\s*[=.\]]", stage.lines[k])]
    return next((k for k in found if address in stage.lines[k]), found[0] if found else first) + 1


def _after(stage: Section, before: Section, scene: Section) -> Section:
    values: dict[str, Any] = copy.deepcopy(dict(before.values))
    origins = dict(before.origins)
    for kind in filter(stage.__contains__, SINGLE):
        if kind in _OPTIONAL and (stage.values[kind] is False or _is_unset(stage.values[kind])):
            values.pop(kind, None)
            continue
        if not isinstance(changes := stage.values[kind], dict):
            raise stage.bad(kind, f"say which key of [{kind}] changes: `{kind}.key = ...`")
        _change(values.setdefault(kind, {}), changes, kind)
        origins |= {(kind, None, key): _line(stage, kind, key) for key in changes}
        origins[kind, None, ""] = _line(stage, kind, next(iter(changes), kind))
    for kind in NAMED:
        for k, address, changes in _addressed(stage, scene, kind):
            _change(values[kind][k], changes, kind)
            origins |= {(kind, k, key): _line(stage, address, key) for key in changes}
            origins[kind, k, ""] = _line(stage, address, next(iter(changes), address))
    return dataclasses.replace(before, values=values, origins=origins)


def settings_of(scene: Section) -> list[Section]:
    """The scene as it stands in each stage, or just once if it has none. Tables have lost their `name`."""
    values = {key: x for key, x in scene.values.items() if key not in (*NAMED, "stages")}
    values |= {kind: dict(scene.table(kind).values) for kind in SINGLE if kind in scene}
    for kind in filter(scene.__contains__, NAMED):
        values[kind] = [{key: x for key, x in s.values.items() if key != "name"} for s in scene.tables(kind)]
    settings = [dataclasses.replace(scene, values=values)]
    for stage in scene.tables("stages"):
        settings.append(_after(stage, settings[-1], scene))
    settings = settings[1:] or settings
    for kind, keys in _IN_ALL_OR_NONE.items():
        for alike in zip(*(setting.tables(kind) for setting in settings)):
            for key in [key for key in keys if any(key in section for section in alike)]:
                for section in alike:
                    section.values.setdefault(key, keys[key])  # type: ignore[attr-defined]
    return settings
