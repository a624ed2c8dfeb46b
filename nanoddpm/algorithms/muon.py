"""The Muon optimizer (Keller Jordan et al., 2024) for weight matrices, with Adam for the rest.

A layer's gradient is a matrix in which a few directions dwarf the others. Muon sets all its
singular values to about 1, so that the weak directions learn too. `torch.optim.Muon` does this for
2-D weights in bf16 only; this one takes convolutions, and runs in fp32 where bf16 is emulated.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

MOMENTUM = 0.9
UPDATE_RMS = 0.1  # of an update, relative to the learning rate; Adam's is about 0.2
ADAM_BETAS = (0.9, 0.99)  # the second moment must adapt within a run of a few thousand steps
# Each iteration maps a singular value s to a s + b s^3 + c s^5, and four take it to 0.7 to 1.2.
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_ITERATIONS = 4
EPSILON = 1e-12  # keeps a zero gradient at zero


def group_parameters(
    network: nn.Module, weight_decay: float, embedding_lr_factor: float
) -> list[dict[str, Any]]:
    """Return parameter groups for either optimizer: matrices, biases and gains, and embeddings."""
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    matrices = dict.fromkeys(layer.weight for layer in layers)
    others = [parameter for parameter in network.parameters() if parameter not in matrices]
    return [
        {"params": list(matrices), "lr_factor": 1, "weight_decay": weight_decay},
        {"params": [p for p in others if p.ndim <= 1], "lr_factor": 1},
        {"params": [p for p in others if p.ndim > 1], "lr_factor": embedding_lr_factor},
    ]


class Muon(torch.optim.Optimizer):
    """Update the first parameter group with Muon, and the other groups with Adam."""

    def __init__(self, groups: list[dict[str, Any]], use_bf16: bool = False) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": 0.0})
        self.dtype = torch.bfloat16 if use_bf16 else torch.float32  # of the Newton-Schulz iteration
        self.adam = torch.optim.Adam(self.param_groups[1:], betas=ADAM_BETAS, fused=True)
        self.adam.state = self.state

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        self.adam.step()
        group = self.param_groups[0]
        decay = 1 - group["lr"] * group["weight_decay"]
        weights_by_shape = defaultdict(list)  # equal shapes are orthogonalized as one batch
        for weight in group["params"]:
            if weight.grad is not None:
                weights_by_shape[weight.shape].append(weight)
        for weights in weights_by_shape.values():
            directions = torch.stack([self.update_momentum(weight) for weight in weights])
            updates = orthogonalize(directions.flatten(2))  # (weights, outputs, inputs)
            step_size = group["lr"] * UPDATE_RMS * max(updates.shape[1:]) ** 0.5
            for weight, update in zip(weights, updates.reshape(directions.shape), strict=True):
                weight.mul_(decay).sub_(update.movedim(-1, 1), alpha=step_size)

    def update_momentum(self, weight: Tensor) -> Tensor:
        """Return Nesterov's direction, with input channels last, as they lie in memory."""
        state = self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        assert weight.grad is not None
        state["momentum"].lerp_(weight.grad, 1 - MOMENTUM)
        return weight.grad.lerp(state["momentum"], MOMENTUM).movedim(1, -1).to(self.dtype)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Keep the singular vectors, and bring the singular values near 1 (Newton-Schulz iteration).

    An iteration multiplies the wide matrix x by a polynomial of the small square x x^T. Iterations
    share one square, which saves the large products. In bf16, more than two would be unstable.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    x = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + EPSILON)
    shared_count = 2 if x.dtype == torch.bfloat16 else NEWTON_SCHULZ_ITERATIONS
    for _ in range(NEWTON_SCHULZ_ITERATIONS // shared_count):
        gram = x @ x.mT
        product = polynomial = evaluate_polynomial(gram)
        for _ in range(shared_count - 1):
            gram = polynomial @ gram @ polynomial
            polynomial = evaluate_polynomial(gram)
            product = polynomial @ product
        x = product @ x
    return x


def evaluate_polynomial(gram: Tensor) -> Tensor:
    """Return a I + b gram + c gram^2."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    polynomial.diagonal(dim1=1, dim2=2).add_(a)
    return polynomial
