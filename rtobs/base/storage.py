"""Atomic writes, and the cache of compiled code."""

import atexit
import errno
import hashlib
import os
import re
import shutil
import signal
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

from platformdirs import user_cache_path

_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}
_ENDINGS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_drafts: set[Path] = set()
_spares: dict[str, Path] = {}


def cache_folder() -> Path:
    return Path(os.environ.get("RTOBS_CACHE") or user_cache_path("rtobs")).absolute()


def cached_file(name: str, make: Callable[[], bytes], executable: bool = False) -> Path:
    """The file of this name in the cache, made again if it is absent or damaged."""
    kept, use = cache_folder() / name, os.X_OK if executable else os.R_OK
    if is_intact(kept) and os.access(kept, use):
        return kept
    if name in _spares:
        return _spares[name]
    content = make()
    with suppress(OSError):
        _keep(kept, content, executable)
        if os.access(kept, use):
            return kept
    _keep(spare := temporary_cache() / name, content, executable)
    return _spares.setdefault(name, spare)


@cache
def temporary_cache() -> Path:
    """Stands in, until this process ends, for a cache that cannot be used."""
    folder = Path(tempfile.mkdtemp(prefix="rtobs-"))
    owner = os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # A forked child shares the folder.
            shutil.rmtree(folder, ignore_errors=True)

    return folder


def is_intact(path: Path) -> bool:
    """Whether the file is as it was when it was sealed."""
    with suppress(OSError):
        return Path(f"{path}.sha256").read_bytes() == hashlib.sha256(path.read_bytes()).digest()
    return False


def seal(path: Path) -> None:
    write_atomically(Path(f"{path}.sha256"), hashlib.sha256(path.read_bytes()).digest())


def _keep(path: Path, content: bytes, executable: bool) -> None:
    write_atomically(path, content)
    if executable:
        path.chmod(path.stat().st_mode | 0o500)
    seal(path)


def descriptor(path: Path) -> int | None:
    """The open stream that a path such as /dev/stdout names."""
    numbered = re.fullmatch(r"/(?:dev|proc/self)/fd/(\d+)", str(path))
    return int(numbered[1]) if numbered else _STREAMS.get(str(path))


def is_stream(path: Path) -> bool:
    return descriptor(path) is not None or (path.exists() and not path.is_file())


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a file to write; it takes the place of `path` only once it is complete."""
    if is_stream(path):
        # Opened anew by its name, a stream that the shell appends to a file would empty that file.
        number = descriptor(path)
        with path.open("wb") if number is None else os.fdopen(os.dup(number), "wb") as stream:
            yield stream
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(target.parent, os.W_OK) or (
        target.exists() and not os.access(target, os.W_OK)
    ):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    with _draft(target) as draft:
        with draft.open("wb") as file:
            if target.exists():
                with suppress(PermissionError):  # A memory card's file system has no modes.
                    shutil.copymode(target, draft)
            yield file
        draft.replace(target)


def write_atomically(path: Path, content: str | bytes) -> None:
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextmanager
def _draft(target: Path) -> Iterator[Path]:
    """A path that is cleared afterwards, even if a signal ends the program."""
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    is_main = threading.current_thread() is threading.main_thread()
    watched = [n for n in _ENDINGS if is_main and signal.getsignal(n) == signal.SIG_DFL]
    _drafts.add(draft)
    for number in watched:
        signal.signal(number, _end)
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)
        _drafts.discard(draft)
        for number in watched:
            signal.signal(number, signal.SIG_DFL)


def _end(number: int, _frame: object) -> None:
    for draft in list(_drafts):
        draft.unlink(missing_ok=True)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
