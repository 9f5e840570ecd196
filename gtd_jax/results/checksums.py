"""The SHA-256 that ends a saved file. HDF5 has no checksum of a whole file."""

import hashlib

_PREFIX = b"gtd_jax sha256 "
_LENGTH = len(_PREFIX) + 64
# Where HDF5's superblock stores the file's length, keyed by (superblock version, address size).
_LENGTH_FIELDS = {(0, 8): slice(40, 48), (1, 8): slice(44, 52)}


def _checksum(content: bytes) -> bytes:
    return _PREFIX + hashlib.sha256(content).hexdigest().encode()


def _length_field(content: bytes) -> slice | None:
    return _LENGTH_FIELDS.get((content[8], content[13]))


def with_checksum(content: bytes) -> bytes:
    """Appends the checksum to the bytes of an HDF5 file.

    When HDF5 opens a file for writing, it cuts off everything beyond the length that the file
    states. So that length is raised to include the checksum.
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
    """Whether an HDF5 file is exactly as long as its superblock says."""
    field = _length_field(content)
    return field is not None and int.from_bytes(content[field], "little") == len(content)
