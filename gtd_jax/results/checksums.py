"""The SHA-256 that ends a saved file. HDF5 has no checksum of a whole file."""

import hashlib

_PREFIX = b"gtd_jax sha256 "
_LENGTH = len(_PREFIX) + 64
# By the version of HDF5's superblock and the size of its addresses, where it has the file's length.
_LENGTH_FIELDS = {(0, 8): slice(40, 48), (1, 8): slice(44, 52)}


def _checksum(content: bytes) -> bytes:
    return _PREFIX + hashlib.sha256(content).hexdigest().encode()


def _length_field(content: bytes) -> slice | None:
    return _LENGTH_FIELDS.get((content[8], content[13]))


def with_checksum(content: bytes) -> bytes:
    """An HDF5 file with the checksum at its end.

    Opening a file for writing cuts off what lies beyond the length that it states, so that length
    is raised to take in the checksum.
    """
    if field := _length_field(content):
        length = (len(content) + _LENGTH).to_bytes(8, "little")
        content = content[: field.start] + length + content[field.stop :]
    return content + _checksum(content)


def has_checksum(content: bytes) -> bool:
    return content[-_LENGTH:].startswith(_PREFIX)


def checksum_holds(content: bytes) -> bool:
    return content[-_LENGTH:] == _checksum(content[:-_LENGTH])


def has_stated_length(content: bytes) -> bool:
    """Whether an HDF5 file ends just where it says that it does."""
    field = _length_field(content)
    return field is not None and int.from_bytes(content[field], "little") == len(content)
