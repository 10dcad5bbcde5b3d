import sys

import pytest


@pytest.fixture(autouse=True)
def linux_only():
    if sys.platform != "linux":
        pytest.skip("the simulator runs on Linux; a Mac runs the kernels on its GPU")
