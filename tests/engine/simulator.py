"""A GPU that is simulated on the CPU, and that refuses what a real one would get wrong silently.

It runs the text that a GPU gets, entry included, with its own versions of the target's runtime.
Each thread is a greenlet, which runs until it has to wait for the others. Every load and store
outside a thread's private memory is checked first.
"""

import ctypes
import dataclasses
import functools
import mmap
import re
import threading

import greenlet
import numpy as np

from gtd_jax.engine.compiler import lowering
from gtd_jax.engine.compiler.kernel import Code
from gtd_jax.engine.compiler.layout import Layout
from gtd_jax.engine.compiler.targets import cuda, host

H100 = cuda.target(90, 227 * 1024, 132 * 2048)
FAULTS = None, "an illegal address", "a race", "a read of what was never written"
GAP = 256  # bytes between allocations
# Each byte has a stamp of its last write, and one of its last read. A stamp is a time, which
# moves on at each barrier, and then a thread's number. These three are older than any launch.
UNALLOCATED, UNWRITTEN, FROM_HOST = 0, 1, 2
SEVERAL = 2**12 - 1  # in place of a thread's number
STATE = "thread", "block", "shared", "now", "block_began", "launch_began", "fault", "sink"

CHECK = """
define internal i1 @by_an_earlier_block(i64 %stamp) #0 {{
  %launch = load i64, ptr {launch_began}
  %block = load i64, ptr {block_began}
  %in.launch = icmp uge i64 %stamp, %launch
  %earlier = icmp ult i64 %stamp, %block
  %both = and i1 %in.launch, %earlier
  ret i1 %both
}}
define internal i1 @unordered(i64 %stamp, i64 %now, i64 %own) #0 {{
  %recent = icmp uge i64 %stamp, %now
  %other = icmp ne i64 %stamp, %own
  %by.thread = and i1 %recent, %other
  %by.block = call i1 @by_an_earlier_block(i64 %stamp)
  %either = or i1 %by.thread, %by.block
  ret i1 %either
}}
define ptr @entry(ptr %address, i64 %size, i1 %writes) #0 {{
start:
  %now = load i64, ptr {now}
  %thread = load i64, ptr {thread}
  %own = or i64 %now, %thread
  %several = or i64 %now, {several}
  %number = ptrtoint ptr %address to i64
  %first = sub i64 %number, {arena}
  %end = add i64 %first, %size
  %inside = icmp ult i64 %first, {size}
  %rest = urem i64 %number, %size
  %aligned = icmp eq i64 %rest, 0
  %legal = and i1 %inside, %aligned
  br i1 %legal, label %byte, label %fault
byte:
  %at = phi i64 [%first, %start], [%next, %stamp]
  %write.at = getelementptr [2 x i64], ptr {stamps}, i64 %at, i64 0
  %read.at = getelementptr [2 x i64], ptr {stamps}, i64 %at, i64 1
  %write = load i64, ptr %write.at
  %read = load i64, ptr %read.at
  %unallocated = icmp eq i64 %write, {unallocated}
  br i1 %unallocated, label %fault, label %order
order:
  %after.write = call i1 @unordered(i64 %write, i64 %now, i64 %own)
  %after.read = call i1 @unordered(i64 %read, i64 %now, i64 %own)
  %overwrites = and i1 %writes, %after.read
  %race = or i1 %after.write, %overwrites
  br i1 %race, label %fault, label %defined
defined:
  %written = icmp ne i64 %write, {unwritten}
  %known = or i1 %writes, %written
  br i1 %known, label %stamp, label %fault
stamp:
  %lasting = call i1 @by_an_earlier_block(i64 %read)
  %readers = select i1 %after.read, i64 %several, i64 %own
  %new.read = select i1 %lasting, i64 %read, i64 %readers
  %new = select i1 %writes, i64 %own, i64 %new.read
  %new.at = select i1 %writes, ptr %write.at, ptr %read.at
  store i64 %new, ptr %new.at
  %next = add i64 %at, 1
  %more = icmp ne i64 %next, %end
  br i1 %more, label %byte, label %fine
fine:
  ret ptr %address
fault:
  %kind = phi i64 [1, %start], [1, %byte], [2, %order], [3, %defined]
  store i64 %kind, ptr {fault}
  %illegal = icmp eq i64 %kind, 1
  %harmless = select i1 %illegal, ptr {sink}, ptr %address
  ret ptr %harmless
}}"""

# A mask of 0 stands for a barrier. Division rounds twice, as the GPU's quick one does.
RUNTIME = """
attributes #0 = {{ nounwind }}
define internal i32 @thread_number() #0 {{
  %number = load i32, ptr {thread}
  ret i32 %number
}}
define internal i32 @block_number() #0 {{
  %number = load i32, ptr {block}
  ret i32 %number
}}
define internal ptr @shared_memory() #0 {{
  %address = load ptr, ptr {shared}
  ret ptr %address
}}
define internal i32 @butterfly(i32 %word, i32 %mask) #0 {{
  %own = load i64, ptr {thread}
  %other = call i32 {wait}(i32 %word, i32 %mask)
  store i64 %own, ptr {thread}
  ret i32 %other
}}
define internal void @wait_for_warp() #0 {{
  call i32 @butterfly(i32 32, i32 0)
  ret void
}}
define internal void @wait_for_block() #0 {{
  call i32 @butterfly(i32 {threads}, i32 0)
  ret void
}}
define internal float @quick_divide(float %x, float %y) #0 {{
  %wide = fpext float %y to double
  %exact = fdiv double 1.0, %wide
  %bits = bitcast double %exact to i64
  %half.up = add i64 %bits, u0x10000000
  %leading = and i64 %half.up, -536870912
  %inverse = bitcast i64 %leading to double
  %factor = fpext float %x to double
  %product = fmul double %factor, %inverse
  %quotient = fptrunc double %product to float
  ret float %quotient
}}
define internal float @quick_sqrt(float %x) #0 {{
  %root = call float @llvm.sqrt.f32(float %x)
  ret float %root
}}"""
WAIT = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int32, ctypes.c_int32)
ENTRY = ctypes.CFUNCTYPE(None, *[ctypes.c_uint64] * 6)


class Fault(Exception):
    pass


def pointer(address):
    return f"inttoptr (i64 {address} to ptr)"


def lazy_zeros(count, dtype):
    """The system gives it pages only as they are used."""
    pages = mmap.mmap(-1, count * np.dtype(dtype).itemsize, flags=mmap.MAP_PRIVATE)
    return np.frombuffer(pages, dtype)


@WAIT
def wait(word, mask):
    return greenlet.getcurrent().parent.switch((word, mask))


def with_checks(text, check):
    """Each access goes through `check`, unless it is to a variable or a constant of the code."""
    private, lines = set(), []
    for line in text.splitlines():
        made = re.match(r"(%\w+) = (?:alloca|getelementptr .*?, ptr ([%@]\w+))", line)
        if made and (not made[2] or made[2] in private or made[2][0] == "@"):
            private.add(made[1])
        access = re.match(r"(%\w+ = load .*|store .*), ptr (%\w+), align (\d+)$", line)
        if access and access[2] not in private:
            head, address, size = access.groups()
            checked, writes = f"%checked.{len(lines)}", int(head.startswith("store"))
            lines.append(f"{checked} = call ptr {check}(ptr {address}, i64 {size}, i1 {writes})")
            line = f"{head}, ptr {checked}, align {size}"
        lines.append(line)
    return "\n".join(lines)


@dataclasses.dataclass(eq=False)
class Module:
    threads: int
    shared_bytes: int
    entry: object = None


class Simulator:
    """A `Device` with so many bytes of memory. It counts what it holds, and its launches."""

    def __init__(self, size=2**26):
        self.target = target = dataclasses.replace(
            H100, resident_threads=256
        )  # one block at a time
        self.allocations, self.modules, self.launches = {}, set(), 0
        self._lock = threading.RLock()
        self._size = size
        roomy = 2 * size + target.shared_bytes + 2**20  # with the gaps, and a block's shared memory
        self._arena = lazy_zeros(roomy, np.uint8)
        self._stamps = lazy_zeros(2 * roomy, np.int64).reshape(-1, 2)
        self._state = np.zeros((), [(name, np.int64) for name in STATE])
        self._state["shared"] = self._arena.ctypes.data + GAP
        self._fields = {
            name: pointer(self._state.ctypes.data + 8 * k) for k, name in enumerate(STATE)
        }
        text = CHECK.format(
            arena=self._arena.ctypes.data,
            size=roomy - GAP,
            stamps=pointer(self._stamps.ctypes.data),
            unallocated=UNALLOCATED,
            unwritten=UNWRITTEN,
            several=SEVERAL,
            **self._fields,
        )
        code = Code(text, Layout(host.target(), 1), np.zeros(0), 0)
        self._check = pointer(lowering.loaded(code, owner=self))

    def _bytes(self, address, size):
        start = address - self._arena.ctypes.data
        if start < 0 or not self._stamps[start : start + size, 0].all():
            raise Fault("the host used an illegal address")
        return slice(start, start + size)

    def _mark(self, start, size, stamp):
        self._arena[start : start + size] = 255  # NaN
        self._stamps[start : start + size] = stamp

    def free_bytes(self):
        return self._size - sum(list(self.allocations.values()))

    def allocate(self, size):
        with self._lock:
            start = self.target.shared_bytes + 2 * GAP
            for other, taken in sorted(self.allocations.copy().items()):
                if start + size + GAP > other:
                    start = other + taken + -taken % GAP + GAP
            if size > self.free_bytes() or start + size + GAP > len(self._arena):
                raise MemoryError("the simulated GPU is full")
            self.allocations[start] = size
            self._mark(start, size, UNWRITTEN)
            return self._arena.ctypes.data + start

    def free(self, address):
        with self._lock:
            start = address - self._arena.ctypes.data
            self._mark(start, self.allocations.pop(start), UNALLOCATED)

    def write(self, address, array):
        assert array.flags.c_contiguous
        part = self._bytes(address, array.nbytes)
        self._arena[part] = array.reshape(-1).view(np.uint8)
        self._stamps[part, 0] = FROM_HOST

    def read(self, address, array):
        array.reshape(-1).view(np.uint8)[:] = self._arena[self._bytes(address, array.nbytes)]

    def load(self, code):
        assert code.shared_bytes <= self.target.shared_bytes
        module = Module(int(re.search(r'reqntid"="(\d+)', code.text)[1]), code.shared_bytes)
        waits = pointer(ctypes.cast(wait, ctypes.c_void_p).value)
        runtime = RUNTIME.format(wait=waits, threads=module.threads, **self._fields)
        text = code.text.replace("ptx_kernel ", "").replace(f"@{self.target.library_prefix}", "@")
        target = dataclasses.replace(host.target(), runtime=runtime, shared_bytes=1)  # as a GPU's
        layout = code.layout._replace(target=target, brief=True)
        code = dataclasses.replace(code, text=with_checks(text, self._check), layout=layout)
        module.entry = ENTRY(lowering.loaded(code, owner=module))
        self.modules.add(module)
        return module

    def unload(self, module):
        self.modules.remove(module)

    def launch(self, module, blocks, threads, parameters):
        assert module in self.modules
        assert threads == module.threads
        with self._lock:
            self.launches += 1
            self._state["fault"] = 0
            self._state["launch_began"] = self._tick()
            for block in range(blocks):
                self._state["block"] = block
                self._state["block_began"] = self._tick()
                self._mark(GAP, module.shared_bytes, UNWRITTEN)
                self._run_block(functools.partial(module.entry, *parameters.tolist()), threads)
            self._mark(GAP, module.shared_bytes, UNALLOCATED)
            if fault := FAULTS[self._state["fault"]]:
                raise Fault(f"the kernel had {fault}")

    def _tick(self):
        self._state["now"] += SEVERAL + 1
        return self._state["now"]

    def _run_block(self, entry, count):
        threads, waits = [greenlet.greenlet(entry) for _ in range(count)], []
        for number, thread in enumerate(threads):
            self._state["thread"] = number
            waits.append(thread.switch())
        while any(waits):
            if not all(waits) or len({mask for _, mask in waits}) > 1:
                raise Fault("the threads of a team took different ways")
            words, mask = [word for word, _ in waits], waits[0][1]
            assert mask < 32
            if not mask and words[0] == count:  # a warp's barrier does not order a larger block
                self._tick()
            waits = [thread.switch(words[k ^ mask]) for k, thread in enumerate(threads)]
