"""Upgrades of older checkpoint formats, one version at a time, on plain dicts."""

import re
from pathlib import PureWindowsPath
from typing import Any

import torch

FORMAT = 4  # raise it, and add a migration, when older files would no longer load
ARCHITECTURE_KEYS_1 = ("size", "widths", "bottleneck", "attention", "patch", "blocks", "norm")
PRESETS_BY_WIDTH_1 = {64: {"preset": "gpu"}, 96: {"preset": "classic"}}
DEFAULT_PRESET_1 = {"preset": "default", "lr": 4e-3}
CONSTANTS_2 = {  # of unet.py: the name in format 2, the field since, and the value in format 1
    "FREQUENCIES": ("frequency_count", 32),
    "FREQUENCY_RANGE": ("frequency_range", (0.5, 0.0005)),
    "EMBEDDING": ("embedding_dim", 128),
    "HEADS": ("attention_head_count", 4),
    "GROUPS": ("group_count", 8),
}
RENAMED_FIELDS_2 = {
    "sharpness": "edge_loss_weight", "dropout": "condition_dropout",
    "cooldown": "lr_decay_fraction", "ema": "ema_decay",
}  # fmt: skip
RENAMED_MODULES_2 = {
    "embed.words": "embedding.labels", "embed.time": "embedding.time", "embed.mix": "embedding.mlp",
    "first": "input_conv", "down": "encoder", "shrink": "downsample", "bottom": "middle_block",
    "grow": "upsample", "up": "decoder", "last": "output_conv",
}  # fmt: skip
IMPLICIT_CONFIG_2 = {  # the fields that format 2 lacks, with the values that it trained under
    "network": "unet", "clusters": 1, "gate": False, "timestep_power": 1, "color_loss_weight": 0,
    "inner_window_weight": 0.001,
}  # fmt: skip
IMPLICIT_SETTINGS_2 = {  # likewise for sampling
    "network": "unet", "steps": 100, "student": False, "renoise_fraction": 1, "palette": None,
    "binary_alpha": False, "centroids": torch.zeros(0, 0), "cooccurrence": None,
    "image_count": None, "inner_window_weight": IMPLICIT_CONFIG_2["inner_window_weight"],
}  # fmt: skip

Contents = dict[str, Any]


def migrate(saved: Contents) -> Contents:
    for migration in [migrate_format_1, migrate_format_2, migrate_format_3][saved["format"] - 1 :]:
        saved = migration(saved)
    return saved | {"format": FORMAT}


def migrate_format_1(saved: Contents) -> Contents:
    """Those models saw full images and sampled every timestep. Their optimizer restarts."""
    settings, arguments = saved["settings"], saved["settings"]["unet"]
    config = {name: arguments[name] for name in ARCHITECTURE_KEYS_1}
    config |= {name: settings[name] for name in ("predict", "variance")}
    config |= PRESETS_BY_WIDTH_1.get(arguments["widths"][0], DEFAULT_PRESET_1)
    config["schedule"] = "linear" if settings["alpha_bar"][-1] > 0.1 else "cosine"
    config["seed"] = saved.get("identity", {}).get("seed", 0)
    settings |= {
        "recipe": config,
        "window": config["size"],
        "steps": len(settings["alpha_bar"]) - 1,
    }
    settings["constants"] = {name: value for name, (_, value) in CONSTANTS_2.items()}
    return saved | {"optim": None}


def migrate_format_2(saved: Contents) -> Contents:
    """Rename the modules and fields. Those models have no clusters, gate or palette."""
    settings = IMPLICIT_SETTINGS_2 | saved["settings"]
    constants, arguments = settings.pop("constants"), settings.pop("unet")
    architecture = {field: constants[name] for name, (field, _) in CONSTANTS_2.items()}
    architecture |= {"norm": "group" if arguments["norm"] else "none", "pointwise_levels": 0}
    arguments |= {"label_count": arguments.pop("words"), "output_count": arguments.pop("outputs")}
    settings["network_arguments"] = arguments | architecture
    settings["shape"] = (arguments["channels"], arguments["size"], arguments["size"])

    config = {RENAMED_FIELDS_2.get(name, name): v for name, v in settings.pop("recipe").items()}
    config["shift"] = config.get("shift") or max(2, 3 * config["size"] / 64)
    config |= {"window": settings["window"], "T": len(settings["alpha_bar"]) - 1}
    if "muon" in config:  # `muon` and `sharpness` each controlled more than one behavior
        if not config.pop("muon"):
            config |= {"optimizer": "adam", "embedding_lr_factor": 1, "weight_decay": 0}
        config["low_noise_weighting"] = config["edge_loss_weight"] > 0 and config["predict"] == "x0"
    config["tokens"] = bool(settings["words"])
    settings["config"] = config | IMPLICIT_CONFIG_2 | architecture

    migrated = saved | {"settings": settings, "weights": rename_weights(saved["weights"])}
    if "step" in saved:  # its digest is of resized pixels, which depend on the version of Pillow
        migrated |= {"live": rename_weights(saved["live"]), "identity": {}}
        migrated["optimizer"] = name_optimizer_state(migrated.pop("optim"), migrated["live"])
    return migrated


def migrate_format_3(saved: Contents) -> Contents:
    """Remove directory names, and the copy rates and label digests that other rules produced."""
    saved["settings"]["grayscale"] = False
    config = saved["settings"]["config"]
    if config.get("start"):
        config["start"] = PureWindowsPath(config["start"]).name  # it splits at either separator
    if "history" in saved:  # a run of train.py
        identity = {} if config.get("start") else {"parent": None}
        identity |= {k: v for k, v in saved["identity"].items() if k in ("images", "parent")}
        history = [{"step": r["step"], "loss": r["loss"], "copies": None} for r in saved["history"]]
        saved |= {"identity": identity, "history": history}
    return saved


def rename_weights(weights: Contents) -> Contents:
    prefix = re.compile(rf"^({'|'.join(RENAMED_MODULES_2)})\b")
    return {prefix.sub(lambda m: RENAMED_MODULES_2[m[1]], name): w for name, w in weights.items()}


def name_optimizer_state(state: Contents | None, weights: Contents) -> Contents:
    """Key the state by parameter name. Format 2 numbered the parameters of each optimizer."""
    if not state:
        return {}
    matrices = [name for name, w in weights.items() if name.endswith(".weight") and w.ndim > 1]
    named = {name: {"momentum": m} for name, m in zip(matrices, state["muon"], strict=False)}
    adam_names = sorted((n for n in weights if n not in named), key=lambda n: weights[n].ndim != 1)
    return named | {adam_names[index]: moments for index, moments in state["adam"].items()}
