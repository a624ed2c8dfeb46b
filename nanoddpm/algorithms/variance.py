"""Other variances for the reverse step: beta (Ho, 3.2), or learned (Nichol, arXiv 2102.09672)."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from nanoddpm import ddpm

VARIATIONAL_WEIGHT = 0.001  # lambda in Nichol, eq. 16


class BetaVariance(ddpm.Diffusion):
    """Use the forward step's variance, which is the upper bound. The posterior's is the lower."""

    def get_step_variance(self, x: Tensor, t: ddpm.Timestep, s: ddpm.Timestep) -> Tensor:
        return 1 - self.get_alpha_bar(t, like=x) / self.get_alpha_bar(s, like=x)


@dataclass(frozen=True)
class LearnedVariance(BetaVariance):
    """The network has twice the channels, and the second half chooses between the two bounds.

    A sampler sees only `denoise(x, t) -> x0`, so the variance costs a call of `variance_network`.
    """

    variance_network: Callable[[Tensor, Tensor], Tensor] | None = None  # needed for sampling only

    def denoiser(self, network: ddpm.Network, **conditioning: Tensor) -> ddpm.Denoiser:
        def predict(x: Tensor, t: Tensor) -> Tensor:
            return network(x, t, **conditioning).chunk(2, dim=1)[0]

        return super().denoiser(predict)

    def get_step_variance(self, x: Tensor, t: ddpm.Timestep, s: ddpm.Timestep) -> Tensor:
        assert self.variance_network is not None
        output = self.variance_network(x, t + x.new_zeros(len(x)).long())
        return self.interpolate_variance(x, t, s, output.chunk(2, dim=1)[1])

    def interpolate_variance(
        self, x: Tensor, t: ddpm.Timestep, s: ddpm.Timestep, variance_output: Tensor
    ) -> Tensor:
        """Interpolate between the bounds on a log scale (Nichol, eq. 15)."""
        fraction = (variance_output + 1) / 2
        beta = super().get_step_variance(x, t, s)
        return beta**fraction * self.get_posterior_variance(x, t, s) ** (1 - fraction)

    def loss(self, network: ddpm.Network, x0: Tensor, **conditioning: Tensor) -> Tensor:
        """Add the variational term to the usual loss, from the same call (Nichol, eq. 16)."""
        variational_terms = []

        def predict(x: Tensor, t: Tensor) -> Tensor:
            prediction, variance_output = network(x, t, **conditioning).chunk(2, dim=1)
            # The prediction is detached, so that this term trains the variance alone.
            estimate = self.convert(x, t, prediction.detach(), self.predict, "x0")
            variational_terms.append(self.get_kl_bits(x, t, estimate - x0, variance_output))
            return prediction

        loss = super().loss(predict, x0)
        return loss + VARIATIONAL_WEIGHT * self.T * variational_terms[0]

    def get_kl_bits(
        self, x: Tensor, t: Tensor, x0_error: Tensor, variance_output: Tensor
    ) -> Tensor:
        """Return the KL divergence from the posterior to our reverse step (Nichol, eq. 6)."""
        has_noise = t > 1  # the step from t = 1 adds none, so it has no variance to learn
        t = t.clamp(min=2)
        posterior = self.get_posterior_variance(x, t, t - 1)
        learned = self.interpolate_variance(x, t, t - 1, variance_output)
        beta = super().get_step_variance(x, t, t - 1)
        # The two means differ only in x0, which has this weight in them (Ho, eq. 7).
        x0_weight = self.get_alpha_bar(t - 1, x).sqrt() * beta / (1 - self.get_alpha_bar(t, x))
        mean_error = x0_weight * x0_error
        nats = ((learned / posterior).log() + (posterior + mean_error**2) / learned - 1) / 2
        return (nats.flatten(1).mean(1) * has_noise).mean() / math.log(2)


VARIANCES: dict[str, type[ddpm.Diffusion]]  # the choices of --variance
VARIANCES = {"posterior": ddpm.Diffusion, "beta": BetaVariance, "learned": LearnedVariance}
