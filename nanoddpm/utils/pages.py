"""Self-contained HTML pages: page.html's styles and player, one template's text, and the frames."""

import html
import json
from base64 import b64encode
from pathlib import Path
from string import Template
from typing import Any

from torch import Tensor

from nanoddpm.utils import files

SVG_UNITS = 100  # per unit of a plot; rounding to these keeps a page small

Frame = dict[str, Any]  # one position of a slider; page.html lists its keys
Section = dict[str, list[Frame]]  # by the values of the checked radio buttons, joined by commas


def create_frame(caption: str, **layers: Tensor) -> Frame:
    """Return a plot's frame. Its layers are `points` and `dataset` (N, 2), and `arrows` (N, 4)."""
    coordinates = {name: (SVG_UNITS * x).round().int().tolist() for name, x in layers.items()}
    return {"caption": caption, **coordinates}


def render_page(template_name: str, sections: list[Section], **text: str) -> bytes:
    """Fill each $field of the template with `text`, escaped, and give each <section> its frames."""
    player = Path(__file__).with_name("page.html").read_text("utf-8")
    template = Template(Path(__file__).with_name(template_name).read_text("utf-8"))
    body = template.substitute({field: html.escape(value) for field, value in text.items()})
    # Without a literal "<", no string in the JSON can end the script element.
    payload = json.dumps(sections, separators=(",", ":")).replace("<", "\\u003c")
    script = f"<script>{payload}.forEach(addPlayer)</script>\n"
    page = f"<!doctype html><!-- {files.SIGNATURE} -->\n{player}{body}{script}"
    return page.encode(errors="replace")  # a file name can hold surrogates, which UTF-8 cannot


def render_progress_page(
    run_name: str, status: str, frames: list[Frame], vocabulary: list[str]
) -> bytes:
    """Return a training run's page. Each frame has a step, a loss, copies (or None) and a png."""
    encoded_frames = [
        frame | {"caption": f"step {frame['step']}", "png": b64encode(frame["png"]).decode()}
        for frame in frames
    ]
    copy_rates = [
        f"{frame['copies']:.0%} at step {frame['step']}"
        for frame in frames
        if frame.get("copies") is not None
    ]
    return render_page(
        "progress.html",
        [{"": encoded_frames}],
        run_name=run_name,
        status=status,
        copy_rates=", ".join(copy_rates) or "measured when a run finishes",
        vocabulary=", ".join(vocabulary) or "none",
    )
