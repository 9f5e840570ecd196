"""Statistics on results. A diverged run counts with its worst score, and no NaN comes out."""

from gtd_jax.stats.aggregates import aggregate, improvement
from gtd_jax.stats.choosing import best, held_out, scores, swept
from gtd_jax.stats.tables import setting_text, table, text
from gtd_jax.stats.uncertainty import compare, interval, value_interval

__all__ = [
    "aggregate",
    "best",
    "compare",
    "held_out",
    "improvement",
    "interval",
    "scores",
    "setting_text",
    "swept",
    "table",
    "text",
    "value_interval",
]
