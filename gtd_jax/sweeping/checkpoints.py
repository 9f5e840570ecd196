"""A folder from which an interrupted sweep goes on.

`sweep.json` says which sweep it is and how it is cut into tiles. Each tile has one piece: a SHA-256
and then a NumPy archive of its progress.
"""

import contextlib
import dataclasses
import hashlib
import io
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypedDict

import filelock
import jax.numpy as jnp
import numpy as np

from gtd_jax.results.files import as_folder, replacing
from gtd_jax.results.record import Json, Record, Topic, named_differences
from gtd_jax.running.loop import Summary
from gtd_jax.sweeping.legs import Progress
from gtd_jax.sweeping.planning import Plan

FORMAT = 3
_BY_NAME = ("mean", "final", "curve", "state")
_PER_RUN = ("diverged", "unsound")


class Manifest(TypedDict):
    sweep: dict[str, Json]
    record: dict[str, str | int]
    plans: list[dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """An open checkpoint. `plans` are those of the process that began it."""

    folder: Path
    plans: list[Plan]
    tag: bytes  # ties a piece to this sweep and these plans

    def _path(self, tile: int) -> Path:
        return self.folder / f"tile-{tile:06}.piece"

    def _checksum(self, tile: int, content: bytes) -> bytes:
        return hashlib.sha256(b"%b %d %b" % (self.tag, tile, content)).digest()

    def save(self, tile: int, progress: Progress) -> None:
        arrays: dict[str, np.ndarray] = {"steps": progress.steps, "share": progress.share}
        arrays |= {f"carry {i}": leaf for i, leaf in enumerate(progress.carry or [])}
        if summary := progress.summary:
            for kind in _BY_NAME:  # a metric's name may hold what an archive's cannot
                arrays |= {
                    f"{kind} {k.encode().hex()}": v for k, v in getattr(summary, kind).items()
                }
            arrays |= {k: v for k in _PER_RUN if (v := getattr(summary, k)) is not None}
        archive = io.BytesIO()
        dtypes = {name: np.asarray(array).dtype.name for name, array in arrays.items()}
        raw = {name: _savable(array) for name, array in arrays.items()}
        np.savez(archive, dtypes=json.dumps(dtypes), **raw)
        with replacing(self._path(tile)) as scratch:
            scratch.write_bytes(self._checksum(tile, archive.getvalue()) + archive.getvalue())

    def load(self, tile: int) -> Progress:
        """The saved progress; none if the piece is missing or damaged."""
        stored = self._path(tile).read_bytes() if self._path(tile).exists() else b""
        checksum, content = stored[:32], stored[32:]
        if checksum != self._checksum(tile, content):
            return Progress()
        archive = np.load(io.BytesIO(content))
        dtypes = json.loads(archive["dtypes"].item())
        arrays = {name: archive[name].view(jnp.dtype(dtype)) for name, dtype in dtypes.items()}

        def part(kind: str) -> dict[str, np.ndarray]:
            return {k.partition(" ")[2]: v for k, v in arrays.items() if k.startswith(f"{kind} ")}

        progress = Progress(int(arrays["steps"]), float(arrays["share"]))
        if "diverged" not in arrays:
            return progress._replace(carry=list(part("carry").values()))
        fields: dict[str, Any] = {kind: arrays.get(kind) for kind in _PER_RUN}
        for kind in _BY_NAME:
            fields[kind] = {bytes.fromhex(k).decode(): v for k, v in part(kind).items()}
        summary = Summary(**fields)
        return progress._replace(summary=summary)


def _savable(array: np.ndarray) -> np.ndarray:
    """As plain bytes, since NumPy's files know neither bfloat16 nor float8."""
    array = np.asarray(array)
    return array.view(f"V{array.itemsize}")


@contextlib.contextmanager
def open_checkpoint(
    path: str | os.PathLike[str], record: Record, more: Mapping[str, Json], plans: list[Plan]
) -> Iterator[Checkpoint]:
    """Lock the folder, and begin a checkpoint or make sure that it is of the same sweep.

    `more` is what decides the numbers besides the record, by what a difference is called.
    """
    folder = as_folder(path)
    lock = filelock.FileLock(folder / "lock", timeout=0)  # the system frees it if the process dies
    try:
        lock.acquire()
    except filelock.Timeout:
        raise ValueError(f"checkpoint={str(path)!r} is in use by another running sweep") from None
    try:
        wanted: Manifest = {
            "sweep": {"checkpoint format": FORMAT, "versions": list(record.versions), **more},
            "record": record.attributes(),
            "plans": [dataclasses.asdict(plan) for plan in plans],
        }
        manifest = _read_manifest(folder / "sweep.json")
        if manifest is None:
            with replacing(folder / "sweep.json") as scratch:
                scratch.write_text(json.dumps(manifest := wanted))
        elif differences := _differences(manifest, wanted):
            raise ValueError(
                f"checkpoint={str(path)!r} belongs to a different sweep. They differ in: "
                f"{'; '.join(differences)}. Use another folder, or delete this one to start anew"
            )
        for leftover in folder.glob(".tile-*.partial"):
            leftover.unlink()
        tag = hashlib.sha256(json.dumps(manifest).encode()).digest()
        yield Checkpoint(folder, [Plan(**plan) for plan in manifest["plans"]], tag)
    finally:
        lock.release()


def _read_manifest(path: Path) -> Manifest | None:
    """None if it is missing or damaged; the checksums then decide which pieces still count."""
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["sweep"]["checkpoint format"] == FORMAT:
            Record.read(manifest["record"])
            [Plan(**plan) for plan in manifest["plans"]]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    return manifest


def _differences(stored: Manifest, wanted: Manifest) -> list[str]:
    """A function may be renamed, so the algorithm's name is no difference."""
    if (version := stored["sweep"]["checkpoint format"]) != FORMAT:
        return [f"checkpoint format (was {version}, is {FORMAT})"]
    topics: list[Topic] = ["code", "problems", "fixed", "swept", "length", "origin", "measurement"]
    old, new = Record.read(stored["record"]), Record.read(wanted["record"])
    found = old.differences(new, *topics)
    # Records compare the fingerprints that they file under one name, and a function that is a
    # hyper-parameter may be part of that name.
    before, now = (list(record.runs.code.values()) if record.runs else [] for record in (old, new))
    if not found and old.code_compares_with(new) and before != now:
        found = ["what the algorithm's functions compute"]
    return found + named_differences(stored["sweep"], wanted["sweep"])
