"""The `metal` back end's side of the interface."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlx_mtp.errors import MTPError, notify
from mlx_mtp.kernels.gpu.checker import Checker
from mlx_mtp.kernels.gpu.dispatch import Dispatcher, Key, Recorder, key_of
from mlx_mtp.kernels.gpu.notices import fallback_notices
from mlx_mtp.kernels.gpu.operation import Arrays, Operation, State, Variant
from mlx_mtp.kernels.gpu.plan import Plan, first_choice, keep_pace, name_of
from mlx_mtp.kernels.interface import Kernels
from mlx_mtp.kernels.reference import ReferenceKernels
from mlx_mtp.metal.library import KernelFactory, Library


class MetalKernels(Dispatcher):
    """Each operation and size is checked before it first runs, and then keeps its variant.

    With `insist`, our kernels run however slow they are, and it is an error if none passes.
    """

    name = "metal"
    exact = True

    def __init__(
        self,
        insist: bool = False,
        factory: KernelFactory = mx.fast.metal_kernel,  # type: ignore[assignment]
        checker: Checker | None = None,
    ) -> None:
        self.insist = insist
        self.library = Library(factory)
        self.checker = checker or Checker()
        self._prompt_kernels = ReferenceKernels()
        self._recorder: Recorder | None = None
        self._plan: Plan = {}
        self._variants: dict[Key, tuple[Variant, Variant]] = {}
        self._notices: set[str] = set()

    @property
    def layers_per_submit(self) -> int:  # type: ignore[override]
        return (self._recorder or self._prompt_kernels).layers_per_submit

    @property
    def for_prompts(self) -> Kernels:
        return self._prompt_kernels

    def prepare(self, rehearse: Callable[[], object], for_drafter: bool = False) -> None:
        self._recorder = recorder = Recorder()
        try:
            rehearse()
        finally:
            self._recorder = None
        recorder.note_pick()
        chosen = self._variants if for_drafter else {}
        new = {key: op for key, op in recorder.operations.items() if key not in chosen}
        self._adopt(new, is_trunk=not for_drafter)

    def run(
        self, kind: type[Operation], operand: Any, inputs: Arrays, state: State = ()
    ) -> tuple[Arrays, State]:
        if self._recorder is not None:
            return self._recorder.run(kind, operand, inputs, state)
        key = key_of(kind, operand, inputs)
        if (variants := self._variants.get(key)) is None:
            self._adopt({key: kind(operand, inputs)}, is_trunk=False)
            variants = self._variants[key]
        for_one, for_several = variants
        variant = for_several if len(inputs[0]) > 1 else for_one
        return variant(operand, inputs, state)

    def _adopt(self, operations: dict[Key, Operation], is_trunk: bool) -> None:
        """Check the operations and fix their variants. Only a trunk's pass is held to a pace."""
        found = self.checker.findings(list(operations.values()), self.library)
        plan = {operation: first_choice(operation, found[operation]) for operation in found}
        if self.insist:
            for operation, choice in plan.items():
                if not (choice.is_own or operation.stock_is_invariant or operation.uncovered()):
                    failure = next(iter(found[operation].values())).failure
                    raise MTPError(
                        f"The metal kernel for {operation.label} {failure}. Use --kernels auto, "
                        "and please report this with the output of `mlx-mtp doctor`."
                    )
        elif is_trunk:
            plan = keep_pace(plan, found)

        for key, operation in operations.items():
            variants, choice = operation.variants(self.library), plan[operation]
            self._variants[key] = variants[choice.for_one], variants[choice.for_several]
        self._plan |= plan
        self.name = name_of(self._plan)
        self.exact = all(choice.exact for choice in self._plan.values())
        for notice in fallback_notices(plan, found):
            if notice not in self._notices:
                self._notices.add(notice)
                notify(notice)
