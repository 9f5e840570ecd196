"""Compiles the benchmark for an H100 on a machine without one, and counts launches and memory.

It has to reach into the engine, since a sweep cannot run on a device that is only described.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

from experiments import hlo
from experiments.plain import plain_program
from experiments.report import Report
from experiments.workloads import WORKLOADS, Workload, engine
from gtd_jax.engine import accelerators, tiling

MEMORY = 85_049_802_752
ALLOCATED = 0.75  # the share of it that JAX takes by default
LIMITS = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "registers_per_core_limit": 65536,
    "registers_per_block_limit": 65536,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "l2_cache_size": 50 * 2**20,
    "memory_bandwidth": 3_352_320_000_000,
    "device_memory_size": MEMORY,
    "cuda_compute_capability": "{ major: 9 }",
    "driver_version": '"13.0.0"',
}
HEADER = ["Workload", "Plain", "Engine", "Share", "Branches", "Unknown loops", "Tiles", "Memory"]


def h100() -> Any:
    jax.devices()  # loads the plugin
    limits = " ".join(f"{name}: {value}" for name, value in LIMITS.items())
    config = (
        f'gpu_device_info {{ {limits} }} platform_name: "CUDA" runtime_version {{ major: 13 }} '
        'dnn_version_info { major: 9 minor: 22 } device_description_str: "NVIDIA H100 80GB HBM3"'
    )
    described = topologies.get_topology_desc("h100", "cuda", target_config=config, topology="1x1x1")
    return described.devices[0]


class Planned(NamedTuple):
    counts: hlo.Counts
    steps: int
    tiles: int
    memory: int


def planned(work: Workload, device: Any) -> Planned:
    """Lets `gtd.sweep` go as far as its plan for the device."""
    found, plan = [], tiling.plan

    def intercept(batch: Any, program: Any, varies: Any, *_: Any) -> None:
        made = plan(batch, program, varies, 1, "gpu", device)
        tile = program, varies, made.shape, made.steps_per_call, device
        counts = hlo.counts(accelerators.executables(*tile)[1].as_text() or "")
        tiles = len(list(made.tiles(batch.shape)))
        found.append(
            Planned(counts, made.steps_per_call, tiles, accelerators.compiled_bytes(*tile))
        )
        raise InterruptedError

    free = mock.patch.object(accelerators, "free_bytes", return_value=ALLOCATED * MEMORY)
    with free, mock.patch.object(tiling, "plan", intercept), contextlib.suppress(InterruptedError):
        engine(work)()
    return found[0]


def plain_launches(work: Workload, device: Any) -> float:
    grid, arguments = plain_program(work)
    there = jax.sharding.SingleDeviceSharding(device)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there), arguments
    )
    return hlo.counts(grid.lower(*shapes).compile().as_text()).launches / work.steps


def main(argv: Sequence[str] | None = None) -> None:
    report = Report("gpu_compile", "What the benchmark compiles to on an H100", argv)
    device, rows, met = h100(), [], [0, 0, 0]
    for make in list(WORKLOADS.values())[: 1 if report.quick else None]:
        with jax.enable_x64((work := make()).x64):
            plain = plain_launches(work, device)
            counts, steps, tiles, memory = planned(work, device)
        launches = counts.launches / steps
        numbers = [f"{plain:.1f}", f"{launches:.1f}", f"{launches / plain:.2f}"]
        numbers += [f"{counts.branches / steps:.2g}", str(counts.unknown_loops), str(tiles)]
        rows.append([work.name, *numbers, f"{memory / 1e6:,.0f} MB"])
        print(*rows[-1], sep=" | ", flush=True)
        targets = launches <= plain / 2, not counts.unknown_loops, memory <= ALLOCATED * MEMORY
        met = [count + holds for count, holds in zip(met, targets, strict=True)]
    report.text(
        f"""**These are counts from the compiler. Nothing was run, and no time was measured.** Each
        workload of the [benchmark](../benchmark/report.md) was compiled by jax {jax.__version__}
        for an H100 with 80 GB, without autotuning. Fewer launches need not mean less time.

        "Plain" and "Engine" are the kernels and copies that a step launches, for plain vmap + scan
        and for `gtd.sweep`. "Branches" is how often in a step the host must wait to choose a
        branch, and the kernels inside one are not counted. "Memory" is the most that a tile
        holds."""
    )
    targets_text = "At most half of plain's launches", "No loop of unknown length", "The tile fits"
    shares = [f"{count} of {len(rows)}" for count in met]
    report.table(["Target", "Workloads that meet it"], zip(targets_text, shares, strict=True))
    report.table(HEADER, rows)
    report.write()


if __name__ == "__main__":
    main()
