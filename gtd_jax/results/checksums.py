"""The SHA-256 of a saved file, which the file itself holds. HDF5 has no checksum of a whole file.

It covers the bytes and not the decoded arrays, since HDF5 can hang on reading a damaged file.
"""

import hashlib
import re

_PREFIX = "gtd_jax sha256 "
_CHECKSUM = re.compile(f"{_PREFIX}[0-9a-f]{{64}}".encode())
BLANK = _PREFIX + 64 * "?"  # what the attribute holds until the rest of the file is known


def _checksum(before: bytes, after: bytes) -> bytes:
    return (_PREFIX + hashlib.sha256(before + after).hexdigest()).encode()


def filled_in(content: bytes) -> bytes:
    """Replaces a file's `BLANK` with the checksum of all its other bytes."""
    before, _, after = content.partition(BLANK.encode())
    return before + _checksum(before, after) + after


def verdicts(content: bytes) -> list[bool]:
    """Whether each checksum in a file holds. Formats 2 and 3 have theirs at the very end."""
    return [
        found[0] == _checksum(content[: found.start()], content[found.end() :])
        for found in _CHECKSUM.finditer(content)
    ]
