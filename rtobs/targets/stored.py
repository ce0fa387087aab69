"""Open any file that holds a certificate and a program, whatever its format."""

from pathlib import Path
from typing import TYPE_CHECKING

from rtobs.base.records import located
from rtobs.designs.design import Design, read_json

if TYPE_CHECKING:
    from rtobs.keep_close.result import CertifiedController


def load_stored(path: str | Path) -> "Design | CertifiedController":
    with located(path):
        is_keep_close = read_json(Path(path)).get("format") == "rtobs-keep-close"
    if not is_keep_close:
        return Design.load(path)
    from rtobs.keep_close.result import CertifiedController

    return CertifiedController.load(path)
