"""Checks of a sampling request. A flag that would have no effect is a mistake to report."""

from typing import Any

from nanoddpm.utils import prompts
from nanoddpm.utils.errors import InputError


def validate_request(request: Any, settings: dict[str, Any]) -> None:
    """Check a `sample.Request` against itself, and against the settings of a model."""
    has_prompt = request.prompt is not None or request.negative is not None
    has_clusters = len(settings["centroids"]) > 0
    requirements = [
        ("sampler eta guidance negative", "a teacher's --ckpt", not settings["student"]),
        ("eta", "--sampler ddim", request.sampler == "ddim"),
        ("guidance", "--prompt, --negative or a model with clusters", has_prompt or has_clusters),
        ("negative", "a --guidance above 0", request.guidance != 0),
        ("strength mask", "--init", request.init is not None),
        (
            "sampler steps prompt negative guidance mask interpolate",
            "a --strength above 0",
            request.strength != 0,
        ),
        ("interpolate", "an --n of 2 or more", request.n > 1),
    ]
    for names, requirement, is_met in requirements:
        for name in names.split():
            if not is_met and getattr(request, name) != getattr(type(request), name):
                raise InputError(f"--{name} needs {requirement}")
    T = len(settings["alpha_bar"]) - 1
    if request.steps and request.steps > T:
        raise InputError(f"--steps {request.steps} is more than this model's T of {T}")


def read_tokens(text: str | None, settings: dict[str, Any]) -> tuple[int, ...]:
    """Return a prompt's indices in the model's vocabulary, and print how it was read."""
    if text is None:
        return ()
    counts = settings["cooccurrence"]
    token_count = len(settings["words"])
    token_counts = None if counts is None else counts[:token_count, :token_count].numpy()
    indices, notes = prompts.parse_prompt(
        text, settings["words"], token_counts, settings["image_count"]
    )
    for note in notes:
        print(note)
    return tuple(indices)
