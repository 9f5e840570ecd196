import pytest
import xarray as xr

import gtd_jax as gtd
from tests.helpers import sweep, walk


def listed(*alphas, seeds=2):
    settings = [{"alpha": alpha, "eta": 2 * alpha} for alpha in alphas]
    return sweep(gtd.gq, walk(), settings, seeds=seeds, steps=20, curve_points=0)


@pytest.mark.parametrize(
    "parts",
    [
        lambda: [listed(0.1), listed(0.2, 0.3)],
        lambda: [listed(0.1, 0.2), listed(0.3, 0.1)],
        lambda: [listed(0.1, 0.2, 0.3, seeds=[0]), listed(0.3, 0.2, 0.1, seeds=[1])],
    ],
    ids=["further", "overlapping", "reordered"],
)
def test_settings_are_matched_by_their_values(parts):
    merged, whole = gtd.merge(*parts()), listed(0.1, 0.2, 0.3)
    xr.testing.assert_allclose(merged, whole)
    assert merged.attrs == whole.attrs


def test_a_repeated_setting_stays_repeated():
    merged = gtd.merge(listed(0.1, 0.1, seeds=[0]), listed(0.1, 0.1, seeds=[1]))
    xr.testing.assert_allclose(merged, listed(0.1, 0.1))


def test_other_settings_on_other_seeds_leave_holes():
    with pytest.raises(ValueError, match="cells missing"):
        gtd.merge(listed(0.1, seeds=[0]), listed(0.2, seeds=[1]))
