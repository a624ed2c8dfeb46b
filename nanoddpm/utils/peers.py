"""The networks of diffusers and smalldiffusion, with our network signature, for bench.py's race."""

import sys
from types import ModuleType
from unittest.mock import MagicMock

import torch
from torch import Tensor, nn

HEAD_DIM = 32  # of the attention layers
GROUP_COUNT = 4  # of GroupNorm; it must divide the narrowest width
TIMESTEPS_PER_E_FOLD = 25  # smalldiffusion takes sigma, and embeds its logarithm


def import_smalldiffusion() -> ModuleType:
    # Only its data loaders need torchvision, and the race does not use them.
    sys.modules.setdefault("smalldiffusion.data", MagicMock())
    import smalldiffusion

    return smalldiffusion


class DiffusersUNet(nn.Module):
    widths: tuple[int, ...] = (16, 32, 64)

    def __init__(self, channels: int) -> None:
        from diffusers import UNet2DModel

        super().__init__()
        self.model = UNet2DModel(
            in_channels=channels,
            out_channels=channels,
            down_block_types=["DownBlock2D"] * len(self.widths),
            up_block_types=["UpBlock2D"] * len(self.widths),
            block_out_channels=self.widths,
            layers_per_block=1,
            norm_num_groups=GROUP_COUNT,
            attention_head_dim=HEAD_DIM,
        )

    def forward(self, x: Tensor, t: Tensor, **conditioning: Tensor) -> Tensor:
        return self.model(x.contiguous(memory_format=torch.channels_last), t).sample.float()


class DeepDiffusersUNet(DiffusersUNet):
    widths = (16, 32, 64, 128)


class SmalldiffusionUNet(nn.Module):
    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        self.model = self.build_model(channels, size)

    def build_model(self, channels: int, size: int) -> nn.Module:
        return import_smalldiffusion().Unet(
            size,
            channels,
            channels,
            ch=32,
            ch_mult=(1, 1, 2, 2),
            num_res_blocks=1,
            attn_resolutions=(),
            dropout=0,
        )

    def forward(self, x: Tensor, t: Tensor, **conditioning: Tensor) -> Tensor:
        sigma = (t / TIMESTEPS_PER_E_FOLD).exp()
        return self.model(x.contiguous(memory_format=torch.channels_last), sigma).float()


class SmalldiffusionDiT(SmalldiffusionUNet):
    patch = 8
    depth = 6

    def build_model(self, channels: int, size: int) -> nn.Module:
        return import_smalldiffusion().DiT(
            size, channels, self.patch, self.depth, head_dim=HEAD_DIM, num_heads=4
        )


class FineSmalldiffusionDiT(SmalldiffusionDiT):
    patch = 4
    depth = 4


NETWORKS: dict[str, type[nn.Module]] = {
    "diffusers-unet-3": DiffusersUNet,
    "diffusers-unet-4": DeepDiffusersUNet,
    "smalldiffusion-unet": SmalldiffusionUNet,
    "smalldiffusion-dit-8": SmalldiffusionDiT,
    "smalldiffusion-dit-4": FineSmalldiffusionDiT,
}
