"""Finding Gemma 4's assistant, and what a wrong one is told."""

import json

import mlx.core as mx
import pytest
from huggingface_hub import constants

from mlx_mtp import MTPError, load
from mlx_mtp.checkpoints import assistant
from mlx_mtp.models.batch import Batch
from tests import fake_hub, tiny, tiny_gemma
from tests.checkpoints.test_real_metadata import trunk_of

REPO = "test/gemma-assistant"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_gemma.write_gemma(tmp_path_factory.mktemp("gemma"), "dense")


@pytest.fixture
def hub(tmp_path, folder, monkeypatch):
    """A hub on loopback, where the tiny model counts as a release with an assistant."""
    repos = {REPO: tiny_gemma.write_assistant(tmp_path / "head", "dense"), "test/model": folder}
    with fake_hub.serve(repos) as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(assistant, "_VOCAB_SIZE", tiny.VOCAB)
        monkeypatch.setattr(assistant, "_BY_HIDDEN_SIZE", {tiny.HIDDEN: REPO})
        yield server


def test_a_release_gets_its_assistant_unasked_and_then_offline(hub, folder, notices):
    assert load(folder)[0].drafter.name == "assistant"
    hub.requests.clear()
    assert load(folder)[0].drafter.name == "assistant"
    assert (hub.requests, notices()) == ([], "")


def test_without_its_assistant_a_model_still_loads(hub, folder, notices):
    del hub.repos[REPO]
    assert load(folder)[0].drafter is None
    assert "Skipping the assistant" in notices()
    assert f"Pass {REPO}, or a copy of it, with --head" in notices()


def test_a_repo_that_is_no_assistant_is_refused_before_its_weights(hub, folder):
    with pytest.raises(MTPError, match="test/model is no assistant"):
        load(folder, head="test/model")
    assert not [path for _, path in hub.requests if path.endswith(".safetensors")]


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"backbone_hidden_size": 2816}, "hidden size of 2816, where the model's is 64"),
        ({"text_config": {"vocab_size": 9}}, "vocabulary of 9, where the model's is 272"),
        ({"text_config": {"head_dim": 32}}, "sliding_attention head size of 32"),
        ({"text_config": {"layer_types": ["x"]}}, "layer_types"),
        ({"text_config": {"rope_parameters": 3}}, "config.json sets rope_parameters to the wrong"),
        ({"use_ordered_embeddings": True}, "centroids.weight is missing"),
    ],
)
def test_an_assistant_that_does_not_fit_names_the_cause(tmp_path, folder, overrides, cause):
    path = tiny_gemma.write_assistant(tmp_path, "dense") / "config.json"
    config = json.loads(path.read_text())
    text = config["text_config"] | overrides.get("text_config", {})
    path.write_text(json.dumps(config | overrides | {"text_config": text}))
    with pytest.raises(MTPError, match=cause):
        load(folder, head=str(tmp_path))


def test_an_assistant_is_no_model(tmp_path):
    with pytest.raises(MTPError, match="Pass it as --head"):
        load(tiny_gemma.write_assistant(tmp_path, "dense"))


def test_the_real_config_builds_and_names_its_assistant(real_checkpoints):
    trunk = trunk_of(real_checkpoints / "google--gemma-4-26B-A4B")
    cache = trunk.make_cache()
    hidden = trunk(mx.array([1, 2, 3]), Batch(trunk.kernels, [cache], [3]))
    assert trunk.logits(hidden).shape == (3, 262144)
    kinds = [(layer.can_trim, *layer.read()[0].shape) for layer in cache.layers]
    assert kinds == ([(False, 8, 3, 256)] * 5 + [(True, 2, 3, 512)]) * 5

    published = "mlx-community/gemma-4-26B-A4B-it-assistant-bf16"
    for name in ("mlx-community/gemma-4-26b-a4b-it-4bit", "/models/renamed"):
        assert assistant.assistant_repo(trunk, name) == published
    for name in ("google/gemma-4-26B-A4B", "models--x--gemma-4-26b-a4b-4bit/snapshots/0a1b"):
        assert assistant.assistant_repo(trunk, name) is None


def test_head_norms_are_refused_where_there_is_no_mtp_head(folder, tmp_path):
    for model in (folder, tiny.write_llama(tmp_path, "mixtral", num_local_experts=4)):
        with pytest.raises(MTPError, match="Leave --head-norms out"):
            load(model, head_norms="raw")
