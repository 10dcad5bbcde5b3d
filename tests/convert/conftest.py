import pytest
from huggingface_hub import constants

from mlx_mtp.checkpoints import head_probe
from mlx_mtp.convert import job
from tests import fake_hub, tiny
from tests.cli.running import run_command


@pytest.fixture(autouse=True)
def private_probe_records(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("probes")
    monkeypatch.setattr(head_probe, "cache_dir", lambda: folder)
    return folder / "heads"


@pytest.fixture
def short_check(monkeypatch):
    """Random heads miss every draft, so few are tried. Call it to try more on each prompt."""

    def shorten(tokens):
        monkeypatch.setattr(head_probe, "_TOKENS_EACH", tokens)
        monkeypatch.setattr(head_probe, "DRAFTS", 2 * tokens)
        monkeypatch.setattr(job, "DRAFTS", 2 * tokens)

    shorten(1)
    return shorten


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    return tiny.write_official(tmp_path_factory.mktemp("original"))


@pytest.fixture
def out(tmp_path):
    """A destination whose parent does not exist either."""
    return tmp_path / "new" / "model"


@pytest.fixture
def convert(capsys, out):
    def run(source, *flags, to=out):
        capsys.readouterr()
        return run_command(capsys, "convert", "--hf-path", source, "--mlx-path", to, *flags)

    return run


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty hub on loopback. `downloaded()` gives the tensor files fetched from it."""
    with fake_hub.serve({}) as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        server.downloaded = lambda: {
            path.rsplit("/", 1)[1]
            for method, path in server.requests
            if method == "GET" and path.endswith((".safetensors", ".gguf"))
        }
        yield server
