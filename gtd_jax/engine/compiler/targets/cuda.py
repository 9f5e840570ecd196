"""NVIDIA's GPUs. The compiler writes PTX, which the driver compiles for its own chip."""

import functools
from pathlib import Path

from gtd_jax.engine.compiler import lowering
from gtd_jax.engine.compiler.kernel import Code
from gtd_jax.engine.compiler.target import Costs, Target
from gtd_jax.engine.compiler.terms import Unsupported

_OLDEST, _NEWEST = 70, 80  # compute capabilities. Later chips add nothing that the emitter uses
_LIBDEVICE = "__nv_"

# A barrier is inline assembly, so that LLVM moves no load or store across it.
# Division and square roots in float32 are the quick kind, within two units in the last place.
_RUNTIME = """
attributes #0 = { nounwind convergent "denormal-fp-math-f32"="preserve-sign,preserve-sign" }
@shared = external addrspace(3) global [0 x i8], align 16
declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
declare i32 @llvm.nvvm.shfl.sync.bfly.i32(i32, i32, i32, i32)
declare float @llvm.nvvm.div.full.ftz(float, float)
declare float @llvm.nvvm.sqrt.approx.ftz.f(float)
define internal i32 @thread_number() alwaysinline #0 {
  %number = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  ret i32 %number
}
define internal i32 @block_number() alwaysinline #0 {
  %number = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  ret i32 %number
}
define internal ptr @shared_memory() alwaysinline #0 {
  ret ptr addrspacecast (ptr addrspace(3) @shared to ptr)
}
define internal void @wait_for_warp() alwaysinline #0 {
  call void asm sideeffect "bar.warp.sync -1;", "~{memory}"() convergent
  ret void
}
define internal void @wait_for_block() alwaysinline #0 {
  call void asm sideeffect "bar.sync 0;", "~{memory}"() convergent
  ret void
}
define internal i32 @butterfly(i32 %word, i32 %mask) alwaysinline #0 {
  %other = call i32 @llvm.nvvm.shfl.sync.bfly.i32(i32 -1, i32 %word, i32 %mask, i32 31)
  ret i32 %other
}
define internal float @quick_divide(float %x, float %y) alwaysinline #0 {
  %quotient = call float @llvm.nvvm.div.full.ftz(float %x, float %y)
  ret float %quotient
}
define internal float @quick_sqrt(float %x) alwaysinline #0 {
  %root = call float @llvm.nvvm.sqrt.approx.ftz.f(float %x)
  ret float %root
}
"""


def target(capability: int, shared_bytes: int, resident_threads: int) -> Target:
    """For a compute capability, such as 90 for 9.0, and the most shared memory of a block."""
    if capability < _OLDEST:
        raise Unsupported(f"a GPU of compute capability {capability / 10}, which is below 7.0")
    return Target(
        "nvptx64-nvidia-cuda",
        f"sm_{_NEWEST if capability >= _NEWEST else _OLDEST}",
        features="+ptx78",
        register_bytes=4,
        runtime=_RUNTIME,
        library_prefix=_LIBDEVICE,
        shared_bytes=shared_bytes * 7 // 8,  # the rest serves as a cache
        resident_threads=resident_threads,
        optimisation=2,
        costs=Costs(local_bytes=1024, unrolled=32, body=640, sums=4, overlapped=0),
    )


def libdevice() -> Path:
    """NVIDIA's mathematical library, which the extra `cuda` installs."""
    from cuda.pathfinder import find_bitcode_lib

    return Path(find_bitcode_lib("device"))


@functools.lru_cache(maxsize=3)  # several GPUs load the same three kernels
def ptx(code: Code) -> str:
    """Needs no GPU."""
    return lowering.assembly(code, libdevice() if f"@{_LIBDEVICE}" in code.text else None)
