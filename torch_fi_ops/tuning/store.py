"""The file of tuned tactics: `{"format": 1, "tactics": {gpu: {library version: {call: tactic}}}}`."""

import json
import uuid
import warnings
from pathlib import Path
from typing import Any

from ..version import __version__

FORMAT = 1

Table = dict[str, dict[str, dict[str, int]]]


def load(path: Path, gpu: str, tactics: int) -> dict[str, int]:
    """The calls tuned for this GPU and this version, which has that many `tactics`."""
    try:
        table = _read(path)
        known = table.get(gpu, {}).get(__version__, {})
        if table and not known:
            others = ", ".join(f"{version} on {name}" for name in table for version in table[name])
            raise ValueError(f"it has no results for {__version__} on {gpu}, only for {others}")
        if unknown := [tactic for tactic in known.values() if not 0 <= tactic < tactics]:
            raise ValueError(f"it names tactic {unknown[0]}, which does not exist")
    except ValueError as error:
        warnings.warn(f"autotune: ignoring {path}: {error}", stacklevel=3)
        return {}
    return known


def add(path: Path, gpu: str, call: str, tactic: int) -> None:
    """Keeps the results of other GPUs and versions, and leaves alone a file that it cannot read."""
    try:
        table = _read(path)
    except ValueError:
        warnings.warn(f"autotune: not saving to {path}, which is unreadable; remove it first", stacklevel=3)
        return
    table.setdefault(gpu, {}).setdefault(__version__, {})[call] = tactic
    path.parent.mkdir(parents=True, exist_ok=True)
    # Renamed into place, so that a process that shares the file never sees half of it.
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    draft.write_text(json.dumps({"format": FORMAT, "tactics": table}, indent=1, sort_keys=True) + "\n")
    draft.replace(path)


def _read(path: Path) -> Table:
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"it is not JSON ({error})") from None
    if not isinstance(content, dict) or "format" not in content:
        raise ValueError("it is not a file of tactics")
    if content["format"] != FORMAT:
        raise ValueError(f"it has format {content['format']!r}, and this version reads {FORMAT}")
    if not _nests_integers(content.get("tactics"), 3):
        raise ValueError("its table of tactics is damaged")
    return content["tactics"]


def _nests_integers(value: Any, depth: int) -> bool:
    if depth == 0:
        return type(value) is int
    return isinstance(value, dict) and all(_nests_integers(inner, depth - 1) for inner in value.values())
