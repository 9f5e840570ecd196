import gc
import weakref

import pytest

import gtd_jax as gtd


@pytest.mark.parametrize("defaults", [(1, 1.0, True), (0.0, -0.0), ((1, 2), (1.0, 2.0))])
def test_equal_defaults_keep_their_own_types(defaults):
    levels = [gtd.hyperparameters(level=default)().level for default in defaults]
    assert repr(levels) == repr(list(defaults))


def test_a_long_search_does_not_keep_every_type():
    first = weakref.ref(gtd.hyperparameters(searched=-1.0))
    assert first() is gtd.hyperparameters(searched=-1.0)
    for default in range(600):
        gtd.hyperparameters(searched=default)
    gc.collect()
    assert first() is None
