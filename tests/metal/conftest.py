import mlx.core as mx
import pytest

from mlx_mtp import load
from mlx_mtp.checkpoints import loader
from mlx_mtp.kernels.gpu import store


@pytest.fixture(autouse=True)
def own_cache_and_seed(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "cache_dir", lambda: tmp_path / "cache")
    mx.random.seed(0)


@pytest.fixture
def load_with(monkeypatch):
    """Loads a folder as `load` does, but onto the back end that it is given."""

    def load_onto(folder, kernels, **options):
        with monkeypatch.context() as patch:
            patch.setattr(loader, "select_kernels", lambda choice: kernels)
            return load(folder, **options)

    return load_onto
