"""Is a sample new, or a copy? python novelty.py --data emojis/ --samples samples/

A copy is three times closer to its nearest training image, mirrored or not, than to the tenth
nearest. Distances are RMS differences between pixels in [0, 1].
"""

from itertools import pairwise, product
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from nanoddpm import data
from nanoddpm.algorithms import clusters, copies
from nanoddpm.inputs import images
from nanoddpm.system import cli, files

MAX_SIZE = 256  # the largest --size of a model; larger samples are reduced to it
ROW_COUNT = 16  # of the comparison grid; it fits on a screen
NEIGHBOR_COUNT = 3  # nearest training images in a row
REGIONS_PER_SIDE = 3  # about the size of an eye or a mouth
CELL_WIDTH = 64  # pixels of an image in the grid
HEADER_HEIGHT = 16  # one line of Pillow's default font
FADE = 0.75  # toward white, of all but the matching region


def count_repeats(samples: Tensor, max_distance: Tensor) -> int:
    """Count the samples that are within `max_distance` of an earlier one."""

    def find_repeats(indices: Tensor) -> Tensor:
        distances = copies.get_distances(samples[indices], samples[: indices[-1] + 1], mirror=False)
        return (distances <= max_distance).tril(int(indices[0]) - 1).any(dim=1)

    return int(clusters.map_blocks(find_repeats, torch.arange(len(samples))).sum())


def render_cell(pixels: Tensor) -> Image.Image:
    (image,) = data.convert_to_images(data.normalize(pixels[None]))
    return images.flatten_alpha(image, data.BACKGROUND_COLOR)


def render_comparison_grid(samples: Tensor, dataset: Tensor) -> Image.Image:
    """Render a row per sample: itself, its nearest training images, and each region's nearest."""
    rows = [[render_cell(pixels)] for pixels in samples]
    for row, distances in zip(rows, copies.get_distances(samples, dataset), strict=True):
        neighbors = distances.argsort()[torch.arange(NEIGHBOR_COUNT) % len(dataset)]
        row += [render_cell(dataset[index]) for index in neighbors]

    height, width = samples.shape[2:]
    fractions = [index / REGIONS_PER_SIDE for index in range(REGIONS_PER_SIDE + 1)]
    spans = (pairwise(int(side * fraction) for fraction in fractions) for side in (height, width))
    for (top, bottom), (left, right) in product(*spans):
        region = (..., slice(top, bottom), slice(left, right))
        distances = copies.get_distances(samples[region], dataset[region], mirror=False)
        for row, index in zip(rows, distances.argmin(dim=1), strict=True):
            source = render_cell(dataset[index])
            cell = Image.blend(source, Image.new("RGB", source.size, "white"), FADE)
            cell.paste(source.crop((left, top, right, bottom)), (left, top))
            row.append(cell)

    cell_size = (round(CELL_WIDTH * height / width), CELL_WIDTH)
    cells = [data.load_image(cell, cell_size) for row in rows for cell in row]
    grid = ImageOps.expand(data.grid(cells, len(rows[0])), (0, HEADER_HEIGHT, 0, 0), "white")
    captions = {0: "sample", 1: "nearest training images", 2 + NEIGHBOR_COUNT: "nearest by region"}
    for column, caption in captions.items():
        ImageDraw.Draw(grid).text((column * CELL_WIDTH + 4, 2), caption, "black")
    return grid


def load_samples(directory: Path) -> Tensor:
    """Load the numbered samples, at the size of the first."""
    samples: list[Image.Image] = []
    for path in files.list_numbered_samples(directory):
        try:
            image = images.open_image(path, MAX_SIZE)
        except cli.InputError as error:
            print(f"skipped {error}")
            continue
        width, height = (samples[0] if samples else image).size
        scale = min(1, MAX_SIZE / max(width, height))
        samples.append(data.load_image(image, (round(scale * height), round(scale * width))))
    if not samples:
        raise cli.InputError(f"no numbered samples, such as 0000.png, in {directory}")
    return data.stack_images(samples)


@cli.handle_errors()
def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(description=__doc__)
    parser.add_argument("--data", required=True, type=Path, help="the training directory")
    parser.add_argument("--samples", required=True, type=Path, help="sample.py's --out")
    args = parser.parse_args(argv)
    samples = load_samples(args.samples)
    dataset = data.load_dataset(args.data, tuple(samples.shape[2:]), vocabulary=[])
    for line in dataset.report:
        print(line)
    samples = samples[:, : dataset.images.shape[1]]

    nearest, tenth = copies.find_neighbors(samples, dataset.images)
    real_nearest, real_tenth = copies.find_reference_neighbors(dataset.images)
    print(f"copies: {int(copies.is_copy(nearest, tenth).sum())} of {len(samples)}")
    real_rate = copies.is_copy(real_nearest, real_tenth).float().mean()
    print(f"training images that copy another, by the same test: {real_rate:.0%}")
    repeat_count = count_repeats(samples, copies.COPY_RATIO * real_tenth.median())
    print(f"repeats of an earlier sample: {repeat_count} of {len(samples)}")
    print(
        f"median distance to the nearest training image: {nearest.median():.3f} from a sample, "
        f"{real_nearest.median():.3f} from another training image"
    )

    order = (nearest / tenth).argsort()  # the grid spans the most copied to the least
    rows = order[torch.linspace(0, len(order) - 1, min(ROW_COUNT, len(order))).long()]
    grid = render_comparison_grid(samples[rows], dataset.images)
    path = files.write_output(args.samples / "novelty.png", files.encode_png(grid))
    print(f"wrote {path}, with the most copied on top")


if __name__ == "__main__":
    main()
