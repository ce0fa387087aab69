"""ROS 2 bags in MCAP: one file, or the folder that `ros2 bag record` wrote."""

import io
import math
import re
from array import array
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from mcap.reader import NonSeekingReader
from mcap_ros2.decoder import DecoderFactory

from rtobs.base.errors import InputError
from rtobs.logs.arrays import WIDEST
from rtobs.logs.frames import LogFrame, read_frames
from rtobs.logs.headers import Wanted
from rtobs.logs.parts import Part, needed, within
from rtobs.logs.table import RawTable

_RECEIVED, _STAMP = "log_time", "header.stamp"


def read(path: Path, wanted: Wanted) -> list[RawTable]:
    files = (
        sorted(path.glob("*.mcap"), key=lambda file: (len(file.name), file.name))
        if path.is_dir()
        else [path]
    )
    if len({re.sub(r"_\d+$", "", file.stem) for file in files}) > 1:
        raise InputError("is a folder with several bags. Name one of them.")
    topics: dict[str, _Topic] = {}
    notes = []
    for name in files:
        with name.open("rb") as file:
            # From the start, since a recorder that lost power wrote no index.
            reader = NonSeekingReader(file, validate_crcs=True)
            try:
                for schema, channel, message in reader.iter_messages(log_time_order=False):
                    if channel.topic not in topics:
                        topics[channel.topic] = _Topic(schema, channel, message, wanted)
                    topics[channel.topic].add(schema, message)
            except Exception:  # Which one depends on where the cut fell.
                if file.read(1) or not topics:
                    raise
                notes.append(f"{name.name} is cut off, and was read up to there.")
    tables = read_frames(str(path), [topic.frame() for topic in topics.values()], wanted)
    tables[0].notes += notes
    return tables


class _Topic:
    """Keeps only the fields that may be wanted, and does not decode a topic that has none."""

    def __init__(self, schema: Any, channel: Any, message: Any, wanted: Wanted) -> None:
        self.part = Part(channel.topic, [], is_topic=True)
        self.schema, self.received, self.is_late = schema, array("q"), False
        self.fields: dict[str, tuple[Callable[[Any], Any], Any]] = {}
        decoders: Any = DecoderFactory()
        try:
            with redirect_stderr(io.StringIO()):  # It prints the definitions that it cannot parse.
                self.decode = decoders.decoder_for(channel.message_encoding, schema)
            first = self.decode(message.data)
        except Exception:  # A topic that nobody wants must not spoil the rest.
            self.part.remark = (
                f"{channel.topic} cannot be decoded: it is {channel.message_encoding}, and only"
                " ROS 2 messages with .msg definitions are read."
            )
            return
        paths = dict(_paths("", "", first))
        if list(paths) == ["data"]:  # The std_msgs, whose topic names the signal.
            paths[channel.topic.rpartition("/")[2]] = "data"
        # An array may be shorter in the first message than later on.
        for rule in wanted.settings.columns.values():
            header = self.part.own(rule.column)
            is_entry = header != rule.column and re.fullmatch(r"[\w.]+\[\d+\]", header)
            if is_entry and isinstance(_getter(header.partition("[")[0])(first), list):
                paths.setdefault(header, header)
        self.part.headers = [*paths, _RECEIVED] if _RECEIVED not in paths else [*paths]
        self.is_late = _holds_late_sensor(self.part, wanted)
        used = {self.part.headers[index] for index in needed(self.part, wanted)}
        for header in (used | {_STAMP}) & paths.keys() if used else ():
            get = _getter(paths[header])
            if _is_time(get(first)):
                self.fields[header] = (lambda m, get=get: _ticks(get(m))), array("q")  # type: ignore[misc]
            else:
                self.fields[header] = get, [] if isinstance(get(first), str) else array("d")

    def add(self, schema: Any, message: Any) -> None:
        if self.fields:
            if schema.data != self.schema.data:
                raise InputError(f"{self.part.name}: its type of message changes. Split the bag.")
            decoded = self.decode(message.data)
            self.received.append(message.log_time)
            for get, values in self.fields.values():
                values.append(get(decoded))

    def frame(self) -> LogFrame:
        columns = {_RECEIVED: self.received} | {h: kept for h, (_, kept) in self.fields.items()}
        part, stamps = self.part, np.asarray(columns.get(_STAMP, [0]))

        def load(index: int) -> Any:
            kept = columns[part.headers[index]]
            is_time = isinstance(kept, array) and kept.typecode == "q"
            return np.frombuffer(kept, "timedelta64[ns]") if is_time else np.asarray(kept)

        # Many nodes leave the stamp at zero.
        clock = _STAMP if stamps.any() and not self.is_late else _RECEIVED
        return LogFrame(
            part.name, part.headers, is_topic=True, remark=part.remark, load=load, clock=clock
        )


def _holds_late_sensor(part: Part, wanted: Wanted) -> bool:
    """Its stamp is the time of capture, from which the sensor's `delay` would be taken again."""
    sensors = wanted.model.spec.sensors
    found = within(part, wanted, wanted.signals).find(part.headers)
    return any(sensors[name].delay for name in found.keys() & sensors.keys())


def _paths(header: str, path: str, value: Any) -> Iterator[tuple[str, str]]:
    """Each field's header, and the way to it. A vector or a quaternion has indices too, w first."""
    if isinstance(value, list):
        for index, entry in enumerate(value[:WIDEST]):
            yield from _paths(f"{header}[{index}]", f"{path}[{index}]", entry)
    elif hasattr(value, "__slots__") and not _is_time(value):
        dot = "." * bool(path)
        for name in value.__slots__:
            yield from _paths(f"{header}{dot}{name}", f"{path}{dot}{name}", getattr(value, name))
        if path and set(value.__slots__) in (set("xyz"), set("wxyz")):
            yield from (
                (f"{header}[{k}]", f"{path}.{n}") for k, n in enumerate(sorted(value.__slots__))
            )
    elif not isinstance(value, bytes):
        yield header, path


def _getter(path: str) -> Callable[[Any], Any]:
    """Gives NaN where a message lacks the entry."""
    steps = [
        attrgetter(name) if name else itemgetter(int(index))
        for name, index in re.findall(r"(\w[\w.]*)|\[(\d+)\]", path)
    ]

    def get(value: Any) -> Any:
        try:
            for step in steps:
                value = step(value)
        except (IndexError, AttributeError):
            return math.nan
        return value

    return get


def _is_time(value: Any) -> bool:
    return list(getattr(value, "__slots__", ())) == ["sec", "nanosec"]


def _ticks(time: Any) -> int:
    return int(time.sec * 10**9 + time.nanosec) if _is_time(time) else -(2**63)  # NumPy's NaT.
