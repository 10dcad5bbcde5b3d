"""How much memory a model needs at each length of context, and how long a context fits."""

import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class MemoryPlan:
    prompt_cache_budget: int = 2**30

    def ceiling(self, kv_bits: int | None, drafting: bool) -> int:
        return sys.maxsize
