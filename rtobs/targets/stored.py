"""Open any file that holds a certificate and a program, whatever its format."""

from pathlib import Path
from typing import TYPE_CHECKING

from rtobs.designs.design import Design

if TYPE_CHECKING:
    from rtobs.keep_close.result import CertifiedController


def load_stored(path: str | Path) -> "Design | CertifiedController":
    data = Design.read_json(path)
    if data.get("format") != "rtobs-keep-close":
        return Design.from_json(data, path)
    from rtobs.keep_close.result import CertifiedController

    return CertifiedController.from_json(data, path)
