"""Record what transformers' own Gemma 4 assistant drafts for the tiny Gemma models.

    .venv/bin/python -m pip install torch      # or into any environment that has this package
    .venv/bin/python -m scripts.make_assistant_oracle

It writes tests/data/assistant_oracle.json, so that the tests need no torch.
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from transformers.generation.candidate_generator import SinglePositionMultiTokenCandidateGenerator

from tests import tiny_gemma

# Longer than the sliding window.
PROMPT = [5, 170, 33, 91, 250, 12, 64, 201, 7, 140, 99, 18, 77, 3]
STEPS = 3


def oracle(variant: str, ordered: bool) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        model = tiny_gemma.write_gemma(Path(folder, "model"), variant, multimodal=False)
        trunk = transformers.Gemma4ForCausalLM.from_pretrained(model, dtype=torch.float32)
        head = tiny_gemma.write_assistant(Path(folder, "assistant"), variant, ordered)
        family = transformers.Gemma4AssistantForCausalLM
        assistant = family.from_pretrained(head, dtype=torch.float32)

    assistant.generation_config.num_assistant_tokens = STEPS
    settings = transformers.GenerationConfig(max_length=100)
    drafter = SinglePositionMultiTokenCandidateGenerator(
        assistant, trunk.get_input_embeddings(), settings
    )
    outputs = trunk(torch.tensor([PROMPT[:-1]]), **drafter.model_kwargs_overrides)
    _, logits = drafter.get_candidates(torch.tensor([PROMPT]), {}, outputs, False, 0)
    rows = [[round(value, 4) for value in row] for row in logits[0].tolist()]
    return {"prompt": PROMPT, "ordered": ordered, "logits": rows}


if __name__ == "__main__":
    with torch.no_grad():
        record = {"small": oracle("small", ordered=True), "moe": oracle("moe", ordered=False)}
    record["source"] = f"transformers {transformers.__version__}"
    target = Path(__file__).parents[1] / "tests/data/assistant_oracle.json"
    target.write_text(json.dumps(record) + "\n")
