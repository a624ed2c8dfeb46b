"""The network: a U-Net that takes a noisy image, its timestep t and optional labels.

It downsamples level by level, until each position sees most of the image, and then upsamples. Skip
connections return the detail that downsampling lost. Shapes are at the ends of the lines.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTHS = (32, 64, 128)  # channels at each level
BOTTLENECK = 128  # channels inside the middle block
EMBEDDING_DIM = 128  # of the vector that tells every block about t and the labels
FREQUENCY_COUNT = 32  # sine and cosine pairs that encode t
FREQUENCY_RANGE = (0.5, 0.0005)  # of the fastest and the slowest pair, in radians per timestep
ATTENTION_HEAD_COUNT = 4
GROUP_COUNT = 8  # of GroupNorm
LAYER_NORM_MIN_WIDTH = 64  # narrower levels have many pixels, so a norm there costs much time
LABEL_INIT_STD = 0.3  # about the size of the time embedding, so that neither hides the other
GATE_SIGMA = 0.05  # an untrained gate equals 0.5 at this noise level
MAX_EPS = 3  # 99.7% of a unit Gaussian lies within this
MAX_LIMITED_SIGMA = 0.15  # with more noise, the other 0.3% of the pixels would show as specks
NORMS = ("layer", "group", "none")  # the choices of --norm


class UNet(nn.Module):
    def __init__(
        self,
        channels: int,  # 3 for RGB, 4 with alpha
        size: int | tuple[int, int],  # of the image: its side, or its height and width
        widths: Sequence[int] = WIDTHS,  # channels at each level; each halves the resolution
        bottleneck: int = BOTTLENECK,
        attention: Sequence[int] = (),  # the levels that have self-attention
        patch: int = 1,  # fold patch x patch pixels into channels first, which saves time
        blocks: int = 1,  # residual blocks at each level, on each side of the U
        norm: str = "none",
        label_count: int = 0,
        output_count: int = 1,  # images to predict: 2 if the variance is learned
        pointwise_levels: int = 0,  # top levels whose blocks end in a 1 x 1 convolution
        gate_alpha_bar: Sequence[float] | None = None,  # the schedule, for an OutputGate
        embedding_dim: int = EMBEDDING_DIM,
        frequency_count: int = FREQUENCY_COUNT,
        frequency_range: Sequence[float] = FREQUENCY_RANGE,
        attention_head_count: int = ATTENTION_HEAD_COUNT,
        group_count: int = GROUP_COUNT,
    ) -> None:
        super().__init__()
        levels = range(len(widths))
        self.patch = patch
        sides = (size, size) if isinstance(size, int) else size
        self.padding = [-side % (patch * 2 ** levels[-1]) for side in sides]  # to halve exactly
        padded_sides = [side + padding for side, padding in zip(sides, self.padding, strict=True)]

        def build_block(level: int, inner_width: int) -> ResidualBlock:
            kernel = 1 if level < pointwise_levels else 3
            norm_layer = build_norm(norm, widths[level], group_count)
            return ResidualBlock(widths[level], inner_width, embedding_dim, kernel, norm_layer)

        def build_stage(level: int) -> Stage:
            stage = Stage(build_block(level, widths[level]) for _ in range(blocks))
            if level in attention:
                stage.append(SelfAttention(widths[level], attention_head_count))
            return stage

        self.embedding = Embedding(embedding_dim, label_count, frequency_count, frequency_range)
        kernel_size = 1 if pointwise_levels else 3
        self.input_conv = nn.Conv2d(channels * patch**2, widths[0], kernel_size, padding="same")
        # A convolution cannot tell where it is, so each level adds a learned vector per position.
        self.positions = nn.ParameterList()
        for level in levels:
            rows, columns = (side // (patch * 2**level) for side in padded_sides)
            self.positions.append(torch.zeros(1, widths[level], rows, columns))
        self.encoder = nn.ModuleList(build_stage(level) for level in levels)
        self.downsample = nn.ModuleList()
        self.upsample = nn.ModuleList()
        for upper, lower in pairwise(widths):
            self.downsample.append(nn.Conv2d(upper, lower, 2, stride=2, bias=False))
            self.upsample.append(nn.Conv2d(lower, 4 * upper, 1, bias=False))
        self.middle_block = build_block(levels[-1], bottleneck)
        self.decoder = nn.ModuleList(build_stage(level) for level in levels[:-1])
        self.gate = OutputGate(gate_alpha_bar) if gate_alpha_bar else None
        output_channels = output_count * channels + (1 if self.gate else 0)
        self.output_conv = zero_init(nn.Conv2d(widths[0], output_channels * patch**2, 3, padding=1))

    def forward(
        self,
        x: Tensor,  # (B, C, H, W): an image, or a window of its rows
        t: Tensor,  # (B,)
        labels: Tensor | None = None,  # (B, label_count), multi-hot; all zeros is unconditional
        row_offset: Tensor | None = None,  # (B,): the row of the image at which x starts
    ) -> Tensor:
        height, width = x.shape[2:]
        if row_offset is None:
            row_offset = t.new_zeros(len(x))
        embedding = self.embedding(t, labels)  # (B, embedding_dim)
        bottom, right = self.padding  # any window may be the image's last, so each is padded
        h = F.pad(x, (0, right, 0, bottom + -(height + bottom) % self.patch))
        h = self.input_conv(F.pixel_unshuffle(h, self.patch))  # (B, widths[0], H/patch, W/patch)

        skips = []
        for level, stage in enumerate(self.encoder):
            level_offset = row_offset // (self.patch * 2**level)
            h = h + crop_positions(self.positions[level], level_offset, h.shape[2]).to(h.dtype)
            h = stage(h, embedding)
            if level < len(self.downsample):
                skips.append(h)
                if h.shape[2] % 2:
                    h = F.pad(h, (0, 0, 0, 1))
                h = self.downsample[level](h)  # half the height and width

        h = self.middle_block(h, embedding)

        for level in reversed(range(len(self.decoder))):
            skip = skips[level]
            h = F.pixel_shuffle(self.upsample[level](h), 2)  # 4 channels become 2 x 2 pixels
            h = self.decoder[level](skip + h[:, :, : skip.shape[2]], embedding)

        output = F.pixel_shuffle(self.output_conv(F.silu(h)), self.patch)
        output = output[..., :height, :width].contiguous().to(x.dtype)
        return self.gate(output, x, t) if self.gate else output  # (B, output_count * C, H, W)


NETWORKS: dict[str, type[nn.Module]] = {"unet": UNet}  # the choices of --network; add yours here


class Stage(nn.ModuleList):
    """The layers of one level, on one side of the U."""

    def forward(self, h: Tensor, embedding: Tensor) -> Tensor:
        for layer in self:
            h = layer(h, embedding)
        return h


class Embedding(nn.Module):
    """Encode t as sines and cosines (Vaswani et al., 2017, 3.5), and add a vector per label."""

    def __init__(
        self, dim: int, label_count: int, frequency_count: int, frequency_range: Sequence[float]
    ) -> None:
        super().__init__()
        fastest, slowest = frequency_range
        exponents = torch.arange(frequency_count) / frequency_count
        self.frequencies = nn.Buffer(fastest * (slowest / fastest) ** exponents, persistent=False)
        self.time = nn.Linear(2 * frequency_count, dim)
        vectors = LABEL_INIT_STD * torch.randn(label_count, dim)
        self.labels = nn.Parameter(vectors, requires_grad=label_count > 0)
        self.mlp = nn.Sequential(nn.SiLU(), nn.Linear(dim, dim), nn.SiLU())

    def forward(self, t: Tensor, labels: Tensor | None) -> Tensor:
        angles = t[:, None] * self.frequencies  # (B, frequency_count)
        embedding = self.time(torch.cat([angles.sin(), angles.cos()], dim=1))  # (B, dim)
        if labels is not None and len(self.labels):
            embedding = embedding + labels @ self.labels
        return self.mlp(embedding)


class ResidualBlock(nn.Module):
    """Add two convolutions to the input. Between them, the embedding scales and shifts."""

    def __init__(self, width: int, inner: int, dim: int, kernel: int, norm: nn.Module) -> None:
        super().__init__()
        self.norm = norm
        self.conv1 = nn.Conv2d(width, inner, 3, padding=1, bias=False)
        self.condition = nn.Linear(dim, 2 * inner)  # dim is the embedding's
        self.conv2 = zero_init(nn.Conv2d(inner, width, kernel, padding="same", bias=False))

    def forward(self, h: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.condition(embedding)[..., None, None].chunk(2, dim=1)  # (B, C, 1, 1)
        inner = self.conv1(self.norm(h))
        inner = torch.addcmul(shift, 1 + scale, inner)  # shift + (1 + scale) * inner, in one pass
        return h + self.conv2(F.silu(inner))


class SelfAttention(nn.Module):
    """Apply self-attention over all H x W positions, so that distant parts are consistent."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = zero_init(nn.Linear(width, width, bias=False))

    def forward(self, h: Tensor, embedding: Tensor) -> Tensor:
        tokens = self.norm(h.flatten(2).mT)  # (B, H * W, C)
        qkv = self.qkv(tokens).unflatten(2, (3, self.head_count, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each (B, heads, H * W, C / heads)
        weights = (q @ k.mT / q.shape[3] ** 0.5).softmax(dim=3)  # (B, heads, H * W, H * W)
        attended = (weights @ v).transpose(1, 2).flatten(2)  # (B, H * W, C)
        return h + self.out(attended).mT.unflatten(2, h.shape[2:])


class OutputGate(nn.Module):
    """Choose, per pixel, between the network's x0 and the input.

    At low noise the input is nearly x0 already, but a narrow network cannot carry all of its pixels
    to the output. Without the gate it regenerates them, and an edit changes what it should keep.
    """

    def __init__(self, alpha_bar: Sequence[float]) -> None:
        super().__init__()
        self.alpha_bar = nn.Buffer(torch.tensor(alpha_bar), persistent=False)

    def forward(self, output: Tensor, x: Tensor, t: Tensor) -> Tensor:
        channels = x.shape[1]
        logit, x0, variance_output = output.split([1, channels, output.shape[1] - channels - 1], 1)
        alpha_bar = self.alpha_bar[t].view(-1, 1, 1, 1)
        sigma = ((1 - alpha_bar) / alpha_bar).sqrt()
        # Untrained, this is the Wiener filter's weight, 1 / (1 + (sigma / GATE_SIGMA)^2).
        gate = torch.sigmoid(logit - 2 * (sigma / GATE_SIGMA).log())  # (B, 1, H, W)
        noisy_x0 = x / alpha_bar.sqrt()  # x0 + sigma eps
        x0 = torch.addcmul(x0, gate, noisy_x0 - x0)
        if not self.training:  # x0 is within MAX_EPS sigmas of noisy_x0, whatever the gate says
            max_change = torch.where(sigma < MAX_LIMITED_SIGMA, MAX_EPS * sigma, torch.inf)
            x0 = x0.clamp(noisy_x0 - max_change, noisy_x0 + max_change)
        return torch.cat([x0, variance_output], dim=1) if variance_output.numel() else x0


class ChannelNorm(nn.LayerNorm):
    """Apply LayerNorm to the channels of each pixel."""

    def forward(self, h: Tensor) -> Tensor:
        return super().forward(h.movedim(1, 3)).movedim(3, 1)


def build_norm(name: str, width: int, group_count: int) -> nn.Module:
    if name == "group":
        return nn.GroupNorm(group_count, width)
    if name == "layer" and width >= LAYER_NORM_MIN_WIDTH:
        return ChannelNorm(width)
    return nn.Identity()


def crop_positions(positions: Tensor, row_offset: Tensor, height: int) -> Tensor:
    """Select each window's rows of a (1, C, H, W) map, as (B, C, height, W)."""
    table = positions[0].permute(1, 2, 0)  # (H, W, C)
    rows = row_offset[:, None] + torch.arange(height, device=row_offset.device)  # (B, height)
    selected = table.index_select(0, rows.flatten().clamp(max=len(table) - 1))
    return selected.unflatten(0, rows.shape).permute(0, 3, 1, 2)


def zero_init(layer: nn.Module) -> nn.Module:
    """Zero a layer, so that its branch does not disturb the rest while it starts to learn."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
