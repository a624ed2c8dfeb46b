"""From the flags of sample.py to the objects that it samples with: a model, a prompt, an edit."""

from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from nanoddpm import checkpoint, data, ddpm
from nanoddpm.algorithms import clusters, composition, editing, ideal
from nanoddpm.algorithms.composition import Prompt, Tokens
from nanoddpm.inputs import labels, masks
from nanoddpm.inputs.images import Source
from nanoddpm.system import devices
from nanoddpm.system.cli import InputError

STRENGTH = 0.65  # how far --init is noised: 0 is not at all, and 1 is all the way to T
PROMPT_STRENGTH = 0.4  # under a prompt with features, which raise it in their own regions
PROBE_STEPS = 6  # of the samples that locate a token's feature; they need no detail
MIN_IDEAL_WINDOW = 2  # rows; adjacent windows must overlap
MAX_IDEAL_CLUSTERS = 256  # as in train.py
IDEAL_CONFIG = {"network": None, "predict": "x0", "variance": "posterior", "inner_window_weight": 1}


def build_ideal_model(
    directory: str, window: int | None, cluster_count: int | None, device: torch.device
) -> checkpoint.Model:
    """Return a model whose network is the dataset's ideal denoiser, which needs no training."""
    if cluster_count is not None and not 1 <= cluster_count <= MAX_IDEAL_CLUSTERS:
        raise InputError(f"--clusters {cluster_count} is not from 1 to {MAX_IDEAL_CLUSTERS}")
    dataset = data.load_dataset(directory, vocabulary=[])
    for line in dataset.report:
        print(line)
    image_count, _, height, width = dataset.images.shape
    if window and not MIN_IDEAL_WINDOW <= window <= height:
        raise InputError(f"--window {window} is not from {MIN_IDEAL_WINDOW} to {height}")
    cluster_count = cluster_count or clusters.get_default_count(image_count)
    centroids = clusters.find_centroids(dataset.images, cluster_count)
    dataset = data.add_clusters(dataset, centroids).to(device)
    shift = checkpoint.get_default_shift(height, width)
    diffusion = ddpm.Diffusion(ddpm.shift_schedule(ddpm.cosine_schedule(), shift).to(device), "x0")
    network = ideal.IdealNetwork(diffusion, dataset.images, dataset.labels, data.normalize)
    config = IDEAL_CONFIG | {"window": window or height}
    settings = checkpoint.build_settings(config, diffusion, dataset, centroids)
    return checkpoint.Model(network, diffusion, settings)


def validate_request(flags: dict[str, Any], model: checkpoint.Model) -> None:
    """Reject a flag that would have no effect. `flags` are those that differ from the defaults."""
    can_guide = "prompt" in flags or "negative" in flags or len(model.centroids) > 0
    edit_flags = "sampler steps prompt negative guidance mask interpolate"
    requirements = [
        ("sampler eta guidance negative", "a teacher's --ckpt", not model.settings["student"]),
        ("eta", "--sampler ddim", flags.get("sampler") == "ddim"),
        ("guidance", "--prompt, --negative or a model with clusters", can_guide),
        ("negative", "a --guidance above 0", flags.get("guidance") != 0),
        ("strength mask", "--init", "init" in flags),
        (edit_flags, "a --strength above 0", flags.get("strength") != 0),
        ("interpolate", "an --n of 2 or more", flags.get("n") != 1),
    ]
    for names, requirement, is_met in requirements:
        for name in names.split():
            if name in flags and not is_met:
                raise InputError(f"--{name} needs {requirement}")
    if flags.get("steps", 0) > model.diffusion.T:
        raise InputError(f"--steps {flags['steps']} exceeds this model's T of {model.diffusion.T}")


def read_tokens(model: checkpoint.Model, text: str | None) -> Tokens:
    """Return a text's indices in the model's vocabulary, and print how it was read."""
    if text is None:
        return ()
    counts = model.settings["cooccurrence"], model.settings["image_count"]
    indices, notes = labels.parse_prompt(text, model.vocabulary, *counts)
    for note in notes:
        print(note)
    return tuple(indices)


def read_prompt(
    model: checkpoint.Model,
    text: str | None,
    negative: str | None,
    build_denoiser: Callable[..., ddpm.Denoiser],  # that of sample.py
) -> Prompt:
    """Parse the tokens, and find their features in a few quick samples of each."""
    prompt = Prompt(read_tokens(model, text), read_tokens(model, negative))

    def sample_probes(tokens: Tokens, count: int) -> Tensor:
        cluster = sample_cluster(model, prompt, (torch.arange(count) + 0.5) / count)
        denoise = build_denoiser(model, Prompt(tokens), cluster, None if tokens else 0)
        # The seed is fixed, so that a prompt's masks are the same in every request.
        noise = devices.create_noise_source(0, range(count), model.shape, model.device)
        times = ddpm.timesteps(model.diffusion.T, min(PROBE_STEPS, model.diffusion.T))
        sampler = model.student_sampler or ddpm.ancestral
        with devices.use_full_precision():
            *_, x = sampler(model.get_diffusion(cluster), denoise, noise(), times, noise)
        return x

    return composition.locate_features(prompt, model.settings["cooccurrence"], sample_probes)


def read_edit(
    model: checkpoint.Model,
    init: Source | None,
    mask: Source | None,
    strength: float | None,
    prompt: Prompt,
) -> tuple[editing.Edit | None, Callable[[Image.Image], Image.Image]]:
    """Return any edit, and a function that gives a sample the exact pixels that the edit keeps."""
    if init is None:
        return None, lambda image: image
    channels, height, width = model.shape
    original, editable = masks.load_edit_input(init, mask, (height, width), channels)
    if strength is None:
        strength = 1 if mask is not None else PROMPT_STRENGTH if prompt.features else STRENGTH
    editable = editable & (strength > 0)
    x0 = data.normalize(data.stack_images([original])[:, :channels]).to(model.device)
    strengths = editing.raise_strength(strength * torch.tensor(editable).to(x0), prompt.masks)
    edit = editing.Edit(model.diffusion, x0, strengths)
    return edit, lambda image: Image.composite(image, original, Image.fromarray(editable))


def sample_cluster(
    model: checkpoint.Model, prompt: Prompt, uniform: Tensor, edit: editing.Edit | None = None
) -> Tensor:
    """Return a cluster that suits the request for each number in `uniform`, as one-hot (B, K)."""
    if len(model.centroids) == 0:
        return torch.zeros(len(uniform), 0)
    cooccurrence = model.settings["cooccurrence"]
    logits = composition.get_cluster_log_prior(cooccurrence, len(model.centroids), prompt)
    if edit:
        logits += edit.get_cluster_log_likelihood(model.centroids)
    return clusters.sample_clusters(logits.softmax(dim=0), uniform)
