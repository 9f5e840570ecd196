"""Networks for `gtd.deep` and `gtd.with_network`, and adapters for those of Flax and Equinox."""

from gtd_jax.networks.feedforward import aliased, linear, minatar, mlp, spiral
from gtd_jax.networks.modules import from_equinox, from_linen, from_nnx
from gtd_jax.networks.with_memory import frame_stack, gru, lru, observation_traces, recurrent, rtu

__all__ = [
    "aliased",
    "frame_stack",
    "from_equinox",
    "from_linen",
    "from_nnx",
    "gru",
    "linear",
    "lru",
    "minatar",
    "mlp",
    "observation_traces",
    "recurrent",
    "rtu",
    "spiral",
]
