"""The ideal denoiser of a finite dataset, in closed form (Kamb & Ganguli, arXiv 2412.20292).

It is the mean of the training examples, each weighted by how likely it was to become x. As the
noise falls, one weight takes all. So the denoiser with the lowest possible loss can only copy.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from nanoddpm import ddpm

BLOCK_SIZE = 256  # examples decoded to floats at once, which bounds the memory
MIN_WEIGHT = 1e-12  # smaller weights are dropped, because subnormal floats are slow


def estimate_x0(
    diffusion: ddpm.Diffusion,
    examples: Tensor,
    x: Tensor,
    t: ddpm.Timestep,
    decode: Callable[[Tensor], Tensor] = Tensor.float,
) -> Tensor:
    """Return E[x0 | x] by Bayes' rule, where x0 is one of `decode(examples)`."""
    alpha_bar = diffusion.alpha_bar[t, None]
    # One preallocated matrix, since small tensors between the blocks would fragment the heap.
    log_likelihood = x.new_empty(len(x), len(examples))
    blocks = examples.split(BLOCK_SIZE)
    for block, columns in zip(blocks, log_likelihood.split(BLOCK_SIZE, dim=1), strict=True):
        x0 = decode(block).flatten(1)
        # log q(x | x0), less the terms that are the same for every x0
        correlation = alpha_bar.sqrt() * (x.flatten(1) @ x0.T)
        energy = alpha_bar * torch.linalg.vector_norm(x0, dim=1) ** 2 / 2
        columns.copy_((correlation - energy) / (1 - alpha_bar))
    weights = log_likelihood.softmax(dim=1)  # (B, N)
    weights *= weights > MIN_WEIGHT
    mean = torch.zeros_like(x)
    for block, columns in zip(blocks, weights.split(BLOCK_SIZE, dim=1), strict=True):
        if columns.any():
            mean += torch.tensordot(columns, decode(block), dims=1)
    return mean


class IdealNetwork(nn.Module):
    """The ideal denoiser, with a network's signature. It predicts x0; its labels are clusters."""

    def __init__(
        self,
        diffusion: ddpm.Diffusion,
        images: Tensor,  # (N, C, H, W), as `decode` takes them
        cluster_labels: Tensor,  # (N, clusters), one-hot; no columns if there are no clusters
        decode: Callable[[Tensor], Tensor],
    ) -> None:
        super().__init__()
        self.diffusion = diffusion
        self.images = images
        self.cluster_labels = cluster_labels
        self.decode = decode

    def forward(self, x: Tensor, t: Tensor, labels: Tensor, row_offset: Tensor) -> Tensor:
        """Compare each window with the same rows of the images that have all of its labels."""
        x0 = torch.empty_like(x)
        groups, group_index = torch.column_stack([row_offset, labels > 0]).unique(
            dim=0, return_inverse=True
        )
        for index, group in enumerate(groups):
            rows = slice(int(group[0]), int(group[0]) + x.shape[2])
            in_group = group_index == index
            is_example = self.cluster_labels[:, group[1:].bool()].all(dim=1)
            x0[in_group] = estimate_x0(
                self.diffusion,
                is_example.nonzero().flatten(),
                x[in_group],
                t[in_group],
                lambda indices, rows=rows: self.decode(self.images[:, :, rows][indices]),  # type: ignore[misc]
            )
        return x0
