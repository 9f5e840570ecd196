"""All that the compiler knows of a processor. `targets/` has one such record for each kind."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Costs:
    """What the compiler weighs its choices by. The defaults were tuned on x86.

    Attributes:
        jam: So many rows are unrolled side by side, and what they share is then computed once.
        own_pass: The entries from which a pass of its own costs more than repeated operations.
        shared_pass: The entries from which loops are joined. LLVM sees through smaller ones.
        turned: How often a product must reuse a matrix before it pays to transpose it first.
        local_bytes: So small an array is a variable, which LLVM can keep in registers.
        unrolled: How many steps of a loop its body holds.
        body: The operations beyond which unrolling only makes more to compile.
        masked: The entries of a nest that is written out, so that a constant mask skips its work.
        sums: How many independent sums keep the multiply-add units busy.
        registers: How many vector registers there are, which a product's sums mostly fill.
        packed: How often a product must reuse a large matrix before it pays to copy it in panels.
        latency: The instructions that could have run while a lone sum was waited for.
        overlapped: The entries of a nest below which the processor runs it beside its neighbours.
        without_shuffles: What an instruction costs where no number ever changes its lane.
        caches: Their bytes. Each that is overflowed makes a pass dearer.
        slow_masked_stores: A select and a plain store are faster than a store under a mask.
    """

    jam: int = 4
    own_pass: int = 64
    shared_pass: int = 64
    turned: int = 8
    local_bytes: int = 256
    unrolled: int = 8
    body: int = 160
    masked: int = 1024
    sums: int = 8
    registers: int = 32
    packed: int = 48
    latency: int = 8
    overlapped: int = 2**13
    without_shuffles: float = 0.85
    caches: tuple[int, ...] = (2**15, 2**19, 2**23)
    slow_masked_stores: bool = False

    @property
    def panel(self) -> int:
        """How many registers wide a product's tile of sums is."""
        return self.registers // 8


@dataclasses.dataclass(frozen=True)
class Target:
    """A kind of processor.

    Attributes:
        triple: LLVM's name for it and its operating system.
        cpu: LLVM's name for its model.
        features: LLVM's list of the instructions that may be used.
        register_bytes: Of a vector register, or of a thread's register on a GPU.
        runtime: LLVM's text for what an emitter's code calls: its entry's helpers, and the
            attributes `#0` of its functions.
        library_prefix: What the mathematical library puts before the C name of a function.
        shared_bytes: Of the memory that a team of threads shares. A CPU has none.
        resident_threads: The most threads that a GPU holds at one time.
        optimisation: LLVM's level, as in `-O1`.
        costs: See `Costs`.
    """

    triple: str
    cpu: str
    features: str
    register_bytes: int
    runtime: str = dataclasses.field(repr=False)
    library_prefix: str = ""
    shared_bytes: int = 0
    resident_threads: int = 0
    optimisation: int = 1
    costs: Costs = Costs()
