import shutil
import subprocess
import sys

import pytest

from tests.engine.backends import mock_driver
from tests.helpers import python


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")
def test_nvidias_bindings_take_each_call_as_it_is_made(tmp_path):
    command = [
        "cc",
        "-shared",
        "-fPIC",
        "-Wl,-soname,libcuda.so.1",
        "-xc",
        "-",
        "-o",
        "libcuda.so.1",
    ]
    subprocess.run(command, input=mock_driver.LIBRARY, text=True, cwd=tmp_path, check=True)
    said = python("-m", mock_driver.__name__, LD_LIBRARY_PATH=str(tmp_path), JAX_PLATFORMS="cpu")
    assert said.strip() == "7 kernels, of which 0 stay, with {}"
