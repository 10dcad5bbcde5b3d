import pytest

from mlx_mtp.tui.launch import Launch, ModelChoice
from tests.chat.author import Author
from tests.tui.driving import WIDE, running


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    """Exports go to the working folder, and nothing may go to the real data folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("platformdirs.user_data_path", lambda name: tmp_path / "data")
    monkeypatch.setattr("mlx_mtp.tui.storage.chat_caches.cache_dir", lambda: tmp_path / "cache")
    monkeypatch.delenv("NO_COLOR", raising=False)


@pytest.fixture
def data_folder(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def author(monkeypatch):
    author = Author(monkeypatch)
    author.text = "hm</think>Fine, thanks."
    return author


@pytest.fixture
def chatting(dense_folder, author):
    """`async with chatting() as user` runs the app on the small model, with these settings."""

    def start(size=WIDE, model=dense_folder, wait_for_model=True, **overrides):
        launch = Launch(model and ModelChoice(str(model)), overrides=overrides)
        return running(launch, size, wait_for_model)

    return start
