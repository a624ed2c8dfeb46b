"""Find the ink in a scan, a photograph or a digital drawing.

Ink is whatever differs from the local background, in any channel and in either direction. The
background is estimated on a coarse grid of cells, where lighting is smooth and ink has sharp edges.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageChops, ImageFilter

MAX_IMAGE_SIZE = 4096  # pixels; a thin line would fade in a smaller image
GRID_SIZE = 256  # cells along the longer side
FILTER_SIZE = 9  # cells; a median filter removes lines that are less than half as wide
MAX_LIGHTING_STEPS = (2, 7)  # between adjacent cells, at black and at white; more is an edge
MIN_PAGE_FRACTION = 1 / 2  # of the image; a smaller light region on a dark one is a filled shape
MIN_CONTRAST = 10  # of 255, which is above the rounding errors of a JPEG file
NOISE_MULTIPLE = 4  # of the background's median contrast: 5 standard deviations of Gaussian noise
MIN_INK_FRACTION = 1 / 3  # of the drawing's contrast; less is a JPEG artifact or a ruled line
MAX_SHADOW_GAIN = 2.5  # of the contrast in a shadow; more would make a dark table's texture ink
MAX_GAP_RATIO = 5  # two parts form a group if their gap is at most this times the smaller's size
MIN_GROUP_FRACTION = 1 / 5  # of the largest group's size; a smaller group is dust
MAX_PART_COUNT = 2000  # bounds the memory of the pairwise gaps
MATTE_LEVELS = (255, 0, 128)  # grays to put behind a transparent image, in order of preference
MIN_MATTE_CONTRAST = 64  # of 255
MAX_HIDDEN_FRACTION = 0.05  # of the outline may have less contrast with the matte than that


def find_ink(image: Image.Image) -> np.ndarray:
    """Return the (N, 2) rows and columns of an RGBA image's ink, in a rescaled copy. N may be 0."""
    cell_size = math.ceil(min(max(image.size), MAX_IMAGE_SIZE) / GRID_SIZE)  # in pixels
    width, height = (math.ceil(GRID_SIZE * side / max(image.size)) for side in image.size)
    image = apply_matte(image).resize((width * cell_size, height * cell_size), Image.Resampling.BOX)
    cells = np.asarray(image.reduce(cell_size).filter(ImageFilter.MedianFilter(FILTER_SIZE)))
    for is_background in list_background_masks(cells):
        background = interpolate_background(cells, is_background)
        contrast = measure_contrast(image, background)
        noise = np.median(contrast[::cell_size, ::cell_size][is_background])
        ink = remove_dust(np.argwhere(contrast > MIN_CONTRAST + NOISE_MULTIPLE * noise), cell_size)
        ink = remove_dust(remove_faint_ink(ink, contrast, background, cell_size), cell_size)
        if get_extent(ink) > FILTER_SIZE * cell_size:  # less may be a tip that the filter removed
            break
    return ink


def apply_matte(image: Image.Image) -> Image.Image:
    """Composite an RGBA image over a gray against which the outline of its opaque part shows."""
    alpha = np.asarray(image.getchannel("A"))
    is_opaque = alpha > alpha.max() // 2
    is_outline = np.zeros_like(is_opaque)
    is_outline[1:] |= is_opaque[1:] & ~is_opaque[:-1]
    is_outline[:, 1:] |= is_opaque[:, 1:] & ~is_opaque[:, :-1]
    outline = np.asarray(image)[is_outline, :3].astype(int)  # (N, 3)

    def count_hidden_pixels(level: int) -> float:
        count = (np.abs(outline - level).max(axis=1) < MIN_MATTE_CONTRAST).sum()
        return max(count, MAX_HIDDEN_FRACTION * len(outline))

    level = min(MATTE_LEVELS, key=count_hidden_pixels)
    matte = Image.new("RGB", image.size, (level, level, level))
    matte.paste(image, mask=image)
    return matte


def list_background_masks(cells: np.ndarray) -> list[np.ndarray]:
    """Split (H, W, 3) cells into regions at their edges. Return two (H, W) masks to try in order.

    The first holds every region that can be paper, a shadow or a table. If nothing is drawn on
    those, one of them is itself the drawing, so the second holds only the lightest outer region.
    """
    colors = cells.reshape(-1, 3).astype(int)
    pairs = list_adjacent_cells(cells.shape[:2])
    steps = np.abs(colors[pairs[0]] - colors[pairs[1]]).max(axis=1)
    is_smooth = steps <= np.interp(colors[pairs].max(axis=(0, 2)), (0, 255), MAX_LIGHTING_STEPS)
    regions = label_components(len(colors), pairs[:, is_smooth])
    areas = np.bincount(regions)
    mean_colors = np.stack([np.bincount(regions, c) / areas.clip(min=1) for c in colors.T], axis=1)
    lightness = mean_colors.mean(axis=1)

    regions = regions.reshape(cells.shape[:2])
    border = np.concatenate([regions[0], regions[-1], regions[:, 0], regions[:, -1]])
    corners = regions[[0, 0, -1, -1], [0, -1, 0, -1]]
    outer_regions = np.append(corners, np.bincount(border).argmax())
    lightest_region = outer_regions[lightness[outer_regions].argmax()]
    # A region with an outer region's color is the same surface, seen through the drawing.
    differences = np.abs(mean_colors[:, None] - mean_colors[outer_regions]).max(axis=2)
    is_outer = differences.min(axis=1) <= MIN_CONTRAST
    is_page = (areas > MIN_PAGE_FRACTION * regions.size) & (lightness > lightness[lightest_region])
    return [(is_outer | is_page)[regions], regions == lightest_region]


def interpolate_background(cells: np.ndarray, is_background: np.ndarray) -> Image.Image:
    """Replace each cell outside the mask with the mean of the nearest cells inside it."""

    def fill_holes(weighted_colors: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        if weights.all():
            return weighted_colors / weights
        halves = (F.avg_pool2d(x, 2, ceil_mode=True) for x in (weighted_colors, weights))
        coarse = F.interpolate(fill_holes(*halves), weights.shape[2:], mode="bilinear")
        return torch.where(weights > 0, weighted_colors / weights, coarse)

    weights = torch.tensor(is_background).float()[None, None]  # (1, 1, H, W)
    colors = fill_holes(torch.tensor(cells).permute(2, 0, 1) * weights, weights)
    return Image.fromarray(colors[0].permute(1, 2, 0).round().byte().numpy())


def measure_contrast(image: Image.Image, background: Image.Image) -> np.ndarray:
    """Return how far each pixel lies outside the range of the nearby background colors."""
    low, high = (
        background.filter(rank_filter(FILTER_SIZE)).resize(image.size, Image.Resampling.NEAREST)
        for rank_filter in (ImageFilter.MinFilter, ImageFilter.MaxFilter)
    )
    excess = ImageChops.add(ImageChops.subtract(low, image), ImageChops.subtract(image, high))
    return np.maximum.reduce([np.asarray(channel) for channel in excess.split()])


def remove_faint_ink(
    ink: np.ndarray, contrast: np.ndarray, background: Image.Image, cell_size: int
) -> np.ndarray:
    """Drop the pixels that have much less contrast than the drawing, allowing for shadows."""
    if len(ink) == 0:
        return ink
    ink_cells = tuple(ink.T // cell_size)
    lighting = np.asarray(background.convert("L"), np.float32) + MIN_CONTRAST  # never 0
    gain = (lighting.max() / lighting).clip(max=MAX_SHADOW_GAIN)
    ink_contrast = contrast[tuple(ink.T)] * gain[ink_cells]
    # The drawing's contrast is the highest that has enough cells for a line halfway across it.
    # A dark speck has too few, so it cannot raise the threshold above a pencil line.
    peaks = np.zeros_like(lighting)
    np.maximum.at(peaks, ink_cells, ink_contrast)
    rank = min(get_extent(ink) // cell_size, int(np.count_nonzero(peaks))) // 2
    drawing_contrast = np.sort(peaks, axis=None)[-1 - rank]
    return ink[ink_contrast > MIN_INK_FRACTION * drawing_contrast]


def remove_dust(ink: np.ndarray, cell_size: int) -> np.ndarray:
    """Drop the parts that are both small and isolated. A dotted line is one large group."""
    if len(ink) == 0:
        return ink
    ink_cells = tuple(ink.T // cell_size)
    has_ink = np.zeros((GRID_SIZE, GRID_SIZE), bool)
    has_ink[ink_cells] = True
    pairs = list_adjacent_cells(has_ink.shape)
    cell_parts = label_components(has_ink.size, pairs[:, has_ink.ravel()[pairs].all(axis=0)])
    pixel_parts = cell_parts.reshape(has_ink.shape)[ink_cells]

    starts, ends = get_bounding_boxes(pixel_parts, ink, ink + 1)
    sizes = (ends - starts).max(axis=1)
    parts = np.argsort(-sizes)[: min(MAX_PART_COUNT, int((sizes > 0).sum()))]
    gaps = (starts[parts, None] - ends[parts]).max(axis=2)  # negative if the boxes overlap
    is_near = np.maximum(gaps, gaps.T) <= MAX_GAP_RATIO * np.minimum.outer(*[sizes[parts]] * 2)
    groups = label_components(len(parts), np.argwhere(is_near).T)

    group_starts, group_ends = get_bounding_boxes(groups, starts[parts], ends[parts])
    group_sizes = (group_ends - group_starts).max(axis=1)[groups]
    kept_parts = parts[group_sizes >= MIN_GROUP_FRACTION * group_sizes.max()]
    return ink[np.isin(pixel_parts, kept_parts)]


def get_extent(ink: np.ndarray) -> int:
    """Return the longer side of the pixels' bounding box."""
    return max(int(np.ptp(coordinates)) + 1 for coordinates in ink.T) if len(ink) else 0


def get_bounding_boxes(
    labels: np.ndarray, starts: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Merge the (N, 2) boxes that share a label. An unused label's box has a negative size."""
    merged_starts = np.full((labels.max() + 1, 2), MAX_IMAGE_SIZE)
    merged_ends = np.zeros_like(merged_starts)
    for axis in range(2):
        np.minimum.at(merged_starts[:, axis], labels, starts[:, axis])
        np.maximum.at(merged_ends[:, axis], labels, ends[:, axis])
    return merged_starts, merged_ends


def list_adjacent_cells(shape: tuple[int, ...]) -> np.ndarray:
    """Return the (2, N) flat indices of all pairs of cells that share a side."""
    index = np.arange(math.prod(shape)).reshape(shape)
    vertical = [index[:-1].ravel(), index[1:].ravel()]
    horizontal = [index[:, :-1].ravel(), index[:, 1:].ravel()]
    return np.hstack([vertical, horizontal])


def label_components(node_count: int, edges: np.ndarray) -> np.ndarray:
    """Label each node of a graph with the lowest node connected to it. `edges` is (2, N)."""
    labels = np.arange(node_count)
    while (labels[edges[0]] != labels[edges[1]]).any():
        roots = labels[edges]
        np.minimum.at(labels, roots.max(axis=0), roots.min(axis=0))  # union
        while (labels[labels] != labels).any():  # path compression
            labels = labels[labels]
    return labels
