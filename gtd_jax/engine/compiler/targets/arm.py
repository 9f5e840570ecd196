"""AArch64 with NEON, which every such CPU has. All models get the same instructions."""

from gtd_jax.engine.compiler.target import Target

# Bit 24 of the register FPCR flushes denormal numbers.
_RUNTIME = """
attributes #0 = { nounwind }
declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)
define internal void @set_modes(i64 %modes) #0 {
  call void @llvm.aarch64.set.fpcr(i64 %modes)
  ret void
}
define internal i64 @flush_denormals() #0 {
  %modes = call i64 @llvm.aarch64.get.fpcr()
  %flushing = or i64 %modes, u0x1000000
  call void @set_modes(i64 %flushing)
  ret i64 %modes
}
"""


def target(triple: str) -> Target:
    return Target(triple, "generic", features="+neon", register_bytes=16, runtime=_RUNTIME)
