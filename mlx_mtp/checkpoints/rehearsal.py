"""Showing a back end the operations of a model before it runs."""

import mlx.core as mx

from mlx_mtp.drafters.assistant import AssistantDrafter
from mlx_mtp.drafters.interface import Drafter
from mlx_mtp.drafters.mtp import MTPDrafter
from mlx_mtp.models.batch import Batch
from mlx_mtp.models.trunk import Trunk


def prepare(trunk: Trunk, drafter: Drafter | None = None) -> None:
    """Call it for the trunk alone first, and then with each drafter."""
    trunk.kernels.prepare(lambda: rehearse(trunk, drafter), for_drafter=drafter is not None)


def rehearse(trunk: Trunk, drafter: Drafter | None = None) -> list[mx.array]:
    """Build a throwaway pass of one row, and a draft after it."""
    token, trunk_cache = mx.zeros(1, mx.uint32), trunk.make_cache()
    hidden = trunk(token, Batch(trunk.kernels, [trunk_cache], [1]))
    outputs = [trunk.logits(hidden)]
    if isinstance(drafter, AssistantDrafter):
        outputs += drafter.rehearse(hidden, trunk_cache)
    elif isinstance(drafter, MTPDrafter):
        batch = Batch(trunk.kernels, [drafter.head.make_cache()], [1])
        outputs.append(drafter.logits(drafter.run(token, hidden, batch)))
    return outputs
