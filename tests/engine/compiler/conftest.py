import numpy as np
import pytest


@pytest.fixture(autouse=True)
def _seeded():
    """A test draws the same inputs, whichever tests ran before it."""
    np.random.seed(0)
