"""A model, which is all that sampling needs: how it is built from settings, stored and read."""

import inspect
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nanoddpm import data, ddpm, migrations, unet
from nanoddpm.algorithms import solvers, variance, windows
from nanoddpm.algorithms.constraints import Constraints, find_constraints
from nanoddpm.system import devices
from nanoddpm.system.cli import InputError

SHIFT_PER_PIXEL = 3 / 64  # of the side; with this much noise, x_T hides an image's broad colors
MIN_SHIFT = 2  # for the same reason, in small images
LABEL_EMBEDDING = "embedding.labels"  # the U-Net's parameter with one row for each label
SAMPLING_FIELDS = ("network", "predict", "variance", "window", "inner_window_weight")

Settings = dict[str, Any]  # plain values and tensors, listed in docs/python.md


@dataclass(frozen=True)
class Model:
    network: nn.Module
    diffusion: ddpm.Diffusion
    settings: Settings

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.settings["shape"]  # (C, H, W)

    @property
    def size(self) -> int | tuple[int, int]:
        return get_size(self.shape)

    @property
    def vocabulary(self) -> list[str]:
        return self.settings["words"]

    @property
    def centroids(self) -> Tensor:
        return self.settings["centroids"]

    @property
    def constraints(self) -> Constraints:
        return Constraints(*(self.settings[name] for name in Constraints._fields))

    @property
    def device(self) -> torch.device:
        return self.diffusion.alpha_bar.device

    @property
    def full_image_network(self) -> ddpm.Network:
        window, inner_weight = self.settings["window"], self.settings["inner_window_weight"]
        return windows.apply_windows(self.network, window, inner_weight)

    @property
    def student_sampler(self) -> Callable[..., Iterator[Tensor]] | None:
        """Return the sampler that a model from distill.py needs, or None for any other model."""
        if not self.settings["student"]:
            return None
        return partial(solvers.sample_student, renoise_fraction=self.settings["renoise_fraction"])

    def encode_labels(self, tokens: Sequence[int], cluster: Tensor) -> Tensor:
        """Return (B, labels): the same multi-hot tokens for all, then each one's cluster."""
        multi_hot = torch.zeros(len(cluster), len(self.vocabulary))
        multi_hot[:, list(tokens)] = 1
        return torch.cat([multi_hot, cluster], dim=1).to(self.device)

    def can_occur(self, tokens: Sequence[int], cluster: Tensor) -> Tensor | float:
        """Return (B, 1, 1, 1): 1 if any training image in the sample's cluster has a token."""
        if len(self.centroids) == 0:
            return 1
        counts = self.settings["cooccurrence"][list(tokens), -len(self.centroids) :].sum(dim=0)
        return (cluster @ (counts > 0).float()).view(-1, 1, 1, 1).to(self.device)

    def get_diffusion(self, cluster: Tensor, noiseless_sigma: float = 0) -> ddpm.Diffusion:
        """Return the diffusion for sampling, with the network that any learned variance needs."""
        diffusion = replace(self.diffusion, noiseless_sigma=noiseless_sigma)
        if isinstance(diffusion, variance.LearnedVariance):
            network = partial(self.full_image_network, labels=self.encode_labels((), cluster))
            return replace(diffusion, variance_network=network)
        return diffusion

    def serialize(self, **training_state: object) -> bytes:
        contents = {"settings": self.settings, "weights": self.network.state_dict()}
        buffer = io.BytesIO()
        torch.save({"format": migrations.FORMAT, **contents, **training_state}, buffer)
        return buffer.getvalue()


def get_size(shape: Sequence[int]) -> int | tuple[int, int]:
    """Return the side of a square image, or else its height and width."""
    *_, height, width = shape
    return height if height == width else (height, width)


def get_default_shift(height: int, width: int) -> float:
    return max(MIN_SHIFT, SHIFT_PER_PIXEL * (height * width) ** 0.5)


def build_settings(
    config: dict[str, Any], diffusion: ddpm.Diffusion, dataset: data.Dataset, centroids: Tensor
) -> Settings:
    """Return what a model needs, besides its weights, to sample without its dataset."""
    labels = dataset.labels.cpu().float()
    network_class = unet.NETWORKS.get(config["network"], nn.Module)
    is_unet = issubclass(network_class, unet.UNet)
    available = (config if is_unet else {}) | {  # a constructor gets those that it names
        "channels": dataset.images.shape[1],
        "size": get_size(dataset.images.shape),
        "label_count": labels.shape[1],
        "output_count": 2 if config["variance"] == "learned" else 1,
        "gate_alpha_bar": diffusion.alpha_bar.tolist() if config.get("gate") else None,
    }
    names = inspect.signature(unet.UNet if is_unet else network_class).parameters
    return {name: config[name] for name in SAMPLING_FIELDS} | {
        "config": config,
        "network_arguments": {name: available[name] for name in available if name in names},
        "alpha_bar": diffusion.alpha_bar.tolist(),
        "steps": diffusion.T if config.get("sample_all_timesteps") else None,
        "student": False,
        "shape": tuple(dataset.images.shape[1:]),
        "words": dataset.vocabulary,
        "centroids": centroids,
        "cooccurrence": (labels.T @ labels).int(),  # the images that have each pair of labels
        "image_count": len(labels),
        **find_constraints(dataset.images)._asdict(),
    }


def build_network(settings: Settings, device: torch.device, parent: Model | None) -> nn.Module:
    """Construct the network, with random weights or with those of `parent`."""
    if settings["network"] not in unet.NETWORKS:
        raise InputError(f"the model needs the network '{settings['network']}' in unet.NETWORKS")
    network = unet.NETWORKS[settings["network"]](**settings["network_arguments"])
    if parent:
        copy_parent_weights(network, settings["words"], parent)
    return devices.move_network(network, device)


def copy_parent_weights(network: nn.Module, vocabulary: list[str], parent: Model) -> None:
    """Copy the parent's weights. Alpha's come last, so that they can be added or left out."""
    parent_weights = parent.network.state_dict()
    for name, weight in network.state_dict().items():
        parent_weight = parent_weights[name]
        if name == LABEL_EMBEDDING:  # new tokens, and all clusters, keep their random vectors
            for token in set(vocabulary) & set(parent.vocabulary):
                weight[vocabulary.index(token)] = parent_weight[parent.vocabulary.index(token)]
        else:
            shared = tuple(map(slice, map(min, weight.shape, parent_weight.shape)))
            weight.zero_()[shared] = parent_weight[shared]


def read(path: Path | str) -> dict[str, Any]:
    """Return a file's contents in the current format, without running any code that it holds."""
    with open(path, "rb") as file:
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # a bad file fails in many ways, and torch's advice is to run its code
            raise InputError(f"{path} is truncated, damaged or more than plain weights") from None
    if not isinstance(saved, dict) or not {"format", "settings", "weights"} <= saved.keys():
        raise InputError(f"{path} is not a nanoddpm checkpoint")
    if saved["format"] not in range(1, migrations.FORMAT + 1):
        raise InputError(f"{path} has format {saved['format']}, from a newer nanoddpm; upgrade")
    return migrations.migrate(saved)


def load_weights(network: nn.Module, weights: dict[str, Tensor], source: Path | str) -> None:
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"the weights in {source} do not fit the network: {error}") from None


def load(path: Path | str, device: torch.device | str = "cpu") -> Model:
    saved = read(path)
    settings = saved["settings"]
    network = build_network(settings, torch.device(device), None).eval()
    load_weights(network, saved["weights"], path)
    alpha_bar = torch.tensor(settings["alpha_bar"], device=device)
    diffusion = variance.VARIANCES[settings["variance"]](alpha_bar, settings["predict"])
    return Model(network, diffusion, settings)
