"""`Design`: a spec and its estimator's numbers, stored as one versioned JSON file."""

import json
from pathlib import Path
from typing import Literal

from pydantic import PrivateAttr

from rtobs.base.errors import InputError
from rtobs.base.records import Record, located, read_text
from rtobs.base.storage import write_atomically
from rtobs.certificates.claim import Claim
from rtobs.codegen.program import Program
from rtobs.estimators.estimator import AnyEstimator
from rtobs.model.model import Model
from rtobs.model.spec import Spec

FORMAT, VERSION = "rtobs-design", 1
LARGEST_FILE = 64 * 2**20


class Design(Record):
    format: Literal["rtobs-design"] = "rtobs-design"
    version: Literal[1] = 1
    spec: Spec
    estimator: AnyEstimator
    baselines: dict[str, AnyEstimator] = {}
    notes: list[str] = []
    _source: Path | None = PrivateAttr(None)
    _model: Model | None = PrivateAttr(None)

    @property
    def model(self) -> Model:
        if self._model is None or self._model.spec is not self.spec:
            self._model = Model(self.spec, self._source)
        return self._model

    @classmethod
    def load(cls, path: str | Path) -> "Design":
        with located(path):
            design = cls.parse(read_stored(Path(path), FORMAT, VERSION))
        design._source = Path(path)
        return design

    def save(self, path: str | Path) -> None:
        write_atomically(Path(path), self.to_json())

    def to_json(self) -> str:
        return self.model_dump_json(exclude_none=True, indent=1) + "\n"

    def verify(self) -> Claim | None:
        """Recheck the certificate exactly, or raise `CheckFailed`. None if it has none."""
        with located(self._source):
            return self.estimator.verify(self.model)

    def program(self) -> Program:
        with located(self._source):
            return self.estimator.program(self.model)


def read_json(path: Path) -> dict[str, object]:
    try:
        data = json.loads(read_text(path, LARGEST_FILE))
    except (ValueError, RecursionError) as error:
        raise InputError(f"is not JSON ({error}). Make a design with `rtobs design`.") from None
    return data if isinstance(data, dict) else {}


def read_stored(path: Path, expected: str, newest: int) -> dict[str, object]:
    """The contents of a JSON file of the project's, if this release knows its version."""
    data = read_json(path)
    if data.get("format") != expected:
        raise InputError("is not a design. Make one with `rtobs design`.")
    if isinstance(version := data.get("version"), int) and version > newest:
        raise InputError(f"has format version {version}. Upgrade rtobs to open it.")
    return data
