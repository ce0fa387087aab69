"""The base of every JSON file that rtobs writes and later opens again."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import PrivateAttr

from rtobs.base.errors import InputError
from rtobs.base.records import Record, located, read_text
from rtobs.base.storage import write_atomically

LARGEST_FILE = 64 * 2**20
Json = dict[str, Any]


class StoredFile(Record):
    """A subclass fixes `format` and `version`. Each new version appends one migration."""

    MIGRATIONS: ClassVar[Sequence[Callable[[Json], Json]]] = ()
    """From version 1 to 2, from 2 to 3, and so on."""
    WRONG_FILE: ClassVar[str]
    """The complaint about any other file, with the remedy."""
    INDENT: ClassVar[int | None] = 1

    format: str | None = None
    version: int = 1
    _source: Path | None = PrivateAttr(None)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        return cls.from_json(cls.read_json(path), path)

    @classmethod
    def read_json(cls, path: str | Path) -> Json:
        with located(path):
            try:
                data = json.loads(read_text(Path(path), LARGEST_FILE))
            except (ValueError, RecursionError) as error:
                raise InputError(f"is not JSON ({error}), so it {cls.WRONG_FILE}") from None
            if not isinstance(data, dict):
                raise InputError(cls.WRONG_FILE)
        return data

    @classmethod
    def from_json(cls, data: Json, path: str | Path) -> Self:
        """From the contents of the file at `path`, in this version or any earlier one."""
        version, newest = data.get("version", 1), cls.model_fields["version"].default
        with located(path):
            if data.get("format") != cls.model_fields["format"].default:
                raise InputError(cls.WRONG_FILE)
            if not isinstance(version, int) or version < 1:
                raise InputError(f"version: must be a whole number from 1, not {version!r:.60}.")
            if version > newest:
                raise InputError(f"has format version {version}. Upgrade rtobs to open it.")
            for old in range(version, newest):
                data = cls.MIGRATIONS[old - 1](data) | {"version": old + 1}
            stored = cls.parse(data)
        stored._source = Path(path)
        return stored

    def save(self, path: str | Path) -> None:
        write_atomically(Path(path), self.to_json())

    def to_json(self) -> str:
        return self.model_dump_json(exclude_none=True, indent=self.INDENT) + "\n"
