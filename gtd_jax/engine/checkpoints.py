"""A folder from which interrupted work goes on.

`sweep.json` says which work it is and how it is cut into tiles. Each tile has one piece: a SHA-256
and then a NumPy archive of its progress, in one layout for all back ends.
"""

import contextlib
import dataclasses
import hashlib
import io
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import filelock
import jax.numpy as jnp
import numpy as np

from gtd_jax.checks.files import as_folder, not_ours, replacing
from gtd_jax.engine.chunks import Progress
from gtd_jax.engine.tiles import Plan

FORMAT = 4


class Request(NamedTuple):
    """For a checkpoint.

    Attributes:
        path: Its folder.
        identity: All that decides the numbers, as JSON values.
        differences: From the stored identity, in words, how it is of other work. It raises a
            ValueError, KeyError or TypeError for one that is damaged.
    """

    path: str | os.PathLike[str]
    identity: object
    differences: Callable[[Any], list[str]]


class _Manifest(TypedDict):
    """What `sweep.json` holds."""

    sweep: dict[str, int | str]
    identity: object
    plans: list[dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """An open checkpoint. `plans` are those of the process that began it."""

    folder: Path
    plans: list[Plan]
    tag: bytes  # ties a piece to this work and these plans

    def _path(self, tile: int) -> Path:
        return self.folder / f"tile-{tile:06}.piece"

    def _checksum(self, tile: int, content: bytes) -> bytes:
        return hashlib.sha256(b"%b %d %b" % (self.tag, tile, content)).digest()

    def save(self, tile: int, progress: Progress) -> None:
        """Of a progress that is `portable`."""
        held = {"carry": progress.carry, "results": progress.results, "preview": progress.preview}
        parts = {part: leaves for part, leaves in held.items() if isinstance(leaves, list)}
        dtypes = {part: [leaf.dtype.name for leaf in leaves] for part, leaves in parts.items()}
        # As plain bytes, since NumPy's files know neither bfloat16 nor float8.
        arrays = {
            f"{part}_{n}": leaf.view(f"V{leaf.itemsize}")
            for part, leaves in parts.items()
            for n, leaf in enumerate(leaves)
        }
        np.savez(archive := io.BytesIO(), facts=json.dumps([*progress[:3], dtypes]), **arrays)
        with replacing(self._path(tile)) as scratch:
            scratch.write_bytes(self._checksum(tile, archive.getvalue()) + archive.getvalue())

    def load(self, tile: int) -> Progress:
        """The saved progress; none if the piece is missing or damaged."""
        stored = self._path(tile).read_bytes() if self._path(tile).exists() else b""
        checksum, content = stored[:32], stored[32:]
        if checksum != self._checksum(tile, content):
            return Progress()
        archive = np.load(io.BytesIO(content))
        steps, share, backend, dtypes = json.loads(archive["facts"].item())
        parts = {
            part: [archive[f"{part}_{n}"].view(jnp.dtype(name)) for n, name in enumerate(names)]
            for part, names in dtypes.items()
        }
        return Progress(
            steps,
            share,
            backend,
            parts.get("carry"),
            parts.get("results"),
            preview=parts.get("preview"),
        )

    @classmethod
    def of(cls, folder: Path, manifest: _Manifest) -> "Checkpoint":
        tag = hashlib.sha256(json.dumps(manifest).encode()).digest()
        return cls(folder, _plans(manifest), tag)


def _plans(manifest: _Manifest) -> list[Plan]:
    """Another release may have stored other fields."""
    known = (
        {k: v for k, v in dict(plan).items() if k in Plan._fields} for plan in manifest["plans"]
    )
    return [Plan(**fields) for fields in known]


def peek(folder: Path) -> tuple[Any, Checkpoint]:
    """Opens a checkpoint only to read it, and gives the identity of its work.

    That needs no lock, since each piece is replaced whole.
    """
    try:
        manifest = json.loads((folder / "sweep.json").read_bytes())
        if (version := manifest["sweep"]["checkpoint format"]) == FORMAT:
            return manifest["identity"], Checkpoint.of(folder, manifest)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{str(folder)!r} holds no checkpoint of a sweep: {error}") from error
    raise ValueError(
        f"{str(folder)!r} has checkpoint format {version}; this release reads {FORMAT}"
    )


@contextlib.contextmanager
def open_checkpoint(request: Request, platform: str, plans: list[Plan]) -> Iterator[Checkpoint]:
    """Lock the folder, and begin a checkpoint or make sure that it is of the same work.

    The kind of device and the back end belong to the work, since they round differently.
    """
    folder = as_folder(request.path)
    name = f"checkpoint={str(request.path)!r}"
    if (folder / "lock").is_file() and (folder / "lock").stat().st_size:  # locking would empty it
        raise not_ours(folder / "lock")
    lock = filelock.FileLock(folder / "lock", timeout=0)  # the system frees it if the process dies
    try:
        lock.acquire()
    except filelock.Timeout:
        raise ValueError(f"{name} is in use by another running sweep") from None
    try:
        if not (path := folder / "sweep.json").exists():
            yield _begun(folder, request, platform, plans)
            return
        try:
            manifest = json.loads(path.read_bytes())
            differences = _differences(manifest, request, platform, plans)
        except (ValueError, KeyError, TypeError):
            raise not_ours(path) from None
        if differences:
            raise ValueError(
                f"{name} belongs to a different sweep. They differ in: {'; '.join(differences)}. "
                "Use another folder, or delete this one to start anew"
            )
        for leftover in folder.glob(".tile-*.partial"):
            leftover.unlink()
        yield Checkpoint.of(folder, manifest)
    finally:
        lock.release()


def _begun(folder: Path, request: Request, platform: str, plans: list[Plan]) -> Checkpoint:
    """Pieces that are there already must be of this very work, as their checksums show."""
    manifest: _Manifest = {
        "sweep": {"checkpoint format": FORMAT, "platform": platform},
        "identity": request.identity,
        "plans": [plan._asdict() for plan in plans],
    }
    checkpoint = Checkpoint.of(folder, manifest)
    for piece in folder.glob(f"tile-{'[0-9]' * 6}.piece"):
        if not checkpoint.load(int(piece.stem.removeprefix("tile-"))).steps:
            raise not_ours(piece)
    with replacing(folder / "sweep.json") as scratch:
        scratch.write_text(json.dumps(manifest))
    return checkpoint


def _differences(
    manifest: _Manifest, request: Request, platform: str, plans: list[Plan]
) -> list[str]:
    stored = manifest["sweep"]
    if (version := stored["checkpoint format"]) != FORMAT:
        return [f"checkpoint format (was {version}, is {FORMAT})"]
    facts = {
        "platform": (stored["platform"], platform),
        "back end": (_backends(_plans(manifest)), _backends(plans)),
    }
    changed = [f"{name} (was {old}, is {new})" for name, (old, new) in facts.items() if old != new]
    return request.differences(manifest["identity"]) + changed


def _backends(plans: list[Plan]) -> str:
    return " and ".join(sorted({"XLA" if plan.reason_for_xla else "native" for plan in plans}))
