"""A model, which is all that sampling needs, and how to build one from its settings or its file."""

import inspect
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nanoddpm import data, ddpm, unet
from nanoddpm.algorithms import clusters, ideal, variance, windows
from nanoddpm.utils import devices, storage
from nanoddpm.utils.errors import InputError

LABEL_EMBEDDING = "embedding.labels"  # the U-Net's parameter with one row for each label
MIN_IDEAL_WINDOW = 2  # rows; adjacent windows must overlap

read = storage.read_checkpoint


@dataclass(frozen=True)
class Model:
    network: nn.Module
    diffusion: ddpm.Diffusion
    settings: dict[str, Any]  # plain values and tensors, listed in docs/python.md

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.settings["shape"]  # (C, H, W)

    @property
    def size(self) -> int:
        return self.shape[-1]

    @property
    def window(self) -> int:
        return self.settings["window"]

    @property
    def full_image_network(self) -> ddpm.Network:
        return windows.apply_windows(
            self.network, self.window, self.settings["inner_window_weight"]
        )

    @property
    def vocabulary(self) -> list[str]:
        return self.settings["words"]

    @property
    def centroids(self) -> Tensor:
        return self.settings["centroids"]  # a label vector is the tokens, then these clusters

    @property
    def device(self) -> torch.device:
        return self.diffusion.alpha_bar.device


def build_settings(
    diffusion: ddpm.Diffusion, dataset: data.Dataset, centroids: Tensor, window: int
) -> dict[str, Any]:
    """Return what any model needs, besides its network, to sample without its dataset."""
    labels = dataset.labels.cpu().float()
    return {
        "alpha_bar": diffusion.alpha_bar.tolist(),
        "predict": diffusion.predict,
        "window": window,
        "inner_window_weight": 1,
        "steps": None,  # the model's own default for sample.py's --steps
        "student": False,
        "shape": tuple(dataset.images.shape[1:]),
        "words": dataset.vocabulary,
        "centroids": centroids,
        "cooccurrence": (labels.T @ labels).int(),  # the images that have each pair of labels
        "image_count": len(labels),
        "palette": data.find_palette(dataset.images),
        "binary_alpha": data.has_binary_alpha(dataset.images),
    }


def describe_training(config: dict[str, Any], network_arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the settings from which `load` constructs a trained network and its diffusion."""
    return {
        "config": config,
        "network": config["network"],
        "network_arguments": network_arguments,
        "variance": config["variance"],
        "inner_window_weight": config["inner_window_weight"],
        "steps": config["T"] if config["sample_all_timesteps"] else None,
    }


def build_ideal_model(
    directory: Path | str,
    window: int | None = None,
    cluster_count: int | None = None,
    device: torch.device | str = "cpu",
) -> Model:
    """Return a model whose network is the dataset's ideal denoiser, which needs no training."""
    if cluster_count is not None and not 1 <= cluster_count <= clusters.CLUSTER_COUNT_LIMIT:
        raise InputError(
            f"--clusters {cluster_count} is not from 1 to {clusters.CLUSTER_COUNT_LIMIT}"
        )
    dataset = data.load_dataset(directory, vocabulary=[])
    for line in dataset.report:
        print(line)
    image_count, _, size, _ = dataset.images.shape
    if window and not MIN_IDEAL_WINDOW <= window <= size:
        raise InputError(f"--window {window} is not from {MIN_IDEAL_WINDOW} to the size of {size}")
    centroids = clusters.find_centroids(
        dataset.images, cluster_count or clusters.get_default_count(image_count)
    )
    dataset = replace(dataset, labels=clusters.assign_clusters(dataset.images, centroids))
    alpha_bar = ddpm.shift_schedule(ddpm.cosine_schedule(), ddpm.get_default_shift(size))
    diffusion = ddpm.Diffusion(alpha_bar.to(device), "x0")
    network = ideal.IdealNetwork(
        diffusion, dataset.images.to(device), dataset.labels.to(device), data.normalize
    )
    return Model(network, diffusion, build_settings(diffusion, dataset, centroids, window or size))


def select_arguments(network_class: type[nn.Module], available: dict[str, Any]) -> dict[str, Any]:
    """Return those of the available arguments that the constructor names."""
    parameters = inspect.signature(network_class).parameters
    return {name: value for name, value in available.items() if name in parameters}


def get_network_class(name: str, source: Path | str) -> type[nn.Module]:
    if name not in unet.NETWORKS:
        raise InputError(f"{source} needs the network '{name}'; add it to NETWORKS in unet.py")
    return unet.NETWORKS[name]


def load(path: Path | str, device: torch.device | str = "cpu") -> Model:
    saved = read(path)
    settings = saved["settings"]
    network = get_network_class(settings["network"], path)(**settings["network_arguments"])
    storage.load_weights(network, saved["weights"], path)
    alpha_bar = torch.tensor(settings["alpha_bar"], device=device)
    diffusion = variance.VARIANCES[settings["variance"]](alpha_bar, settings["predict"])
    return Model(devices.move_network(network, device).eval(), diffusion, settings)


@torch.no_grad()
def load_pretrained_weights(network: nn.Module, vocabulary: list[str], parent: Model) -> None:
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
