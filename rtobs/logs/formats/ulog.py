"""PX4's ULog. Each instance of a topic has its own stamps, in microseconds."""

import io
from contextlib import redirect_stdout
from pathlib import Path

from pyulog import ULog

from rtobs.logs.frames import LogFrame, read_frames
from rtobs.logs.headers import Wanted
from rtobs.logs.table import RawTable

_CLOCKS = ("timestamp", "timestamp_sample")


def read(path: Path, wanted: Wanted) -> list[RawTable]:
    with path.open("rb") as file, redirect_stdout(io.StringIO()):  # It prints its complaints.
        log = ULog(file)
    frames = []
    for topic in log.data_list:
        columns = {name: cells for name, cells in topic.data.items() if "_padding" not in name}
        for name in columns.keys() & _CLOCKS:
            columns[name] = columns[name].astype("timedelta64[us]")
        name = f"{topic.name}_{topic.multi_id}" if topic.multi_id else topic.name
        begins = log.start_timestamp / 1e6
        frames.append(LogFrame.of(name, columns, is_topic=True, clock=_CLOCKS[0], begins=begins))
    tables = read_frames(str(path), frames, wanted)
    if log.file_corruption:
        tables[0].notes.append("The file is damaged in places, and those messages were left out.")
    return tables
