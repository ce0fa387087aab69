"""Tell a log's format from its first bytes, and hand the file to that format's reader."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable
from importlib import import_module
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

from rtobs.base.errors import InputError
from rtobs.logs.headers import Wanted
from rtobs.logs.table import RawTable
from rtobs.logs.text_file import read_text


class Format(NamedTuple):
    name: str
    start: bytes | None
    """A pattern for its first bytes."""
    suffixes: str
    reader: str = ""
    """The module in `formats`."""
    remedy: str = ""
    """For a format that is not read."""


_TO_MCAP = "Convert a bag with `rosbags-convert --src FILE --dst FOLDER --dst-storage mcap`."
_ZIP = rb"PK\x03\x04.{26}"  # The name of its first member follows.
_WORKBOOK = rb"\xd0\xcf\x11\xe0|" + _ZIP + rb"(\[Content_Types|_rels/|docProps/|xl/|mimetype)"
_FORMATS = (
    Format("a Parquet file", rb"PAR1\x15", ".parquet .pq", "parquet"),
    Format("an Arrow file", rb"ARROW1\0", ".arrow .feather", "parquet"),
    Format("a MATLAB file", rb"MATLAB [57]\.\d MAT-file", ".mat", "matlab"),
    Format("a NumPy file", rb"\x93NUMPY|" + _ZIP + rb"[^\0]*\.npy", ".npy .npz", "npz"),
    Format("a workbook", _WORKBOOK, ".xlsx .xlsm .xlsb .xls .ods", "workbook"),
    Format("a PX4 log", rb"ULog\x01\x12\x35", ".ulg", "ulog"),
    Format("an MCAP file", rb"\x89MCAP", ".mcap", "bag"),
    Format("a ROS 1 bag", rb"#ROSBAG V", ".bag", remedy=_TO_MCAP),
    Format(
        "an SQLite database",
        rb"SQLite format 3\0",
        ".db3 .sqlite",
        remedy=f"Export a table with `sqlite3 -csv -header`, unless it is a ROS 2 bag. {_TO_MCAP}",
    ),
    Format(
        "an ArduPilot log",
        rb"\xa3\x95\x80",
        "",
        remedy="Write a CSV file for each message with pymavlink:"
        " `mavlogdump.py --format csv --types IMU FILE > imu.csv`.",
    ),
    Format(
        "a MAVLink telemetry log",
        None,
        ".tlog",
        remedy="Convert it with pymavlink: `mavlogdump.py --format csv --types RAW_IMU FILE`.",
    ),
    Format(
        "a Betaflight log",
        rb"H Product:Blackbox",
        ".bbl .bfl",
        remedy="Convert it to CSV with `blackbox_decode FILE`.",
    ),
    Format(
        "an ASAM MDF file",
        rb"MDF {5}|UnFinMF ",
        ".mf4 .mdf",
        remedy='Convert it with asammdf: `MDF(FILE).to_dataframe().to_csv("log.csv")`, whose time'
        ' column is "timestamps".',
    ),
    Format(
        "a Vector CAN log",
        rb"LOGG\x90\0",
        ".blf",
        remedy="Decode its frames into signals with python-can and cantools, and save a CSV file.",
    ),
    Format(
        "a LabVIEW TDMS file",
        rb"TDSm",
        ".tdms",
        remedy="Convert it with npTDMS:"
        ' `TdmsFile.read(FILE).as_dataframe(time_index=True).to_csv("log.csv", index_label="t")`.',
    ),
    Format(
        "an HDF5 file",
        rb"\x89HDF\r\n",
        ".h5 .hdf5",
        remedy='Read its datasets with h5py, and save them with `numpy.savez("log.npz", t=...)`.',
    ),
    Format(
        "a Python pickle",
        rb"\x80[\x02-\x05]",
        ".pkl .pickle",
        remedy="Opening one can run code. If you trust it, convert it with"
        ' `pandas.read_pickle(FILE).to_csv("log.csv")`.',
    ),
    Format(
        "a WAV file",
        rb"RIFF....WAVE",
        ".wav",
        remedy="Read it with `scipy.io.wavfile.read`, and save its channels with `numpy.savez`.",
    ),
    Format(
        "JSON",
        rb'[\[\s]*\{\s*"',
        "",
        remedy='Convert it with `polars.read_json(FILE).write_parquet("log.parquet")`, or with'
        " `read_ndjson` if each line is an object.",
    ),
    Format(
        "an archive",
        _ZIP + rb"|7z\xbc\xaf|Rar!\x1a|.{257}ustar *\0|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18",
        ".zip .7z .rar .tar .zst .lz4",
        remedy="Unpack it first.",
    ),
)
_UNKNOWN = Format(
    "a binary file of an unknown format",
    None,
    "",
    remedy="Export it as CSV, Parquet, .mat, .xlsx or .npz with the program that wrote it.",
)
_PACKINGS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_PEEKED = 512


def read_file(path: Path, wanted: Wanted) -> list[RawTable]:
    try:
        if path.is_dir():
            if any(path.glob("*.mcap")):
                return _read_binary(_named(".mcap"), path, wanted)
            raise InputError(
                f"is a folder. {_TO_MCAP if any(path.glob('*.db3')) else 'Name a file.'}"
            )
        with path.open("rb") as file:  # Once only, since it may be a pipe.
            start = file.peek(_PEEKED)[:_PEEKED]
            unpack = next((f for magic, f in _PACKINGS.items() if re.match(magic, start)), None)
            stream = BufferedReader(unpack(file)) if unpack else file
            found = _format(path, stream.peek(_PEEKED)[:_PEEKED], wanted)
            if found is None:
                return read_text(str(path), stream, wanted)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    if not found.reader:
        raise InputError(f"is {found.name}, which rtobs does not read. {found.remedy}")
    if unpack or not path.is_file():
        raise InputError(f"is {found.name}, and packed or piped. Save it as a plain file first.")
    return _read_binary(found, path, wanted)


def is_binary_name(path: Path) -> bool:
    return _named(path.suffix) is not _UNKNOWN


def _named(suffix: str) -> Format:
    return next((known for known in _FORMATS if suffix.lower() in known.suffixes.split()), _UNKNOWN)


def _format(path: Path, start: bytes, wanted: Wanted) -> Format | None:
    """None for text. The bytes count for more than the name, since instruments save CSV as .xls."""
    for known in _FORMATS:
        if known.start and re.match(known.start, start, re.DOTALL):
            return known
    if wanted.settings.encoding == "utf-16":
        return None
    if start.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise InputError(
            'is not UTF-8 text. Save it as "CSV UTF-8", or for UTF-16 set encoding = "utf-16"'
            " under [log]."
        )
    # A serial capture may begin with a little noise, and a memory card's file end in zeros.
    if 16 * len(re.findall(rb"[\0-\x08\x0e-\x1a]", start.rstrip(b"\0"))) <= len(start):
        return None
    return _named(path.suffix)


def _read_binary(found: Format, path: Path, wanted: Wanted) -> list[RawTable]:
    try:
        reader = import_module(f"rtobs.logs.formats.{found.reader}")
    except ImportError:
        raise InputError(f'is {found.name}, which needs `pip install "rtobs[logs]"`.') from None
    try:
        tables: list[RawTable] = reader.read(path, wanted)
    except (InputError, MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # Each library has its own, and those in Rust may panic.
        reason = (str(error) or type(error).__name__).splitlines()[0][:200].rstrip(".")
        raise InputError(f"cannot be read as {found.name}, and may be damaged: {reason}.") from None
    return tables
