import pytest

from tests.server.serving import serving, write_model


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def _served(folder):
    with serving(folder) as served:
        yield served


@pytest.fixture
def served(_served):
    yield _served
    _served.release()
    _served.wait_until_idle()
    _served.reset()
