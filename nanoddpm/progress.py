"""What people look at: a run's progress/ directory, and sample.py's images and animation."""

import csv
import io
import re
from base64 import b64encode
from collections.abc import Callable, Iterable
from itertools import batched, count
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from nanoddpm import checkpoint, data, ddpm
from nanoddpm.system import devices, files

PREVIEW_NAME = re.compile(r"step-(\d{6,})(-\d+)?\.png")
SAMPLES_PER_LINE = 20  # of sample.py's log
MAX_GRID_IMAGES = 400  # more would be too large to view
MAX_GIF_FRAMES = 50  # five seconds

Row = dict[str, Any]  # of loss.csv: step, loss, copies (or None), and whatever else was logged
Observer = Callable[[Tensor, int, Tensor], None]  # called with x, t and the x0 estimate


def describe_model(model: checkpoint.Model) -> str:
    config, (_, height, width) = model.settings["config"], model.shape
    parameter_count = sum(parameter.numel() for parameter in model.network.parameters())
    precision = "bf16" if config["bf16"] and devices.has_bf16(model.device) else "fp32"
    return (
        f"{model.settings['image_count']} images, {config['steps']} steps, {parameter_count:,} "
        f"parameters, {model.device} in {precision}\n"
        f"size {height} x {width}, window of {config['window']} rows, {len(model.centroids)} "
        f"clusters, {config['schedule']} schedule with a shift of {config['shift']:.3g}"
    )


def write_report(
    run_directory: Path, model: checkpoint.Model, history: list[Row], preview: list[Image.Image]
) -> None:
    """Write any preview, the page, the animation and the table. Delete another run's previews."""
    directory = run_directory / "progress"
    last_step = history[-1]["step"] if history else 0
    if preview:
        png = files.encode_png(data.grid(preview))
        files.write_output(directory / f"step-{last_step:06}.png", png)
    rows = {row["step"]: row for row in history}
    previews = {}
    for path in sorted(directory.glob("step-*.png")):
        if (match := PREVIEW_NAME.fullmatch(path.name)) and files.has_output_signature(path):
            if int(match[1]) in rows:
                previews[int(match[1])] = path.read_bytes()
            else:
                path.unlink()
    frames = [
        rows[step] | {"caption": f"step {step}", "png": b64encode(png).decode()}
        for step, png in sorted(previews.items())
    ]
    rates = [f"{r['copies']:.0%} at step {r['step']}" for r in history if r["copies"] is not None]
    page = files.encode_page(
        "progress.html",
        [{"": frames}],
        run_name=run_directory.resolve().name,
        status=f"The run is saved at step {last_step} of {model.settings['config']['steps']}.",
        copy_rates=", ".join(rates) or "measured when a run finishes",
        vocabulary=", ".join(model.vocabulary) or "none",
    )
    files.write_output(directory / "index.html", page)
    if previews:
        images = [Image.open(io.BytesIO(png)) for _, png in sorted(previews.items())]
        files.write_output(directory / "training.gif", files.encode_gif(images))
    files.write_output(directory / "loss.csv", format_table(history).encode())


def format_table(history: list[Row]) -> str:
    names = files.CSV_HEADER.split(",") + [name for row in history for name in row]
    text = io.StringIO()
    writer = csv.DictWriter(text, dict.fromkeys(names), lineterminator="\n")
    writer.writeheader()
    for row in history:
        writer.writerow({name: f"{value:.8g}" for name, value in row.items() if value is not None})
    return text.getvalue()


def observe_denoiser(denoise: ddpm.Denoiser, observe: Observer) -> ddpm.Denoiser:
    def observed_denoise(x: Tensor, t: ddpm.Timestep) -> Tensor:
        x0 = denoise(x, t)
        observe(x, int(t), x0)
        return x0

    return observed_denoise


class SampleWriter:
    """Write numbered samples and their grid, and animate any trajectory that was observed."""

    def __init__(self, directory: Path | str, T: int) -> None:
        self.directory = Path(directory)
        self.frames: list[list[Image.Image]] = []  # each x_t, followed by its estimate of x0
        self.min_interval = T / MAX_GIF_FRAMES
        self.next_t = float(T)

    def observe(self, x: Tensor, t: int, x0: Tensor) -> None:
        if t <= self.next_t:  # later batches start again at a high t, and are skipped
            self.next_t = t - self.min_interval
            pairs = zip(data.convert_to_images(x), data.convert_to_images(x0), strict=True)
            self.frames.append([image for pair in pairs for image in pair])

    def write(self, samples: Iterable[Image.Image], **text: str) -> None:
        """Number the samples on from those in the directory. Each records `text` and its index."""
        numbers = [int(path.stem) for path in files.list_numbered_samples(self.directory)]
        candidates = (self.directory / f"{n:04}.png" for n in count(max(numbers, default=-1) + 1))
        self.directory.mkdir(parents=True, exist_ok=True)
        images: list[Image.Image] = []
        paths = []
        for batch in batched(enumerate(samples), SAMPLES_PER_LINE):
            for index, image in batch:
                content = files.encode_png(image, index=str(index), **text)
                paths.append(files.write_new_file(candidates, content))
                if index < MAX_GRID_IMAGES:
                    images.append(image)
            print(f"wrote {paths[-len(batch)]} to {paths[-1].name} with --seed {text['seed']}")
        grid = files.encode_png(data.grid(images))
        print(f"wrote {files.write_output(self.directory / 'grid.png', grid)}")
        if self.frames:
            last_frame = [images[index // 2] for index in range(len(self.frames[0]))]
            animation = files.encode_gif([data.grid(frame) for frame in [*self.frames, last_frame]])
            path = self.directory / f"walk-{paths[0].stem}.gif"
            print(f"wrote {files.write_output(path, animation)}")
