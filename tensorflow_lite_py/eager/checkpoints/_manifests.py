"""What a step holds, and which earlier steps it builds on."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from ._boxes import Shape
from ._folders import MANIFEST, folder_of

FORMAT = 3
UNREADABLE = ValueError, LookupError, TypeError, FileNotFoundError, NotADirectoryError


class LaterFormatError(ValueError):
    pass


class Saved(NamedTuple):
    """One value in one step."""

    folder: Path
    version: int
    key: str  # among the arrays
    shape: Shape
    dtype: str
    checksum: int | None  # format 1 has none
    is_whole: bool
    has_prints: bool
    changes: dict[str, Any]  # since the parent step; empty if they are not known
    origin: int  # the checksum that those lead from


class Manifest(NamedTuple):
    path: Path
    folder: Path
    entries: dict[str, Saved]
    facts: dict[str, Any]

    @property
    def needs(self) -> list[int]:
        return self.facts.get("needs", [])

    def parent(self) -> "Manifest":
        parent = load(self.path.with_name(str(self.facts["parent"]["step"])))
        if parent.facts.get("id") != self.facts["parent"]["id"]:
            raise ValueError(f"{parent.path} is not the step that {self.path} was built on")
        return parent

    def chain(self) -> "list[Manifest]":
        """This step and those that it needs, from the last to the first."""
        return [self, *(self.parent().chain() if self.needs else [])]


def history(chain: list[Manifest], name: str) -> list[Saved]:
    """A value where it was last written whole, and in each step after that."""
    saved = chain[0].entries[name]
    return [saved] if saved.is_whole else [*history(chain[1:], name), saved]


def load(path: Path) -> Manifest:
    folder = folder_of(path)
    facts = json.loads((folder / MANIFEST).read_bytes())
    if (version := facts["format"]) > FORMAT:
        raise LaterFormatError(
            f"{path} has checkpoint format {version}, and this version reads up to format "
            f"{FORMAT}. Upgrade tensorflow_lite_py."
        )
    if version > 2 and facts["id"] != _id_of(facts):
        raise ValueError(f"{folder / MANIFEST} does not match its id")

    def saved(key: int, x: dict[str, Any]) -> Saved:
        x = x if version > 2 else x | {"whole": True, "prints": False, "changes": {}}
        checksum = int(x["checksum"], 16) if version > 1 else None
        held = x["whole"], x["prints"], x["changes"], int(x["changes"].get("from", "0"), 16)
        return Saved(folder, version, str(key), tuple(x["shape"]), x["dtype"], checksum, *held)

    entries = {x["name"]: saved(i, x) for i, x in enumerate(facts["entries"])}
    return Manifest(path, folder, entries, facts)


def text_of(facts: dict[str, Any]) -> str:
    return json.dumps({"format": FORMAT, "id": _id_of(facts)} | facts)


def _id_of(facts: dict[str, Any]) -> str:
    """Covers the facts whose damage would not show when the arrays are read."""
    entries = [[x["name"], x["checksum"], x["changes"]] for x in facts["entries"]]
    text = json.dumps([facts["parent"], facts["needs"], entries], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()
