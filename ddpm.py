"""Denoising diffusion, for tensors of any shape. No files, and no particular network.

Three equations make a diffusion model: `q_sample` adds noise to an image, `loss` trains a network
to undo that, and `p_sample` takes one reverse step. (q is the fixed forward process, and p the
learned reverse process.)

    x0          a clean image, scaled to [-1, 1]
    t           the timestep: 0 is clean and T is noisiest; a reverse step goes from t to s < t
    x           the image at timestep t (x_t in the papers)
    eps         the unit Gaussian noise that is mixed into x (epsilon); z is a new sample of it
    beta        the variance of the noise that one forward step adds; alpha is 1 - beta
    alpha_bar   the product of all alphas up to t; the coefficient of x0 in x is its square root
    sigma       sqrt((1 - alpha_bar) / alpha_bar), the size of the noise relative to the image.
                It is not the sigma_t of Ho's Algorithm 2, which is sqrt(get_step_variance)
    B, C, H, W  in shapes: batch, channels, height, width

Papers, by arXiv number: Ho 2006.11239 (DDPM), Nichol 2102.09672, Salimans 2202.00512,
Hoogeboom 2301.11093, Ho & Salimans 2207.12598, Liu 2209.03003 (rectified flow).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

T = 200  # timesteps by default; Ho has 1,000, but a sampler that skips steps needs fewer
BETA_RANGE = (1e-4, 0.02)  # the linear schedule's first and last beta (Ho, section 4)
ANGLE_RANGE = (0.015, 1.546)  # of the cosine schedule; it keeps alpha_bar away from 1 and 0
MAX_FLOW_TIME = 0.98  # of the flow schedule; at 1, alpha_bar would be 0
LOSS_WEIGHT_SIGMAS = (0.5, 5)  # the low-noise weight is 10 times as high below these as above
PREDICTION_TARGETS = ("x0", "eps", "v", "flow")  # the choices of --predict; see `convert`

Timestep = Tensor | int  # one t for each image, or one for all
Network = Callable[..., Tensor]  # (x, t, **conditioning) -> a prediction of the target
Denoiser = Callable[[Tensor, Timestep], Tensor]  # (x, t) -> an estimate of x0
NoiseSource = Callable[[], Tensor]  # each call returns new unit Gaussian noise, shaped like x


def linear_schedule(steps: int = T) -> Tensor:
    """Return alpha_bar for t = 0..T (Ho, section 4). It ends near 0 only if T is about 1,000."""
    beta = torch.linspace(*BETA_RANGE, steps, dtype=torch.float64)
    return F.pad((1 - beta).cumprod(0), (1, 0), value=1).float()


def cosine_schedule(steps: int = T) -> Tensor:
    """Return alpha_bar = cos(angle)^2 (Nichol, eq. 17, with both ends trimmed)."""
    angle = torch.linspace(*ANGLE_RANGE, steps, dtype=torch.float64)
    return F.pad(angle.cos() ** 2, (1, 0), value=1).float()


def flow_schedule(steps: int = T) -> Tensor:
    """Return alpha_bar of the line (1 - tau) x0 + tau eps (Liu, eq. 1), scaled to unit variance."""
    tau = torch.linspace(0, MAX_FLOW_TIME, steps + 1, dtype=torch.float64)
    return ((1 - tau) ** 2 / ((1 - tau) ** 2 + tau**2)).float()


SCHEDULES = {"cosine": cosine_schedule, "linear": linear_schedule, "flow": flow_schedule}


def shift_schedule(alpha_bar: Tensor, shift: float) -> Tensor:
    """Multiply sigma by `shift`: it takes more noise to hide more pixels (Hoogeboom, 3.1)."""
    return alpha_bar / (alpha_bar + shift**2 * (1 - alpha_bar))


@dataclass(frozen=True)
class Diffusion:
    """The forward and reverse processes. With these defaults, the loss is Ho's."""

    alpha_bar: Tensor  # (T + 1,), from a schedule, on the device of x
    predict: str = "eps"  # the network's target
    timestep_power: float = 1  # above 1, training samples small t more often
    edge_loss_weight: float = 0  # of the error's differences between adjacent pixels
    low_noise_weighting: bool = False  # give the loss more weight where sigma is small
    color_loss_weight: float = 0  # of the error's differences between red, green and blue
    noiseless_sigma: float = 0  # a reverse step that ends at or below this adds no new noise

    @property
    def T(self) -> int:
        return len(self.alpha_bar) - 1

    @property
    def sigma(self) -> Tensor:
        return ((1 - self.alpha_bar) / self.alpha_bar).sqrt()  # (T + 1,)

    def get_alpha_bar(self, t: Timestep, like: Tensor) -> Tensor:
        """Return alpha_bar at t, shaped to multiply the batch `like`."""
        return self.alpha_bar[t].view(-1, *[1] * (like.ndim - 1))  # (B, 1, ...)

    # ---- The forward process and training ----

    def q_sample(self, x0: Tensor, t: Timestep, eps: Tensor) -> Tensor:
        """Sample x_t from q(x_t | x0) in closed form, since Gaussians compose (Ho, eq. 4)."""
        alpha_bar = self.get_alpha_bar(t, like=x0)
        return alpha_bar.sqrt() * x0 + (1 - alpha_bar).sqrt() * eps

    def loss(self, network: Network, x0: Tensor, **conditioning: Tensor) -> Tensor:
        """Return the loss of a batch (Ho, Algorithm 1, lines 3 to 5). train.py minimizes it."""
        t = self.sample_timesteps(len(x0))  # line 3
        eps = torch.randn_like(x0)  # line 4
        x = self.q_sample(x0, t, eps)  # line 5, from here on
        target = self.convert(x, t, x0, "x0", self.predict)  # in the paper, this is eps
        prediction = network(x, t, **conditioning)
        return self.get_squared_error(prediction - target, t)

    def sample_timesteps(self, count: int) -> Tensor:
        """Sample t from 1..T. Even spacing from a random offset lowers the gradient's variance."""
        device = self.alpha_bar.device
        uniform = (torch.arange(count, device=device) / count + torch.rand(1, device=device)) % 1
        return (self.T * uniform**self.timestep_power).long().clamp(max=self.T - 1) + 1

    def get_squared_error(self, error: Tensor, t: Tensor) -> Tensor:
        """Return the mean squared error (Ho, eq. 14), with three optional changes.

        All keep it a quadratic form weighted by t alone, so that the best prediction is still
        the conditional mean, as every sampler assumes.
        """
        loss = get_mse(error, self.edge_loss_weight, self.color_loss_weight)  # (B,)
        if self.low_noise_weighting:  # errors in x0 are small there, but they are the fine detail
            low, high = LOSS_WEIGHT_SIGMAS
            weight = (1 + high**2 / (self.sigma**2 + low**2)).sqrt()  # (T + 1,)
            loss = loss * weight[t] / weight.mean()
        return loss.mean()

    def convert(self, x: Tensor, t: Timestep, value: Tensor, source: str, to: str) -> Tensor:
        """Convert `value` from one prediction target to another. Given x, each fixes the rest."""
        if source == to:
            return value
        a = self.get_alpha_bar(t, like=x).sqrt()  # q_sample is x = a x0 + b eps
        b = (1 - self.get_alpha_bar(t, like=x)).sqrt()
        if source == "eps":
            x0 = (x - b * value) / a
        elif source == "v":
            x0 = a * x - b * value
        elif source == "flow":
            x0 = (x - b * value) / (a + b)
        else:
            x0 = value
        eps = (x - a * x0) / b
        # v is from Salimans, section 4. The flow velocity is from Liu, eq. 1, with time reversed.
        return {"x0": x0, "eps": eps, "v": a * eps - b * x0, "flow": eps - x0}[to]

    # ---- The reverse process ----

    def denoiser(self, network: Network, **conditioning: Tensor) -> Denoiser:
        """Wrap a network as `denoise(x, t) -> x0`, the form that every sampler takes."""

        def denoise(x: Tensor, t: Timestep) -> Tensor:
            batch_t = t + x.new_zeros(len(x), dtype=torch.long)  # (B,)
            return self.convert(x, t, network(x, batch_t, **conditioning), self.predict, "x0")

        return denoise

    def p_sample(self, x: Tensor, t: int, s: int, x0: Tensor, z: Tensor) -> Tensor:
        """Step from t to s, given an estimate of x0 (Ho, Algorithm 2, line 4, where s = t - 1).

        Why not jump to the estimate? At high t it is the mean of all the images that x could have
        come from. So take a small step, let new noise choose among them, and estimate again.
        """
        eps = self.convert(x, t, x0, "x0", "eps")
        alpha_bar = self.get_alpha_bar(t, like=x)
        alpha = alpha_bar / self.get_alpha_bar(s, like=x)  # of all the steps from s to t
        mean = (x - (1 - alpha) / (1 - alpha_bar).sqrt() * eps) / alpha.sqrt()  # eq. 11
        if self.sigma[s] <= self.noiseless_sigma:  # line 3: in the paper, only the last step
            return mean
        return mean + self.get_step_variance(x, t, s).sqrt() * z

    def get_posterior_variance(self, x: Tensor, t: Timestep, s: Timestep) -> Tensor:
        """Return the variance that the reverse step would have if x0 were known (Ho, eq. 7)."""
        alpha_bar_t = self.get_alpha_bar(t, like=x)
        alpha_bar_s = self.get_alpha_bar(s, like=x)
        beta = 1 - alpha_bar_t / alpha_bar_s
        return beta * (1 - alpha_bar_s) / (1 - alpha_bar_t)

    def get_step_variance(self, x: Tensor, t: Timestep, s: Timestep) -> Tensor:
        """Return the variance of Algorithm 2's noise. algorithms/variance.py has other choices."""
        return self.get_posterior_variance(x, t, s)


def get_mse(error: Tensor, edge_loss_weight: float = 0, color_loss_weight: float = 0) -> Tensor:
    """Return each image's mean squared error, plus that of its edges and of its colors."""
    mse = error.square().flatten(1).mean(1)  # (B,)
    if edge_loss_weight:  # blur costs little in the plain MSE
        for dim in range(2, error.ndim):
            mse = mse + edge_loss_weight * get_mse(error.diff(dim=dim))
    if color_loss_weight:  # and so does gray, since most of an error is in the brightness
        mse = mse + color_loss_weight * get_mse(error[:, :3].diff(dim=1))
    return mse


def timesteps(start: int, steps: int, power: float = 1) -> list[int]:
    """Return `steps` + 1 of the t from `start` to 0. A `power` above 1 favors low noise."""
    skipped = start - steps
    return [start, *(i + int(skipped * i**power / steps**power) for i in reversed(range(steps)))]


def ancestral(
    diffusion: Diffusion, denoise: Denoiser, x: Tensor, times: list[int], noise: NoiseSource
) -> Iterator[Tensor]:
    """Run the paper's sampler (Ho, Algorithm 2, lines 2 to 5), and yield x after each step."""
    for t, s in pairwise(times):  # line 2
        z = noise()  # line 3
        x0 = denoise(x, t)
        x = diffusion.p_sample(x, t, s, x0, z)  # line 4
        yield x


def apply_guidance(baseline: Denoiser, conditional: Denoiser, w: float, min_t: int = 0) -> Denoiser:
    """Apply classifier-free guidance from `min_t` up (Ho & Salimans, eq. 6, which mixes eps)."""

    def denoise(x: Tensor, t: Timestep) -> Tensor:
        if w == 0 or t < min_t:
            return conditional(x, t)
        return (1 + w) * conditional(x, t) - w * baseline(x, t)

    return denoise
