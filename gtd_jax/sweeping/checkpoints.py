"""A folder from which an interrupted sweep goes on.

`sweep.json` says which sweep it is and how it is cut into tiles. Each tile has one piece: a SHA-256
and then a NumPy archive of its progress.
"""

import contextlib
import dataclasses
import hashlib
import io
import json
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from gtd_jax.results.files import replacing
from gtd_jax.running.tallies import Summary
from gtd_jax.sweeping.legs import Progress
from gtd_jax.sweeping.planning import Plan

FORMAT = 1
_BY_METRIC = ("mean", "final", "curve")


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
        arrays: dict[str, Any] = {"steps": progress.steps, "share": progress.share}
        arrays |= {f"carry {i}": leaf for i, leaf in enumerate(progress.carry or [])}
        if summary := progress.summary:
            arrays |= {f"{p} {k}": v for p in _BY_METRIC for k, v in getattr(summary, p).items()}
            arrays["diverged"] = summary.diverged
            arrays |= {} if summary.state is None else {"theta": summary.state}
        archive = io.BytesIO()
        np.savez(archive, **arrays)
        with replacing(self._path(tile)) as scratch:
            scratch.write_bytes(self._checksum(tile, archive.getvalue()) + archive.getvalue())

    def load(self, tile: int) -> Progress:
        """The saved progress; none if the piece is missing or damaged."""
        stored = self._path(tile).read_bytes() if self._path(tile).exists() else b""
        checksum, content = stored[:32], stored[32:]
        if checksum != self._checksum(tile, content):
            return Progress()
        arrays = dict(np.load(io.BytesIO(content)))

        def part(kind: str) -> dict[str, Any]:
            return {k.partition(" ")[2]: v for k, v in arrays.items() if k.startswith(f"{kind} ")}

        progress = Progress(int(arrays["steps"]), float(arrays["share"]))
        if "diverged" not in arrays:
            return progress._replace(carry=list(part("carry").values()))
        by_metric = {kind: part(kind) for kind in _BY_METRIC}
        summary = Summary(**by_metric, diverged=arrays["diverged"], state=arrays.get("theta"))
        return progress._replace(summary=summary)


@contextlib.contextmanager
def open_checkpoint(path: Any, identity: dict[str, Any], plans: list[Plan]) -> Iterator[Checkpoint]:
    """Lock the folder, and begin a checkpoint or make sure that it is of the same sweep."""
    folder = Path(path).expanduser()
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"checkpoint={str(path)!r} is a file, but must be a folder")
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / "lock", timeout=0)  # the system frees it if the process dies
    try:
        lock.acquire()
    except filelock.Timeout:
        raise ValueError(f"checkpoint={str(path)!r} is in use by another running sweep") from None
    try:
        identity = json.loads(json.dumps({"checkpoint format": FORMAT} | identity))
        manifest = _read_manifest(folder / "sweep.json")
        if manifest is None:
            manifest = {"sweep": identity, "plans": [dataclasses.asdict(plan) for plan in plans]}
            with replacing(folder / "sweep.json") as scratch:
                scratch.write_text(json.dumps(manifest))
        _refuse_differences(path, manifest["sweep"], identity)
        for leftover in folder.glob(".tile-*.partial"):
            leftover.unlink()
        tag = hashlib.sha256(json.dumps(manifest).encode()).digest()
        yield Checkpoint(folder, [Plan(**plan) for plan in manifest["plans"]], tag)
    finally:
        lock.release()


def _read_manifest(path: Path) -> Any:
    """None if it is missing or damaged; the checksums then decide which pieces still count."""
    try:
        manifest = json.loads(path.read_bytes())
        return {"sweep": dict(manifest["sweep"]), "plans": manifest["plans"]}
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def _refuse_differences(path: Any, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    differences = [
        f"{key} (was {reprlib.repr(stored.get(key))}, is {reprlib.repr(wanted.get(key))})"
        for key in stored | wanted
        if stored.get(key) != wanted.get(key)
    ]
    if differences:
        raise ValueError(
            f"checkpoint={str(path)!r} belongs to a different sweep. They differ in: "
            f"{'; '.join(differences)}. Use another folder, or delete this one to start anew"
        )
