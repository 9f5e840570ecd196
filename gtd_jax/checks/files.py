"""Writing a file so that it is there whole, or not at all."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which takes the place of `path` once it is written."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def as_folder(checkpoint: str | os.PathLike[str]) -> Path:
    """Returns the folder of a checkpoint, and creates it if it is missing."""
    folder = Path(checkpoint).expanduser()
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"checkpoint={str(checkpoint)!r} is a file, but must be a folder")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def not_ours(path: Path) -> ValueError:
    """The refusal to write over a file in a checkpoint's folder."""
    return ValueError(
        f"the checkpoint would write over {str(path)!r}, which is not its own or is damaged. Use "
        "another folder, or move that file away"
    )
