"""This CPU, and LLVM, which turns text into its code."""

import contextlib
import functools
import os
import re
import sys
import weakref

import llvmlite.binding as llvm

from gtd_jax.engine.native.terms import Unsupported

# XLA flushes denormal numbers to zero. Without that, a decaying trace is many times slower.
_ENTRY = """
attributes #0 = {{ nounwind "prefer-vector-width"="512" "min-legal-vector-width"="512" }}
attributes #1 = {{ nounwind willreturn memory(none) }}
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
define void @entry(ptr %table, i64 %rows, ptr %scratch) #0 {{
start:
  %saved = alloca i32
  %changed = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %saved)
  %modes = load i32, ptr %saved
  %flushing = or i32 %modes, u0x8040
  store i32 %flushing, ptr %changed
  call void @llvm.x86.sse.ldmxcsr(ptr %changed)
  br label %next
next:
  %row = phi i64 [0, %start], [%following, %next]
{pointers}
  call void @kernel({arguments}ptr %scratch)
  %following = add i64 %row, 1
  %more = icmp slt i64 %following, %rows
  br i1 %more, label %next, label %end
end:
  call void @llvm.x86.sse.ldmxcsr(ptr %saved)
  ret void
}}"""
_POINTER = """  %p{0} = getelementptr [{1} x ptr], ptr %table, i64 %row, i64 {0}
  %a{0} = load ptr, ptr %p{0}"""


@functools.cache
def _features() -> dict[str, bool]:
    """The CPU's, less those that XLA has been told not to use. The first call also starts LLVM."""
    if sys.platform not in ("linux", "darwin") or not llvm.get_process_triple().startswith(
        "x86_64"
    ):
        raise Unsupported("any machine but an x86-64 one with Linux or macOS")
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = dict(llvm.get_host_cpu_features())
    limit = re.search(r"--xla_cpu_max_isa=(\w+)", os.environ.get("XLA_FLAGS", ""))
    newest = limit[1].upper() if limit else ""
    if not (features.get("avx2") and features.get("fma")) or newest in ("SSE4_2", "AVX"):
        raise Unsupported("a CPU without AVX2 and fused multiply-adds")
    hidden = ("avx512", "avx10", "evex", "amx") if newest == "AVX2" else ()
    return {name: present and not name.startswith(hidden) for name, present in features.items()}


def register_bytes() -> int:
    """Of this CPU's vectors."""
    return 64 if _features().get("avx512f") else 32


def compiled(kernel: str, pointers: int, brief: bool, owner: object) -> int:
    """The address of a function that calls `kernel` with each row of a table of so many pointers.

    The code lives as long as its `owner`.
    """
    # The garbage collector frees things in any order, and LLVM crashes if its context goes first.
    held = contextlib.ExitStack()
    weakref.finalize(owner, held.close).atexit = False
    features = ",".join("-+"[present] + name for name, present in _features().items())
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=features, opt=0 if brief else 2, jit=True
    )
    entry = _ENTRY.format(
        pointers="\n".join(_POINTER.format(number, pointers) for number in range(pointers)),
        arguments="".join(f"ptr %a{number}, " for number in range(pointers)),
    )
    context = held.enter_context(llvm.create_context())
    module = held.enter_context(llvm.parse_assembly(kernel + entry, context))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    if not brief:
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
        builder = llvm.create_pass_builder(machine, options)
        builder.getModulePassManager().run(module, builder)
    engine = held.enter_context(llvm.create_mcjit_compiler(module, machine))
    engine.finalize_object()
    return engine.get_function_address("entry")
