import json

import mlx.core as mx
import numpy as np

from mlx_mtp import load
from tests import tiny
from tests.models.test_port import TOKENS, draft_logits


def drafts(folder, **options):
    return logits_of(load(folder, kernels="reference", **options)[0].drafter)


def logits_of(drafter):
    """For one draft after each of three prompts."""
    return np.concatenate([draft_logits(drafter, TOKENS[:n], 1, 64) for n in (3, 6, 12)])


def stored(folder, pattern="model*.safetensors"):
    return {k: v for path in folder.glob(pattern) for k, v in mx.load(str(path)).items()}


def assert_same_tensors(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key, tensor in ours.items():
        assert tensor.dtype == theirs[key].dtype and mx.array_equal(tensor, theirs[key]), key


def write_sharded(folder, trunk, head):
    """Four shards, with the head spread over the last two."""
    halves = [dict(list(tensors.items())[i::2]) for tensors in (trunk, head) for i in (0, 1)]
    tiny.write_checkpoint(folder, tiny.qwen_config(), {})
    (folder / "model.safetensors").unlink()
    file_of = {}
    for number, tensors in enumerate(halves, 1):
        file_of |= dict.fromkeys(tensors, tiny.save_tensors(folder / shard(number), tensors).name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": file_of}))
    return folder


def shard(number):
    return f"model.safetensors-0000{number}-of-00004.safetensors"


def predictable_trunk():
    """Its layers add nothing, so each token follows from the last alone."""
    return {
        key: value * 0
        if key.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight"))
        else value
        for key, value in tiny.official_trunk().items()
    }


def knowing_head(noise=0.0):
    """A shifted head that computes what `predictable_trunk` does, less well with more noise."""
    head = tiny.shifted(tiny.official_head())
    return head | {
        "fc.weight": np.eye(tiny.HIDDEN, 2 * tiny.HIDDEN, dtype="f") + noise * head["fc.weight"],
        "pre_fc_norm_embedding.weight": np.full(tiny.HIDDEN, 0.6, "f"),
        "norm.weight": predictable_trunk()["model.language_model.norm.weight"] + 1,
        **{key: head[key] * 0 for key in head if "o_proj" in key or "down_proj" in key},
    }
