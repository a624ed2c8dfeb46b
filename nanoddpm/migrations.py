"""Upgrades of older checkpoint formats, one version at a time, on plain dicts."""

import re
from pathlib import PureWindowsPath
from typing import Any

import torch

FORMAT = 4  # raise it, and add a migration, when older files would no longer load
ARCHITECTURE_KEYS_1 = ("size", "widths", "bottleneck", "attention", "patch", "blocks", "norm")
PRESETS_BY_WIDTH_1 = {64: "gpu", 96: "classic"}
CONSTANTS_1 = {
    "FREQUENCIES": 32,
    "FREQUENCY_RANGE": (0.5, 0.0005),
    "EMBEDDING": 128,
    "HEADS": 4,
    "GROUPS": 8,
}
DEFAULT_LR_2 = 4e-3
SAMPLING_STEPS_2 = 100
INNER_WINDOW_WEIGHT_2 = 0.001  # at 1, those models copy twice as often
FIELDS_BY_CONSTANT_2 = {
    "FREQUENCIES": "frequency_count",
    "FREQUENCY_RANGE": "frequency_range",
    "EMBEDDING": "embedding_dim",
    "HEADS": "attention_head_count",
    "GROUPS": "group_count",
}
RENAMED_FIELDS_2 = {
    "sharpness": "edge_loss_weight",
    "dropout": "condition_dropout",
    "cooldown": "lr_decay_fraction",
    "ema": "ema_decay",
}
RENAMED_MODULES_2 = {
    "embed.words": "embedding.labels",
    "embed.time": "embedding.time",
    "embed.mix": "embedding.mlp",
    "first": "input_conv",
    "down": "encoder",
    "shrink": "downsample",
    "bottom": "middle_block",
    "grow": "upsample",
    "up": "decoder",
    "last": "output_conv",
}

Contents = dict[str, Any]


def migrate(saved: Contents) -> Contents:
    if saved["format"] == 1:
        saved = migrate_format_1(saved)
    if saved["format"] == 2:
        saved = migrate_format_2(saved)
    if saved["format"] == 3:
        saved = migrate_format_3(saved)
    return saved


def migrate_format_1(saved: Contents) -> Contents:
    """Those models saw full images and sampled every timestep. Their optimizer restarts."""
    settings = saved["settings"]
    arguments = settings["unet"]
    identity = saved.get("identity", {})
    preset = PRESETS_BY_WIDTH_1.get(arguments["widths"][0], "default")
    recipe = {name: arguments[name] for name in ARCHITECTURE_KEYS_1}
    recipe |= {
        "preset": preset,
        "predict": settings["predict"],
        "variance": settings["variance"],
        "schedule": "linear" if settings["alpha_bar"][-1] > 0.1 else "cosine",
        "seed": identity.get("seed", 0),
    }
    if preset == "default":
        recipe["lr"] = DEFAULT_LR_2
    settings = settings | {
        "recipe": recipe,
        "constants": CONSTANTS_1,
        "window": arguments["size"],
        "steps": len(settings["alpha_bar"]) - 1,
    }
    return saved | {"format": 2, "settings": settings, "optim": None}


def migrate_format_2(saved: Contents) -> Contents:
    """Rename the modules and fields. Those models have no clusters, gate or palette."""
    old = saved["settings"]
    old_arguments = dict(old["unet"])
    architecture = {field: old["constants"][name] for name, field in FIELDS_BY_CONSTANT_2.items()}
    architecture |= {"norm": "group" if old_arguments["norm"] else "none", "pointwise_levels": 0}
    arguments = old_arguments | architecture
    arguments["label_count"] = arguments.pop("words")
    arguments["output_count"] = arguments.pop("outputs")
    settings = {
        "network": "unet",
        "network_arguments": arguments,
        "shape": (arguments["channels"], arguments["size"], arguments["size"]),
        "config": migrate_recipe(old) | architecture,
        "student": old.get("student", False),
        "renoise_fraction": 1,
        "inner_window_weight": INNER_WINDOW_WEIGHT_2,
        "steps": old.get("steps", SAMPLING_STEPS_2),
        "centroids": torch.zeros(0, 0),
        "cooccurrence": None,
        "image_count": None,
        "palette": None,
        "binary_alpha": False,
    }
    settings |= {key: old[key] for key in ("alpha_bar", "window", "words", "predict", "variance")}
    migrated = {"format": 3, "settings": settings, "weights": rename_weights(saved["weights"])}
    if "step" not in saved:
        return migrated
    live = rename_weights(saved["live"])
    return migrated | {
        "step": saved["step"],
        "live": live,
        "optimizer": name_optimizer_state(saved["optim"], live) if saved["optim"] else {},
        "history": saved["history"],
        "identity": {},  # its digest is of resized pixels, which depend on the version of Pillow
    }


def migrate_format_3(saved: Contents) -> Contents:
    """Remove directory names, and the copy rates and label digests that other rules produced."""
    config = dict(saved["settings"]["config"])
    config.pop("cuda_graph", None)
    if config.get("start"):
        config["start"] = PureWindowsPath(config["start"]).name  # it splits at either separator
    settings = saved["settings"] | {"config": config, "grayscale": False}
    migrated = saved | {"format": 4, "settings": settings}
    if "history" not in saved:  # a model alone, or the state of a distillation
        return migrated
    identity = {
        key: saved["identity"][key] for key in ("images", "parent") if key in saved["identity"]
    }
    if not config.get("start"):
        identity["parent"] = None
    history = [{"step": r["step"], "loss": r["loss"], "copies": None} for r in saved["history"]]
    return migrated | {"identity": identity, "history": history}


def migrate_recipe(settings: Contents) -> Contents:
    """Return the fields of TrainingConfig. Those that format 1 lacks get today's defaults."""
    config = {RENAMED_FIELDS_2.get(name, name): value for name, value in settings["recipe"].items()}
    config.pop("narrow", None)
    config |= {
        "window": settings["window"],
        "T": len(settings["alpha_bar"]) - 1,
        "shift": config.get("shift") or max(2, 3 * config["size"] / 64),
        "network": "unet",
        "clusters": 1,
        "tokens": bool(settings["words"]),
        "inner_window_weight": INNER_WINDOW_WEIGHT_2,
        "gate": False,
        "timestep_power": 1,
        "color_loss_weight": 0,
    }
    if "muon" in config:  # `muon` and `sharpness` each controlled more than one behavior
        uses_muon = config.pop("muon")
        config["optimizer"] = "muon" if uses_muon else "adam"
        if not uses_muon:
            config |= {"embedding_lr_factor": 1, "weight_decay": 0}
        config["low_noise_weighting"] = config["edge_loss_weight"] > 0 and config["predict"] == "x0"
    return config


def rename_weights(weights: Contents) -> Contents:
    prefix = re.compile(rf"^({'|'.join(RENAMED_MODULES_2)})\b")
    return {prefix.sub(lambda m: RENAMED_MODULES_2[m[1]], name): w for name, w in weights.items()}


def name_optimizer_state(state: Contents, weights: Contents) -> Contents:
    """Key the state by parameter name. Format 2 numbered the parameters of each optimizer."""
    matrices = [name for name, w in weights.items() if name.endswith(".weight") and w.ndim > 1]
    named = {name: {"momentum": m} for name, m in zip(matrices, state["muon"], strict=False)}
    adam_names = [name for name in weights if name not in named]
    adam_names.sort(key=lambda name: weights[name].ndim != 1)
    return named | {adam_names[index]: moments for index, moments in state["adam"].items()}
