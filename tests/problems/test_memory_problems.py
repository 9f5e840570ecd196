import jax
import numpy as np
import pytest

from gtd_jax import problems


def pulses(column):
    """Where they start, and how long the whole ones last."""
    edges = np.diff(column, prepend=0)
    starts = np.flatnonzero(edges > 0)
    ends = np.flatnonzero(edges < 0)
    return starts, set(ends - starts[: len(ends)])


def test_trace_conditioning_has_its_published_timing():
    stream = problems.trace_conditioning(200_000, interval=12, distractors=3)
    (signals, signal_lengths), (cues, cue_lengths), *distractors = map(
        pulses, stream.observations.T
    )
    assert (signal_lengths, cue_lengths) == ({2}, {4})
    assert set(signals - cues[: len(signals)]) == set(range(8, 17))
    assert set(cues[1:] - signals[: len(cues) - 1]) == set(range(80, 121))
    for number, (starts, lengths) in enumerate(distractors, 1):
        assert (lengths, np.diff(starts).min()) == ({4}, 5)
        assert np.diff(starts).mean() == pytest.approx(4 + 10 * number, 0.04)
    assert stream.discounts == pytest.approx(11 / 12)
    np.testing.assert_array_equal(stream.cumulants, stream.observations[:, 0])
    assert stream.record.factory == "trace_conditioning"


def test_a_walk_through_the_t_maze():
    maze = problems.t_maze(2)
    ends = set()
    for seed in range(8):
        bits = jax.random.bits(jax.random.key(seed), (maze.bits_width,), "uint32")
        state = maze.env_reset(bits)
        sign = maze.features_at(state).tolist()
        seen = []
        for action in 3, 0, 1, 2, 3, 1, 1, 1, 0:
            state, reward, discount, *_ = maze.env_step(bits, state, action)
            seen.append((maze.features_at(state).tolist(), round(float(reward), 2), discount > 0))
        corridor, junction = [1, 0, 1], [0, 1, 0]
        places = [sign, sign, corridor, corridor, sign, corridor, junction, junction]
        rewards = [-0.1, -0.1, 0, -0.1, 0, 0, 0, -0.1]
        assert seen[:-1] == list(zip(places, rewards, [True] * 8, strict=True))
        ends.add((*sign, seen[-1][1], bool(seen[-1][2])))
    assert ends == {(0, 1, 1, 4, False), (1, 1, 0, -0.1, False)}
