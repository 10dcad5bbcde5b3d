"""Drafting one token after another, for several sequences at once."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from mlx_mtp.drafters.interface import DraftRequest
from mlx_mtp.kernels.interface import Kernels
from mlx_mtp.models.batch import Batch, join

# Past this many rows, as after a prompt chunk or rounds without drafts, a drafter catches up.
MOST_WAITING = 8

# For one sequence: the tokens of its rows, and the states that go with them, if any.
Rows = tuple[mx.array, mx.array | None]


def chain(
    kernels: Kernels,
    requests: Sequence[DraftRequest],
    true_rows: Sequence[Rows],
    run: Callable[[mx.array, Any, Batch], mx.array],
    logits_of: Callable[[list[mx.array], list[Any]], list[mx.array]],
) -> list[list[mx.array]]:
    """Feed `true_rows`, then each draft in turn. The states' caches keep the true rows alone."""
    caches: list = [request.state.cache for request in requests]
    rows: list = list(true_rows)
    drafts: list[list[mx.array]] = [[] for _ in requests]
    true_ends = []
    for step in range(max(request.depth for request in requests)):
        live = [i for i, request in enumerate(requests) if request.depth > step]
        tokens, states = zip(*(rows[i] for i in live), strict=True)
        batch = Batch(kernels, [caches[i] for i in live], [len(own) for own in tokens], False)
        out = run(join(tokens), states[0] if states[0] is None else join(states), batch)
        if step == 0:
            true_ends = [(cache.length, cache.snapshot()) for cache in caches]
        last = [own if len(own) == 1 else own[-1:] for own in batch.split(out)]
        logits = logits_of(last, [requests[i].state for i in live])
        for i, own_last, own_logits in zip(live, last, logits, strict=True):
            drafts[i].append(requests[i].choose(own_logits, drafts[i]))
            rows[i] = drafts[i][-1], own_last

    # Chained entries came from guesses; the accepted ones return as true rows.
    for cache, end in zip(caches, true_ends, strict=True):
        cache.return_to(*end)
    return drafts


def row_by_row(function: Callable[[mx.array], mx.array], rows: list[mx.array]) -> list[mx.array]:
    """Apply `function` to several rows at once, so that they share one read of its weights."""
    if len(rows) <= 1:
        return list(map(function, rows))
    return list(mx.split(function(join(rows)), len(rows)))
