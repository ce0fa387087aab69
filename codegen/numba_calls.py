"""Numba's calls into compiled programs, once or for each row of some arrays.

`entry` is the address of a function that takes a list of addresses, the state's first.
"""

from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from rtobs.codegen.numba_cache import cached


@intrinsic  # type: ignore[untyped-decorator]
def _enter(_: Any, entry: Any, addresses: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(32), [cgutils.voidptr_t])
        function = builder.inttoptr(arguments[0], kind.as_pointer())
        return builder.call(function, [builder.inttoptr(arguments[1], cgutils.voidptr_t)])

    return types.uint32(entry, addresses), generate


@intrinsic  # type: ignore[untyped-decorator]
def _copy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        to, start = (builder.inttoptr(value, cgutils.voidptr_t) for value in arguments[:2])
        cgutils.raw_memcpy(builder, to, start, arguments[2], 1)

    return types.void(target, source, size), generate


@cached
@njit  # type: ignore[untyped-decorator]
def once(entry: int, addresses: int) -> Any:
    return _enter(entry, addresses)


@cached
@njit(nogil=True)  # type: ignore[untyped-decorator]
def each_row(
    entry: int, status: Any, addresses: Any, strides: Any, trail: int, kept: int, backwards: bool
) -> None:
    """`addresses` are the first row's, and are moved on in place."""
    state, last = addresses[0], len(status) - 1
    for step in range(len(status)):
        row = last - step if backwards else step
        if kept and backwards:
            _copy(state, trail + row * kept, kept)
        elif kept:
            _copy(trail + row * kept, state, kept)
        status[row] = _enter(entry, addresses.ctypes.data)
        for i in range(1, len(addresses)):
            addresses[i] += strides[i]
