"""The base of everything read from users' files, and messages that name the key and the fix."""

import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    model_validator,
)

from rtobs.base.errors import InputError, suggest
from rtobs.base.floats import Floats

LARGEST_TOML = 2 * 2**20

Number = Annotated[float, Field(strict=True)]
Positive = Annotated[float, Field(strict=True, gt=0)]
NonNegative = Annotated[float, Field(strict=True, ge=0)]
Count = Annotated[int, Field(strict=True, ge=0)]


def rising(ends: tuple[float, float]) -> tuple[float, float]:
    if not ends[0] < ends[1]:
        raise ValueError("write it as [low, high], with low below high")
    return ends


def _finite_array(values: Any) -> Floats:
    try:
        array = np.array(values, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        raise ValueError("must be a rectangular array of numbers") from None
    if not np.isfinite(array).all():
        raise ValueError("must hold only finite numbers")
    return array


Range = Annotated[tuple[Number, Number], AfterValidator(rising)]
Numbers = Annotated[Floats, PlainValidator(_finite_array), PlainSerializer(np.ndarray.tolist)]


class Record(BaseModel):
    """Immutable data in which an unknown key or a non-finite number is an error."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        defer_build=True,
        ser_json_inf_nan="constants",
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if isinstance(data, dict) and cls.model_config.get("extra") == "forbid":
            keys = [field.alias or name for name, field in cls.model_fields.items()]
            aliases = [field.validation_alias for field in cls.model_fields.values()]
            for key in data:
                if key not in keys and key not in aliases:
                    raise ValueError(f"unknown key {key!r}. {suggest(str(key), keys)}")
        return data

    @classmethod
    def parse(cls, data: Any, *place: str) -> Self:
        """Validate `data`, which stands under the keys `place` of a file."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            problems = (_describe(problem, place) for problem in error.errors()[:5])
            raise InputError("\n".join(problems)) from None

    def changed(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def without_defaults(self) -> dict[str, Any]:
        """As JSON holds it. Pydantic's own `exclude_defaults` fails on arrays."""
        dumped, kept = self.model_dump(mode="json"), dict[str, Any]()
        for key, field in type(self).model_fields.items():
            if isinstance(value := getattr(self, key), Record):
                kept[key] = value.without_defaults()
            elif isinstance(value, np.ndarray) or value != field.default:
                kept[key] = dumped[key]
        return kept


def _describe(problem: Any, place: Sequence[str]) -> str:
    key = ".".join(str(part) for part in (*place, *problem["loc"]) if part != "[key]")
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
    message = message.replace("less than or equal to", "at most")
    message = message.replace("greater than or equal to", "at least")
    if problem["type"] == "missing":
        message = "is missing; add it"
    elif problem["type"] in ("model_type", "dict_type"):
        message = "must be a table, such as { key = value }"
    elif problem["type"] in ("too_long", "string_too_long"):
        things = "characters" if isinstance(problem["input"], str) else "entries"
        count = problem["ctx"].get("actual_length") or len(problem["input"])
        message = f"has {count:,} {things}, and the limit is {problem['ctx']['max_length']:,}"
    elif problem["type"] in ("too_short", "string_too_short"):
        count, least = len(problem["input"]), problem["ctx"]["min_length"]
        message = f"needs at least {least} entries, not {count}" if count else "must not be empty"
    elif problem["type"] == "tuple_type":
        message = "must be a list, such as [low, high]"
    elif problem["type"] != "value_error" and isinstance(problem["input"], str | float | int):
        message += f", not {problem['input']!r:.60}"
    return f"{key}: {message}" if key else str(message)


def require_shape(key: str, array: Floats, *shape: int) -> Floats:
    """The stored array, checked. JSON keeps no shape for an empty one, so that is restored."""
    if array.shape != shape and (array.size or np.prod(shape)):
        raise InputError(f"{key}: has the shape {array.shape}, but the model needs {shape}.")
    return array.reshape(shape)


@contextmanager
def located(place: str | Path | None) -> Iterator[None]:
    """Put a file or a key in front of any complaint about input that lacks it."""
    try:
        yield
    except InputError as error:
        if place is None or str(error).startswith(f"{place}:"):
            raise
        raise InputError(f"{place}: {error}") from None


def read_text(path: Path, largest_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(largest_bytes + 1)
        if len(content) > largest_bytes:
            raise InputError(f"is larger than the limit of {largest_bytes // 2**20} MB.")
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError("is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}.") from None


def read_toml(path: Path) -> dict[str, Any]:
    with located(path):
        try:
            return tomllib.loads(read_text(path, LARGEST_TOML))
        except (ValueError, RecursionError) as error:
            raise InputError(f"is not valid TOML: {error}.") from None
