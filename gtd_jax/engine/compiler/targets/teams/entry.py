"""The function that a GPU launches. It finds a team's run, and that run's pointers.

Its parameters are 64-bit words: a table's address, the counts of the runs and of the grid's last
two axes, and the addresses of the scratch memory and of the constants. The table has a row for
each of the kernel's pointers, with an address and a stride in bytes for each axis of the grid.
What a kernel only reads must be aligned for every run, so that LLVM can join neighbouring loads.
"""

from gtd_jax.engine.compiler.kernel import Kernel
from gtd_jax.engine.compiler.targets.teams.partitions import WARP
from gtd_jax.engine.compiler.targets.teams.spans import ALIGNMENT
from gtd_jax.engine.compiler.targets.teams.writing import TeamWriter

_LONE_THREADS = 64  # in a block, where each has a run to itself
_BLOCK_REGISTERS = 2**16
_THREAD_REGISTERS = 255
# With more registers, too few threads fit a multiprocessor to hide each other's waits. A warp with
# much shared memory is held back by that memory anyway.
_LONE_REGISTERS = 128
_WARP_REGISTERS = 168
_MUCH_SHARED_BYTES = 2**13

_ENTRY = """
define ptx_kernel void @entry(ptr addrspace(1) %table, i64 %runs, i64 %rows, i64 %columns,
    ptr addrspace(1) %all, ptr addrspace(1) %fixed) #0 "nvvm.reqntid"="{block}"
    "nvvm.maxnreg"="{registers}" {{
  %local = call range(i32 0, {block}) i32 @thread_number()
  %block = call i32 @block_number()
  %first = mul i32 %block, {teams}
  %team = udiv i32 %local, {threads}
  %number = add i32 %first, %team
  %run = zext i32 %number to i64
  %inside = icmp ult i64 %run, %runs
  br i1 %inside, label %start, label %end
start:
  %member = urem i32 %local, {threads}
  %thread = zext i32 %member to i64
  %rows.32 = trunc i64 %rows to i32
  %columns.32 = trunc i64 %columns to i32
  %line = udiv i32 %number, %columns.32
  %at.0.32 = udiv i32 %line, %rows.32
  %at.1.32 = urem i32 %line, %rows.32
  %at.2.32 = urem i32 %number, %columns.32
  %at.0 = zext i32 %at.0.32 to i64
  %at.1 = zext i32 %at.1.32 to i64
  %at.2 = zext i32 %at.2.32 to i64
  %own = getelementptr [{scratch} x i8], ptr addrspace(1) %all, i64 %run
  %scratch = addrspacecast ptr addrspace(1) %own to ptr
  %constants = addrspacecast ptr addrspace(1) %fixed to ptr
  %shared = call ptr @shared_memory()
{pointers}
  call void @kernel({arguments})
  br label %end
end:
  ret void
}}
define internal ptr @pointer(ptr addrspace(1) %table, i64 %number, i64 %mask,
    i64 %i, i64 %j, i64 %k) alwaysinline #0 {{
  %place = getelementptr <4 x i64>, ptr addrspace(1) %table, i64 %number
  %row = load <4 x i64>, ptr addrspace(1) %place, align 16
  %start = extractelement <4 x i64> %row, i32 0
  %stride.i = extractelement <4 x i64> %row, i32 1
  %stride.j = extractelement <4 x i64> %row, i32 2
  %stride.k = extractelement <4 x i64> %row, i32 3
  %along.i = mul i64 %stride.i, %i
  %along.j = mul i64 %stride.j, %j
  %along.k = mul i64 %stride.k, %k
  %up.to.i = add i64 %start, %along.i
  %up.to.j = add i64 %up.to.i, %along.j
  %address = add i64 %up.to.j, %along.k
  %aligned = and i64 %address, %mask
  %global = inttoptr i64 %aligned to ptr addrspace(1)
  %generic = addrspacecast ptr addrspace(1) %global to ptr
  ret ptr %generic
}}"""
_POINTER = """  %a{0} = call ptr @pointer(ptr addrspace(1) %table, i64 {0}, i64 {1},
    i64 %at.0, i64 %at.1, i64 %at.2)"""


def block_size(threads: int) -> int:
    """The threads of a block, for teams of this size."""
    return threads if threads > 1 else _LONE_THREADS


def _registers(threads: int, shared_bytes: int) -> int:
    """The most that a thread may use."""
    if threads == 1:
        return _LONE_REGISTERS
    if threads == WARP and shared_bytes < _MUCH_SHARED_BYTES:
        return _WARP_REGISTERS
    return min(_THREAD_REGISTERS, _BLOCK_REGISTERS // threads)


def with_entry(out: TeamWriter, kernel: Kernel) -> str:
    """The whole text of a kernel that has been written."""
    threads = kernel.layout.threads
    numbers = range(kernel.pointers)
    # With `noalias` on what threads write, LLVM could move its loads across a barrier.
    written = {buffer.address.argument for buffer in kernel.outputs if buffer.address}
    parameters = [f"ptr {'' if n in written else 'noalias readonly '}%a{n}" for n in numbers]
    parameters += ["ptr %scratch", "ptr noalias readonly %constants", "ptr %shared", "i64 %thread"]
    masks = (-1 if n in written else -ALIGNMENT for n in numbers)
    return out.text(parameters, "alwaysinline") + _ENTRY.format(
        block=block_size(threads),
        registers=_registers(threads, out.placement.bytes_behind("%shared")),
        teams=block_size(threads) // threads,
        threads=threads,
        scratch=out.placement.bytes_behind("%scratch"),
        pointers="\n".join(map(_POINTER.format, numbers, masks)),
        arguments=", ".join(parameters),
    )
