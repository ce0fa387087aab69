"""Numba's disk cache, made safe: its own loads damaged files, and fails where it cannot write."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.ccallback import CFunc

from rtobs.base.storage import is_intact, seal


def cached(function: Any) -> Any:
    """Goes above `@njit`, in place of its `cache=True`."""
    with suppress(RuntimeError, OSError):  # No folder can be written.
        cache: Any = FunctionCache(function.__wrapped__)
        cache._cache_file.__class__ = _SealedFiles
        function._cache = cache
    return function


def cached_cfunc(signature: Any) -> Callable[[Any], Any]:
    """In place of `@cfunc(signature, cache=True)`."""

    def compiled(function: Any) -> Any:
        callback = cached(CFunc(function, (signature.args, signature.return_type), {}, {}))
        callback.compile()
        return callback

    return compiled


class _SealedFiles(IndexDataCacheFile):  # type: ignore[misc]
    def save(self, key: Any, data: Any) -> None:
        with suppress(OSError):
            super().save(key, data)

    def _load_index(self) -> Any:
        return super()._load_index() if is_intact(Path(self._index_path)) else {}

    def _load_data(self, name: str) -> Any:
        return super()._load_data(name) if is_intact(Path(self._data_path(name))) else None

    @contextmanager
    def _open_for_write(self, path: str) -> Iterator[Any]:
        with super()._open_for_write(path) as file:
            yield file
        seal(Path(path))
