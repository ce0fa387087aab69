"""Write results without ever losing a user's file."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from rtobs.base.errors import InputError
from rtobs.base.storage import write_atomically
from rtobs.base.stored_file import StoredFile

MANIFEST = ".rtobs-written.json"


class _Manifest(StoredFile):
    WRONG_FILE = "is damaged. Delete it, and the files it listed."

    digests: dict[str, list[str]] = {}


def require_distinct(output: Path, inputs: Iterable[Path]) -> None:
    """Refuse an output file that is a folder, or also one of the inputs."""
    if output.is_dir():
        raise InputError(f"{output}: is a folder. Give -o the name of a file.")
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise InputError(f"{output}: is also an input. Give -o another name.")


class OutputFolder:
    """A folder in which only files that rtobs wrote, and nobody has edited, are replaced."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise InputError(f"{path}: is a file. Give -o the name of a folder.")
        self.path = path

    def require_free(self, names: Iterable[str]) -> None:
        """Fail now, before long work, if writing these later would."""
        digests = self._digests()
        self._refuse(name for name in names if self._is_users(name, digests.get(name, [])))

    def withdraw(self, names: Sequence[str]) -> None:
        """Delete an earlier run's verdicts, which must not speak for a run that ends early."""
        self.require_free(names)
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def write(self, files: Mapping[str, str | bytes]) -> list[Path]:
        """Write all the files, or none if any would replace a user's work."""
        contents = {k: v.encode() if isinstance(v, str) else v for k, v in files.items()}
        digests, new = self._digests(), {k: [_digest(v)] for k, v in contents.items()}
        either = {name: digests.get(name, []) + new[name] for name in contents}
        self._refuse(name for name in contents if self._is_users(name, either[name]))
        # Both versions count as ours meanwhile, so that an interrupted run can be repeated.
        self._record(digests | either)
        for name, content in contents.items():
            write_atomically(self.path / name, content)
        self._record(digests | new)
        return [self.path / name for name in contents]

    def _is_users(self, name: str, ours: list[str]) -> bool:
        path = self.path / name
        return path.exists() and (not path.is_file() or _digest(path.read_bytes()) not in ours)

    def _refuse(self, names: Iterable[str]) -> None:
        if listed := ", ".join(names):
            raise InputError(
                f"{self.path}: {listed} would be overwritten, and rtobs did not write what is"
                " there now. Move or delete it, or give -o another folder."
            )

    def _digests(self) -> dict[str, list[str]]:
        path = self.path / MANIFEST
        return _Manifest.load(path).digests if path.exists() else {}

    def _record(self, digests: dict[str, list[str]]) -> None:
        _Manifest(digests=digests).save(self.path / MANIFEST)


def _digest(content: bytes) -> str:
    # A checkout that only changed the line endings is no edit.
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()
