"""A directory to tensors and labels, training batches, and tensors back to images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from nanoddpm.algorithms import clusters, constraints, windows
from nanoddpm.inputs.images import DEFAULT_SIZE, convert_to_pixels, flatten_alpha, load_directory
from nanoddpm.inputs.images import Size as Size
from nanoddpm.inputs.images import load_image as load_image
from nanoddpm.inputs.labels import read_labels

PARTIAL_ALPHA_SPAN = 0.9  # partial alpha is stored within +-this; transparent is -1 and opaque 1
BACKGROUND_COLOR = "#c9ced6"  # of a grid; on white, a white icon would be invisible


@dataclass(frozen=True)
class Dataset:
    images: Tensor  # (N, 3 or 4, H, W) uint8: the colors as seen on white, then alpha
    labels: Tensor  # (N, labels) bool, multi-hot: the image's tokens, then any cluster
    vocabulary: list[str]  # the tokens
    report: list[str] = field(default_factory=list)  # lines on what was read and what was skipped
    digests: dict[str, str] = field(default_factory=dict)  # of the images and of their tokens

    def to(self, device: torch.device) -> "Dataset":
        return replace(self, images=self.images.to(device), labels=self.labels.to(device))


def load_dataset(
    directory: Path | str,
    size: Size | None = None,
    channels: int | None = None,
    vocabulary: list[str] | None = None,
) -> Dataset:
    """Load every image, in the random order of their digests. None is inferred from the files."""
    files = load_directory(Path(directory), size, channels)
    tokens = read_labels(Path(directory), files.paths, files.digests, files.other_paths, vocabulary)
    pixels = torch.from_numpy(files.pixels).permute(0, 3, 1, 2)
    labels = torch.from_numpy(tokens.multi_hot)
    contents = {"images": "".join(files.digests).encode(), "labels": tokens.multi_hot.tobytes()}
    digests = {name: sha256(content).hexdigest() for name, content in contents.items()}
    return Dataset(pixels, labels, tokens.vocabulary, files.report + tokens.report, digests)


def add_mirror_images(dataset: Dataset) -> Dataset:
    images = torch.cat([dataset.images, dataset.images.flip(-1)])
    return replace(dataset, images=images, labels=dataset.labels.repeat(2, 1))


def add_clusters(dataset: Dataset, centroids: Tensor) -> Dataset:
    """Give each image one more label, its nearest centroid: a broad attribute such as its color."""
    cluster = clusters.assign_clusters(dataset.images, centroids)
    return replace(dataset, labels=torch.cat([dataset.labels, cluster], dim=1))


def get_batch(dataset: Dataset, batch_size: int, window: int) -> tuple[Tensor, dict[str, Tensor]]:
    """Sample x0 and its conditioning. Each x0 is a band of `window` rows of a random image."""
    offsets = torch.tensor(windows.get_window_offsets(dataset.images.shape[2], window))
    indices = torch.randint(len(dataset.images), (batch_size,))
    row_offset = offsets[torch.randint(len(offsets), (batch_size,))]  # (B,)
    bands = dataset.images.unfold(2, window, 1).mT  # a view: (N, C, every offset, window, W)
    x0 = normalize(bands[indices, :, row_offset])  # (B, C, window, W)
    return x0, {"labels": dataset.labels[indices].float(), "row_offset": row_offset.to(x0.device)}


def stack_images(images: Sequence[Image.Image]) -> Tensor:
    """Return (N, 4, H, W) uint8, encoded as `Dataset.images` is."""
    pixels = np.stack([convert_to_pixels(image) for image in images])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)


def normalize(pixels: Tensor) -> Tensor:
    """Scale uint8 to [-1, 1]. Alpha has a gap before each end, so a small error rounds to it."""
    x = pixels.contiguous() / 127.5 - 1
    x[:, 3:] *= torch.where(x[:, 3:].abs() < 1, PARTIAL_ALPHA_SPAN, 1)
    return x


def convert_to_images(
    x: Tensor, limits: constraints.Constraints | None = None
) -> list[Image.Image]:
    """Invert `normalize` and `stack_images`: (B, 3 or 4, H, W) to RGB or RGBA images."""
    x = x.detach().float().cpu().permute(0, 2, 3, 1)  # (B, H, W, C)
    x = torch.cat([x[..., :3], x[..., 3:] / PARTIAL_ALPHA_SPAN], dim=-1).clamp(-1, 1) / 2 + 0.5
    x = constraints.remove_white_background(limits.apply(x) if limits else x)
    return [Image.fromarray(pixels) for pixels in (255 * x).round().byte().numpy()]


def grid(images: Sequence[Image.Image], columns: int = 10) -> Image.Image:
    """Tile the images in rows. Small ones are enlarged by a whole factor, without blur."""
    width, height = images[0].size
    columns = min(columns, len(images))
    rows = math.ceil(len(images) / columns)
    tiled = Image.new("RGB", (columns * width, rows * height), BACKGROUND_COLOR)
    for index, image in enumerate(images):
        row, column = divmod(index, columns)
        tiled.paste(flatten_alpha(image, BACKGROUND_COLOR), (column * width, row * height))
    scale = math.ceil(DEFAULT_SIZE / max(width, height))
    return tiled.resize((scale * tiled.width, scale * tiled.height), Image.Resampling.NEAREST)
