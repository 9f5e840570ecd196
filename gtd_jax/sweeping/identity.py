"""What makes a sweep the same as the one that began a checkpoint."""

import os
from typing import Any

import numpy as np

from gtd_jax.engine.checkpoints import Request
from gtd_jax.results.record import Json, Record, Topic, named_differences
from gtd_jax.sweeping.layout import ResultLayout
from gtd_jax.sweeping.study import Study
from gtd_jax.tracing.fingerprints import digest

# A function may be renamed, so the algorithm's name is not among them.
_TOPICS: list[Topic] = [
    "code",
    "problems",
    "fixed",
    "swept",
    "length",
    "start_state",
    "measurement",
]


def checkpoint_request(
    path: str | os.PathLike[str], study: Study, record: Record, layout: ResultLayout
) -> Request:
    """Describes a sweep to a checkpoint, with a function that names how a stored one differs."""
    if record.runs and record.runs.calls_back and study.version is None:
        raise ValueError(
            "this sweep calls Python through a host callback, so a checkpoint cannot tell whether "
            'you have edited that code. Pass version="1", and change it whenever you do'
        )
    members = [problem for group in study.groups if group.per_seed for problem in group.problems]
    facts: dict[str, Json] = {
        "versions": list(record.versions),
        "seeds": study.seeds.tolist(),
        "a family's problems": digest(
            [np.bytes_(repr(member.record).encode()) for member in members]
        ),
        "weights": study.keeps.weights,
        "keep_state": study.keeps.state,
        "state": study.start.numbers if study.start else None,
        "version": study.version,
    }

    def differences(stored: Any) -> list[str]:
        old, new = Record.read(stored["record"]), Record.read(record.attributes())
        changes = old.differences(new, *_TOPICS)
        # Records compare the fingerprints that they file under one name, and a function that is a
        # hyper-parameter may be part of that name.
        old_code, new_code = (
            list(compared.runs.code.values()) if compared.runs else [] for compared in (old, new)
        )
        if not changes and old.code_compares_with(new) and old_code != new_code:
            changes = ["what the algorithm's functions compute"]
        return changes + named_differences(stored["facts"], facts)

    identity = {"facts": facts, "record": record.attributes(), "layout": layout.as_json()}
    return Request(path, identity, differences)
