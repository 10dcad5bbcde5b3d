"""A mixture of experts with one gated shared expert."""

import mlx.core as mx

from mlx_mtp.kernels.interface import Kernels
from mlx_mtp.kernels.operands import Norm
from mlx_mtp.models.layers import MLP, Projection
from mlx_mtp.models.weights import Weights


class SparseMoe:
    def __init__(
        self,
        weights: Weights,
        hidden_size: int,
        *,
        experts: int,
        active: int,
        width: int,
        shared_width: int,
        normalize: bool,
    ) -> None:
        kernels, switch_mlp = weights.kernels, weights["switch_mlp"]
        self.active = active
        self.normalize = normalize
        self.gates = Projection(
            kernels,
            weights.matrix("gate", (experts, hidden_size)),
            weights.matrix("shared_expert_gate", (1, hidden_size)),
        )
        self.gate_up_proj = Projection(
            kernels,
            switch_mlp.matrix("gate_proj", (experts, width, hidden_size)),
            switch_mlp.matrix("up_proj", (experts, width, hidden_size)),
        )
        self.down_proj = kernels.pack(switch_mlp.matrix("down_proj", (experts, hidden_size, width)))
        self.shared_expert = MLP(weights["shared_expert"], hidden_size, shared_width)

    def __call__(self, kernels: Kernels, x: mx.array, norm: Norm) -> mx.array:
        normed = kernels.rms_norm(x, norm)
        gates = self.gates(kernels, normed, None)
        ids, weights = kernels.route(gates[:, :-1], self.active, self.normalize)
        inner = self.gate_up_proj.gather_swiglu(kernels, normed[:, None], ids)
        outputs = kernels.gather_matmul(inner, self.down_proj, ids)
        shared = self.shared_expert.gate_up_proj(kernels, normed, None, swiglu=True)
        shared = kernels.matmul(shared, self.shared_expert.down_proj)
        return kernels.mix_experts(outputs, weights, shared, gates[:, -1:], x)
