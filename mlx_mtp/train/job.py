"""A whole `train-head` run: gather data, train, save, and measure on what was held out."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
from tqdm import tqdm

from mlx_mtp.api import make_sampler, stream_generate
from mlx_mtp.checkpoints.head_files import build_head, find_in, save_head
from mlx_mtp.checkpoints.loader import Model
from mlx_mtp.checkpoints.quantized_copy import quantize_tensors
from mlx_mtp.drafters.mtp import MTPDrafter
from mlx_mtp.engine.acceptance import Watchdog
from mlx_mtp.engine.policy import Experience
from mlx_mtp.errors import MTPError, notify
from mlx_mtp.models.batch import Batch
from mlx_mtp.models.trunk import Trunk
from mlx_mtp.train.examples import Example
from mlx_mtp.train.objective import commonest_tokens
from mlx_mtp.train.selfplay import generate_examples
from mlx_mtp.train.trainer import Schedule, fit
from mlx_mtp.train.user_data import Document, examples_from
from mlx_mtp.train.workspace import Workspace

_SHARD_TOKENS = 20_000
_HOLD_OUT_EVERY, _MOST_HELD_OUT = 16, 32
_EVALUATION_TOKENS = 128
# The head has hardly seen other tokens, and scoring them all would be most of a draft's cost.
_DRAFT_TOKENS = 8192


def workspace_folder(output: Path) -> Path:
    return output.with_name(output.name + ".work")


def check_output(output: Path) -> None:
    """Refuse, before any work, to replace anything but a head that `train-head` wrote."""
    if output.is_dir() or output.suffix != ".safetensors":
        raise MTPError(f"--output must name a .safetensors file, not {output}.")
    if output.exists():
        with suppress(MTPError):
            if (existing := find_in([output])) and existing.is_ours:
                return
        raise MTPError(f"{output} exists and is not a trained head. Choose another --output.")


def train_head(
    model: Model,
    tokenizer: Any,
    documents: list[Document] | None,
    tokens: int,
    schedule: Schedule,
    output: Path,
) -> list[float]:
    """Write the head to `output`, and return its held-out acceptance at each draft position."""
    trunk = model.trunk
    data_name = documents and hashlib.sha256(ascii(documents).encode()).hexdigest()
    source = {"model": _states_digest(trunk), "data": data_name, "seed": schedule.seed}
    workspace = Workspace(workspace_folder(output), source)

    stored = workspace.examples()
    if documents is None:
        supply = generate_examples(trunk, tokenizer, seed=f"{schedule.seed}/{len(stored)}")
    else:
        supply = examples_from(trunk, tokenizer, documents, skip=len(stored))
    _gather(supply, workspace, sum(len(example.hidden) for example in stored), tokens)
    count = _count_within(workspace.examples(), tokens)
    if count < 2:
        raise MTPError("There is too little data to train on and hold some out. Add more text.")
    if documents is not None and (count < len(stored) or next(supply, None) is not None):
        notify(f"Only the data's first {tokens:,} tokens are used. Raise --tokens to use more.")

    held_out = range(0, count, _HOLD_OUT_EVERY)[:_MOST_HELD_OUT]

    def training_examples() -> list[Example]:
        return [e for i, e in enumerate(workspace.examples()[:count]) if i not in held_out]

    parameters = fit(trunk, training_examples, schedule, workspace)
    tensors = quantize_tensors({k: v.astype(mx.float16) for k, v in parameters.items()})
    if trunk.vocab_size > _DRAFT_TOKENS and trunk.hidden_size % 32 == 0:
        draft_ids = commonest_tokens(training_examples(), _DRAFT_TOKENS)
        tensors["draft_ids"] = mx.sort(mx.array(draft_ids, mx.uint32))
    save_head(output, tensors, trunk, Path(model.name).name)

    # The acceptance is about to be printed, and the watchdog's advice is for other commands.
    quiet = Experience(watchdog=Watchdog(has_spoken=True))
    drafter = MTPDrafter(trunk, build_head(trunk, tensors, "shifted"))
    drafting = replace(model, drafter=drafter, experience=quiet)
    examples = workspace.examples()
    return _acceptance(drafting, tokenizer, [examples[i] for i in held_out], schedule)


def _states_digest(trunk: Trunk) -> str:
    """Tells apart even quantizations and adapters of one model, by the states that they give."""
    hidden = trunk(mx.arange(8), Batch.of_prompt(trunk.kernels, trunk.make_cache(), 8))
    return hashlib.sha256(repr(hidden.tolist()).encode()).hexdigest()[:16]


def _gather(supply: Iterator[Example], workspace: Workspace, have: int, wanted: int) -> None:
    shard: list[Example] = []
    with tqdm(
        desc="Data", total=wanted, initial=min(have, wanted), unit="token", mininterval=1
    ) as bar:
        while have < wanted and (example := next(supply, None)):
            shard.append(example)
            bar.update(min(len(example.hidden), wanted - have))
            have += len(example.hidden)
            if sum(len(example.hidden) for example in shard) >= _SHARD_TOKENS:
                workspace.add_examples(shard)
                shard = []
    if shard:
        workspace.add_examples(shard)


def _count_within(examples: list[Example], tokens: int) -> int:
    """How many examples it takes to reach `tokens`; an earlier run may have stored more."""
    for count, example in enumerate(examples, 1):
        if (tokens := tokens - len(example.hidden)) <= 0:
            return count
    return len(examples)


def _acceptance(
    model: Model, tokenizer: Any, examples: list[Example], schedule: Schedule
) -> list[float]:
    """Measured by generating. It samples, since greedy answers that loop would flatter it."""
    drafted, accepted = [0] * schedule.draft_steps, [0] * schedule.draft_steps
    for seed, example in enumerate(tqdm(examples, desc="Held-out", unit="prompt", mininterval=1)):
        prompt = example.tokens[: example.prompt_length]
        sampler, depth = make_sampler(0.6, seed=seed), schedule.draft_steps
        room = (model.trunk.context_length or 2**31) - len(prompt)
        *_, last = stream_generate(
            model, tokenizer, prompt, min(room, _EVALUATION_TOKENS), sampler=sampler, depth=depth
        )
        for totals, counts in (
            (drafted, last.stats.drafted_by_position),
            (accepted, last.stats.accepted_by_position),
        ):
            for position, count in enumerate(counts):
                totals[position] += count
    return [kept / made for kept, made in zip(accepted, drafted, strict=True) if made]
