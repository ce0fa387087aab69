"""Write the binary formats that loggers use, without any of rtobs's own code."""

import struct

import h5py
import numpy as np
import xlsxwriter
from mcap_ros2.writer import Writer

_ULOG_TYPES = {"<f4": "float", "<f8": "double", "<i4": "int32_t", "<u8": "uint64_t"}
_DEFINITIONS = """
================================================================================
MSG: std_msgs/Header
builtin_interfaces/Time stamp
string frame_id
================================================================================
MSG: builtin_interfaces/Time
int32 sec
uint32 nanosec
================================================================================
MSG: geometry_msgs/Vector3
float64 x
float64 y
float64 z
================================================================================
MSG: geometry_msgs/Quaternion
float64 x
float64 y
float64 z
float64 w
"""


def write_ulog(path, topics, begins=0):
    """`topics` are (name, instance, columns). A matrix becomes an array field."""

    def message(kind, body):
        return struct.pack("<HB", len(body), ord(kind)) + body

    formats, subscriptions, data = {}, [], []
    for number, (name, instance, columns) in enumerate(topics):
        columns = columns | {"timestamp": np.asarray(columns["timestamp"], np.uint64)}
        rows = np.rec.fromarrays(
            columns.values(), [(key, c.dtype, c.shape[1:]) for key, c in columns.items()]
        )
        fields = (
            f"{_ULOG_TYPES[c.dtype.str]}{f'[{c.shape[1]}]' if c.ndim > 1 else ''} {key};"
            for key, c in columns.items()
        )
        formats[name] = message("F", f"{name}:{''.join(fields)}".encode())
        subscriptions.append(message("A", struct.pack("<BH", instance, number) + name.encode()))
        packed, size = rows.tobytes(), rows.itemsize
        for k, stamp in enumerate(columns["timestamp"].tolist()):
            body = struct.pack("<H", number) + packed[k * size : (k + 1) * size]
            data.append((stamp, message("D", body)))
    header = b"ULog\x01\x12\x35\x01" + struct.pack("<Q", begins)
    ordered = [body for _, body in sorted(data, key=lambda pair: pair[0])]
    path.write_bytes(b"".join([header, *formats.values(), *subscriptions, *ordered]))


def ros_header(nanoseconds, frame=""):
    sec, nanosec = divmod(int(nanoseconds), 10**9)
    return {"stamp": {"sec": sec, "nanosec": nanosec}, "frame_id": frame}


def write_mcap(path, topics, **options):
    """`topics` maps a name to its .msg text and its (nanoseconds at arrival, message) pairs."""
    with path.open("wb") as file:
        writer = Writer(file, **options)
        for number, (topic, (definition, messages)) in enumerate(topics.items()):
            schema = writer.register_msgdef(f"test/msg/M{number}", definition + _DEFINITIONS)
            for arrival, content in messages:
                writer.write_message(topic, schema, content, int(arrival), int(arrival))
        writer.finish()


def write_mat73(path, variables):
    """HDF5 behind MATLAB's own header, with each array's axes reversed."""

    def put(group, members):
        for name, value in members.items():
            if isinstance(value, dict):
                put(node := group.create_group(name), value)
            else:
                node = group.create_dataset(name, data=np.atleast_2d(value).T)
            kind = "struct" if isinstance(value, dict) else "double"
            node.attrs["MATLAB_class"] = np.bytes_(kind)

    with h5py.File(path, "w", userblock_size=512) as file:
        put(file, variables)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\x02IM")


def write_xlsx(path, sheets, corner=(0, 0)):
    options = {"default_date_format": "dd/mm/yyyy hh:mm:ss.000", "constant_memory": True}
    with xlsxwriter.Workbook(path, options) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows, corner[0]):
                for column, cell in enumerate(row, corner[1]):
                    if cell == "#DIV/0!":
                        sheet.write_formula(number, column, "=1/0", None, cell)
                    elif cell == cell:
                        sheet.write(number, column, cell)
