"""Writes running reductions."""

from gtd_jax.engine.compiler.arrays import Fold
from gtd_jax.engine.compiler.evaluating import Point, TermWriter
from gtd_jax.engine.compiler.instructions import Value, spelled
from gtd_jax.engine.compiler.terms import LANE, term


class Total:
    """A running reduction, in some parts that take turns and so do not wait for each other."""

    def __init__(self, terms: TermWriter, fold: Fold, width: int, parts: int) -> None:
        self.terms = terms
        self.fold = fold
        self.width = width
        self.empty = terms.widened(terms.value(fold.identity, Point()), width)
        self.parts = [terms.out.variable(spelled(self.empty.dtype, width)) for _ in range(parts)]
        for part in self.parts:
            terms.out.write(f"store {self.empty}, ptr {part}")

    def _read(self, part: str) -> Value:
        dtype = self.empty.dtype
        return self.terms.out.do(
            f"load {spelled(dtype, self.width)}, ptr {part}", dtype, self.width
        )

    def add(self, x: Value) -> None:
        if x == self.empty:
            return
        out = self.terms.out
        part = self.parts.pop(0)
        if x.width == 1 < self.width:  # the end of a row
            x = out.do(f"insertelement {self.empty}, {x}, i32 0", x.dtype, self.width)
        elif x.width < self.width:
            filler = out.widened(self.terms.value(self.fold.identity, Point()), x.width)
            x = out.shuffle(x, filler, [min(lane, x.width) for lane in range(self.width)])
        out.write(f"store {folded(self.terms, self.fold, self._read(part), x)}, ptr {part}")
        self.parts.append(part)

    def result(self) -> Value:
        return folded(self.terms, self.fold, *map(self._read, self.parts))


def folded(terms: TermWriter, fold: Fold, *values: Value) -> Value:
    """The reduction of some values, in pairs."""
    while len(values) > 1:
        holes = {term("hole", x.dtype, *LANE.atoms, data=k): x for k, x in enumerate(values[:2])}
        values = (*values[2:], terms.with_values(fold.combine(*holes), holes))
    return values[0]
