"""The ideal denoiser of a finite dataset, in closed form (Kamb & Ganguli, arXiv 2412.20292).

It is the mean of the training examples, each weighted by how likely it was to become x. As the
noise falls, one weight takes all. So the denoiser with the lowest possible loss can only copy.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from nanoddpm import ddpm
from nanoddpm.algorithms import clusters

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

    def get_log_likelihood(block: Tensor) -> Tensor:
        """Return log q(x | x0), less the terms that are the same for every x0."""
        x0 = decode(block).flatten(1)
        correlation = alpha_bar.sqrt() * (x.flatten(1) @ x0.T)
        energy = alpha_bar * torch.linalg.vector_norm(x0, dim=1) ** 2 / 2
        return ((correlation - energy) / (1 - alpha_bar)).T

    weights = clusters.map_blocks(get_log_likelihood, examples).T.softmax(dim=1)  # (B, N)
    weights *= weights > MIN_WEIGHT
    mean = torch.zeros_like(x)
    for indices in weights.any(dim=0).nonzero().flatten().split(clusters.BLOCK_SIZE):
        mean += torch.tensordot(weights[:, indices], decode(examples[indices]), dims=1)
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
        keys = torch.column_stack([row_offset, labels > 0])
        for key in keys.unique(dim=0):
            group = (keys == key).all(dim=1)
            windows = self.images[:, :, int(key[0]) : int(key[0]) + x.shape[2]]
            examples = windows[self.cluster_labels[:, key[1:].bool()].all(dim=1)]
            x0[group] = estimate_x0(self.diffusion, examples, x[group], t[group], self.decode)
        return x0
