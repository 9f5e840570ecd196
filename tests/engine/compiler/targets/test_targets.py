"""What can be shown of each target's code on any machine."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gtd_jax.engine.compiler import lowering
from gtd_jax.engine.compiler.kernel import written
from gtd_jax.engine.compiler.layout import Layout
from gtd_jax.engine.compiler.targets import arm, cuda, vectors, x86
from gtd_jax.engine.compiler.targets.teams import emitting
from gtd_jax.engine.compiler.terms import Unsupported
from tests.engine.compiler.running import ALONE, check, kernel_of, team
from tests.helpers import needs_cuda_extra

TABLE = np.random.RandomState(0).normal(size=(40, 64)).astype("float32")
AVX2 = x86.target("x86_64-unknown-linux-gnu", "haswell", {"avx2": True, "fma": True})


def layer(x):
    hidden = jnp.tanh(TABLE @ x) / jnp.sqrt(x @ x)
    return jnp.where(hidden > 0, hidden, 0), jnp.sin(x[0]) % 0.3, jnp.argmax(hidden)


def code_of(layout, emit=vectors.emit, dtype="float32"):
    return written(kernel_of(layer, [np.ones((1, 64), dtype)], layout), emit)


@pytest.mark.parametrize("triple", ["aarch64-unknown-linux-gnu", "arm64-apple-darwin24.0.0"])
@pytest.mark.parametrize(("dtype", "vector"), [("float32", "4s"), ("float64", "2d")])
def test_arm_gets_fused_neon_instructions_and_flushes_denormals(triple, dtype, vector):
    with jax.enable_x64(dtype == "float64"):
        assembly = lowering.assembly(
            code_of(Layout(arm.target(triple), int(vector[0])), dtype=dtype)
        )
    assert re.search(rf"fmla.*\.{vector}", assembly)
    assert len(re.findall(r"msr\s+fpcr", assembly, re.IGNORECASE)) == 2


def test_x86_without_avx_512_gets_none_of_it():
    assembly = lowering.assembly(code_of(Layout(AVX2, 8)))
    assert re.search("vfmadd.*ymm", assembly)
    assert "zmm" not in assembly


def test_old_processors_are_not_known():
    with pytest.raises(Unsupported, match="AVX2"):
        x86.target(AVX2.triple, "sandybridge", {"avx": True})
    with pytest.raises(Unsupported, match=r"capability 6\.1"):
        cuda.target(61, 48 * 1024, 2048)


@pytest.mark.parametrize("layout", [ALONE, team(32)], ids=["cpu", "gpu"])
def test_a_large_constant_is_an_argument(layout):
    emit = vectors.emit if layout is ALONE else emitting.emit
    first, second = code_of(layout, emit), code_of(layout, emit)
    assert first.text == second.text
    assert len(first.text) < 10**5
    assert TABLE.tobytes() in first.constants.tobytes()
    check(layer, [TABLE[:1]], layout)


@pytest.mark.slow
@needs_cuda_extra
@pytest.mark.parametrize("capability", [75, 90])
@pytest.mark.parametrize("brief", [False, True])
@pytest.mark.parametrize("threads", [1, 32, 256])
def test_ptxas_accepts_the_ptx(threads, brief, capability, tmp_path):
    from experiments.gpu_compile import ptxas

    layout = team(threads, cuda.target(capability, 2**16, 2048), brief=brief)
    (source := tmp_path / "layer.ptx").write_text(ptx := cuda.ptx(code_of(layout, emitting.emit)))
    assert not ptxas(f"-arch=sm_{capability}", "-o", tmp_path / "layer.cubin", source)
    assert ".extern .func" not in ptx  # which the driver could not resolve
    assert "div.full.ftz.f32" in ptx
    assert re.search(r"add(\.rn)?\.ftz", ptx)  # it flushes denormal numbers, as the CPUs do
    assert ("shfl.sync" in ptx) == (threads > 1)
