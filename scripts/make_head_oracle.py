"""Record what transformers' own MTP head computes on the tiny Qwen models.

    .venv/bin/python -m pip install torch      # or into any environment that has this package
    .venv/bin/python -m scripts.make_head_oracle

It writes tests/data/head_oracle.json, so that the tests need no torch.
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

from tests import tiny

PROMPT = [5, 170, 33, 91, 250, 12, 64, 201, 7, 140, 99, 18]
STEPS = 3


def oracle(moe: bool) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        tiny.write_official(folder, moe)
        family = transformers.Qwen3_5MoeForCausalLM if moe else transformers.Qwen3_5ForCausalLM
        trunk = family.from_pretrained(folder, dtype=torch.float32)
        # transformers does not read Qwen's own key for the head.
        trunk.config.num_mtp_layers = 1
        trunk.config.mtp_layer_types = ["full_attention"]
        head = MtpModel.from_pretrained(trunk, device_map={"": "cpu"})

    cache = MtpCache(config=trunk.config.get_mtp_config())
    hidden = trunk(torch.tensor([PROMPT[:-1]]), output_hidden_states=True).hidden_states[-1]
    tokens, positions = torch.tensor([PROMPT[1:]]), torch.arange(1, len(PROMPT))
    logits = []
    for _ in range(STEPS):
        output = head.forward_layer(0, hidden, positions[None, None], cache, input_ids=tokens)
        hidden = output[:, -1:]
        row = trunk.lm_head(hidden)[0, 0]
        logits.append([round(value, 5) for value in row.tolist()])
        tokens, positions = row.argmax()[None, None], positions[-1:] + 1
    return {"prompt": PROMPT, "logits": logits}


if __name__ == "__main__":
    with torch.no_grad():
        record = {"dense": oracle(False), "moe": oracle(True)}
    record["source"] = f"transformers {transformers.__version__}"
    target = Path(__file__).parents[1] / "tests/data/head_oracle.json"
    target.write_text(json.dumps(record) + "\n")
