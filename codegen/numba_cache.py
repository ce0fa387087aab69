"""Numba's disk cache, made safe.

Its own loads damaged files, fails where it cannot write, and leaves files in the installed package,
where they outlive `pip uninstall` and then hide an editable installation.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from numba.core.caching import (
    CompileResultCacheImpl,
    FunctionCache,
    IndexDataCacheFile,
    UserWideCacheLocator,
)
from numba.core.ccallback import CFunc

from rtobs.base.storage import cache_folder, is_intact, seal


def cached(function: Any) -> Any:
    """Goes above `@njit`, in place of its `cache=True`."""
    with suppress(RuntimeError, OSError):  # No folder can be written.
        cache = _Cache(function.__wrapped__)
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


class _Locator(UserWideCacheLocator):  # type: ignore[misc]
    def get_cache_path(self) -> str:
        return str(cache_folder() / self.get_suitable_cache_subpath(self._py_file))


class _Results(CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = [_Locator]


class _Cache(FunctionCache):  # type: ignore[misc]
    _impl_class = _Results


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
