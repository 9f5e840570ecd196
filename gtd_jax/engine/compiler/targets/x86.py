"""x86-64 with AVX2 and fused multiply-adds, and with AVX-512 where the CPU has it."""

from collections.abc import Mapping

from gtd_jax.engine.compiler.target import Costs, Target
from gtd_jax.engine.compiler.terms import Unsupported

# Two bits of the register MXCSR flush denormal numbers, on their way in and on their way out.
_RUNTIME = """
attributes #0 = { nounwind "prefer-vector-width"="512" "min-legal-vector-width"="512" }
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
define internal void @set_modes(i64 %modes) #0 {
  %word = alloca i64
  store i64 %modes, ptr %word
  call void @llvm.x86.sse.ldmxcsr(ptr %word)
  ret void
}
define internal i64 @flush_denormals() #0 {
  %word = alloca i64
  store i64 0, ptr %word
  call void @llvm.x86.sse.stmxcsr(ptr %word)
  %modes = load i64, ptr %word
  %flushing = or i64 %modes, u0x8040
  call void @set_modes(i64 %flushing)
  ret i64 %modes
}
"""


def target(triple: str, cpu: str, features: Mapping[str, bool]) -> Target:
    if not (features.get("avx2") and features.get("fma")):
        raise Unsupported("a CPU without AVX2 and fused multiply-adds")
    wide = features.get("avx512f")
    return Target(
        triple,
        cpu,
        features=",".join("-+"[present] + name for name, present in features.items()),
        register_bytes=64 if wide else 32,
        runtime=_RUNTIME,
        costs=Costs(registers=32 if wide else 16, slow_masked_stores=True),  # as AMD's are
    )
