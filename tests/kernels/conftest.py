import mlx.core as mx
import pytest

from tests.kernels.backends import BACKENDS


@pytest.fixture(params=BACKENDS)
def kernels(request):
    mx.random.seed(0)
    return BACKENDS[request.param]()


@pytest.fixture(params=[name for name in BACKENDS if name != "reference"])
def exact_kernels(request):
    mx.random.seed(0)
    kernels = BACKENDS[request.param]()
    yield kernels
    assert kernels.exact
