import importlib
import re

import numpy as np
import pytest
import xarray as xr

from experiments import thesis_claims

FIGURES = {
    "thesis": 12,
    "boyan": 1,
    "baird": 1,
    "tdrc": 2,
    "collision": 2,
    "rooms": 4,
    "leaderboard": 1,
    "mountain_car": 1,
    "frozen_lake": 1,
    "benchmark": 0,
}


@pytest.mark.parametrize(("name", "figures"), FIGURES.items())
def test_the_quick_version_writes_its_report(name, figures, tmp_path):
    if name == "mountain_car":
        pytest.importorskip("gymnax")
    importlib.import_module(f"experiments.{name}").main(["--quick", "--out", str(tmp_path)])
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    shown = re.findall(r"\((\w+\.png)\)", report)
    assert sorted(shown) == sorted(path.name for path in tmp_path.glob("*.png"))
    assert len(shown) == figures
    assert "| --- |" in report
    assert not re.search(r"\bnan\b", report)


@pytest.mark.parametrize(
    ("shifts", "verdict"),
    [
        ([-1, -1], "Holds"),
        ([-1, 0], "Holds where decided"),
        ([-1, 1], "Fails in part"),
        ([0, np.inf], "Fails"),
        ([0, 0], "Undecided"),
    ],
)
def test_verdicts_follow_the_numbers(shifts, verdict):
    b = xr.DataArray(np.full((2, 20), 5.0), {"alpha": [1, 2], "seed": range(20)})
    a = b + np.array(shifts)[:, None] + 0.1 * (-1) ** np.arange(20)
    assert thesis_claims.verdict(thesis_claims.lower("A vs B", a, b)) == verdict
