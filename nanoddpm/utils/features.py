"""DINOv2 features of images, for bench.py. It needs `transformers`, and downloads the weights."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

MODEL_NAME = "facebook/dinov2-small"
INPUT_SIZE = 112  # 8 x 8 of its patches
DITHER = 0.03  # hides grain that the eye cannot see, but that would dominate the features
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
BATCH_SIZE = 32


def load_extractor(device: torch.device) -> Callable[[Tensor], Tensor]:
    """Return a function from uint8 (N, 3, H, W) to (2, N, dim): with a dither, and without."""
    from transformers import AutoModel

    model = AutoModel.from_pretrained(MODEL_NAME).to(device)
    mean = torch.tensor(IMAGENET_MEAN).view(3, 1, 1)
    std = torch.tensor(IMAGENET_STD).view(3, 1, 1)

    @torch.no_grad()
    def extract_features(pixels: Tensor) -> Tensor:
        x = pixels / 255
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(len(x)))
        features = []
        for batch in torch.cat([x + DITHER * noise, x]).split(BATCH_SIZE):
            resized = F.interpolate(batch, INPUT_SIZE, mode="bicubic").clamp(0, 1)
            features.append(model(((resized - mean) / std).to(device)).pooler_output.cpu())
        return torch.cat(features).double().unflatten(0, (2, -1))

    return extract_features
