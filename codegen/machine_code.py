"""Compile one function of printed LLVM for this processor, keep it on disk, and load it."""

import hashlib
from functools import cache

from llvmlite import binding
from numba.core.codegen import get_host_cpu_features

from rtobs.base.storage import cached_file

_engines: dict[str, binding.ExecutionEngine] = {}  # Each owns the memory of its function.


def function_address(assembly: str, name: str) -> int:
    made_of = assembly, name, _processor(), binding.llvm_version_info
    key = hashlib.sha256(repr(made_of).encode()).hexdigest()[:32]
    if key not in _engines:
        code = cached_file(f"host/{key}.o", lambda: _compiled(assembly, name))
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())
        engine.add_object_file(binding.ObjectFileRef.from_data(code.read_bytes()))
        engine.finalize_object()
        _engines[key] = engine
    return int(_engines[key].get_function_address(name))


def _compiled(assembly: str, name: str) -> bytes:
    machine, module = _machine(), binding.parse_assembly(assembly)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for function in module.functions:
        if function.name != name and not function.is_declaration:
            function.linkage = "internal"  # LLVM then drops it, unless `name` calls it.
    builder = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(3))
    builder.getModulePassManager().run(module, builder)
    return bytes(machine.emit_object(module))


@cache
def _processor() -> tuple[str, str, str]:
    return binding.get_process_triple(), binding.get_host_cpu_name(), get_host_cpu_features()


def _machine() -> binding.TargetMachine:
    triple, cpu, features = _processor()
    return binding.Target.from_triple(triple).create_target_machine(cpu, features, opt=3, jit=True)
