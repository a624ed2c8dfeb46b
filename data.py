"""A directory to tensors and labels, training batches, and tensors back to images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from nanoddpm.utils.images import Source, convert_to_pixels, load_square
from nanoddpm.utils.labels import read_labels
from nanoddpm.utils.loading import load_directory
from nanoddpm.utils.sprites import find_palette as find_palette
from nanoddpm.utils.sprites import has_binary_alpha as has_binary_alpha
from nanoddpm.utils.sprites import snap_to_palette

DEFAULT_SIZE = 64  # enough for a face, and trains in minutes on a CPU; grids enlarge to it too
MIN_SIZE = 16  # the U-Net halves an image several times
PARTIAL_ALPHA_SPAN = 0.9  # partial alpha is stored within +-this; transparent is -1 and opaque 1
BACKGROUND_COLOR = "#c9ced6"  # of a grid; on white, a white icon would be invisible


@dataclass(frozen=True)
class Dataset:
    images: Tensor  # (N, 3 or 4, H, W) uint8: the colors as seen on white, then alpha
    labels: Tensor  # (N, len(vocabulary)) bool: the tokens of each image, as a multi-hot vector
    vocabulary: list[str]
    report: list[str] = field(default_factory=list)  # lines on what was read and what was skipped
    image_digest: str = ""  # identifies the files' contents, whatever their names and order
    label_digest: str = ""  # identifies which tokens go with which content


def load_dataset(
    directory: Path | str,
    size: int | None = None,
    channels: int | None = None,
    vocabulary: list[str] | None = None,
) -> Dataset:
    """Load every image under `directory`. An argument left at None is inferred from the files."""
    min_size, max_size = (MIN_SIZE, DEFAULT_SIZE) if size is None else (size, size)
    loaded = load_directory(Path(directory), min_size, max_size, channels)
    labels = read_labels(Path(directory), loaded.files, loaded.other_paths, vocabulary)
    return Dataset(
        images=torch.from_numpy(loaded.pixels).permute(0, 3, 1, 2),
        labels=torch.from_numpy(labels.multi_hot),
        vocabulary=labels.vocabulary,
        report=loaded.report + labels.report,
        image_digest=loaded.digest,
        label_digest=labels.digest,
    )


def load_image(path: Source, size: int) -> Image.Image:
    """Return the image as size x size RGBA: padded if it has transparency, otherwise cropped."""
    return load_square(path, size).convert("RGBA")


def get_batch(
    dataset: Dataset, batch_size: int, row_offsets: Tensor, window_height: int, mirror: bool
) -> tuple[Tensor, dict[str, Tensor]]:
    """Sample x0 and its conditioning (Ho, Algorithm 1, line 2).

    Each x0 is `window_height` rows of a random image, starting at one of `row_offsets`.
    """
    device = row_offsets.device
    indices = torch.randint(len(dataset.images), (batch_size,), device=device)
    row_offset = row_offsets[torch.randint(len(row_offsets), (batch_size,), device=device)]  # (B,)
    windows = dataset.images.unfold(2, window_height, 1).mT  # a view: (N, C, offsets, rows, W)
    x0 = normalize(windows[indices, :, row_offset])  # (B, C, window_height, W)
    if mirror:
        is_flipped = torch.rand(batch_size, 1, 1, 1, device=device) < 0.5
        x0 = torch.where(is_flipped, x0.flip(-1), x0)
    return x0, {"labels": dataset.labels[indices].float(), "row_offset": row_offset}


def stack_images(images: Sequence[Image.Image]) -> Tensor:
    """Return (N, 4, H, W) uint8, encoded as `Dataset.images` is."""
    pixels = np.stack([convert_to_pixels(image) for image in images])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)


def normalize(pixels: Tensor) -> Tensor:
    """Scale uint8 to [-1, 1]. Alpha has a gap before each end, so a small error rounds to it."""
    x = pixels.contiguous() / 127.5 - 1
    if x.shape[1] == 4:
        x[:, 3] *= torch.where(x[:, 3].abs() < 1, PARTIAL_ALPHA_SPAN, 1)
    return x


def convert_to_images(
    x: Tensor, palette: Tensor | None = None, binary_alpha: bool = False
) -> list[Image.Image]:
    """Invert `normalize` and `stack_images`: (B, 3 or 4, H, W) to RGB or RGBA images."""
    x = x.detach().float().cpu().permute(0, 2, 3, 1)  # (B, H, W, C)
    has_alpha = x.shape[-1] == 4
    x = torch.cat([x[..., :3], x[..., 3:] / PARTIAL_ALPHA_SPAN], dim=-1).clamp(-1, 1) / 2 + 0.5
    if has_alpha and binary_alpha:
        color, alpha = remove_white_background(x).split(3, dim=-1)
        x = torch.cat([torch.where(alpha > 0.5, color, 1), alpha.round()], dim=-1)
    if palette is not None:
        x = torch.stack([snap_to_palette(image, palette) for image in x])
    if has_alpha:
        x = remove_white_background(x)
    return [Image.fromarray(pixels) for pixels in (255 * x).round().byte().numpy()]


def remove_white_background(x: Tensor) -> Tensor:
    """Solve on_white = alpha color + (1 - alpha) for the color. x is (..., 4), in [0, 1]."""
    on_white, alpha = x.split(3, dim=-1)
    color = torch.where(alpha > 0, 1 - (1 - on_white) / alpha, 0).clamp(0, 1)
    return torch.cat([color, alpha], dim=-1)


def flatten_alpha(image: Image.Image, color: str) -> Image.Image:
    """Return the RGB image as seen on a background of `color`."""
    flattened = Image.new("RGB", image.size, color)
    flattened.paste(image, mask=image if image.mode == "RGBA" else None)
    return flattened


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
