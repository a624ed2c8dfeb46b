"""Divergence detection, so that ruined weights never replace a good checkpoint."""

import math

import torch
from torch import Tensor, nn

from nanoddpm import ddpm

# The loss may rise by half of its lowest value, plus a fraction of the loss of a network that
# outputs zeros. The second term matters where the lowest loss is near zero. The trained weights get
# more room than their EMA, since their loss moves with the learning rate.
MAX_LOSS_FACTOR = 1.5
EMA_MARGIN = 0.05
NETWORK_MARGIN = 0.5


class DivergenceDetector:
    """Track the loss on one fixed batch, with the same timesteps and noise each time."""

    def __init__(
        self,
        diffusion: ddpm.Diffusion,
        network: nn.Module,
        ema: nn.Module,
        batch: tuple[Tensor, dict[str, Tensor]],
    ) -> None:
        self.diffusion = diffusion
        self.batch = batch
        self.margins = {ema: EMA_MARGIN, network: NETWORK_MARGIN}
        self.lowest_losses = {module: self.evaluate(module) for module in self.margins}
        self.zero_output_loss = self.evaluate(ema, output_scale=0)

    @torch.no_grad()
    def evaluate(self, network: nn.Module, output_scale: float = 1) -> float:
        x0, conditioning = self.batch
        was_training = network.training
        network.eval()
        torch.manual_seed(0)  # harmless, since every training step sets its own seed
        loss = self.diffusion.loss(lambda x, t: output_scale * network(x, t, **conditioning), x0)
        network.train(was_training)
        return loss.item()

    def find_divergence(self) -> str | None:
        """Return a description of the rise in the loss, or None if the weights are sound."""
        for network, margin in self.margins.items():
            loss = self.evaluate(network)
            lowest = self.lowest_losses[network]
            if not math.isfinite(loss):
                return "the loss is not finite"
            if loss > MAX_LOSS_FACTOR * lowest + margin * self.zero_output_loss:
                return f"the loss rose from {lowest:.3g} to {loss:.3g}"
            self.lowest_losses[network] = min(lowest, loss)
        return None
