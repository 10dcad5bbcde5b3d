"""Record what other people's MTP heads compute on the tiny models.

    .venv/bin/python -m pip install torch mlx-vlm   # or into any environment that has this package
    .venv/bin/python -m scripts.make_head_oracle

It writes tests/data/head_oracle.json, so that the tests need neither.
"""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx
import mlx_lm
import mlx_vlm
import torch
import transformers
from mlx_vlm.speculative.drafters.nemotron_h_mtp.config import NemotronHMTPConfig
from mlx_vlm.speculative.drafters.nemotron_h_mtp.nemotron_h_mtp import NemotronHMTPDraftModel
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

from tests import tiny
from tests.models import tiny_families

PROMPT = [5, 170, 33, 91, 250, 12, 64, 201, 7, 140, 99, 18]
STEPS = 3


def chained(step: Callable, hidden, source: str) -> dict:
    """`step(tokens, hidden)` gives the head's last output and its logits."""
    tokens, logits = PROMPT[1:], []
    for _ in range(STEPS):
        hidden, row = step(tokens, hidden)
        logits.append([round(value, 5) for value in row])
        tokens = [row.index(max(row))]
    return {"source": source, "prompt": PROMPT, "logits": logits}


def from_transformers(folder: Path, family: type = transformers.AutoModelForCausalLM) -> dict:
    trunk = family.from_pretrained(folder, dtype=torch.float32)
    config = trunk.config
    # transformers reads few families' own keys, and knows only the real models' layer counts.
    config.num_mtp_layers = 1
    for ours in ("layer_types", "mlp_layer_types"):
        if kinds := getattr(config, ours, None):
            setattr(config, f"mtp_{ours}", kinds[-1:])
    if hasattr(config, "indexer_types"):
        config.indexer_types = ["full"]
    trunk._keys_to_ignore_on_load_unexpected = [r"^mtp\.", rf"layers\.{config.num_hidden_layers}\."]
    head = MtpModel.from_pretrained(trunk, device_map={"": "cpu"})
    if config.model_type == "glm_moe_dsa":  # its layer also returns the indexer's choice
        head.layers[0].mtp_block.register_forward_hook(lambda _, __, output: output[0])
    all_tokens, states = [], []

    # Each step runs every pair so far: with an indexer, its cached steps disagree with that.
    def step(tokens, hidden):
        all_tokens.extend(tokens)
        states.append(hidden)
        positions = torch.arange(len(all_tokens))[None] + 1
        positions = positions[None] if "qwen3_5" in config.model_type else positions
        cache, ids = MtpCache(config=config.get_mtp_config()), torch.tensor([all_tokens])
        output = head.forward_layer(0, torch.cat(states, 1), positions, cache, input_ids=ids)
        return output[:, -1:], trunk.lm_head(output)[0, -1].tolist()

    hidden = trunk(torch.tensor([PROMPT[:-1]]), output_hidden_states=True).hidden_states[-1]
    return chained(step, hidden, f"transformers {transformers.__version__}")


def from_mlx_vlm(folder: Path) -> dict:
    """transformers' head has one block a step, and Nemotron's has two."""
    trunk, _, config = mlx_lm.load(str(folder), return_config=True)
    head = NemotronHMTPDraftModel(NemotronHMTPConfig(text_config=config))
    stored = mx.load(str(folder / "model.safetensors"))
    own = {name[4:]: tensor for name, tensor in stored.items() if name.startswith("mtp.")}
    head.load_weights(list(head.sanitize(own).items()))
    cache = head.make_cache()

    def step(tokens, hidden):
        embeddings = trunk.backbone.embeddings(mx.array([tokens]))
        output, _ = head._forward_hidden(embeddings, hidden, None, cache)
        return output[:, -1:], trunk.lm_head(output)[0, -1].tolist()

    hidden = trunk.backbone(mx.array([PROMPT[:-1]]))
    return chained(step, hidden, f"mlx-vlm {mlx_vlm.__version__}")


def write_mimo_as_qwen2(folder: Path) -> Path:
    """transformers has no MiMo, but its head runs on Qwen2 and can take the hidden state first."""
    config = tiny_families.CONFIGS["mimo"]
    trunk, head = tiny_families.original_tensors(config)
    names = {
        "token_layernorm": "enorm",
        "hidden_layernorm": "hnorm",
        "input_proj": "eh_proj",
        "final_layernorm": "shared_head.norm",
        "mtp_layers.0": f"layers.{config['num_hidden_layers']}",
    }
    for old, new in names.items():
        head = {name.replace(old, new): tensor for name, tensor in head.items()}
    config = config | {"model_type": "qwen2", "mtp_hidden_states_first": True}
    return tiny.write_checkpoint(folder, config, trunk | head)


def oracles(scratch: Path) -> dict:
    dense, moe = (tiny.write_official(scratch / str(moe), moe) for moe in (False, True))
    record = {
        "dense": from_transformers(dense, transformers.Qwen3_5ForCausalLM),
        "moe": from_transformers(moe, transformers.Qwen3_5MoeForCausalLM),
        "mimo": from_transformers(write_mimo_as_qwen2(scratch / "qwen2")),
    }
    configs = tiny_families.CONFIGS | {"shared_indexer": tiny_families.SHARED_INDEXER}
    for name in sorted(configs.keys() - record.keys()):
        run = from_mlx_vlm if "nemotron" in name else from_transformers
        record[name] = run(tiny_families.write_original(scratch / name, configs[name]))
    return record


if __name__ == "__main__":
    with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        record = oracles(Path(scratch))
    target = Path(__file__).parents[1] / "tests/data/head_oracle.json"
    target.write_text(json.dumps(record) + "\n")
