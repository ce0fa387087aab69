"""What generated Numba modules import: calls into printed LLVM, and raw memory access."""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


def link(assembly: str, name: str) -> Any:
    """A Numba intrinsic that calls `name` with a tuple of addresses and gives its status."""

    @intrinsic  # type: ignore[untyped-decorator]
    def call(_: Any, addresses: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            module = binding.parse_assembly(assembly)
            module.triple = binding.get_process_triple()
            module.data_layout = builder.module.data_layout
            for function in module.functions:
                if function.name == name:
                    function.linkage = "weak_odr"  # It merges with its copies.
                elif not function.is_declaration:
                    # LLVM may change an internal function's arguments, and yet its loader would
                    # take that function for a later entry of the same name.
                    function.linkage, function.name = "internal", f"{function.name}.in.{name}"
            library = context.codegen().create_library(name)
            library.add_llvm_module(module)
            context.add_linking_libs([library])
            values = cgutils.unpack_tuple(builder, arguments[0])
            pointers = [builder.inttoptr(value, cgutils.voidptr_t) for value in values]
            kind = ir.FunctionType(ir.IntType(32), [cgutils.voidptr_t] * len(pointers))
            return builder.call(
                cgutils.get_or_insert_function(builder.module, kind, name), pointers
            )

        return types.uint32(addresses), generate

    return call


@intrinsic  # type: ignore[untyped-decorator]
def copy_bytes(_: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        to, start = (builder.inttoptr(value, cgutils.voidptr_t) for value in arguments[:2])
        cgutils.raw_memcpy(builder, to, start, arguments[2], 1)

    return types.void(target, source, size), generate
