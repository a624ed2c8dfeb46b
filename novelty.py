"""Is a sample new, or a copy? python novelty.py --data emojis/ --samples samples/

A copy is three times closer to its nearest training image, mirrored or not, than to the nearest
one that is not a duplicate of that. Distances are RMS differences between pixels in [0, 1].
"""

from itertools import pairwise, product
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from nanoddpm import data
from nanoddpm.algorithms import copies
from nanoddpm.utils import cli, files, images
from nanoddpm.utils.errors import InputError, handle_cli_errors

MAX_SIZE = 256  # the largest --size of a model; larger samples are reduced to it
SPACING_IMAGE_COUNT = 256  # training images whose distance to the others is measured
SHEET_ROW_COUNT = 16  # fits on a screen
NEIGHBOR_COUNT = 3  # nearest training images in a row of the sheet
REGIONS_PER_SIDE = 3  # about the size of an eye or a mouth
CELL_SIZE = 64  # pixels of an image on the sheet
HEADER_HEIGHT = 16  # one line of Pillow's default font
FADE = 0.75  # toward white, of all but the matching region


def count_repeats(samples: Tensor, spacing: Tensor) -> int:
    """Count samples three times closer to an earlier one than training images are to each other."""
    repeat_count = 0
    for start in range(0, len(samples), copies.BLOCK_SIZE):
        end = start + copies.BLOCK_SIZE
        distances = copies.get_distances(samples[start:end], samples[:end], mirror=False)
        repeat_count += int(copies.is_copy(distances, spacing).tril(start - 1).any(dim=1).sum())
    return repeat_count


def render_cell(pixels: Tensor) -> Image.Image:
    (image,) = data.convert_to_images(data.normalize(pixels[None]))
    return data.flatten_alpha(image, data.BACKGROUND_COLOR)


def render_sheet(samples: Tensor, dataset: Tensor) -> Image.Image:
    """Render a row per sample: itself, its nearest training images, and each region's nearest."""
    rows = [[render_cell(pixels)] for pixels in samples]
    for row, distances in zip(rows, copies.get_distances(samples, dataset), strict=True):
        neighbors = distances.argsort()[torch.arange(NEIGHBOR_COUNT) % len(dataset)]
        row += [render_cell(dataset[index]) for index in neighbors]

    edges = [samples.shape[-1] * index // REGIONS_PER_SIDE for index in range(REGIONS_PER_SIDE + 1)]
    for (top, bottom), (left, right) in product(pairwise(edges), repeat=2):
        region = (..., slice(top, bottom), slice(left, right))
        distances = copies.get_distances(samples[region], dataset[region], mirror=False)
        for row, index in zip(rows, distances.argmin(dim=1), strict=True):
            source = render_cell(dataset[index])
            cell = Image.blend(source, Image.new("RGB", source.size, "white"), FADE)
            cell.paste(source.crop((left, top, right, bottom)), (left, top))
            row.append(cell)

    cells = [images.resize_to_square(cell, CELL_SIZE, pad=False) for row in rows for cell in row]
    sheet = ImageOps.expand(data.grid(cells, len(rows[0])), (0, HEADER_HEIGHT, 0, 0), "white")
    captions = {0: "sample", 1: "nearest training images", 2 + NEIGHBOR_COUNT: "nearest by region"}
    for column, caption in captions.items():
        ImageDraw.Draw(sheet).text((column * CELL_SIZE + 4, 2), caption, "black")
    return sheet


def load_samples(directory: Path) -> Tensor:
    """Load the numbered samples, at the size of the first."""
    samples: list[Image.Image] = []
    for path in files.list_numbered_samples(directory):
        try:
            image = images.open_image(path, MAX_SIZE)
        except InputError as error:
            print(f"skipped {error}")
            continue
        size = samples[0].width if samples else min(image.width, MAX_SIZE)
        samples.append(data.load_image(image, size))
    if not samples:
        raise InputError(f"no numbered samples, such as 0000.png, in {directory}")
    return data.stack_images(samples)


@handle_cli_errors()
def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(description=__doc__)
    parser.add_argument("--data", required=True, type=Path, help="the training directory")
    parser.add_argument("--samples", required=True, type=Path, help="sample.py's --out")
    args = parser.parse_args(argv)
    samples = load_samples(args.samples)
    dataset = data.load_dataset(args.data, samples.shape[-1], vocabulary=[])
    for line in dataset.report:
        print(line)
    samples = samples[:, : dataset.images.shape[1]]

    nearest, second_nearest = copies.find_two_nearest(samples, dataset.images)
    subset = dataset.images[:: len(dataset.images) // SPACING_IMAGE_COUNT + 1]
    spacing = copies.find_two_nearest(subset, dataset.images)[1].median()
    print(f"copies: {int(copies.is_copy(nearest, second_nearest).sum())} of {len(samples)}")
    print(f"repeats of an earlier sample: {count_repeats(samples, spacing)} of {len(samples)}")
    print(
        f"median distance to the nearest training image: {nearest.median():.3f} from a sample, "
        f"{spacing:.3f} from another training image"
    )

    order = (nearest / second_nearest).argsort()  # the sheet spans the most copied to the least
    rows = order[torch.linspace(0, len(order) - 1, min(SHEET_ROW_COUNT, len(order))).long()]
    sheet = render_sheet(samples[rows], dataset.images)
    path = files.write_output(args.samples / "novelty.png", files.encode_png(sheet))
    print(f"wrote {path}, with the most copied on top")


if __name__ == "__main__":
    main()
