"""What the ladder and the scenarios settle before they measure: prompts' form, and the arms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlx_mtp.bench import machine
from mlx_mtp.bench.encoding import PromptEncoder
from mlx_mtp.bench.engines import Engines
from mlx_mtp.bench.runs import AUTO, OFF, Arm
from mlx_mtp.errors import MTPError


@dataclass(frozen=True)
class Settings:
    """With no `depths` or `max_tokens`, the benchmark chooses them."""

    minutes: float = 5.0
    depths: Sequence[int] | None = None
    max_depth: int | None = None
    max_tokens: int | None = None
    temps: Sequence[float] = (0.0,)
    repeats: int = 5
    seed: int = 0
    no_stock: bool = False
    drafter: str = "auto"
    draft_model: str | None = None
    compare: Sequence[str] | None = None
    kv_bits: int | None = None
    chat_template_config: Mapping[str, Any] = field(default_factory=dict)


class Setup:
    """`facts` and `used` head the report, and `notes` start its notes."""

    def __init__(self, engines: Engines, settings: Settings, depths: Sequence[int]) -> None:
        """`depths` are the fixed ones to run if the settings name none."""
        model = engines.model
        context = model.context_limit(settings.kv_bits)
        self.encoder = PromptEncoder(engines.tokenizer, context, settings.chat_template_config)
        if any(settings.temps):
            advised = model.default_sampling(self.encoder.thinking)
            engines.filters = {k: advised[k] for k in ("top_p", "top_k", "min_p") if k in advised}
        self.facts = {
            "name": model.name,
            "kernels": machine.kernels_name(model.trunk.kernels),
            "drafter": model.drafter and model.drafter.name,
        }
        self.used = vars(settings) | engines.filters
        self.used["chat_template_config"] = self.encoder.template_options
        self.arms, self.notes = [OFF], []

        if settings.drafter == "none" or not model.trunk.can_draft:
            if any(settings.depths or ()) or settings.max_depth is not None or settings.compare:
                raise MTPError(
                    "Nothing drafts here. Leave out --depths, --max-depth and --compare."
                )
            self.notes.append("This run has no drafter, so no arm drafts.")
            return
        if settings.drafter == "auto" and model.drafter is None and settings.draft_model is None:
            if any(settings.depths or ()):
                raise MTPError(
                    "--depths needs an MTP head, and this model has none. Name one with --head, "
                    "make one with `mlx-mtp train-head`, or use --drafter ngram."
                )
            depths = ()
            self.notes.append("No MTP head is loaded, so auto drafts by n-gram lookup alone.")
        depths = self.used["depths"] = sorted(
            depths if settings.depths is None else settings.depths
        )
        self.arms += [*(Arm.fixed(depth) for depth in depths if depth), AUTO]
        self.arms += [Arm.auto_with(drafter) for drafter in settings.compare or ()]
