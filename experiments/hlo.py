"""Counts what a compiled GPU program launches, from its text."""

import re
from typing import NamedTuple

_NOT_LAUNCHED = {"parameter", "get-tuple-element", "tuple", "bitcast", "constant"}
_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.\-]+) \(.*?\{\n(.*?)^\}", re.M | re.S)
_OPERATION = re.compile(r"[\])}] ([a-z][a-z0-9-]*)\(")


class Counts(NamedTuple):
    """Of one call.

    Attributes:
        launches: Kernels and copies, with a loop's as often as it turns. A branch counts as one,
            and so does each turn of a loop of unknown length.
        branches: How often a branch is chosen, for which the host has to wait for the device.
        unknown_loops: How many loops have a length that is not known ahead.
    """

    launches: int
    branches: int
    unknown_loops: int


def counts(text: str) -> Counts:
    found = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in found}

    def count(name: str) -> Counts:
        launches = branches = unknown = 0
        for line in bodies[name].splitlines():
            operation = match[1] if (match := _OPERATION.search(line)) else "constant"
            if operation in ("while", "call"):
                inner = count(re.findall(r"(?:body|to_apply)=%?([\w.\-]+)", line)[0])
                trips = re.findall(r'known_trip_count":\{"n":"(\d+)', line)
                times = int(trips[0]) if trips else 1
                launches += times * inner.launches
                branches += times * inner.branches
                unknown += inner.unknown_loops + (operation == "while" and not trips)
            elif operation not in _NOT_LAUNCHED and not operation.endswith("-done"):
                launches += 1
                branches += operation == "conditional"
        return Counts(launches, branches, unknown)

    return count(next(name for is_entry, name, _ in found if is_entry))
