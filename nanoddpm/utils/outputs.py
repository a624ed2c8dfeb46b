"""sample.py's files: numbered samples, a grid and an animation."""

from collections.abc import Callable, Iterable
from itertools import batched, count
from pathlib import Path

from PIL import Image
from torch import Tensor

from nanoddpm.utils import files

MAX_GRID_IMAGES = 400  # more would be too large to view
MAX_GIF_FRAMES = 50  # five seconds


class TrajectoryFrames:
    """Collect the first batch's trajectory for --gif: each x_t beside its estimate of x0."""

    def __init__(
        self,
        T: int,
        convert_to_images: Callable[[Tensor], list[Image.Image]],
        build_grid: Callable[[list[Image.Image]], Image.Image],
    ) -> None:
        self.convert_to_images = convert_to_images
        self.build_grid = build_grid
        self.frames: list[Image.Image] = []
        self.min_interval = T / MAX_GIF_FRAMES
        self.next_t = float(T)

    def observe(self, x: Tensor, t: int, x0: Tensor) -> None:
        if t <= self.next_t:  # later batches start again at a high t, and are skipped
            self.next_t = t - self.min_interval
            self.add_frame(self.convert_to_images(x), self.convert_to_images(x0))

    def add_frame(self, noisy: list[Image.Image], estimates: list[Image.Image]) -> None:
        pairs = zip(noisy, estimates, strict=True)
        self.frames.append(self.build_grid([image for pair in pairs for image in pair]))


def write_samples(
    images: Iterable[Image.Image], directory: Path, batch_size: int, text: dict[str, str]
) -> tuple[list[Image.Image], Path]:
    """Number the samples on from those in `directory`. Return the first few, and the first path.

    Each file records `text` and the sample's index, from which it can be generated again.
    """
    numbers = [int(path.stem) for path in files.list_numbered_samples(directory)]
    candidates = (directory / f"{n:04}.png" for n in count(max(numbers, default=-1) + 1))
    kept: list[Image.Image] = []
    first_paths = []
    for batch in batched(enumerate(images), batch_size):
        directory.mkdir(parents=True, exist_ok=True)
        paths = []
        for index, image in batch:
            content = files.encode_png(image, index=str(index), **text)
            paths.append(files.write_new_file(candidates, content))
            if index < MAX_GRID_IMAGES:
                kept.append(image)
        print(f"wrote {paths[0]} to {paths[-1].name} with --seed {text['seed']}")
        first_paths.append(paths[0])
    return kept, first_paths[0]
