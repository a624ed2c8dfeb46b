"""Every test, in reading order. They create their own images, and use a GPU if there is one.

No test may depend on a lucky seed: `SEED=4 python -m pytest` runs them all under another.
"""

import ast
import base64
import copy
import errno
import hashlib
import html
import io
import json
import math
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import uuid
import zlib
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageDraw, ImageFilter, ImageOps, PngImagePlugin
from torch import nn

from nanoddpm import bench, checkpoint, data, ddpm, distill, novelty, sample, toy, train, unet
from nanoddpm.algorithms import (
    clusters,
    composition,
    copies,
    divergence,
    editing,
    ideal,
    muon,
    scores,
    solvers,
    variance,
    windows,
)
from nanoddpm.utils import (
    cli,
    devices,
    drawings,
    errors,
    features,
    files,
    labels,
    loading,
    logs,
    masks,
    migrations,
    pages,
    runs,
    scanning,
    seeding,
    storage,
)
from nanoddpm.utils.errors import InputError
from nanoddpm.utils.prompts import parse_prompt

ROOT = Path(__file__).parent
PRETRAINED = ROOT / "pretrained/emojis.pt"
SEED = int(os.environ.get("SEED", 0))
posix_only = pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals or limits")


@pytest.fixture(autouse=True)
def isolate_test(monkeypatch, tmp_path):
    torch.manual_seed(SEED)
    monkeypatch.chdir(tmp_path)


def split_arguments(*parts):
    """Build a command line: strings are split at spaces, and paths are kept whole."""
    return [w for part in parts for w in (part.split() if isinstance(part, str) else [str(part)])]


def run_python(*parts, **options):
    command = [sys.executable, *split_arguments(*parts)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def run_main(module, *parts):
    module.main(split_arguments(*parts))


def capture_cli_error(module, *parts):
    """Return the one line with which a command rejects its arguments."""
    with pytest.raises(SystemExit) as exit_info:
        run_main(module, *parts)
    message = exit_info.value.code
    assert isinstance(message, str) and "\n" not in message
    return message


def get_pixels(image):
    return np.asarray(Image.open(image) if isinstance(image, str | Path) else image, int)


def save_image(image, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return Path(path)


def create_noise_image(seed, size=16):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size, size, 3), np.uint8))


def create_quadrant_image(size=(32, 32)):
    """Return four flat quadrants: any rotation or flip changes it, and no format blurs it much."""
    colors = np.uint8([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [220, 220, 220]]])
    return Image.fromarray(colors).resize(size, Image.Resampling.NEAREST)


def are_images_close(a, b, tolerance=4):
    difference = get_pixels(a.convert("RGBA")) - get_pixels(b.convert("RGBA"))
    return np.abs(difference).mean() <= tolerance


DEVICE = devices.find_device()
TINY = {"size": 16, "widths": (16, 32), "bottleneck": 32, "attention": (1,), "patch": 2}
TINY |= {"pointwise_levels": 0, "batch": 8, "lr": 6e-3, "seed": SEED, "copy_samples": 0}


def train_tiny(data_directory, out=".", **flags):
    return train.train(data_directory, out, **TINY | flags)


def generate_pixels(checkpoint_path, **flags):
    model = checkpoint.load(checkpoint_path, DEVICE)
    request = sample.Request(**{"seed": SEED} | flags)
    return np.stack([get_pixels(image) for image in sample.generate(model, request)])


def randomize_weights(network):
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    return network


@pytest.fixture(scope="session")
def shades_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shades")
    for shade, index in product(["black", "white"], range(3)):
        save_image(Image.new("RGB", (16, 16), shade), directory / shade / f"{index}.png")
    return directory


@pytest.fixture(scope="session")
def shades_checkpoint(shades_directory, tmp_path_factory):
    """The ema.pt of a real run on black and white squares, with windows and clusters."""
    out = tmp_path_factory.mktemp("run")
    train_tiny(shades_directory, out, steps=300, previews=False)
    return out / "ema.pt"


@pytest.fixture(scope="session")
def marks_checkpoint(tmp_path_factory):
    """The ema.pt of a real run on black squares with a white mark that is "high" or "low"."""
    directory = tmp_path_factory.mktemp("marks")
    for (token, top), index in product([("high", 2), ("low", 10)], range(2)):
        image = Image.new("RGB", (16, 16))
        image.paste("white", (6, top, 10, top + 4))
        save_image(image, directory / f"{token}_{index}.png")
    train_tiny(directory, directory, steps=600, batch=32, window=16, previews=False)
    return directory / "ema.pt"


@pytest.fixture(scope="session")
def random_checkpoint(shades_checkpoint, tmp_path_factory):
    """A model with random weights and no palette, whose samples depend on all of their noise."""
    torch.manual_seed(SEED)
    model = checkpoint.load(shades_checkpoint)
    settings = model.settings | {"palette": None}
    contents = {"settings": settings, "weights": randomize_weights(model.network).state_dict()}
    path = tmp_path_factory.mktemp("random") / "ema.pt"
    path.write_bytes(storage.serialize_checkpoint(contents))
    return path


# ---- Fill in the blanks: `pytest -k` with q_sample, p_sample or ddpm_loss ----
# Each group uses numbers worked out from the paper, and neither of the other two functions.

# beta = 0.36, 0.4375 and 7/9, so that sqrt(alpha_bar) is 0.8 at t = 1, and 0.6 at t = 2.
WORKED_ALPHA_BAR = torch.tensor([1, 0.64, 0.36, 0.08])


def test_q_sample_matches_equation_4():
    x0 = torch.tensor([1.0, -0.5]).view(2, 1, 1, 1).expand(2, 3, 2, 2)
    eps = torch.tensor([0.5, 2.0]).view(2, 1, 1, 1).expand(2, 3, 2, 2)
    x = ddpm.Diffusion(WORKED_ALPHA_BAR).q_sample(x0, torch.tensor([1, 2]), eps)
    assert x.shape == x0.shape
    assert x[:, 2, 1, 1].tolist() == pytest.approx([0.8 * 1 + 0.6 * 0.5, 0.6 * -0.5 + 0.8 * 2])


def test_q_sample_matches_iterated_forward_process():
    diffusion = ddpm.Diffusion(ddpm.linear_schedule())
    x0 = torch.full((100_000, 1, 1, 1), 2.0)
    x = x0
    for t, beta in enumerate(torch.linspace(1e-4, 0.02, 200).tolist(), start=1):
        x = (1 - beta) ** 0.5 * x + beta**0.5 * torch.randn_like(x)
        if t in (1, 2, 50, 200):
            direct = diffusion.q_sample(x0, torch.full((len(x),), t), torch.randn_like(x))
            assert direct.mean().item() == pytest.approx(x.mean().item(), abs=0.02)
            assert direct.std().item() == pytest.approx(x.std().item(), rel=0.02)


def take_worked_reverse_step(t, z):
    """Step from x = 1 with an x0 estimate of 0.5. That is eps = 0.875 at t = 2, and 1 at t = 1."""
    x = torch.ones(1, 1, 1, 1)
    return ddpm.Diffusion(WORKED_ALPHA_BAR).p_sample(x, t, t - 1, 0.5 * x, z * x).item()


def test_p_sample_has_the_mean_of_algorithm_2():
    assert take_worked_reverse_step(t=2, z=0) == pytest.approx((1 - 0.4375 / 0.8 * 0.875) / 0.75)


def test_p_sample_adds_either_variance_of_section_3_2():
    sigma = (take_worked_reverse_step(t=2, z=2) - take_worked_reverse_step(t=2, z=0)) / 2
    assert sigma**2 in (pytest.approx(0.4375, 1e-4), pytest.approx(0.4375 * 0.36 / 0.64, 1e-4))
    assert sigma > 0


def test_p_sample_adds_no_noise_at_the_last_step():
    assert take_worked_reverse_step(t=1, z=3) == pytest.approx((1 - 0.36 / 0.6 * 1) / 0.8)


class DiffusionWithKnownForwardProcess(ddpm.Diffusion):
    def q_sample(self, x0, t, eps):
        alpha_bar = self.alpha_bar[t].view(-1, 1, 1, 1)
        return alpha_bar.sqrt() * x0 + (1 - alpha_bar).sqrt() * eps


def test_ddpm_loss_is_the_mse_of_eps():
    diffusion = DiffusionWithKnownForwardProcess(WORKED_ALPHA_BAR)
    x0 = torch.randn(64, 3, 8, 8)

    def predict_eps(x, t, error=0):
        alpha_bar = WORKED_ALPHA_BAR[t].view(-1, 1, 1, 1)
        return (x - alpha_bar.sqrt() * x0) / (1 - alpha_bar).sqrt() + error

    assert diffusion.loss(predict_eps, x0).item() == pytest.approx(0, abs=1e-6)
    assert diffusion.loss(partial(predict_eps, error=3), x0).item() == pytest.approx(9)
    assert diffusion.loss(lambda x, t: 0 * x, x0).item() == pytest.approx(1, abs=0.06)


def test_ddpm_loss_takes_t_uniformly_from_1_to_T():
    diffusion = DiffusionWithKnownForwardProcess(WORKED_ALPHA_BAR)
    seen = []
    for _ in range(600):
        diffusion.loss(lambda x, t: seen.append(t) or x, torch.zeros(5, 1, 1, 1))
    assert torch.cat(seen).bincount().tolist() == pytest.approx([0, 1000, 1000, 1000], rel=0.11)


def test_each_blank_has_tests_that_need_only_that_function():
    for function, keyword in [
        ("q_sample", "q_sample"),
        ("p_sample", "p_sample"),
        ("loss", "ddpm_loss"),
    ]:
        tests = [
            test for name, test in globals().items() if name.startswith("test_") and keyword in name
        ]
        assert len(tests) >= 2
        with pytest.MonkeyPatch.context() as patch:
            for other in {"q_sample", "p_sample", "loss"} - {function}:
                patch.delattr(ddpm.Diffusion, other)
            for test in tests:
                test()
            patch.delattr(ddpm.Diffusion, function)
            for test in tests:
                with pytest.raises(AttributeError):
                    test()


# ---- ddpm.py, the solvers and the variances ----


def create_gaussian_network(diffusion, mean=0.3, std=0.5):
    """Return the ideal network for data from N(mean, std^2)."""

    def predict(x, t):
        a = diffusion.get_alpha_bar(t, x)
        x0 = mean + a.sqrt() * std**2 / (a * std**2 + 1 - a) * (x - a.sqrt() * mean)
        eps = (x - a.sqrt() * x0) / (1 - a).sqrt()
        v = a.sqrt() * eps - (1 - a).sqrt() * x0
        return {"x0": x0, "eps": eps, "v": v, "flow": eps - x0}[diffusion.predict]

    return predict


def run_sampler(name, diffusion, denoise, x, times, **options):
    generator = torch.Generator().manual_seed(SEED + 1)
    noise = partial(torch.randn, x.shape, dtype=x.dtype, generator=generator)
    return list(solvers.SAMPLERS[name](diffusion, denoise, x, times, noise, **options))


def denoise_nonlinearly(x, t):
    """No data has this denoiser, but it is not linear, and it leaves [-1, 1]."""
    return 1.5 * torch.sin(x + t / 100)


def create_cosine_diffusion(predict="eps", diffusion_class=ddpm.Diffusion, **options):
    return diffusion_class(ddpm.cosine_schedule().double(), predict, **options)


def test_schedules():
    linear, cosine = ddpm.linear_schedule(), ddpm.cosine_schedule()
    assert linear[0] == cosine[0] == 1 and len(linear) == len(cosine) == 201
    betas = 1 - linear[1:] / linear[:-1]
    assert betas[[0, -1]].tolist() == pytest.approx([1e-4, 0.02], rel=1e-3)
    assert linear[-1].sqrt() == pytest.approx(0.36, abs=0.005)
    assert ddpm.linear_schedule(1000)[-1] == pytest.approx(4e-5, rel=0.02)  # Ho, section 4
    sigma = ddpm.Diffusion(cosine).sigma
    assert torch.allclose(sigma[1:], torch.linspace(0.015, 1.546, 200).tan(), 1e-3)
    assert torch.allclose(ddpm.Diffusion(ddpm.shift_schedule(cosine, 4)).sigma, 4 * sigma, 1e-3)


def test_ddpm_and_unet_work_together_when_copied_out():
    for name in ("ddpm.py", "unet.py"):
        shutil.copy(ROOT / name, name)
    Path("script.py").write_text("""import torch, ddpm, unet
diffusion, network = ddpm.Diffusion(ddpm.cosine_schedule()), unet.UNet(3, 16)
diffusion.loss(network, torch.randn(2, 3, 16, 16)).backward()
assert network.output_conv.weight.grad.any()""")
    result = run_python("-E -W error script.py")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("source", "to"), list(product(ddpm.PREDICTION_TARGETS, repeat=2)))
def test_conversions(source, to):
    diffusion = create_cosine_diffusion()
    t = torch.tensor([1, 77, 200])
    x0, eps = torch.randn(2, 3, 5, dtype=torch.float64)
    angle = diffusion.alpha_bar[t, None].sqrt().acos()
    known = {"x0": x0, "eps": eps, "v": angle.cos() * eps - angle.sin() * x0, "flow": eps - x0}
    x = angle.cos() * x0 + angle.sin() * eps
    assert torch.allclose(diffusion.convert(x, t, known[source], source, to), known[to])


@pytest.mark.parametrize("predict", ddpm.PREDICTION_TARGETS)
def test_loss_is_the_mse_of_any_target_and_passes_the_conditioning(predict):
    diffusion = create_cosine_diffusion(predict)
    x0 = torch.full((8, 1, 4, 4), 0.3, dtype=torch.float64)
    oracle = create_gaussian_network(diffusion, std=0)
    assert diffusion.loss(oracle, x0) < 1e-4
    loss = diffusion.loss(lambda x, t, offset: oracle(x, t) + offset, x0, offset=3)
    assert loss == pytest.approx(9, rel=1e-4)


def test_edge_loss_and_low_noise_weighting_are_independent():
    alpha_bar = ddpm.shift_schedule(ddpm.cosine_schedule(), 3)
    stripes = torch.zeros(200, 1, 4, 4) + torch.tensor(
        [1, -1, 1, -1]
    )  # adjacent errors differ by 2
    t = torch.arange(1, 201)
    with_edges = ddpm.Diffusion(alpha_bar, edge_loss_weight=2)
    for error in (stripes, stripes.mT):
        assert with_edges.get_squared_error(error, 0 * t + 1) == 9
    weighted = ddpm.Diffusion(alpha_bar, low_noise_weighting=True)
    low, high = (weighted.get_squared_error(stripes, 0 * t + at) for at in (1, 200))
    assert low / high == pytest.approx(10, rel=0.02)
    assert weighted.get_squared_error(stripes, t) == pytest.approx(1, rel=0.03)


def test_color_loss_counts_hue_but_not_brightness_or_alpha():
    errors = torch.tensor([[1.0, 1, 1, 1], [0, 0, 0, 2], [2, 0, 0, 0]]).view(3, 4, 1, 1)
    assert ddpm.get_mse(errors, color_loss_weight=3).tolist() == [1, 1, 7]


@pytest.mark.parametrize("t", [1, 100, 200])
def test_default_loss_is_lowest_at_the_conditional_mean(t):
    """Three of one image and one of another. A median would be the first image itself."""
    config = train.TrainingConfig()
    diffusion = ddpm.Diffusion(
        ddpm.cosine_schedule(), "x0", 1, config.edge_loss_weight, True, config.color_loss_weight
    )
    common, rare = torch.randn(2, 3, 4, 4)
    x0 = torch.stack([common, common, common, rare])
    prediction = torch.zeros(3, 4, 4, requires_grad=True)

    def compute_loss():
        prediction.grad = None
        loss = diffusion.get_squared_error(prediction - x0, torch.full((4,), t))
        loss.backward()
        return loss

    torch.optim.LBFGS([prediction], max_iter=200, line_search_fn="strong_wolfe").step(compute_loss)
    assert torch.allclose(prediction, 0.75 * common + 0.25 * rare, atol=0.02)


def test_timestep_power_favors_small_t():
    t = ddpm.Diffusion(ddpm.cosine_schedule(100), timestep_power=2).sample_timesteps(10_000)
    assert (t.min(), t.max()) == (1, 100)
    assert (t <= 25).float().mean() == pytest.approx(0.5, abs=0.001)


def test_learned_variance_is_trained_alone_by_the_kl():
    diffusion = variance.LearnedVariance(ddpm.linear_schedule().double(), "x0")
    seen = {}
    x0 = torch.randn(200, 1, dtype=torch.float64)
    output = torch.randn(200, 2, dtype=torch.float64, requires_grad=True)
    loss = diffusion.loss(lambda x, t: seen.update(t=t) or output, x0)
    t, estimate, fraction = seen["t"], output[:, 0], (output[:, 1] + 1) / 2
    current, previous = diffusion.alpha_bar[t], diffusion.alpha_bar[t - 1]
    beta = 1 - current / previous
    posterior = (beta * (1 - previous) / (1 - current)).clamp(min=1e-20)
    weight = previous.sqrt() * beta / (1 - current)  # Ho, eq. 7
    normal = torch.distributions.Normal
    learned = normal(weight * estimate, (beta**fraction * posterior ** (1 - fraction)).sqrt())
    kl = torch.distributions.kl_divergence(normal(weight * x0[:, 0], posterior.sqrt()), learned)
    expected = (estimate - x0[:, 0]).square().mean() + 0.2 * (kl * (t > 1)).mean() / math.log(2)
    assert loss.item() == pytest.approx(expected.item())
    loss.backward()
    assert torch.allclose(output.grad[:, 0], 2 * (estimate - x0[:, 0]) / 200)
    assert output.grad[t > 1, 1].all()


@pytest.mark.parametrize("name", solvers.SAMPLERS)
@pytest.mark.parametrize(
    ("schedule", "predict"),
    [("cosine", "eps"), ("cosine", "x0"), ("cosine", "v"), ("flow", "flow")],
)
def test_samplers_recover_gaussian_data(name, schedule, predict):
    diffusion = ddpm.Diffusion(ddpm.SCHEDULES[schedule]().double(), predict)
    denoise = diffusion.denoiser(create_gaussian_network(diffusion))
    x = torch.randn(20_000, 1, dtype=torch.float64)
    x = run_sampler(name, diffusion, denoise, x, ddpm.timesteps(200, 200))[-1]
    assert x.mean() == pytest.approx(0.3, abs=0.015) and x.std() == pytest.approx(0.5, rel=0.035)


def test_ddim_is_eulers_method_on_the_flow_ode():
    diffusion = ddpm.Diffusion(ddpm.flow_schedule(50).double(), "flow")
    tau = torch.linspace(0, ddpm.MAX_FLOW_TIME, 51, dtype=torch.float64)
    scale = ((1 - tau) ** 2 + tau**2).sqrt()  # the flow's point is our x times this

    def get_velocity(point, flow_time):
        return torch.sin(3 * point) + flow_time

    denoise = diffusion.denoiser(lambda x, t: get_velocity(x * scale[t, None], tau[t, None]))
    point = torch.randn(8, 1, dtype=torch.float64)
    times = [50, 41, 20, 7, 0]
    trajectory = run_sampler("ddim", diffusion, denoise, point / scale[50], times)
    for (t, s), x in zip(pairwise(times), trajectory, strict=True):
        point = point + (tau[s] - tau[t]) * get_velocity(point, tau[t])
        assert torch.allclose(x * scale[s], point, atol=1e-5)


def create_log_snr_diffusion():
    return ddpm.Diffusion(torch.linspace(5, -5, 258, dtype=torch.float64).sigmoid(), "x0")


@pytest.mark.parametrize(("name", "order"), [("ddim", 1), ("dpm++", 2), ("unipc", 3)])
def test_error_falls_at_the_order_of_the_solver(name, order):
    diffusion = create_log_snr_diffusion()
    denoise = diffusion.denoiser(create_gaussian_network(diffusion))

    def get_solution(t):  # with Gaussian data, a point keeps its quantile
        a = diffusion.alpha_bar[t].view(1, 1)
        return a.sqrt() * 0.3 + (a * 0.25 + 1 - a).sqrt() * 1.3

    def get_error(stride):
        times = list(range(257, 0, -stride))
        x = run_sampler(name, diffusion, denoise, get_solution(257), times)[-1]
        return (x - get_solution(1)).abs().item()

    assert math.log2(get_error(4) / get_error(2)) == pytest.approx(order, abs=0.3)


def test_ancestral_variance_error_is_first_order():
    diffusion = create_log_snr_diffusion()
    denoise = diffusion.denoiser(create_gaussian_network(diffusion, mean=0))
    one = torch.ones(1, 1).double()

    def get_error(stride):  # a step is linear in x and in z, so its variance needs no sampling
        total = 1 - 0.75 * diffusion.alpha_bar[257]
        for t, s in pairwise(range(257, 0, -stride)):
            x_factor = diffusion.p_sample(one, t, s, denoise(one, t), 0 * one)
            z_factor = diffusion.p_sample(0 * one, t, s, denoise(0 * one, t), one)
            total = x_factor**2 * total + z_factor**2
        return (total - (1 - 0.75 * diffusion.alpha_bar[1])).abs().item()

    assert math.log2(get_error(4) / get_error(2)) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("name", solvers.SAMPLERS)
@pytest.mark.parametrize("steps", [1, 2, 3, 7, 101, 200])
def test_any_step_count_makes_that_many_calls_and_ends_clean(name, steps):
    diffusion = variance.BetaVariance(ddpm.shift_schedule(ddpm.cosine_schedule(), 4))
    calls = []

    def denoise(x, t):
        calls.append(t)
        return torch.full_like(x, 0.25)

    x = run_sampler(name, diffusion, denoise, torch.randn(4, 1), ddpm.timesteps(200, steps))[-1]
    assert len(calls) == len(set(calls)) == steps and calls[0] == 200
    assert torch.allclose(x, torch.tensor(0.25), atol=1e-3)


@pytest.mark.parametrize("denoise", [denoise_nonlinearly, ddpm.clip_denoiser(denoise_nonlinearly)])
def test_ddim_with_eta_one_is_ancestral(denoise):
    arguments = (
        create_cosine_diffusion(),
        denoise,
        torch.randn(64, 1).double(),
        ddpm.timesteps(200, 200),
    )
    actual = run_sampler("ddim", *arguments, eta=1)
    assert torch.allclose(torch.stack(actual), torch.stack(run_sampler("ddpm", *arguments)))
    assert (actual[-1].abs().max() > 1.001) == (denoise is denoise_nonlinearly)


@pytest.mark.parametrize(
    ("name", "variance_name", "scheduler_name", "config", "options"),
    [
        ("ddpm", "posterior", "DDPM", {}, {}),
        ("ddpm", "beta", "DDPM", {"variance_type": "fixed_large"}, {}),
        ("ddpm", "learned", "DDPM", {"variance_type": "learned_range"}, {}),
        ("ddim", "posterior", "DDIM", {}, {"eta": 0}),
        ("ddim", "posterior", "DDIM", {}, {"eta": 0.5}),
        ("dpm++", "posterior", "DPMSolverMultistep", {}, {}),
        ("unipc", "posterior", "UniPCMultistep", {}, {}),
    ],
)
@pytest.mark.parametrize(("predict", "steps"), [("eps", 10), ("v", 25), ("x0", 200)])
@pytest.mark.filterwarnings("ignore::DeprecationWarning:diffusers")
def test_trajectories_match_diffusers(
    name, variance_name, scheduler_name, config, options, predict, steps
):
    diffusers = pytest.importorskip("diffusers")

    def network(x, t):
        prediction = diffusion.convert(x, t, denoise_nonlinearly(x, t[0]), "x0", predict)
        return torch.cat([prediction, x.cos()], dim=1) if variance_name == "learned" else prediction

    diffusion = create_cosine_diffusion(predict, variance.VARIANCES[variance_name])
    if variance_name == "learned":
        diffusion = replace(diffusion, variance_network=network)
    peer = getattr(diffusers, f"{scheduler_name}Scheduler")(
        num_train_timesteps=200,
        trained_betas=(1 - diffusion.alpha_bar[1:] / diffusion.alpha_bar[:-1]).tolist(),
        prediction_type={"eps": "epsilon", "v": "v_prediction", "x0": "sample"}[predict],
        timestep_spacing="trailing",
        **config,
    )
    peer.set_timesteps(steps)
    denoise = diffusion.denoiser(network)
    peer_options = dict(options)
    if name in ("ddpm", "ddim"):  # these two of diffusers' schedulers clip
        denoise = ddpm.clip_denoiser(denoise)
        peer_options["generator"] = torch.Generator().manual_seed(SEED + 1)
    if name == "ddim":
        peer_options["use_clipped_model_output"] = True

    x = torch.randn(3, 2, 4, 4, dtype=torch.float64)
    times = [*(peer.timesteps + 1).tolist(), 0]  # diffusers counts t from 0
    trajectory = run_sampler(name, diffusion, denoise, x, times, **options)
    for t, actual in zip(peer.timesteps, trajectory, strict=True):
        if t == peer.timesteps[-1] and variance_name != "posterior" and t > 0:
            break  # diffusers would leave noise in the finished image
        x = peer.step(network(x, (t + 1).expand(3)), t, x, **peer_options).prev_sample
        assert torch.allclose(actual, x, atol=1e-3)


@pytest.mark.parametrize("w", [0, 2.5])
def test_guidance_is_the_papers_formula_in_eps(w):
    diffusion = create_cosine_diffusion()
    x = torch.randn(5, 2).double()
    unconditional = diffusion.denoiser(lambda x, t: x.sin())
    conditional = diffusion.denoiser(lambda x, t: x.cos())
    x0 = ddpm.apply_guidance(unconditional, conditional, w)(x, 90)
    assert torch.allclose(
        diffusion.convert(x, 90, x0, "x0", "eps"), (1 + w) * x.cos() - w * x.sin()
    )


def test_a_sampler_added_to_ddpm_is_offered_by_the_flag(monkeypatch, random_checkpoint):
    def skip_to_white(diffusion, denoise, x, times, noise):
        yield torch.ones_like(x)

    monkeypatch.setitem(ddpm.SAMPLERS, "white", skip_to_white)
    run_main(sample, "--sampler white --n 1 --ckpt", random_checkpoint)
    assert (get_pixels("samples/0000.png") == 255).all()


# ---- Windows, clusters and the ideal denoiser ----


@pytest.mark.parametrize(
    ("size", "height"), [(16, 4), (17, 5), (28, 12), (64, 24), (50, 49), (64, 64), (256, 112)]
)
def test_windows_cover_every_row_and_blend_back_to_the_image(size, height):
    def network(x, t, row_offset, labels):
        assert x.shape[2] == height
        rows = row_offset[:, None] + torch.arange(height)
        return x * t.view(-1, 1, 1, 1) + rows[:, None, :, None] + labels.view(-1, 1, 1, 1)

    x, t, labels = torch.randn(2, 3, size, 5), torch.tensor([3, 70]), torch.tensor([[1.0], [-8]])
    expected = x * t.view(-1, 1, 1, 1) + torch.arange(size)[:, None] + labels.view(-1, 1, 1, 1)
    assert torch.allclose(
        windows.apply_windows(network, height)(x, t, labels=labels), expected, atol=1e-3
    )


def test_a_row_relies_on_the_window_that_has_it_in_the_middle():
    network = windows.apply_windows(lambda x, t, row_offset: x + row_offset.view(-1, 1, 1, 1), 32)
    offsets = network(torch.zeros(1, 1, 64, 1), torch.tensor([1])).flatten()
    assert offsets[[0, 16, 25, 32, 38, 48]].tolist() == pytest.approx(
        [0, 0, 14.2, 16, 16.9, 32], abs=1
    )


def test_a_low_inner_weight_leaves_an_inner_window_only_the_rows_between_the_others():
    model = checkpoint.load(ROOT / "pretrained/format-2/ema.pt")
    settings = model.settings | {"window": 32}
    model = replace(
        model, settings=settings, network=lambda x, t, row_offset: x + row_offset.view(-1, 1, 1, 1)
    )
    offsets = model.full_image_network(torch.zeros(1, 1, 64, 1), torch.tensor([1])).flatten()
    assert offsets[[0, 16, 25, 32, 38, 48]].tolist() == pytest.approx([0, 0, 0, 16, 32, 32], abs=1)


def test_kmeans_separates_groups_and_draws_them_by_frequency():
    levels = torch.tensor([10] * 12 + [128] * 6 + [240] * 2).view(-1, 1, 1, 1)
    pixels = (levels + torch.randint(10, (20, 3, 16, 16))).byte()
    membership = clusters.assign_clusters(pixels, clusters.find_centroids(pixels, 3))
    assert sorted(membership.T.tolist()) == sorted(
        (levels.flatten() == level).tolist() for level in (10, 128, 240)
    )
    drawn = clusters.sample_clusters(
        membership.sum(0).float(), seeding.sample_uniform(SEED, range(2000))
    )
    assert (drawn.sum(1) == 1).all()
    assert drawn.mean(0).tolist() == pytest.approx(membership.float().mean(0).tolist(), abs=0.04)
    assert len(clusters.find_centroids(pixels, 1)) == 0
    assert len(clusters.find_centroids(pixels[[0, 0, 0, 19]], 4)) == 2


def test_ideal_denoiser_is_bayes_rule_in_blocks_of_any_size(monkeypatch):
    monkeypatch.setattr(ideal, "BLOCK_SIZE", 3)
    diffusion = ddpm.Diffusion(ddpm.cosine_schedule())
    points, x, t = torch.randn(10, 2), torch.randn(3, 2), torch.tensor([20, 100, 200])
    alpha_bar = diffusion.alpha_bar[t, None, None]
    forward = torch.distributions.Normal(alpha_bar.sqrt() * points, (1 - alpha_bar).sqrt())
    expected = forward.log_prob(x[:, None]).sum(2).softmax(1) @ points
    assert torch.allclose(ideal.estimate_x0(diffusion, points, x, t), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["ddpm", "unipc"])
def test_ideal_denoiser_copies_full_images_and_recombines_windows(name, capsys):
    copy_counts = []
    for height in (64, 24):
        flags = f"--window {height} --out {height} --n 20 --steps 15 --seed {SEED} --sampler {name}"
        run_main(sample, flags, "--ideal", ROOT / "emojis")
        run_main(novelty, f"--samples {height} --data", ROOT / "emojis")
        copy_counts.append(int(re.search(r"copies: (\d+)", capsys.readouterr().out)[1]))
    assert copy_counts[0] >= 18 and copy_counts[1] <= 7


def get_split_fraction(pixels):
    is_top_light, is_bottom_light = (
        pixels[:, rows, :, :3].mean((1, 2, 3)) > 128 for rows in (slice(4), slice(12, 16))
    )
    return (is_top_light != is_bottom_light).mean()


def test_clusters_make_the_ideal_windows_agree(shades_directory):
    def generate(cluster_count):
        model = checkpoint.build_ideal_model(shades_directory, 4, cluster_count)
        return np.stack(
            [get_pixels(i) for i in sample.generate(model, sample.Request(60, SEED, steps=10))]
        )

    assert get_split_fraction(generate(1)) > 0.2
    assert get_split_fraction(generate(None)) == 0


def test_no_caption_can_stop_ideal_or_novelty():
    for index in range(2):
        save_image(create_noise_image(index), f"set/{index}.png").with_suffix(".txt").write_text(
            "é", "utf-16"
        )
    run_main(sample, "--ideal set --n 2 --steps 2")
    run_main(novelty, "--data set --samples samples")
    assert Path("samples/novelty.png").exists()
    assert "--window 17" in capture_cli_error(sample, "--ideal set --window 17")
    assert "--clusters 0" in capture_cli_error(sample, "--ideal set --clusters 0")


# ---- unet.py and the optimizer ----


@pytest.mark.parametrize(("size", "height"), [(16, 16), (17, 17), (28, 12), (50, 7), (64, 24)])
def test_unet_takes_any_window_and_uses_t_labels_and_offset(size, height):
    options = {
        "patch": 2,
        "label_count": 3,
        "output_count": 2,
        "norm": "layer",
        "pointwise_levels": 1,
    }
    network = unet.UNet(
        4, size, (8, 16, 64), 24, (2,), gate_alpha_bar=ddpm.cosine_schedule().tolist(), **options
    )
    randomize_weights(network)
    x, t = torch.randn(2, 4, height, size), torch.tensor([20, 200])
    row_offset = torch.tensor([0, size - height])
    predict = partial(network, row_offset=row_offset)
    unconditional = predict(x, t)
    assert unconditional.shape == (2, 8, height, size)
    assert torch.equal(unconditional, predict(x, t, labels=torch.zeros(2, 3)))
    assert not torch.allclose(unconditional, predict(x, t, labels=torch.ones(2, 3)))
    assert not torch.allclose(unconditional, predict(x, t.flip(0)))
    assert torch.allclose(unconditional, predict(x, t, row_offset=row_offset.flip(0))) == (
        height == size
    )
    assert torch.allclose(
        unconditional[1:], predict(x[1:], t[1:], row_offset=row_offset[1:]), atol=1e-4
    )
    predict(x, t, labels=torch.ones(2, 3)).sum().backward()
    assert all(parameter.grad.any() for parameter in network.parameters())


def test_pretrained_model_denoises_an_unseen_image_at_low_noise():
    model = checkpoint.load(PRETRAINED)
    sprite = Image.new("RGBA", (64, 64))
    sprite.paste(create_noise_image(SEED, 6).resize((48, 48), Image.Resampling.NEAREST), (8, 8))
    x0 = data.normalize(data.stack_images([sprite, create_quadrant_image((64, 64))]))
    denoise = model.diffusion.denoiser(windows.apply_windows(model.network, model.window))
    estimate = denoise(model.diffusion.q_sample(x0, 1, torch.randn_like(x0)), 1)
    assert (estimate - x0).square().mean((1, 2, 3)).max() <= 0.01


@pytest.mark.parametrize("shape", [(12, 40), (40, 12), (12, 12)])
def test_orthogonalize_keeps_singular_vectors_and_evens_singular_values(shape):
    u, _, v = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix = u * torch.logspace(0, -2, 12) @ v
    core = u.T @ muon.orthogonalize(torch.stack([matrix, 1000 * matrix.flip(0)]))[0] @ v.T
    assert torch.allclose(core, core.diag().diag(), atol=1e-3)
    assert ((core.diag() - 1).abs() < 0.35).all()


def test_muon_descends_at_its_stated_size_and_adam_takes_the_rest():
    layer = unet.zero_init(nn.Conv2d(4, 8, 3))
    optimizer = muon.Muon(muon.group_parameters(layer, weight_decay=0.015, embedding_lr_factor=5))
    for group in optimizer.param_groups:
        group["lr"] = 1.0
    gradient = torch.randn(8, 4, 3, 3)
    layer.weight.grad, layer.bias.grad = gradient, torch.full((8,), 7.0)
    optimizer.step()
    assert torch.cosine_similarity(layer.weight.flatten(), gradient.flatten(), dim=0) < -0.9
    assert layer.weight.square().mean().sqrt().item() == pytest.approx(muon.UPDATE_RMS, rel=0.3)
    assert layer.bias.tolist() == pytest.approx([-1] * 8, rel=1e-4)
    first, layer.weight.grad = layer.weight.detach().clone(), 0 * gradient
    optimizer.step()  # the momentum continues, and the weights decay
    assert torch.allclose(layer.weight, (2 - 0.015) * first, atol=2e-5)
    layer.weight.grad = torch.ones_like(gradient)  # Nesterov: 0.9 of the new momentum, 0.1 of this
    expected = 0.9 * (0.9 * 0.09 * gradient + 0.1) + 0.1
    assert torch.allclose(
        optimizer.update_momentum(layer.weight).movedim(-1, 1), expected, atol=1e-6
    )


# ---- Decoding and resizing ----


@pytest.mark.parametrize(
    ("file_format", "mode"),
    [*product(["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"], ["RGB"]),
     ("PPM", "RGB"), ("PPM", "L"), ("TGA", "RGBA"), ("QOI", "RGBA"),
     ("PNG", "P"), ("PNG", "L"), ("PNG", "LA"), ("JPEG", "CMYK"), ("TIFF", "CMYK")],
)  # fmt: skip
def test_format_is_detected_from_content(file_format, mode):
    image = create_quadrant_image().convert(mode)
    loaded = data.load_image(save_image(image, "odd name [1].TXT", format=file_format), 32)
    assert loaded.mode == "RGBA" and are_images_close(loaded, image)


@pytest.mark.parametrize("name", ["deep.png", "deep.tif", "deep.pgm"])
def test_16_bit_gray_is_scaled(name):
    path = save_image(Image.fromarray(np.full((16, 16), 100 * 257, np.uint16)), name)
    assert data.load_image(path, 16).getpixel((3, 3)) == (100, 100, 100, 255)


def test_deep_tiff_is_scaled_by_its_tags_or_rejected():
    def load_constant(value):
        image = Image.fromarray(np.full((16, 16), value))
        return data.load_image(save_image(image, "a.tif"), 16)

    for value in (np.float32(100 / 255), np.int32(100 / 255 * 2**31)):
        assert load_constant(value).getpixel((3, 3)) == (100, 100, 100, 255)
    for value in (np.float32(200), np.int32(-(2**30)), np.float32("nan")):
        with pytest.raises(InputError, match="a.tif: values range from"):
            load_constant(value)
    tags = {256: 16, 257: 16, 258: 12, 259: 1, 262: 1, 273: 110, 278: 16, 279: 384}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    header = b"II*\0\x08\0\0\0\x08\0" + entries + bytes(4)
    Path("twelve.tif").write_bytes(header + b"\x80\x08\x00" * 128)
    assert data.load_image("twelve.tif", 16).getpixel((3, 3)) == (128, 128, 128, 255)


@pytest.mark.parametrize(
    ("name", "mode"),
    [*product(["a.jpg", "a.png", "a.webp", "a.tif"], ["RGB"]), ("a.tif", "L"), ("a.tif", "RGBA")],
)
def test_exif_rotation_is_applied_once(name, mode):
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = create_quadrant_image((48, 32)).convert(mode)
    loaded = data.load_image(save_image(upright.rotate(90, expand=True), name, exif=exif), 32)
    assert are_images_close(loaded, upright.crop((8, 0, 40, 32)))
    assert data.load_image(loaded, 32).tobytes() == loaded.tobytes()


@pytest.mark.filterwarnings("ignore:::PIL")
def test_damaged_or_large_metadata_is_ignored():
    image = create_quadrant_image()
    for name, exif in product(["a.jpg", "a.png", "a.webp"], [b"junkjunk", b"II*\0\xff\xff\xff"]):
        path = save_image(image, name, exif=b"Exif\0\0" + exif)
        assert are_images_close(data.load_image(path, 32), image)
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "x" * 3_000_000, zip=True)
    assert are_images_close(data.load_image(save_image(image, "b.png", pnginfo=text), 32), image, 0)


def test_color_profile_is_applied_once_unless_damaged():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"gXYZ", b"rXYZ").replace(b"____", b"gXYZ")
    image = Image.new("RGBA", (16, 16), (200, 0, 0, 128))
    expected = Image.new("RGBA", (16, 16), (0, 200, 0, 128))
    loaded = data.load_image(save_image(image, "a.png", icc_profile=swapped), 16)
    assert are_images_close(loaded, expected)
    assert are_images_close(data.load_image(loaded, 16), expected)
    damaged_path = save_image(image, "b.png", icc_profile=b"junk")
    assert are_images_close(data.load_image(damaged_path, 16), image)


@pytest.mark.parametrize("name", ["a.gif", "a.webp", "a.png", "a.tif"])
def test_first_frame_is_read_and_reported(name):
    image = create_quadrant_image()
    path = save_image(image, f"set/{name}", save_all=True, append_images=[image.rotate(90)])
    save_image(image, "set/still.tif")
    assert are_images_close(data.load_image(path, 32), image)
    expected = f"only the first page or frame was read in 1 image: {name}"
    assert expected in data.load_dataset("set").report


@pytest.mark.parametrize("size", [16, 32, 64])
def test_color_of_transparent_pixels_has_no_effect(size):
    for name, hidden_color in [("a", (255, 0, 0, 0)), ("b", (0, 0, 255, 0))]:
        image = Image.new("RGBA", (32, 32), hidden_color)
        ImageDraw.Draw(image).ellipse((5, 5, 25, 25), "green")
        save_image(image, f"art/{name}.png")
    first, second = data.load_dataset("art", size).images
    assert len(first) == 4 and torch.equal(first, second)
    assert data.load_image("art/a.png", size) == data.load_image("art/b.png", size)


def test_opaque_images_are_cropped_and_transparent_images_padded():
    center = create_quadrant_image()
    photo = Image.new("RGB", (96, 32), "black")
    photo.paste(center, (32, 0))
    assert are_images_close(data.load_image(save_image(photo, "photo.png"), 32), center, 0)
    photo.putalpha(255)
    photo.putpixel((0, 0), (0, 0, 0, 254))
    assert are_images_close(data.load_image(save_image(photo, "stray.png"), 32), center, 0)
    art = Image.new("RGBA", (64, 32), (0, 0, 0, 200))
    assert data.load_image(save_image(art, "art.png"), 32).getbbox() == (0, 8, 32, 24)
    assert data.load_image(save_image(art.resize((900, 2)), "line.png"), 32).getbbox()


@pytest.mark.parametrize("size", [40, 64])
def test_pixel_art_is_enlarged_without_blur(size):
    art = create_noise_image(0, 8)
    enlarged = data.load_image(save_image(art, "art.png"), size).convert("RGB")
    assert enlarged == art.resize((size, size), Image.Resampling.NEAREST)


def create_sprite(seed, size=16, color_count=6):
    """Return random pixel art with binary alpha. The colors are the same for every seed."""
    palette = np.random.default_rng(0).integers(0, 256, (color_count, 4), np.uint8)
    palette[:, 3] = 255
    palette[0] = 0
    indices = np.random.default_rng(seed).integers(0, color_count, (size, size))
    indices[0] = 0
    return Image.fromarray(palette[indices])


@pytest.mark.parametrize("saved_size", [32, 48, 100, 128, 512])
@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_enlarged_sprite_loads_exactly(saved_size, mode):
    sprite = create_sprite(0, color_count=200).convert(mode)
    enlarged = sprite.resize((saved_size, saved_size), Image.Resampling.NEAREST)
    path = save_image(enlarged, "sprite.png")
    assert are_images_close(data.load_image(path, 16), sprite, 0)
    if saved_size % 16 == 0:
        expected = sprite.resize((64, 64), Image.Resampling.NEAREST)
        assert are_images_close(data.load_image(path, 64), expected, 0)


def test_thin_line_survives_reduction():
    drawing = Image.new("L", (128, 128), 255)
    drawing.paste(0, (0, 41, 128, 42))
    assert get_pixels(data.load_image(drawing, 16))[..., 0].min() < 240


def test_small_gray_photo_is_enlarged_smoothly():
    ramp = Image.linear_gradient("L").resize((100, 100))
    enlarged = get_pixels(data.load_image(save_image(ramp, "gray.png"), 256))[8:-8, 0, 0]
    assert np.diff(enlarged).max() <= 2 and len(set(enlarged)) > 200


@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
@pytest.mark.filterwarnings("ignore:::PIL")
def test_damaged_file_loads_or_is_named(file_format):
    content = save_image(create_noise_image(0), "a", format=file_format).read_bytes()
    random = np.random.default_rng(SEED)
    rejected_count = 0
    for trial in range(30):
        damaged = bytearray(content[: random.integers(1, len(content))] if trial % 2 else content)
        damaged[random.integers(min(len(damaged), 200))] ^= 1 << random.integers(4)
        Path("damaged.png").write_bytes(damaged)
        try:
            assert data.load_image("damaged.png", 16).size == (16, 16)
        except InputError as error:
            rejected_count += 1
            assert "damaged.png" in str(error)
    assert rejected_count


# ---- Loading a directory ----


def write_named_images(*names):
    """Write a different image to set/ under each name."""
    for seed, name in enumerate(names):
        save_image(create_noise_image(seed), f"set/{name}")


def get_report_line(dataset, text):
    (line,) = (line for line in dataset.report if text in line)
    return line


def test_alpha_is_kept_only_if_most_images_have_it():
    write_named_images("0.png", "1.png", "2.png")
    for logo_count, channel_count in [(1, 3), (4, 4)]:
        for index in range(logo_count):
            save_image(Image.new("RGBA", (16, 16), (0, 0, 0, 9)), f"set/logo{index}.png")
        assert data.load_dataset("set").images.shape[1] == channel_count
    assert data.load_dataset("set", channels=3).images.shape[1] == 3


@pytest.mark.parametrize(
    ("sizes", "expected"), [([32, 32], 32), ([24, 48], 48), ([8], 16), ([32, 64], 64), ([99], 64)]
)
def test_default_size_follows_small_images(sizes, expected):
    for index, size in enumerate(sizes):
        save_image(create_noise_image(index, size), f"set/{index}.png")
    content = save_image(create_noise_image(0, 128), "large.png").read_bytes()
    Path("set/truncated.png").write_bytes(content[:3000])
    assert data.load_dataset("set").images.shape == (len(sizes), 3, expected, expected)
    assert data.load_dataset("set", 20).images.shape[2:] == (20, 20)


def create_png_with_claimed_size(size):
    header = b"IHDR" + struct.pack(">IIBBBBB", size, size, 8, 2, 0, 0, 0)
    content = save_image(create_quadrant_image(), "valid.png").read_bytes()
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@posix_only
def test_every_skipped_file_is_reported_with_its_cause(capsys):
    system_names = [".a.png", "__MACOSX/a.png", ".ipynb_checkpoints/a.png", "@eaDir/a.png"]
    image_names = ["a b/[c]/猫.PNG", "no-suffix", "../elsewhere/b.png", "samples/0.png"]
    for name in [*image_names, *system_names, "0-masklabel.png"]:
        save_image(create_quadrant_image(), f"set/{name}", format="PNG")
    truncated = save_image(create_noise_image(0, 64), "valid.png").read_bytes()[:3000]
    invalid_files = {
        "cut.png": (truncated, "truncated"),
        "empty.jpg": (b"", "damaged"),
        "phone.jpg": (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        "logo.svg": (b"<?xml version='1.0'?><svg/>", "SVG"),
        "vast.png": (create_png_with_claimed_size(20_000), "exceeds limit"),
        "notes.md": (b"Notes on an <svg> logo", "did not read"),
    }
    for name, (content, _) in invalid_files.items():
        Path("set", name).write_bytes(content)
    Path("set/link").symlink_to(Path("elsewhere").resolve())
    Path("set/a b/loop").symlink_to(Path("set").resolve())
    Path("set/dangling.png").symlink_to("missing.png")
    Path("set/cycle").symlink_to("cycle")
    os.mkfifo("set/no-suffix.txt")
    dataset = data.load_dataset("set", 16)
    assert dataset.images.shape == (4, 3, 16, 16)
    assert (dataset.images == dataset.images[0]).all()
    for name, (_, cause) in invalid_files.items():
        assert cause in get_report_line(dataset, name)
    assert get_report_line(dataset, "@eaDir").startswith("skipped 4 ")
    assert get_report_line(dataset, "0-masklabel.png").startswith("skipped 1 ")
    assert get_report_line(dataset, "dangling.png").startswith("skipped 3 ")
    assert capsys.readouterr().out == ""


def test_unusable_directory_is_rejected_with_the_causes():
    with pytest.raises(InputError, match="set is not a directory"):
        data.load_dataset("set")
    Path("set").mkdir()
    with pytest.raises(InputError, match="no readable images in set: it has no files"):
        data.load_dataset("set")
    Path("set/a.heic").write_bytes(b"\0\0\0\x18ftypheic")
    Path("set/images.zip").write_bytes(b"PK")
    with pytest.raises(InputError, match="HEIC is not supported.*a.heic.*images.zip"):
        data.load_dataset("set")


def test_report_is_bounded():
    write_named_images(*(f"token_{chr(0x4E00 + index)}.png" for index in range(100)))
    for index in range(100):
        Path(f"set/{index}.xml").write_text("<annotation/>")
        Path(f"set/{index}.png").write_bytes(create_png_with_claimed_size(20_000 + index))
    Path("set/z.csv").write_text("name,label")
    report = data.load_dataset("set").report
    assert len(report) < 20 and max(map(len, report)) < 200
    assert any("z.csv" in line for line in report)


def test_own_samples_are_read_only_when_alone():
    def write_signed_image(name, **text):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(files.encode_png(create_noise_image(len(name)), **text))

    for name in ["good/0003.png", "good/0007.png", "grid.png", "progress/step-000004.png"]:
        write_signed_image(f"set/{name}")
    write_signed_image("set/good/favorite.png", index="4")
    Path("set/loss.csv").write_text(files.CSV_HEADER)
    dataset = data.load_dataset("set")
    assert len(dataset.images) == 3
    assert get_report_line(dataset, "written by nanoddpm").startswith("skipped 2 ")
    write_named_images("samples/0000.png", "progress/step-1.png")
    dataset = data.load_dataset("set")
    assert len(dataset.images) == 2
    assert get_report_line(dataset, "written by nanoddpm").startswith("skipped 5 ")
    assert not any("loss.csv" in line for line in dataset.report)


def test_single_color_images_are_reported_in_any_format():
    write_named_images("0.png", "1.png")
    values = np.random.default_rng(0).integers(0, 2, (16, 16)) * 4095
    for name, dtype in [("12.png", np.uint16), ("12.tif", np.uint16), ("32.tif", np.int32)]:
        save_image(Image.fromarray(values.astype(dtype)), f"set/{name}")
    icon = Image.new("RGBA", (16, 16))
    icon.paste("white", (4, 4, 12, 12))
    save_image(icon, "set/icon.png")
    line = get_report_line(data.load_dataset("set"), "single color")
    assert line.endswith("4 images: 12.png, 12.tif, 32.tif, icon.png")
    assert "icon" not in get_report_line(data.load_dataset("set", channels=4), "single color")


def test_memory_limit_counts_only_images(monkeypatch):
    monkeypatch.setattr(loading, "MAX_DATASET_BYTES", 2 * 4 * 16**2)
    for index in range(2):
        save_image(create_noise_image(index), f"set/{index}.png")
        Path(f"set/{index}.json").write_text("{}")
    assert len(data.load_dataset("set").images) == 2
    save_image(create_noise_image(2), "set/unnamed", format="PNG")
    with pytest.raises(InputError, match="3 images exceed the limit of 2"):
        data.load_dataset("set")


def test_threaded_scan_gives_the_same_dataset(monkeypatch):
    write_named_images(*(f"{name}/{index}.png" for name in ("cat", "dog") for index in range(4)))
    Path("set/empty.png").touch()
    expected = data.load_dataset("set")
    monkeypatch.setattr(scanning, "MIN_THREADED_BYTES", 0)
    dataset = data.load_dataset("set")
    assert torch.equal(dataset.images, expected.images) and dataset.report == expected.report
    assert torch.equal(dataset.labels, expected.labels)


def test_decoding_memory_does_not_grow_with_cpu_count(monkeypatch):
    for index in range(8):
        save_image(create_noise_image(index, 128), f"set/{index}.bmp")
    expected = data.load_dataset("set", 16).images
    thread_ids = set()
    load_square = loading.load_square

    def load_slowly(path, size):
        thread_ids.add(threading.get_ident())
        time.sleep(0.02)
        return load_square(path, size)

    monkeypatch.setattr(loading, "load_square", load_slowly)
    monkeypatch.setattr(loading, "get_cpu_count", lambda: 16)
    monkeypatch.setattr(loading, "MAX_DECODING_PIXELS", 2 * 128**2)
    assert torch.equal(data.load_dataset("set", 16).images, expected)
    assert len(thread_ids) == 2


def test_rename_changes_neither_tensors_nor_digests():
    write_named_images("cat/0.png", "cat/1.png", "dog/a.png", "dog/b.png")
    shutil.copy("set/cat/0.png", "set/dog/c.png")
    before = data.load_dataset("set")
    Path("set/cat/0.png").rename("set/cat/9.png")
    Path("set/dog/a.png").rename("set/dog/z.png")
    Path("set/dog/c.png").rename("set/0_dog.png")
    after = data.load_dataset(Path("set").rename("moved"))
    assert torch.equal(before.images, after.images) and torch.equal(before.labels, after.labels)
    assert (before.image_digest, before.label_digest) == (after.image_digest, after.label_digest)


def test_digests_follow_content_and_labels_separately():
    write_named_images("cat/0.png", "cat/1.png", "dog/2.png", "dog/3.png")
    original = data.load_dataset("set")
    contents = (path.read_bytes() for path in Path("set").rglob("*.png"))
    digests = sorted(hashlib.sha256(content).hexdigest() for content in contents)
    assert original.image_digest == hashlib.sha256("".join(digests).encode()).hexdigest()
    assert data.load_dataset("set", 32).image_digest == original.image_digest
    label_digests = {original.label_digest}
    for change in (
        lambda: Path("set/cat/0.txt").write_text("tabby"),
        lambda: Path("set/cat/1.png").rename("set/dog/1.png"),
    ):
        change()
        changed = data.load_dataset("set", vocabulary=original.vocabulary)
        assert changed.image_digest == original.image_digest
        assert changed.label_digest == data.load_dataset("set").label_digest
        label_digests.add(changed.label_digest)
    assert len(label_digests) == 3
    shutil.copy("set/dog/2.png", "set/dog/4.png")
    assert data.load_dataset("set").image_digest != original.image_digest


# ---- Labels and prompts ----


def get_image_tokens(dataset):
    """Return the tokens of each image of `write_named_images`, in the order of its arguments."""
    originals = [create_noise_image(seed) for seed in range(len(dataset.images))]
    rows = [
        int((dataset.images == pixels[:3]).flatten(1).all(1).nonzero())
        for pixels in data.stack_images(originals)
    ]
    return [" ".join(np.array(dataset.vocabulary)[dataset.labels[row].numpy()]) for row in rows]


def parse_dataset_prompt(prompt, dataset):
    multi_hot = dataset.labels.long().numpy()
    cooccurrence = multi_hot.T @ multi_hot
    indices, lines = parse_prompt(prompt, dataset.vocabulary, cooccurrence, len(multi_hot))
    return [dataset.vocabulary[index] for index in indices], lines


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["type1_00{}", "type2_00{}", "type3_00{}"], ["type1", "type2", "type3"]),
        (["00{}-type1", "00{}-type2"], ["type1", "type2"]),
        (["Cat0{}", "dog0{}_flipped"], ["cat", "dog flipped"]),
        (["2cats, 3d render, red ({})", "blue {}"], ["2cats 3d red render", "blue"]),
        (["IMG_000{}", "IMG_001{}"], ["", ""]),
        (["x/1f60{}", "y/1f60{}"], ["x", "y"]),
        (["0/img{}", "17/img{}", "+/img{}", "😎/img{}"], ["0", "17", "+", "😎"]),
        (["n01440764/n01440764_{}", "n02/{}", "other/{}"], ["n01440764", "n02", "other"]),
        (["hat_{}", "no hat {}", "without a hat {}"], ["hat", "no_hat", "without_hat"]),
        (["cat and the dog {}", "a bird {}"], ["cat dog", "bird"]),
        (["a_{}", "b_{}"], ["a", "b"]),
        (["light_on_{}", "light_off_{}"], ["on", "off"]),
        (["a_bold_{}", "b_bold_{}", "c_thin_{}"], ["a bold", "b bold", "c thin"]),
        (["Straße-КОТ_猫 बिल्ली {}", "CAFE\u0301 {}"], ["strasse кот बिल्ली 猫", "café"]),
    ],
)
def test_names_give_tokens(patterns, expected):
    write_named_images(*(f"{pattern.format(i)}.png" for i in range(2) for pattern in patterns))
    dataset = data.load_dataset("set")
    assert get_image_tokens(dataset) == 2 * expected
    resumed = data.load_dataset("set", vocabulary=dataset.vocabulary)
    assert torch.equal(resumed.labels, dataset.labels)


@pytest.mark.parametrize(
    "names",
    [
        ["hat", "no_hat"],
        ["hat", "no hat", "cap"],
        ["with_mask", "without_mask"],
        ["dog", "hot-dog", "not hot dog"],
        ["in_focus", "out_of_focus"],
        ["cat_dog", "dog_cat"],
        ["red_car", "red_bus", "blue_car"],
        ["yes", "no"],
        ["on", "off"],
        ["a", "b"],
        ["c", "c++"],
        ["-1", "1", "1.5"],
        ["cat", "cats", "cat 2"],
        ["17", "N01440764", "+"],
    ],
)
def test_directory_name_selects_its_class(names):
    write_named_images(*(f"{name}/{index}.png" for index in range(2) for name in names))
    dataset = data.load_dataset("set")
    image_tokens = [set(tokens.split()) for tokens in get_image_tokens(dataset)]
    for name in names:
        prompt_tokens = set(parse_dataset_prompt(name, dataset)[0])
        matches = [prompt_tokens <= tokens for tokens in image_tokens]
        assert matches == [other == name for other in 2 * names]


def test_uuid_names_give_no_tokens():
    random = np.random.default_rng(SEED)
    identifiers = [uuid.UUID(bytes=random.bytes(16), version=4) for _ in range(300)]
    write_named_images(*(f"{str(name).upper()}_{i}.png" for name in identifiers for i in range(2)))
    assert data.load_dataset("set").vocabulary == []


@posix_only
@pytest.mark.parametrize("link_name", ["a_link", "latest"])
def test_linked_directory_keeps_its_own_name(link_name):
    write_named_images("pets/cats/0.png", "pets/cats/1.png", "dogs/0.png", "dogs/1.png")
    Path("set", link_name).symlink_to("pets/cats")
    assert get_image_tokens(data.load_dataset("set")) == ["cats pets", "cats pets", "dogs", "dogs"]


def test_vocabulary_keeps_the_most_frequent_informative_tokens(monkeypatch):
    write_named_images(*(f"pets/{name}.png" for name in ["cat_red", "Cat_big", "dog_red", "cat"]))
    dataset = data.load_dataset("set")
    assert get_image_tokens(dataset) == ["cat red", "cat", "red", "cat"]
    assert dataset.report == [
        "kept 2 tokens: cat (3), red (2)",
        "dropped 1 token (in every image): pets",
        "dropped 2 tokens (in only one image): big, dog",
    ]
    monkeypatch.setattr(labels, "MAX_VOCABULARY_SIZE", 1)
    assert data.load_dataset("set").vocabulary == ["cat"]


def test_given_vocabulary_may_have_stop_words_and_negations():
    write_named_images("face_with_hat.png", "face_without_mouth.png", "no_hat/0.png")
    vocabulary = ["without", "with", "no", "mouth", "hat", "absent"]
    dataset = data.load_dataset("set", vocabulary=vocabulary)
    assert dataset.vocabulary == vocabulary
    assert get_image_tokens(dataset) == ["with hat", "without mouth", "no hat"]


@pytest.mark.parametrize("suffix", [".txt", ".TXT", ".caption", ".png.txt", ".PNG.caption"])
def test_caption_files_are_read(suffix):
    write_named_images("0.png", "1.png", "2.png", "3.png")
    for index, text in enumerate(
        ["café\nrouge 7", "\ufeffCafe\u0301, rouge. 7\r\n", *["BMW X5 in the snow"] * 2]
    ):
        Path(f"set/{index}{suffix}").write_bytes(text.encode())
    dataset = data.load_dataset("set")
    assert get_image_tokens(dataset) == 2 * ["7 café rouge"] + 2 * ["bmw snow x5"]
    assert not any("did not read" in line for line in dataset.report)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("café", "cp1252"), ("cat", "utf-16"), ("cat", "utf-16-le"), ("кот", "utf-16-be")],
)
def test_caption_in_another_encoding_is_rejected_only_if_needed(text, encoding):
    write_named_images("0.png", "1.png")
    Path("set/1.txt").write_text(text, encoding)
    with pytest.raises(InputError, match="1.txt is not UTF-8"):
        data.load_dataset("set")
    assert data.load_dataset("set", vocabulary=[]).labels.shape == (2, 0)


def test_metadata_jsonl_is_read_and_other_metadata_reported():
    write_named_images(*(f"train/images/{index}.png" for index in range(4)))
    rows = [
        {"file_name": "images/0.png", "text": "red"},
        {"file_name": "./images/1.png", "text": ["red", "round"]},
        {"file_name": "images\\2.png", "text": "round"},
        {"file_name": "images/3.png", "caption": "red"},
        {"file_name": "missing.png", "text": "red"},
    ]
    path = Path("set/train/metadata.jsonl")
    path.write_text("\r\n".join(map(json.dumps, rows)) + "\n\n", "utf-8-sig", newline="")
    Path("set/metadata.csv").write_text("file_name,text")
    dataset = data.load_dataset("set")
    assert get_image_tokens(dataset) == ["red", "red round", "round", ""]
    assert get_report_line(dataset, "metadata.jsonl").endswith(": 4, 5")
    assert "did not read" in get_report_line(dataset, "metadata.csv")
    for line in ("{", "[]"):
        path.write_text(f"{{}}\n{line}")
        with pytest.raises(InputError, match="metadata.jsonl, line 2"):
            data.load_dataset("set")
    assert len(data.load_dataset("set", vocabulary=[]).images) == 4


PROMPT_VOCABULARY = sorted(
    ["a", "and", "with", "halo", "sunglasses", "smiling", "crying", "winking", "grinning", "hat"]
    + ["tears", "unhappy", "smirking", "puppy", "type1", "without_mouth"]
)


@pytest.mark.parametrize(
    ("prompt", "expected", "printed"),
    [
        ("HALO,sunglasses", "halo sunglasses", ""),
        ("with a halo and sunglasses", "halo sunglasses", "ignored in the prompt: with, a, and"),
        ("a", "a", ""),
        ("photo of sks, halo.", "halo", "ignored in the prompt: photo, of, sks"),
        ("smile", "smiling", "using 'smiling' for 'smile'"),
        ("smiles", "smiling", "using 'smiling' for 'smiles'"),
        ("cried", "crying", "using 'crying' for 'cried'"),
        ("wink", "winking", "using 'winking' for 'wink'"),
        ("grin", "grinning", "using 'grinning' for 'grin'"),
        ("tear", "tears", "using 'tears' for 'tear'"),
        ("puppies", "puppy", "using 'puppy' for 'puppies'"),
        ("glasses", "sunglasses", "using 'sunglasses' for 'glasses'"),
        ("Hat01", "hat", "using 'hat' for 'hat01'"),
        ("no mouth", "without_mouth", "using 'without_mouth' for 'no_mouth'"),
        ("halo😎\ufe0f", "halo smiling sunglasses", "'smiling face with sunglasses' for '😎'"),
        ("halo without a hat", "halo", "without_hat (use --negative hat)"),
    ],
)
def test_prompt_selects_evident_tokens(prompt, expected, printed):
    indices, lines = parse_prompt(prompt, PROMPT_VOCABULARY, None, None)
    assert indices == [PROMPT_VOCABULARY.index(token) for token in expected.split()]
    assert printed in "\n".join(lines) and bool(lines) == bool(printed)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("halp", r"halp \(nearest: halo\)"),
        ("a zebra", "a, zebra; --words"),
        ("king", "no known token"),
        ("happy", "no known token"),
        ("hate", "no known token"),
        ("type2", r"nearest: type1"),
        ("no hat", "--negative hat"),
        ("halo -hat", "--negative hat"),
        (",", "no words"),
        ("", "no words"),
    ],
)
def test_prompt_without_known_token_is_rejected(prompt, message):
    with pytest.raises(InputError, match=message):
        parse_prompt(prompt, PROMPT_VOCABULARY, None, None)
    with pytest.raises(InputError, match="no vocabulary"):
        parse_prompt(prompt, [], None, None)


def test_common_token_is_ignored_only_where_implied():
    names = ["face with halo", "face and sunglasses", "face", "face, hat", "ghost, hat"]
    write_named_images(*(f"{name} {index}.png" for name in names for index in range(2)))
    dataset = data.load_dataset("set")
    for prompt, expected in [
        ("a face with a halo and sunglasses", ["halo", "sunglasses"]),
        ("face", ["face"]),
        ("a face with a hat", ["face", "hat"]),
        ("ghost hat", ["ghost", "hat"]),
    ]:
        assert parse_dataset_prompt(prompt, dataset)[0] == expected


def test_one_of_two_equivalent_common_tokens_is_kept():
    cooccurrence = np.full((2, 2), 9)
    assert len(parse_prompt("tabby cat", ["cat", "tabby"], cooccurrence, 10)[0]) == 1


# ---- Batches, and tensors to images ----


@pytest.mark.parametrize("mirror", [False, True])
def test_batch_holds_windows_of_the_images_with_their_labels(mirror):
    pixels = data.stack_images([create_noise_image(0), create_noise_image(1)])[:, :3]
    dataset = data.Dataset(pixels, torch.eye(2, dtype=torch.bool), ["a", "b"])
    x0, conditioning = data.get_batch(dataset, 200, torch.tensor([0, 4, 9]), 7, mirror)
    pairs = zip(conditioning["labels"].argmax(1), conditioning["row_offset"], strict=True)
    expected = torch.stack([pixels[index, :, row : row + 7] / 127.5 - 1 for index, row in pairs])
    is_same = (x0 == expected).flatten(1).all(1)
    is_flipped = (x0.flip(-1) == expected).flatten(1).all(1)
    assert (is_same | is_flipped).all()
    assert is_flipped.float().mean() == pytest.approx(mirror / 2, abs=0.15)
    assert conditioning["row_offset"].unique().tolist() == [0, 4, 9]
    assert conditioning["labels"].any(0).all()


def test_get_batch_never_reads_from_the_device():
    pixels = torch.empty(2, 4, 16, 16, dtype=torch.uint8, device="meta")
    dataset = data.Dataset(pixels, torch.empty(2, 1, dtype=torch.bool, device="meta"), ["a"])
    x0, _ = data.get_batch(dataset, 5, torch.tensor([0, 8], device="meta"), 8, True)
    assert x0.shape == (5, 4, 8, 16)


def test_every_alpha_survives_a_round_trip_and_small_errors_are_rounded():
    ramp = Image.new("RGBA", (16, 16), (200, 100, 0))
    ramp.putalpha(Image.fromarray(np.arange(256, dtype=np.uint8).reshape(16, 16)))
    x = data.normalize(data.stack_images([ramp]))
    restored = get_pixels(data.convert_to_images(x)[0])
    assert (restored[..., 3] == get_pixels(ramp)[..., 3]).all()
    assert np.abs(restored - get_pixels(ramp))[4:].max() <= 2  # no white fringe in the colors
    assert data.convert_to_images(0.95 * x)[0].getchannel("A").getextrema() == (0, 255)
    binary = get_pixels(data.convert_to_images(x, binary_alpha=True)[0])
    assert (binary[:8] == 0).all() and np.abs(binary[8:] - (200, 100, 0, 255)).max() <= 1


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_samples_keep_the_palette_and_binary_alpha(mode):
    sprites = [create_sprite(seed).convert(mode) for seed in range(3)]
    pixels = data.stack_images(sprites)[:, : len(mode)]
    palette = data.find_palette(pixels)
    binary_alpha = data.has_binary_alpha(pixels)
    assert palette.shape == (6, len(mode)) and binary_alpha == (mode == "RGBA")
    x = data.normalize(pixels)
    noisy = x + 0.02 * torch.randn_like(x)
    assert data.convert_to_images(noisy, palette, binary_alpha) == sprites
    colors = {color for _, color in sprites[0].getcolors()}
    for image in data.convert_to_images(torch.randn_like(x), palette, binary_alpha):
        assert {color for _, color in image.getcolors()} <= colors


def test_palette_and_binary_alpha_cover_the_whole_dataset():
    pixels = torch.full((300, 4, 2, 2), 255, dtype=torch.uint8)
    pixels[:256, 0] = torch.arange(256).view(-1, 1, 1)
    palette = data.find_palette(pixels)
    assert len(palette) == 256 and data.has_binary_alpha(pixels)
    restored = data.convert_to_images(data.normalize(pixels), palette, True)
    assert torch.equal(data.stack_images(restored), pixels)
    pixels[-1, 3, 0, 0] = 254
    assert data.find_palette(pixels) is None and not data.has_binary_alpha(pixels)


@pytest.mark.parametrize("color", ["white", "black"])
def test_white_and_black_icons_are_visible_in_a_grid(color):
    icon = Image.new("RGBA", (16, 16))
    icon.paste(color, (4, 4, 12, 12))
    images = data.convert_to_images(data.normalize(data.stack_images([icon])))
    pixels = get_pixels(data.grid(images))
    assert np.abs(pixels[32, 32] - pixels[0, 0]).min() > 40


@pytest.mark.parametrize(("size", "scale"), [(16, 4), (28, 3), (48, 2), (64, 1), (96, 1)])
def test_grid_enlarges_small_images_by_a_whole_factor(size, scale):
    images = [create_noise_image(seed, size) for seed in range(3)]
    pixels = get_pixels(data.grid(images, columns=2))
    cell = size * scale
    assert pixels.shape == (2 * cell, 2 * cell, 3)
    assert (pixels[cell:, :cell] == get_pixels(images[2]).repeat(scale, 0).repeat(scale, 1)).all()


# ---- train.py ----


class Killed(BaseException):
    pass


def raise_killed(*arguments):
    raise Killed


@pytest.fixture
def tiny_preset(monkeypatch):
    monkeypatch.setitem(train.PRESETS, "default", TINY)


@contextmanager
def interrupt_at(stop_step):
    """Send a run the equivalent of Ctrl-C at that step, and expect it to stop."""
    log_step = logs.StepLogger.log_step

    def log_and_interrupt(logger, step, loss):
        log_step(logger, step, loss)
        if step == stop_step:
            logger.interrupt.record_signal(signal.SIGINT)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(logs.StepLogger, "log_step", log_and_interrupt)
        yield


def are_weights_equal(path_a, path_b):
    a, b = checkpoint.read(path_a)["weights"], checkpoint.read(path_b)["weights"]
    return all(torch.equal(a[name], b[name]) for name in a)


def record_training_losses(monkeypatch):
    """Return a list that gets (x0, conditioning) from each training call of Diffusion.loss."""
    calls, loss = [], ddpm.Diffusion.loss

    def record_loss(diffusion, network, x0, **conditioning):
        if torch.is_grad_enabled():
            calls.append((x0, conditioning))
        return loss(diffusion, network, x0, **conditioning)

    monkeypatch.setattr(ddpm.Diffusion, "loss", record_loss)
    return calls


def test_black_and_white_come_back_unsplit_at_their_frequencies(shades_checkpoint):
    pixels = generate_pixels(shades_checkpoint, n=100, steps=25)
    shades = pixels.mean((1, 2, 3))
    assert ((shades < 25) | (shades > 230)).mean() > 0.95 and 25 <= (shades < 25).sum() <= 75
    assert checkpoint.load(shades_checkpoint).window < 8 and get_split_fraction(pixels) <= 0.03


def test_one_image_comes_back_with_its_alpha_and_is_reported_as_copied(capsys):
    sprite = Image.new("RGBA", (16, 16))
    ImageDraw.Draw(sprite).rectangle((4, 2, 11, 9), "orange")
    train_tiny(save_image(sprite, "one/a.png").parent, steps=200, copy_samples=10)
    assert (generate_pixels("ema.pt", n=2, steps=10) == get_pixels(sprite)).all(3).mean() > 0.98
    assert re.search("copies: 100%.*--window", capsys.readouterr().out.splitlines()[-1])


def test_the_copy_rate_is_that_of_sample_and_novelty(capsys):
    for index in range(4):
        save_image(
            create_noise_image(index, 2).resize((16, 16), Image.Resampling.BILINEAR),
            f"set/{index}.png",
        )
    train_tiny("set", steps=120, clusters=1, copy_samples=None, device="cpu")
    percent = int(re.search(r"copies: (\d+)%", capsys.readouterr().out)[1])
    run_main(sample, "--ckpt ema.pt --n 100 --seed 0 --device cpu")
    run_main(novelty, "--data set --samples samples")
    assert 0 < percent < 100 and f"copies: {percent} of 100" in capsys.readouterr().out
    assert Path("progress/loss.csv").read_text().endswith(f",{percent / 100:.2f}\n")
    assert f'"copies":{percent / 100}' in Path("progress/index.html").read_text("utf-8")


def test_the_loop_calls_the_loss_on_real_windows_with_dropped_labels(monkeypatch):
    calls = record_training_losses(monkeypatch)
    for name, index in product(["a1x", "b2x"], range(2)):
        save_image(create_noise_image(ord(name[0])), f"set/{name}/{index}.png")
    train_tiny("set", steps=2, batch=1000, window=8, previews=False, device="cpu")
    (x0, conditioning), (later_x0, _) = calls
    assert len(x0) == 2000 and not torch.equal(x0, later_x0)
    tokens, cluster = conditioning["labels"].split(2, dim=1)
    config = train.TrainingConfig()
    kept = (1 - config.condition_dropout) * (1 - config.token_dropout)
    assert tokens.sum(1).mean().item() == pytest.approx(kept, abs=0.04)
    assert cluster.sum(1).mean().item() == pytest.approx(1 - config.cluster_dropout, abs=0.04)
    real = data.normalize(data.stack_images([create_noise_image(ord(c)) for c in "ab"])[:, :3])
    for index in tokens.any(1).nonzero()[:50, 0]:
        offset = conditioning["row_offset"][index]
        assert torch.equal(x0[index], real[tokens[index].argmax(), :, offset : offset + 8])
    assert conditioning["row_offset"].unique().tolist() == [0, 4, 8]


def test_a_gradient_step_clears_clips_and_descends():
    layer = unet.zero_init(nn.Linear(2, 1, bias=False))
    layer.weight.grad = torch.tensor([[100.0, 0]])  # left over from an earlier step
    optimizer = torch.optim.SGD([{"params": layer.parameters(), "lr_factor": 2}])
    config = train.TrainingConfig(steps=1000, lr=0.5)
    loss = layer(torch.tensor([30.0, 40])).sum()
    train.take_gradient_step(loss, layer, optimizer, torch.tensor(100.0), config)
    assert layer.weight[0].tolist() == pytest.approx([-0.6, -0.8])


def test_ema_and_learning_rate_follow_their_formulas():
    ema, network = nn.Linear(1, 1), nn.Linear(1, 1)
    for step, decay in [(5000, 0.99), (11, 0.5), (1, 0)]:
        expected = decay * ema.weight + (1 - decay) * network.weight
        train.update_ema(ema, network, torch.tensor(float(step)), 0.99)
        assert torch.allclose(ema.weight, expected, atol=1e-6)
    config = train.TrainingConfig(steps=1000, lr=1, warmup_steps=30, lr_decay_fraction=0.5)
    rates = train.get_learning_rate(torch.tensor([1.0, 251, 751, 1000]), config)
    assert rates.tolist() == pytest.approx([1 / 30, 1, 0.5, 1 / 500])


def test_the_configuration_is_resolved_printed_and_kept(shades_directory, monkeypatch, capsys):
    monkeypatch.setattr(train, "MIN_STEPS", 1)
    monkeypatch.setattr(train, "STEPS_PER_IMAGE", 2)
    run_main(train, "--copy-samples 0 --schedule linear --data", shades_directory)
    first, second, *_ = capsys.readouterr().out.splitlines()
    saved = checkpoint.read("resume.pt")
    assert first.startswith("6 images, 12 steps") and saved["step"] == 12
    assert second == "size 16, window of 6 rows, 2 clusters, linear schedule shifted by 2"
    assert [name for name, value in saved["settings"]["config"].items() if value is None] == [
        "start"
    ]
    run_main(sample, "--words --ckpt ema.pt")
    assert capsys.readouterr().out == "black white\n"


def test_every_field_is_a_flag_and_the_common_ones_come_first(capsys):
    with pytest.raises(SystemExit):
        run_main(train, "--help")
    common, advanced = capsys.readouterr().out.split("\noptions:")[1].split("advanced options:")
    assert all(
        cli.get_flag_name(field) in common + advanced for field in fields(train.TrainingConfig)
    )
    assert all(f"--{name} " in common for name in ("data", "steps", "size", "window", "from"))
    assert "--T " in advanced and "--no-gate" in advanced


@pytest.mark.parametrize(
    "flags",
    [
        "--preset classic --size 16 --batch 1 --widths 8 16 32 --bottleneck 8",
        "--preset gpu --size 16 --batch 2",
        "--preset baseline --batch 2",
        "--size 28 --batch 64 --predict v --variance learned",
        "--predict eps --variance beta --T 7 --clusters 1 --no-tokens --grad-clip 0 --ema-decay 0",
        "--window 7 --mirror --schedule linear --variance learned",
        "--schedule flow --predict flow --optimizer adam --no-bf16 --attention",
    ],
)
def test_presets_and_options_train_and_generate(shades_directory, flags, tiny_preset):
    run_main(train, "--steps 5 --copy-samples 0 --no-previews --data", shades_directory, flags)
    model = checkpoint.load("ema.pt")
    assert (model.vocabulary == []) == bool(re.search("classic|baseline|no-tokens", flags))
    for name in solvers.SAMPLERS:
        prompt = " ".join(model.vocabulary[:1]) or None
        (image,) = sample.generate(model, sample.Request(n=1, sampler=name, steps=3, prompt=prompt))
        assert image.size == (model.size, model.size)
    assert model.network.output_conv.weight.any()


def test_the_baseline_is_the_papers_method(shades_directory):
    model = train.train(shades_directory, preset="baseline", steps=1, previews=False, size=16)
    diffusion = model.diffusion
    assert torch.equal(diffusion.alpha_bar.cpu(), ddpm.linear_schedule(1000))
    assert replace(diffusion, alpha_bar=None) == ddpm.Diffusion(None)  # eps, uniform t, plain MSE
    assert (
        model.window == 16 and len(model.network.embedding.labels) == 0 and not model.network.gate
    )
    assert all("exp_avg" in state for state in checkpoint.read("resume.pt")["optimizer"].values())
    calls = []
    model = replace(model, network=lambda x, t, **conditioning: calls.append(t.item()) or 0 * x)
    list(sample.generate(model, sample.Request(n=1)))
    assert calls == list(range(1000, 0, -1))


def test_a_schedule_that_reaches_zero_is_rejected(shades_directory, monkeypatch):
    monkeypatch.setitem(ddpm.SCHEDULES, "line", lambda steps: torch.linspace(1, 0, steps + 1))
    assert "stay above 0" in capture_cli_error(train, "--schedule line --data", shades_directory)


def test_non_finite_samples_are_an_error(random_checkpoint):
    saved = checkpoint.read(random_checkpoint)
    saved["settings"]["alpha_bar"][-1] = 0.0
    torch.save(saved, "zero.pt")
    assert "not finite" in capture_cli_error(sample, "--ckpt zero.pt --steps 3")
    assert not list(Path().glob("samples/*"))


def test_a_bug_keeps_its_traceback(shades_directory, monkeypatch, tiny_preset):
    for error in (
        ValueError("too many values to unpack"),
        RuntimeError("an illegal memory access"),
    ):
        monkeypatch.setattr(
            ddpm.Diffusion, "q_sample", lambda *args, e=error: (_ for _ in ()).throw(e)
        )
        with pytest.raises(type(error)):
            run_main(train, "--data", shades_directory)


def test_out_of_memory_is_one_line(shades_directory, monkeypatch, tiny_preset):
    monkeypatch.setattr(data, "get_batch", lambda *args: torch.empty(2**60, dtype=torch.uint8))
    assert "out of memory" in capture_cli_error(train, "--data", shades_directory)
    assert errors.is_out_of_memory(torch.OutOfMemoryError())
    assert errors.is_out_of_memory(RuntimeError("Invalid buffer size: 20.00 GB"))


class FlatNetwork(nn.Module):
    """An MLP with an unused layer, BatchNorm and dropout, and no constructor arguments."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(3, 3)
        self.layers = nn.Sequential(
            nn.Linear(768, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 768)
        )

    def forward(self, x, t, **conditioning):
        return self.layers(x.flatten(1)).view_as(x)


def test_a_registered_network_trains_resumes_and_generates(shades_directory, monkeypatch):
    monkeypatch.setitem(unet.NETWORKS, "flat", FlatNetwork)
    train_flat = partial(
        train.train, shades_directory, network="flat", steps=20, copy_samples=0, device="cpu"
    )
    with interrupt_at(7):
        train_flat()
    train_flat()
    train_flat(out="whole")
    assert are_weights_equal("ema.pt", "whole/ema.pt")
    assert checkpoint.read("ema.pt")["weights"]["layers.1.running_mean"].any()
    assert (
        generate_pixels("ema.pt", n=1, steps=3) == generate_pixels("ema.pt", n=5, steps=3)[:1]
    ).all()
    monkeypatch.setitem(unet.NETWORKS, "flat", nn.Identity)
    assert "do not fit Identity" in capture_cli_error(sample, "--ckpt ema.pt")
    monkeypatch.delitem(unet.NETWORKS, "flat")
    assert "needs the network 'flat'" in capture_cli_error(sample, "--ckpt ema.pt")
    assert "flat" in capture_cli_error(train, "--data", shades_directory)


def test_previews_do_not_affect_the_weights(shades_directory, monkeypatch):
    train_tiny(shades_directory, "few", steps=40, device="cpu")
    monkeypatch.setattr(train, "MIN_CHECKPOINT_INTERVAL", 1)
    monkeypatch.setattr(train, "CHECKPOINT_COUNT", 10)
    train_tiny(shades_directory, "many", steps=40, device="cpu")
    assert are_weights_equal("few/ema.pt", "many/ema.pt")
    grids = sorted(Path("many/progress").glob("step-*.png"))
    assert len(grids) == 10 and get_pixels(grids[0]).shape == (64, 640, 3)
    with Image.open("many/progress/training.gif") as animation:
        assert animation.n_frames > 1
    table = np.genfromtxt("many/progress/loss.csv", delimiter=",", names=True)
    assert table["step"].tolist() == list(range(4, 41, 4)) and table["loss"][-1] < table["loss"][0]


# ---- Stopping, resuming and fine-tuning ----


def test_resume_is_bit_exact_after_crash_before_each_write(shades_directory, monkeypatch):
    monkeypatch.setattr(train, "MIN_CHECKPOINT_INTERVAL", 2)
    write_atomically, writes, crash_index = files.write_atomically, [], 0

    def write_or_crash(path, content):
        writes.append(path)
        if len(writes) == crash_index:
            raise Killed
        write_atomically(path, content)

    monkeypatch.setattr(files, "write_atomically", write_or_crash)
    run = partial(train_tiny, shades_directory, steps=4, device="cpu")
    run("whole")
    for crash_index in range(1, len(writes) + 1):
        writes.clear()
        with pytest.raises(Killed):
            run(str(crash_index))
        run(str(crash_index))
        assert are_weights_equal("whole/ema.pt", f"{crash_index}/ema.pt")
        assert Path(f"{crash_index}/progress/loss.csv").read_text().count("\n") == 3


@posix_only
def test_signals_and_a_closed_pipe_lose_nothing(shades_directory):
    flags = split_arguments(
        "--steps 150 --batch 2 --device cpu --copy-samples 0 --data", shades_directory
    )
    command = [sys.executable, ROOT / "train.py", *flags]
    restore_hangup = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # even under nohup
    step = 0
    for number in (signal.SIGINT, signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE):
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, preexec_fn=restore_hangup
        ) as job:
            if number == signal.SIGPIPE:
                job.stdout.close()
            else:
                assert "6 images" in job.stdout.readline()
                job.send_signal(number)
            assert job.wait() == (-9 if number == signal.SIGKILL else 128 + number)
        previous_step, step = step, checkpoint.read("resume.pt")["step"]
        assert (step > previous_step) == (number != signal.SIGKILL)
    train.main(flags)
    train.main([*flags, "--out", "whole"])
    assert are_weights_equal("ema.pt", "whole/ema.pt")


def test_finished_longer_conflicting_and_overwritten_runs(shades_directory, capsys, tiny_preset):
    command = ("--steps 2 --data", shades_directory)
    run_main(train, *command)
    shutil.copy("ema.pt", "first.pt")
    Path("ema.pt").unlink()
    run_main(train, *command)
    assert "is finished" in capsys.readouterr().out
    for flags in ["--predict v", "--size 24", "--mirror", "--clusters 3", "--window 16", "--T 9"]:
        assert re.search(f"{flags}.*--out.*--overwrite", capture_cli_error(train, *command, flags))
    assert are_weights_equal("ema.pt", "first.pt")
    run_main(train, *command, "--steps 4")
    assert "resuming at step 2" in capsys.readouterr().out
    assert not are_weights_equal("ema.pt", "first.pt")
    run_main(train, "--steps 1 --window 0 --overwrite --data", shades_directory)
    run_main(train, "--steps 1 --window 0 --data", shades_directory)
    assert [path.name for path in Path("progress").glob("step-*")] == ["step-000001.png"]
    Path("resume.pt").unlink()
    assert "--overwrite" in capture_cli_error(train, *command)


def test_a_run_is_tied_to_file_contents_and_labels_but_not_to_order(tiny_preset):
    for index in range(4):
        save_image(create_noise_image(index), f"set/{index}.png")
    train_tiny("set", "whole", steps=4, device="cpu")
    with interrupt_at(2):
        train_tiny("set", steps=4, device="cpu")
    Path("set/0.png").rename("set/9.png")
    for name in ("1", "2"):
        Path(f"set/{name}.txt").write_text("cat")
    assert re.search("labels.*--from", capture_cli_error(train, "--data set"))
    for name in ("1", "2"):
        Path(f"set/{name}.txt").unlink()
    extra_path = save_image(create_noise_image(5), "set/5.png")
    assert re.search("images.*--from", capture_cli_error(train, "--data set"))
    extra_path.unlink()
    train_tiny("set", device="cpu")
    assert are_weights_equal("ema.pt", "whole/ema.pt")


def test_a_resumed_run_keeps_its_configuration_and_reports_edited_defaults(
    shades_directory, monkeypatch, capsys
):
    flags = {"steps": 7, "lr": 0.001, "mirror": True, "window": 8, "predict": "v", "device": "cpu"}
    with interrupt_at(1):
        train_tiny(shades_directory, **flags)
    train_tiny(shades_directory, "whole", **flags)
    monkeypatch.setitem(ddpm.SCHEDULES, "cosine", ddpm.linear_schedule)
    monkeypatch.setitem(train.PRESETS, "default", {"attention_head_count": 2, "ema_decay": 0.5})
    run_main(train, "--device cpu --data", shades_directory)
    assert are_weights_equal("ema.pt", "whole/ema.pt")
    assert re.search(r"--mirror .*--ema-decay 0.99 \(default: 0.5\)", capsys.readouterr().out)


def test_no_model_is_lost_to_overwrite_or_to_a_restored_backup(
    shades_directory, monkeypatch, capsys
):
    train_tiny(shades_directory, steps=2)
    first = Path("ema.pt").read_bytes()
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(train, "take_gradient_step", raise_killed)
        train_tiny(shades_directory, steps=3, overwrite=True)
    assert Path("ema.pt").read_bytes() == first and checkpoint.read("resume.pt")["step"] == 2
    assert "No checkpoint of this run" in Path("progress/index.html").read_text("utf-8")
    train_tiny(shades_directory)
    assert re.search(
        "finished.*started at 2.*not the later --overwrite run", capsys.readouterr().out
    )
    train_tiny(shades_directory, steps=3, overwrite=True)
    assert Path("ema-2.pt").read_bytes() == first != Path("ema.pt").read_bytes()
    Path("ema-2.pt").replace("ema.pt")
    train_tiny(shades_directory)
    assert (
        Path("ema.pt").read_bytes() == first and "later --overwrite" not in capsys.readouterr().out
    )
    train_tiny(shades_directory, steps=4)
    train_tiny(shades_directory, steps=5)
    assert Path("ema-2.pt").read_bytes() == first and not Path("ema-3.pt").exists()


def test_the_users_files_are_never_replaced_or_deleted(shades_directory):
    names = ["step-by-step.png", "step-000002.png", "index.html", "loss.csv", "training.gif"]
    paths = [Path("progress", name) for name in names]
    paths += [Path("samples", name) for name in ("grid.png", "walk-0000.gif", "novelty.png")]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    for _ in range(2):
        train_tiny(shades_directory, steps=2, overwrite=True)
        run_main(sample, "--ckpt ema.pt --steps 2 --gif")
        run_main(novelty, "--samples samples --data", shades_directory)
    assert all(path.read_text() == "mine" for path in paths)
    assert len(list(Path().glob("[ps]*/*-2.*"))) == 7 and not list(Path().glob("[ps]*/*-3.*"))
    copy_path = shutil.copy("progress/step-000002-2.png", Path("progress/step-000002-best.png"))
    train_tiny(shades_directory)
    train_tiny(shades_directory, steps=1, overwrite=True)
    assert Path(copy_path).exists()


def test_our_output_inside_the_dataset_does_not_block_a_resume(tiny_preset):
    for index, name in enumerate(["samples/a.png", "samples/b.png", "progress/step-1.png"]):
        save_image(create_noise_image(index), name)
    for steps in (2, 3):
        run_main(train, f"--data . --steps {steps}")
        run_main(sample, "--ckpt ema.pt --n 2 --steps 2 --gif")
        run_main(novelty, "--data . --samples samples")
    assert checkpoint.read("resume.pt")["step"] == 3 and len(data.load_dataset(".").images) == 3


def test_the_page_status_follows_the_checkpoint(shades_directory, monkeypatch):
    def read_page():
        return Path("progress/index.html").read_text("utf-8")

    with interrupt_at(2):
        train_tiny(shades_directory, steps=4)
    assert "stopped, and is saved at step 2 of 4" in read_page()
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(runs.RunDirectory, "save", raise_killed)
        train_tiny(shades_directory)
    assert "saved at step 2 of 4" in read_page()
    train_tiny(shades_directory)
    assert "finished, at step 4" in read_page()


def test_a_file_that_a_viewer_holds_briefly_is_still_replaced(monkeypatch):
    original_replace, failures = os.replace, [PermissionError(13, "in use")] * 2

    def replace_as_on_windows(*paths):
        if failures:
            raise failures.pop()
        original_replace(*paths)

    monkeypatch.setattr(os, "replace", replace_as_on_windows)
    files.write_atomically(Path("a"), b"new")
    assert Path("a").read_bytes() == b"new"


@pytest.mark.parametrize("cause", ["rose", "not finite"])
def test_a_diverged_run_keeps_its_last_checkpoint(
    shades_directory, shades_checkpoint, monkeypatch, cause
):
    for name in ("ema.pt", "resume.pt"):
        shutil.copy(shades_checkpoint.with_name(name), name)
    if cause == "not finite":  # only in the last update, after every loss was finite
        monkeypatch.setattr(train, "get_learning_rate", lambda step, config: step * math.nan)
    flags = "--steps 301" if cause == "not finite" else "--steps 340 --lr 1"
    assert cause in capture_cli_error(train, flags, "--data", shades_directory)
    assert are_weights_equal("ema.pt", shades_checkpoint) and are_weights_equal(
        "resume.pt", shades_checkpoint
    )


def test_a_doubled_loss_is_divergence_but_a_small_rise_is_not():
    class ConstantNetwork(nn.Module):
        def forward(self, x, t):
            return torch.full_like(x, 1 - self.loss**0.5)

    network = ConstantNetwork()
    ema = ConstantNetwork()
    network.loss = ema.loss = 0.18  # a short run on faces, where zeros would have a loss of 1
    diffusion = ddpm.Diffusion(ddpm.cosine_schedule(), "x0")
    detector = divergence.DivergenceDetector(diffusion, network, ema, (torch.ones(4, 1), {}))
    ema.loss = 0.25
    assert detector.find_divergence() is None
    ema.loss = 0.36
    assert detector.find_divergence() == "the loss rose from 0.18 to 0.36"


def test_a_full_disk_is_found_before_the_first_step_and_loses_nothing(
    shades_directory, monkeypatch
):
    def fail_as_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    train_tiny(shades_directory, steps=2)
    before = {path: path.read_bytes() for path in Path().glob("*.p*")}
    calls = record_training_losses(monkeypatch)
    monkeypatch.setattr(os, "fsync", fail_as_full)
    assert "No space" in capture_cli_error(train, "--steps 4 --data", shades_directory)
    assert not calls
    monkeypatch.setattr(files, "check_writable", lambda *args: None)  # as if it filled up later
    assert "No space" in capture_cli_error(train, "--steps 4 --data", shades_directory)
    assert before == {path: path.read_bytes() for path in Path().glob("*.p*")}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--data missing", "not a directory"), ("--data .", "no readable images"),
        ("--steps 0", "--steps"), ("--size 300", "256"), ("--lr nan", "--lr"),
        ("--batch 1.5", "--batch"), ("--seed -1", "--seed"), ("--device cuda:99", "not available"),
        ("--device toaster", "not available"), ("--out file/run", "file"),
        ("--window 1", "--window"),
        ("--window 17", "--window"), ("--clusters 0", "--clusters"), ("--widths", "--widths"),
        ("--attention 5", "--attention"), ("--attention-head-count 7", "divide"),
        ("--norm group --group-count 7", "divide"), ("--gate --predict v", "--gate"),
        ("--from missing.pt", "missing.pt"), ("--network typo", "--network"),
    ],
)  # fmt: skip
def test_bad_training_flags_are_rejected_in_one_line(shades_directory, flags, cause):
    Path("file").write_text("not an image")
    assert cause in capture_cli_error(train, "--data", shades_directory, flags)
    assert not list(Path().rglob("*.pt"))


def test_bad_values_from_python_are_value_errors(shades_directory):
    for name in ("schedule", "predict", "variance", "preset"):
        with pytest.raises(ValueError, match=f"{name} typo is not one of"):
            train.train(shades_directory, **{name: "typo"})


def test_a_second_run_cannot_use_the_same_directory(shades_directory):
    with files.lock_directory(Path("busy")):
        assert "in use" in capture_cli_error(train, "--out busy --data", shades_directory)


def test_fine_tuning_keeps_the_weights_with_new_tokens_and_either_transparency(shades_checkpoint):
    for name, index in product(["white", "red"], range(2)):
        save_image(Image.new("RGBA", (16, 16), (255, index, 0, 100)), f"alpha/{name}_{index}.png")
        save_image(create_noise_image(index), f"opaque/{name}_{index}.png")
    before, parent = shades_checkpoint.read_bytes(), checkpoint.load(shades_checkpoint)

    def predict_white(model, x):
        labels = torch.zeros(2, len(model.vocabulary) + len(model.centroids))
        labels[:, model.vocabulary.index("white")] = 1
        return model.network(x[:, : model.shape[0]], torch.tensor([5, 99]), labels=labels)[:, :3]

    for name, start, channels in [
        ("alpha", shades_checkpoint, 4),
        ("opaque", Path("alpha-run/ema.pt"), 3),
    ]:
        run_main(
            train,
            f"--data {name} --out {name}-run --steps 1 --lr 1e-9 --copy-samples 0 --from",
            start,
        )
        model = checkpoint.load(f"{name}-run/ema.pt")
        assert model.vocabulary == ["red", "white"] and model.shape[0] == channels
        x = torch.randn(2, 4, 16, 16)
        assert torch.allclose(predict_white(model, x), predict_white(parent, x), atol=1e-4)
    run_main(train, "--data alpha --out alpha-run --steps 2 --from", shades_checkpoint)  # resumes
    assert "started from" in capture_cli_error(
        train, "--data alpha --out alpha-run --from opaque-run/ema.pt"
    )
    assert "--size 16" in capture_cli_error(
        train, "--data opaque --size 32 --from", shades_checkpoint
    )
    assert "--from has" in capture_cli_error(
        train, "--data opaque --preset gpu --from", shades_checkpoint
    )
    flags = (
        "--data opaque --overwrite --from",
        shades_checkpoint,
        "--out",
        shades_checkpoint.parent,
    )
    assert "overwritten" in capture_cli_error(train, *flags)
    assert shades_checkpoint.read_bytes() == before


# ---- Devices ----


def test_a_step_never_reads_from_its_device():
    """Meta tensors have no values, so whatever would wait for a GPU fails on them."""
    config = train.TrainingConfig(steps=10)
    alpha_bar = ddpm.cosine_schedule()
    network = unet.UNet(3, 16, label_count=2, output_count=2, gate_alpha_bar=alpha_bar.tolist()).to(
        "meta"
    )
    diffusion = variance.LearnedVariance(alpha_bar.to("meta"), "x0", 1.4, 8, True)
    optimizer = muon.Muon(muon.group_parameters(network, 0.1, 1))
    optimizer.adam.step = lambda: None  # fused Adam has no meta kernel
    with torch.device("meta"):
        dataset = data.Dataset(torch.zeros(2, 3, 16, 16).byte(), torch.zeros(2, 2).bool(), ["a"])
        x0, conditioning = data.get_batch(dataset, 4, torch.tensor([0, 8]), 8, True)
        labels = train.drop_labels(conditioning["labels"], 1, config)
        loss = diffusion.loss(network, x0, labels=labels, row_offset=conditioning["row_offset"])
        train.take_gradient_step(loss, network, optimizer, torch.ones(()), config)
        train.update_ema(network, network, torch.ones(()), 0.9)
    assert network.input_conv.weight.grad.is_meta


@pytest.mark.skipif(DEVICE.type != "cuda", reason="records a CUDA graph")
@pytest.mark.parametrize("optimizer", ["muon", "adam"])
def test_a_cuda_graph_takes_the_same_steps(optimizer):
    run = partial(train_tiny, ROOT / "emojis", steps=20, optimizer=optimizer, bf16=False)
    replayed, eager = (
        run(str(flag), cuda_graph=flag).network.output_conv.weight for flag in (True, False)
    )
    assert (replayed - eager).norm() < 0.02 * eager.norm()


def test_a_run_moves_between_devices_and_memory_layouts(shades_directory):
    train_tiny(shades_directory, "whole", steps=12, device="cpu")
    with interrupt_at(6):
        train_tiny(shades_directory, steps=12, device="cpu")
    saved = torch.load("resume.pt")
    for state in saved["optimizer"].values():  # as a run on MPS saves it
        state |= {key: tensor.contiguous() for key, tensor in state.items()}
    torch.save(saved, "resume.pt")
    train_tiny(shades_directory, device="cpu")
    assert are_weights_equal("ema.pt", "whole/ema.pt")
    for steps, device in [(18, DEVICE), (24, "cpu")]:
        shutil.copy("ema.pt", "before.pt")
        train_tiny(shades_directory, steps=steps, device=str(device))
        assert not are_weights_equal("ema.pt", "before.pt")


def test_a_gpu_without_kernels_is_skipped_with_the_reason(monkeypatch, capsys):
    create_ones = torch.ones

    def fail_on_gpu(*shape, device):
        if device != "cpu":
            raise RuntimeError("CUDA error: no kernel image is available\nmore advice")
        return create_ones(*shape)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", fail_on_gpu)
    assert devices.find_device().type == "cpu" and "no kernel image" in capsys.readouterr().err
    with pytest.raises(errors.InputError, match="no kernel image"):
        devices.find_device("cuda")


def test_bf16_is_asked_of_the_chosen_gpu(monkeypatch):
    def get_properties(device):
        return type("Properties", (), {"major": [7, 9][device.index]})

    monkeypatch.setattr(torch.cuda, "get_device_properties", get_properties)
    assert [devices.has_bf16(torch.device("cuda", index)) for index in (0, 1)] == [False, True]


def test_full_precision_turns_tf32_off_and_restores_the_setting():
    script = """import torch
from nanoddpm.utils import devices
cudnn = torch.backends.cudnn
def probe():  # the setting, and whether it follows its parent's
    values = [cudnn.conv.fp32_precision]
    cudnn.fp32_precision = "ieee"
    values.append(cudnn.conv.fp32_precision)
    cudnn.fp32_precision = "none"
    return values
before = probe()
with devices.use_full_precision():
    assert before[0] == "tf32" and cudnn.conv.fp32_precision == "ieee" and cudnn.enabled
assert probe() == before"""
    Path("script.py").write_text(script)
    result = run_python("script.py", env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert result.returncode == 0, result.stderr


def test_under_torchrun_a_device_that_would_be_ignored_is_rejected(shades_directory, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    for name in ("mps", "cuda:0"):
        assert "under torchrun" in capture_cli_error(
            train, f"--device {name} --data", shades_directory
        )


def test_two_ranks_share_weights_but_not_batches_and_resume(shades_directory):
    Path("spy.py").write_text(f"""
import os, signal, sys, torch
sys.path.insert(0, {str(ROOT)!r})
from nanoddpm import train
train.PRESETS["default"], take_step, rank = {TINY!r}, train.take_gradient_step, os.environ["RANK"]
def take_and_record_step(loss, network, optimizer, step, config):
    take_step(loss, network, optimizer, step, config)
    torch.save((loss.detach(), network.state_dict()), f"rank{{rank}}.pt")
    if rank == "1" and step == 3 and "stopped" in sys.argv:
        signal.raise_signal(signal.SIGTERM)
train.take_gradient_step = take_and_record_step
train.main()
""")

    def launch(out):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-port {port}"
        flags = f"--master-addr 127.0.0.1 spy.py --steps 6 --device cpu --out {out} --data"
        return run_python(launcher, flags, shades_directory)

    whole = launch("whole")
    assert whole.returncode == 0 and whole.stdout.count("parameters") == 1, whole.stderr
    (loss0, weights0), (loss1, weights1) = map(torch.load, ["rank0.pt", "rank1.pt"])
    assert loss0 != loss1 and all(torch.equal(weights0[name], weights1[name]) for name in weights0)
    launch("stopped")
    assert "resuming at step 3" in launch("stopped").stdout
    assert are_weights_equal("whole/ema.pt", "stopped/ema.pt")


# ---- checkpoint.py and the migrations ----


class PickleTrap:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_bad_checkpoints(shades_checkpoint):
    content, saved = shades_checkpoint.read_bytes(), checkpoint.read(shades_checkpoint)
    Path("truncated.pt").write_bytes(content[: len(content) // 2])
    Path("corrupt.pt").write_bytes(content[:100_000] + bytes(500) + content[100_500:])
    torch.save({"weights": PickleTrap()}, "code.pt")
    torch.save(saved["weights"], "foreign.pt")
    torch.save(saved | {"format": 99}, "newer.pt")
    torch.save(saved | {"weights": {}}, "empty.pt")
    saved["weights"]["input_conv.bias"][0] = math.inf
    torch.save(saved, "inf.pt")
    for name, cause in [
        ("missing", "No such file"), ("truncated", "truncated,"), ("corrupt", "damaged"),
        ("code", "plain weights"), ("foreign", "not a nanoddpm"), ("newer", "newer nanoddpm"),
        ("empty", "do not fit"), ("inf", "not finite"),
    ]:  # fmt: skip
        assert cause in capture_cli_error(sample, f"--ckpt {name}.pt")
    assert not Path("executed").exists()


def test_a_format_1_model_generates_the_images_that_it_did():
    directory = ROOT / "pretrained/format-1"
    pixels = [generate_pixels(directory / "ema.pt", n=4, seed=3, prompt=p) for p in (None, "white")]
    assert (
        np.abs(np.hstack(np.concatenate(pixels)) - get_pixels(directory / "samples.png")).max() <= 1
    )


def test_a_format_2_network_computes_what_it_did():
    model = checkpoint.load(ROOT / "pretrained/format-2/ema.pt")
    probe = torch.load(ROOT / "pretrained/format-2/probe.pt")
    output = model.network(
        probe["x"], probe["t"], labels=probe["labels"], row_offset=probe["row_offset"]
    )
    assert torch.allclose(output, probe["output"], atol=1e-5) and model.window == 8


def test_format_2_optimizer_state_reaches_its_parameters():
    path = ROOT / "pretrained/format-2/resume.pt"
    old, new = torch.load(path)["optim"], checkpoint.read(path)
    assert new["optimizer"].keys() == new["live"].keys()
    for name, state in new["optimizer"].items():
        assert state.get("momentum", state.get("exp_avg")).shape == new["live"][name].shape
    assert torch.equal(new["optimizer"]["input_conv.bias"]["exp_avg"], old["adam"][2]["exp_avg"])
    assert torch.equal(new["optimizer"]["output_conv.weight"]["momentum"], old["muon"][-1])


@pytest.mark.parametrize("version", [1, 2])
def test_an_old_run_resumes_and_fine_tunes(version, shades_directory, capsys):
    shutil.copytree(ROOT / f"pretrained/format-{version}", "old")
    before, old_model = torch.load("old/resume.pt"), Path("old/ema.pt").read_bytes()
    for index, token in product(range(2), ["cat", "dog"]):
        save_image(create_noise_image(index), f"other/{token}_{index}.png")
    assert "--from" in capture_cli_error(train, "--out old --steps 42 --data other")
    for steps in (42, 44):
        run_main(
            train, f"--out old --steps {steps} --lr 1e-9 --copy-samples 0 --data", shades_directory
        )
    after = checkpoint.read("old/resume.pt")
    assert (before["format"], torch.load("old/resume.pt")["format"]) == (version, migrations.FORMAT)
    assert "resuming at step 40" in capsys.readouterr().out
    assert [row["step"] for row in after["history"]] == [40, 42, 44]
    for name, weight in migrations.rename_weights(before["live"]).items():
        assert torch.allclose(weight, after["live"][name], atol=1e-6)
    assert Path("old/ema-2.pt").read_bytes() == old_model

    model = train.train("other", start="old/ema-2.pt", steps=1, lr=1e-9, copy_samples=0)
    assert model.vocabulary == ["cat", "dog"] and len(model.centroids) == 2
    assert torch.allclose(
        model.network.output_conv.weight.cpu(), before["weights"]["last.weight"], atol=1e-6
    )


def test_the_pretrained_model_generates_yellow_faces_on_transparency():
    faces = generate_pixels(PRETRAINED, n=20, steps=8)
    assert PRETRAINED.stat().st_size <= 10**7
    assert np.median(faces[:, 0, 0, 3]) == 0 and np.median(faces[:, 32, 32, 3]) == 255
    red, green, blue, _ = np.median(faces[:, 16:48, 16:48], axis=(0, 1, 2))
    assert red > 230 and 170 < green < 230 and blue < 100


TRANSPARENT = (0, 0, 0, 0)
every_sampler = pytest.mark.parametrize("sampler", solvers.SAMPLERS)


def paint_box(background, box, color="white", size=(16, 16)):
    is_image = isinstance(background, Image.Image)
    image = background.copy() if is_image else Image.new("RGBA", size, background)
    image.paste(color, box)
    return image


def get_editable_box(init, mask, size=16):
    return Image.fromarray(masks.load_edit_input(init, mask, size, 4)[1]).getbbox()


def load_unseen_face():
    face = data.load_image(ROOT / "emojis/noto/face_throwing_a_kiss.png", 64)
    return ImageOps.mirror(face).rotate(6, Image.Resampling.BICUBIC)


# ---- sample.py ----


@pytest.mark.parametrize("flags", [{}, {"prompt": "white"}, {"init": create_noise_image(0)}])
def test_sample_depends_only_on_seed_and_index(random_checkpoint, flags):
    generate = partial(generate_pixels, random_checkpoint, steps=5, **flags)
    few = generate(n=4)
    many = generate(n=sample.SAMPLE_BATCH_SIZE + 4)
    assert np.abs(few - many[:4]).max() <= 1
    assert len({pixels.tobytes() for pixels in many}) == len(many)
    assert np.abs(few - generate(n=4, seed=SEED + 2**32)).max() > 1


def test_flags_reach_the_sampler(random_checkpoint):
    def get_difference(first, second, **shared):
        generate = partial(generate_pixels, random_checkpoint, n=2, steps=4, **shared)
        return np.abs(generate(**first) - generate(**second)).max()

    assert get_difference({"sampler": "ddim", "eta": 1}, {"sampler": "ddpm"}) <= 1
    assert get_difference({"eta": 0}, {"eta": 1}, sampler="ddim") > 5
    assert get_difference({"guidance": 0}, {"guidance": 9}, prompt="black") > 5


def test_estimates_are_clipped(random_checkpoint):
    model = checkpoint.load(random_checkpoint)
    model.network.output_conv.bias.data[1:] += 50
    estimates = []
    list(
        sample.generate(model, sample.Request(n=1, steps=2), lambda x, t, x0: estimates.append(x0))
    )
    assert torch.cat(estimates).abs().max() == 1


def test_sampling_restores_cudnn_precision(random_checkpoint):
    convolutions = torch.backends.cudnn.conv
    saved_precision = convolutions.fp32_precision
    convolutions.fp32_precision = "none"
    try:
        assert len(generate_pixels(random_checkpoint, n=1, steps=1)) == 1
        assert convolutions.fp32_precision == "none"
    finally:
        convolutions.fp32_precision = saved_precision


def test_samples_are_numbered_consecutively_and_record_their_seed(random_checkpoint, capsys):
    run_main(sample, "--n 2 --steps 6 --gif --ckpt", random_checkpoint)
    seed = re.search(r"--seed (\d+)", capsys.readouterr().out)[1]
    Path("samples/0000.png").rename("samples/0041.png")
    run_main(sample, f"--n 3 --steps 6 --gif --seed {seed} --ckpt", random_checkpoint)
    names = sorted(path.stem for path in Path("samples").iterdir())
    assert names == ["0001", "0041", "0042", "0043", "0044", "grid", "walk-0000", "walk-0042"]
    assert np.abs(get_pixels("samples/0041.png") - get_pixels("samples/0042.png")).max() <= 1
    assert get_pixels("samples/grid.png").shape == (64, 192, 3)
    with Image.open("samples/0043.png") as image:
        assert (image.size, image.text["seed"], image.text["index"]) == ((16, 16), seed, "1")
    with Image.open("samples/walk-0042.gif") as animation, Image.open("samples/grid.png") as grid:
        first_sample = grid.crop((0, 0, 64, 64))
        assert animation.n_frames > 3
        assert not are_images_close(animation.crop((0, 0, 64, 64)), first_sample, 20)
        animation.seek(animation.n_frames - 1)
        assert are_images_close(animation.crop((0, 0, 64, 64)), first_sample, 10)


def test_format_1_model_reproduces_its_samples():
    directory = ROOT / "pretrained/format-1"
    generate = partial(generate_pixels, directory / "ema.pt", n=4, seed=3)
    row = np.hstack(np.concatenate([generate(), generate(prompt="white")]))
    assert np.abs(row - get_pixels(directory / "samples.png")).max() <= 1


def test_sample_rejects_invalid_flags(shades_checkpoint, capsys):
    save_image(create_quadrant_image(), "a.png")
    save_image(Image.new("L", (16, 16)), "black.png")
    save_image(create_quadrant_image((64, 16)), "wide.png")
    for flags, cause in [
        ("--prompt whit", "nearest: white"), ("--prompt ,", "no words"), ("--eta 1", "ddim"),
        ("--strength 0.5", "--init"), ("--mask a.png", "--init"),
        ("--init missing.png", "missing.png"), ("--init a.png --mask black.png", "no white"),
        ("--init a.png --mask wide.png", "aspect ratio 4.00"), ("--steps 201", "--steps"),
        ("--n 0", "--n"), ("--prompt=-white", "--negative white"), ("--window 8", "--ideal"),
        ("--ideal .", "not allowed"), ("--negative black --guidance 0", "--guidance"),
        ("--interpolate --n 1", "--n"), ("--init a.png --strength 0 --prompt black", "--strength"),
        ("--steps 1 --out a.png", "a.png"), ("--words --n 3", "--words"),
        ("--init a.png --strength 0 --mask a.png", "--strength"),
        ("--init a.png --strength 0 --steps 5", "--steps needs"),
        ("--words --out samples", "--words"),
        ("--init a.png --strength 0 --sampler ddim --eta 1", "--sampler needs"),
        ("--init a.png --strength 0 --interpolate", "--strength"),
    ]:  # fmt: skip
        assert cause in capture_cli_error(sample, "--ckpt", shades_checkpoint, flags)
    without_clusters = ROOT / "pretrained/format-1/ema.pt"
    assert "--prompt" in capture_cli_error(sample, "--guidance 2 --ckpt", without_clusters)
    assert not list(Path().glob("samples/*"))
    capsys.readouterr()
    run_main(sample, "--words --ckpt", shades_checkpoint)
    assert capsys.readouterr().out == "black white\n"


# ---- Prompt composition ----


@every_sampler
def test_prompts_guide_every_sampler(marks_checkpoint, sampler):
    def get_mark_frequencies(**flags):  # of the high mark and of the low mark
        samples = generate_pixels(marks_checkpoint, n=60, sampler=sampler, steps=12, **flags)
        return samples[:, [3, 12], 8].mean((0, 2)) / 255

    assert get_mark_frequencies(prompt="HIGH") == pytest.approx([1, 0], abs=0.1)
    assert get_mark_frequencies(prompt="low") == pytest.approx([0, 1], abs=0.1)
    assert get_mark_frequencies(negative="low") == pytest.approx([1, 0], abs=0.1)
    assert get_mark_frequencies() == pytest.approx([0.5, 0.5], abs=0.25)


def test_features_get_masks_and_other_tokens_apply_everywhere():
    def sample_probes(tokens, count):
        x = -torch.ones(count, 3, 32, 32)
        top, bottom = torch.arange(32).view(4, 8)[[0, 3]]
        rows = {(0,): top, (1,): bottom, (2,): bottom, (3,): slice(None), (5,): top}
        x[:, :, rows.get(tokens, [])] = 1
        return x

    counts = torch.diag(torch.tensor([1, 1, 1, 1, 1, composition.COMMON_IMAGE_COUNT]))
    prompt = composition.locate_features(composition.Prompt(tuple(range(6))), counts, sample_probes)
    assert prompt.features == ((0,), (1, 2))
    assert prompt.background_tokens == (3, 4, 5)  # covers the image; changes nothing; is common
    assert prompt.common_tokens == (5,)
    expected = torch.tensor([[1.0, 0, 0], [0, 0, 1]])
    assert torch.allclose(prompt.masks[:, [2, 16, 29], 16], expected, atol=0.02)


def test_a_feature_sees_its_own_image_and_not_the_blend():
    diffusion = ddpm.Diffusion(ddpm.cosine_schedule(), "x0")
    masks = torch.eye(2)[:, :, None]  # one row each
    prompt = composition.Prompt((0, 1, 2), (), ((0,), (1,)), masks)  # 2 is rare, with no region
    levels = {(): 0.0, (2,): 0.0, (0,): -1.0, (1,): 1.0}
    inputs = {}

    def build_denoiser(tokens):
        def denoise(x, t):
            inputs[tokens] = x
            return torch.full_like(x, levels[tokens])

        return denoise

    denoise = composition.compose_denoiser(diffusion, prompt, build_denoiser, w=0)
    eps = torch.randn(1, 1, 2, 2)
    blend = denoise(eps, diffusion.T)
    assert blend[0, 0].tolist() == [[-1, -1], [1, 1]]
    denoise(diffusion.q_sample(blend, 100, eps), 100)
    for feature in prompt.features:
        expected = diffusion.q_sample(torch.full_like(eps, levels[feature]), 100, eps)
        assert torch.allclose(inputs[feature], expected, atol=1e-6)


def test_any_prompt_costs_at_most_four_calls_per_step():
    model = checkpoint.load(PRETRAINED)
    call_sizes = []
    model.network.register_forward_hook(lambda _, inputs, output: call_sizes.append(len(output)))
    request = sample.Request(n=1, steps=10, prompt="halo sunglasses tongue cowboy zipper")
    prompt = sample.read_prompt(model, request)
    diffusion, denoise, noise = sample.prepare_batch(model, request, prompt, None, [0])
    call_sizes.clear()
    denoise(noise(), diffusion.T)
    assert len(call_sizes) <= 4


@pytest.mark.parametrize("window", [None, 48])
def test_prompt_shows_all_features(window):
    model = checkpoint.load(PRETRAINED, DEVICE)
    model = replace(model, settings=model.settings | {"window": window or model.window})
    request = sample.Request(n=10, seed=SEED, steps=12, prompt="halo tongue")
    faces = np.stack([get_pixels(image) for image in sample.generate(model, request)])
    red, green, blue, alpha = np.moveaxis(faces, 3, 0)
    has_halo = ((blue > red + 50) & (alpha > 128))[:, :16].sum((1, 2)) > 50
    has_tongue = ((red > 200) & (green < 130) & (blue > 60))[:, 40:].sum((1, 2)) > 50
    assert (has_halo & has_tongue).sum() >= 6


def test_middle_feature_survives_between_two_others():
    faces = generate_pixels(PRETRAINED, n=8, steps=12, prompt="halo sunglasses tongue")
    assert faces[:, 26:31, 14:50, 0].mean() < 110


def test_cluster_prior_follows_prompt_and_negative():
    labels = torch.tensor([[1, 1, 0], [0, 0, 1], [0, 0, 1], [0, 0, 1]])  # one token, two clusters
    for tokens, negative, expected in [((), (), 0.25), ((0,), (), 1), ((), (0,), 0)]:
        logits = composition.get_cluster_log_prior(labels.T @ labels, 2, tokens, negative)
        assert logits.softmax(0)[0].item() == pytest.approx(expected, abs=0.02)


# ---- Edits and masks ----


@every_sampler
def test_editing_works_with_every_sampler(shades_checkpoint, sampler):
    original = create_noise_image(0)
    mask = save_image(paint_box("black", (0, 0, 16, 12)).convert("L"), "mask.jpg")
    edit = partial(generate_pixels, shades_checkpoint, n=2, sampler=sampler, init=original)
    assert (edit(strength=0, sampler="ddpm")[..., :3] == get_pixels(original)).all()
    painted = edit(mask=mask, prompt="white", steps=12)[..., :3]
    assert (painted[:, 12:] == get_pixels(original)[12:]).all()
    assert (painted[:, :12] != get_pixels(original)[:12]).mean() > 0.9
    black = Image.new("RGB", (16, 16))
    assert edit(init=black, n=10, strength=0.3, steps=5)[..., :3].mean() < 10
    assert edit(init=black, n=30, strength=1, steps=5)[..., :3].mean() > 20


def test_change_grows_with_strength_on_unseen_images():
    for image in (create_quadrant_image((64, 64)), create_noise_image(SEED, 64)):
        edit = partial(generate_pixels, PRETRAINED, n=2, steps=4, init=image)
        samples = [edit(strength=strength) for strength in (0.001, 0.05, 0.15, 0.3, 0.6)]
        changes = [np.abs(x[..., :3] - get_pixels(image)).mean() for x in samples]
        assert changes == sorted(changes)
        assert changes[0] < 0.5 < changes[1] < 6
        assert changes[3] < 45


def test_strong_variation_leaves_no_trace_of_the_original(shades_checkpoint):
    diffusion = checkpoint.load(shades_checkpoint).diffusion
    original = torch.randn(1, 3, 16, 16).sign()
    edit = editing.Edit(diffusion, original, torch.full((16, 16), 0.6))
    denoise = edit.constrain_denoiser(lambda x, t: -original)
    assert torch.equal(denoise(original, 1), -original)


def test_prompt_adds_a_feature_and_keeps_the_rest():
    face = load_unseen_face()
    samples = generate_pixels(PRETRAINED, n=10, steps=16, init=face, prompt="sunglasses")
    darkening = (get_pixels(face) - samples)[:, 22:30, 12:52, 0].mean((1, 2))
    assert (darkening > 60).sum() >= 8
    assert np.abs(samples - get_pixels(face))[:, 42:56, 8:56].mean() < 20


def test_prompt_fills_the_mask():
    init = ROOT / "emojis/noto/neutral_face.png"
    mask = paint_box("black", (0, 14, 64, 37), size=(64, 64))
    painted = generate_pixels(PRETRAINED, n=4, steps=8, init=init, mask=mask, prompt="sunglasses")
    assert (get_pixels(data.load_image(init, 64)) - painted)[:, 22:30, 12:52, 0].mean() > 60


@pytest.mark.parametrize(("shade", "level"), [("black", 0), ("white", 255)])
def test_inpainting_follows_the_kept_pixels(shades_checkpoint, shade, level):
    init = Image.new("RGB", (16, 16), shade)
    mask = paint_box("black", (6, 6, 10, 10))
    samples = generate_pixels(shades_checkpoint, n=20, steps=25, init=init, mask=mask)
    assert abs(samples[:, 6:10, 6:10, :3].mean() - level) < 64


def test_inpainting_corrects_the_shade_inside_the_mask():
    is_held = torch.ones(64, 64, dtype=torch.bool)
    is_held[26:38] = False
    original = torch.full((1, 3, 64, 64), 0.1)
    corrected = editing.match_surroundings(torch.zeros_like(original), original, is_held)
    assert torch.allclose(corrected, original, atol=1e-3)


def test_kept_pixels_stay_exact_over_repeated_edits(random_checkpoint):
    original = np.random.default_rng(SEED).integers(0, 256, (16, 16, 4), np.uint8)
    image = Image.fromarray(original)
    mask = paint_box("black", (0, 0, 16, 4))
    for _ in range(3):
        pixels = generate_pixels(random_checkpoint, n=1, steps=2, init=image, mask=mask)[0]
        image = Image.fromarray(pixels.astype(np.uint8))
    assert (pixels[4:] == original[4:]).all()


def test_mask_aligns_with_padded_image():
    init = Image.new("RGBA", (32, 16), (9, 99, 199, 200))
    assert get_editable_box(init, paint_box("black", (0, 0, 8, 16), size=(32, 16))) == (0, 4, 4, 12)


def test_mask_may_be_painted_or_erased(capsys):
    box = (5, 6, 9, 11)
    photo = create_noise_image(0).convert("RGBA")
    sprite = paint_box(TRANSPARENT, (2, 2, 14, 14), "yellow")
    erased = paint_box(photo, box, TRANSPARENT)
    for init, mask in [
        (photo, paint_box("black", box)),
        (photo, paint_box(TRANSPARENT, box)),
        (sprite, paint_box(TRANSPARENT, box)),
        (paint_box(photo, box), paint_box(TRANSPARENT, box)),
        (photo, paint_box("black", box, TRANSPARENT)),
        (photo, erased),
        (erased, erased),
        (sprite, paint_box(sprite, box, TRANSPARENT)),
    ]:
        assert get_editable_box(init, mask) == box
        assert "7.8%" in capsys.readouterr().out
    assert get_editable_box(photo, paint_box(TRANSPARENT, (0, 0, 16, 9))) == (0, 0, 16, 9)
    thin_line = paint_box("black", (0, 500, 1024, 506), size=(1024, 1024))
    assert get_editable_box(photo, thin_line, 64) == (0, 31, 64, 32)


def test_ambiguous_masks_are_rejected():
    box = (5, 6, 9, 11)
    photo = create_noise_image(0)
    for init, mask, cause in [
        (photo, paint_box("white", box, TRANSPARENT), "ambiguous"),
        (photo, paint_box(TRANSPARENT, box, "black"), "ambiguous"),
        (photo, paint_box(paint_box("black", box), (0, 0, 2, 2), TRANSPARENT), "ambiguous"),
        (photo, paint_box(photo, box), "has colors"),
        (photo.resize((32, 16)), paint_box("black", (0, 0, 4, 16), size=(32, 16)), "cropped"),
    ]:
        with pytest.raises(InputError, match=cause):
            get_editable_box(init, mask)


# ---- Interpolation ----


def test_interpolated_noise_is_unit_gaussian_and_reaches_its_ends():
    ends = torch.randn(2, 50_000)
    blends = editing.interpolate_noise(lambda: ends, torch.linspace(0, 1, 5))
    assert torch.allclose(blends[[0, -1]], ends, atol=1e-5)
    assert torch.allclose(blends.std(1), torch.ones(5), atol=0.02)


@every_sampler
def test_interpolation_joins_samples_0_and_1_smoothly(random_checkpoint, sampler):
    generate = partial(generate_pixels, random_checkpoint, sampler=sampler, steps=3)
    ends = generate(n=2)
    path = generate(n=sample.SAMPLE_BATCH_SIZE + 5, interpolate=True)
    assert np.abs(path[[0, -1]] - ends).max() <= 1
    largest_step = np.abs(np.diff(path, axis=0)).mean((1, 2, 3)).max()
    assert largest_step < np.abs(ends[0] - ends[1]).mean() / 4


# ---- distill.py ----


@pytest.fixture
def short_rounds(monkeypatch):
    """Make a round 8 steps long, and save every 5 steps, so that saves fall inside rounds."""
    monkeypatch.setattr(distill, "BATCH_SIZE", 4)
    monkeypatch.setattr(distill, "TEACHER_BATCH_SIZE", 4)
    monkeypatch.setattr(distill, "BATCHES_PER_ROUND", 2)
    monkeypatch.setattr(distill, "EXAMPLES_PER_TRAJECTORY", 4)
    monkeypatch.setattr(distill, "TEACHER_STEP_COUNT", 3)
    monkeypatch.setattr(train, "MIN_CHECKPOINT_INTERVAL", 5)


def run_distill(teacher_path, flags):
    run_main(distill, "--device cpu --ckpt", teacher_path, flags)


def stop_distill(teacher_path, flags, stop_step, stop):
    """Run the command, call `stop` during `stop_step`, and return the exit code."""
    update_ema = train.update_ema

    def update_and_stop(ema, network, step, ema_decay):
        update_ema(ema, network, step, ema_decay)
        if step == stop_step:
            stop()

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        patch.setattr(train, "update_ema", update_and_stop)
        run_distill(teacher_path, flags)
    return exit_info.value.code


def have_equal_weights(first_path, second_path):
    first, second = (checkpoint.read(path)["weights"] for path in (first_path, second_path))
    return all(torch.equal(first[name], second[name]) for name in first)


def test_one_call_of_a_student_reaches_the_modes_at_their_frequencies():
    diffusion = ddpm.Diffusion(ddpm.cosine_schedule(), "x0")
    modes = torch.tensor([[-1.0, -1], [1, -1], [0, 1]]) * 0.9
    teacher = partial(ideal.estimate_x0, diffusion, modes[[0, 0, 0, 1, 1, 2]])
    times = ddpm.timesteps(diffusion.T, distill.TEACHER_STEP_COUNT, sample.TIMESTEP_POWER)
    x = torch.randn(8000, 2)
    points = [
        x,
        *solvers.SAMPLERS["unipc"](
            diffusion, lambda x, t: teacher(x, torch.full((len(x),), t)), x, times, None
        ),
    ]
    batches = list(distill.split_into_batches(diffusion, torch.stack(points, 1), times, x[:, :0]))
    network = toy.MLP()
    student = diffusion.denoiser(network)
    config = train.TrainingConfig(steps=500, lr=0.02, lr_decay_fraction=0.9)
    optimizer = train.build_optimizer(network, config, torch.device("cpu"))
    for step in range(config.steps):
        group = batches[step :: config.steps]
        x, t, end = (torch.cat([getattr(b, name) for b in group]) for name in ("x", "t", "end"))
        loss = distill.get_loss(student(x, t) - end)
        train.take_gradient_step(loss, network, optimizer, torch.tensor(step + 1.0), config)
    noise = torch.randn(4000, 2)
    t = torch.full((4000,), diffusion.T)
    distance, nearest = torch.cdist(student(noise, t), modes).min(1)
    assert (distance < 0.3).float().mean() > 0.85
    assert (nearest.bincount() / 4000).tolist() == pytest.approx([1 / 2, 1 / 3, 1 / 6], abs=0.05)
    assert torch.cdist(teacher(noise, t), modes).min() > 0.3  # the teacher's one call is a blur


def test_student_examples_lie_on_their_trajectories_and_cover_every_timestep():
    diffusion = ddpm.Diffusion(ddpm.cosine_schedule(40), "x0")
    times = ddpm.timesteps(40, 8, sample.TIMESTEP_POWER)
    x0, eps = torch.randn(2, 500, 3)
    trajectories = torch.stack([diffusion.q_sample(x0, t, eps) for t in times], dim=1)
    batches = list(distill.split_into_batches(diffusion, trajectories, times, labels=eps))
    for batch in batches:
        expected = diffusion.q_sample(batch.end, batch.t, batch.labels)
        assert torch.allclose(batch.x, expected, atol=1e-4)
    t = torch.cat([batch.t for batch in batches])
    assert len(t) == 500 * distill.EXAMPLES_PER_TRAJECTORY and set(t.tolist()) == set(range(1, 41))
    assert (t == 40).float().mean() == pytest.approx(distill.PURE_NOISE_FRACTION, abs=0.02)


def test_a_student_is_an_ordinary_checkpoint_that_samples_in_four_steps(marks_checkpoint):
    run_main(distill, "--steps 96 --out new/fast.pt --ckpt", marks_checkpoint)
    assert os.listdir("new") == ["fast.pt"]
    student = partial(generate_pixels, "new/fast.pt", n=40)
    assert (student() == student(steps=4)).all()
    assert checkpoint.load("new/fast.pt").window == checkpoint.load(marks_checkpoint).window
    timesteps = []
    list(
        sample.generate(
            checkpoint.load("new/fast.pt"),
            sample.Request(n=1),
            lambda x, t, x0: timesteps.append(t),
        )
    )
    assert timesteps == [200, 70, 39, 14]
    for prompt, marks in [("high", [1, 0]), ("low", [0, 1])]:
        brightness = student(prompt=prompt)[:, [3, 12], 8].mean((0, 2)) / 255
        assert brightness == pytest.approx(marks, abs=0.15)
    assert np.abs(student(interpolate=True)[[0, -1]] - student(n=2)).max() <= 1
    original = create_noise_image(0)
    edited = student(init=original, mask=Image.linear_gradient("L"))
    is_changed = edited[..., :3] != get_pixels(original)
    assert not is_changed[:, :8].any() and is_changed[:, 8:].mean() > 0.9
    for flags in ["--sampler ddim", "--negative low", "--prompt low --guidance 1"]:
        assert "teacher" in capture_cli_error(sample, "--ckpt new/fast.pt", flags)
    assert "student already" in capture_cli_error(distill, "--ckpt new/fast.pt --out faster.pt")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_distill_saves_on_a_signal_and_resumes_bit_exactly(
    shades_checkpoint, short_rounds, capsys, signal_number
):
    send_signal = partial(signal.raise_signal, signal_number)
    for step in (3, 8):  # inside a round, and at its end
        assert (
            stop_distill(shades_checkpoint, "--steps 12 --out a.pt", step, send_signal)
            == 128 + signal_number
        )
        assert f"saved at step {step}" in capsys.readouterr().out and os.listdir() == [
            "a.resume.pt"
        ]
    run_distill(shades_checkpoint, "--steps 12 --out a.pt")
    assert "resuming at step 8" in capsys.readouterr().out and os.listdir() == ["a.pt"]
    run_distill(shades_checkpoint, "--steps 12 --out b.pt")
    assert have_equal_weights("a.pt", "b.pt")


def test_distill_resumes_after_a_crash_only_with_the_same_flags(
    shades_checkpoint, random_checkpoint, short_rounds
):
    stop_distill(shades_checkpoint, "--steps 14 --out a.pt", 12, sys.exit)
    assert checkpoint.read("a.resume.pt")["step"] == 10
    reject = partial(capture_cli_error, distill, "--steps 14 --out a.pt --ckpt")
    assert "another --ckpt" in reject(random_checkpoint)
    assert "--seed 0, not 1" in reject(shades_checkpoint, "--seed 1")
    assert "--steps 14, not 15" in reject(shades_checkpoint, "--steps 15")
    for flags in ("--out a.pt", "--out b.pt", "--out c.pt --seed 1"):
        run_distill(shades_checkpoint, f"--steps 14 {flags}")
    assert have_equal_weights("a.pt", "b.pt") and not have_equal_weights("a.pt", "c.pt")


def test_distill_rejects_bad_input_before_the_work(
    shades_checkpoint, shades_directory, monkeypatch
):
    monkeypatch.setattr(distill, "sample_trajectories", None)
    Path("mine.pt").write_text("mine")
    Path("b.resume.pt").write_text("mine")
    Path("c.resume.pt").write_bytes(shades_checkpoint.read_bytes())
    for flags, cause in [
        ("mine.pt", "exists"),
        ("a.pt --steps 0", "--steps"),
        ("a.pt --seed -1", "--seed"),
        ("mine.pt/a.pt", "cannot write"),
        ("b.pt", "b.resume.pt"),
        ("c.pt", "c.resume.pt"),
    ]:
        assert cause in capture_cli_error(distill, "--ckpt", shades_checkpoint, "--out", flags)
    assert Path("mine.pt").read_text() == Path("b.resume.pt").read_text() == "mine"
    train_tiny(shades_directory, steps=1, predict="eps", previews=False)
    assert "--predict x0" in capture_cli_error(distill, "--ckpt ema.pt --out a.pt")


def test_distill_keeps_a_file_that_appears_at_out_during_the_run(
    shades_checkpoint, short_rounds, monkeypatch
):
    monkeypatch.setattr(train, "update_ema", lambda *_: Path("a.pt").write_text("mine"))
    run_distill(shades_checkpoint, "--steps 1 --out a.pt")
    assert Path("a.pt").read_text() == "mine" and checkpoint.load("a-2.pt").settings["student"]


@pytest.mark.parametrize("learning_rate", [math.nan, 0.5])  # 0.5 leaves the loss finite
def test_a_student_that_diverges_is_not_written(
    shades_checkpoint, short_rounds, monkeypatch, learning_rate
):
    # Only the last update is wrong, so every training loss is normal.
    monkeypatch.setattr(train, "get_learning_rate", lambda step, config: 0 * step + learning_rate)
    message = capture_cli_error(distill, "--steps 1 --out a.pt --ckpt", shades_checkpoint)
    assert "diverged" in message and os.listdir() == []


class DropoutNetwork(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(channels, 8, 1), nn.BatchNorm2d(8), nn.Dropout(0.1), nn.Conv2d(8, channels, 1)
        )

    def forward(self, x, t, **conditioning):
        return self.layers(x).float()


@pytest.mark.parametrize(
    "flags",
    [
        {"network": "dropout"},
        {"variance": "learned", "predict": "v"},
        {"clusters": 1, "tokens": False, "window": 0, "T": 3},
        {"predict": "eps", "schedule": "linear", "shift": 1},
        None,  # a checkpoint of format 2
    ],
    ids=str,
)
def test_any_teacher_distills_resumes_and_generates(
    shades_directory, short_rounds, monkeypatch, flags
):
    monkeypatch.setitem(unet.NETWORKS, "dropout", DropoutNetwork)
    teacher_path = Path("ema.pt") if flags else ROOT / "pretrained/format-2/ema.pt"
    if flags:
        train_tiny(shades_directory, steps=3, previews=False, **flags)
    stop_distill(
        teacher_path, "--steps 3 --out a.pt", 1, partial(signal.raise_signal, signal.SIGINT)
    )
    run_distill(teacher_path, "--steps 3 --out a.pt")
    run_distill(teacher_path, "--steps 3 --out b.pt")
    assert have_equal_weights("a.pt", "b.pt") and not have_equal_weights("a.pt", teacher_path)
    assert len(generate_pixels("a.pt", n=2)) == 2


@pytest.mark.parametrize(
    ("steps", "expected"),
    [(1, [200]), (2, [200, 71]), (3, [200, 109, 38]), (4, [200, 130, 71, 25])],
)
def test_a_student_of_format_2_keeps_its_timesteps(steps, expected):
    saved = torch.load(ROOT / "pretrained/format-2/ema.pt", weights_only=True)
    saved["settings"] |= {"student": True, "steps": 4}
    torch.save(saved, "old.pt")
    timesteps = []
    request = sample.Request(n=1, steps=steps)
    list(sample.generate(checkpoint.load("old.pt"), request, lambda x, t, x0: timesteps.append(t)))
    assert timesteps == expected


# ---- novelty.py and the copy test ----


def stack_rgb(images):
    return data.stack_images(images)[:, :3]


def count_copies(samples, dataset):
    return int(copies.is_copy(*copies.find_two_nearest(samples, dataset)).sum())


def test_novelty_finds_copies_despite_mirrors_and_duplicates(capsys):
    noise = [create_noise_image(index) for index in range(10)]
    for index in range(5):
        save_image(noise[index], f"train/{index}.png")
    save_image(noise[0], "train/again.png")
    save_image(noise[1].point(lambda value: value ^ 1), "train/nearly.png")
    mirrored = noise[2].transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    near_copies = [Image.blend(image, noise[9], 0.1) for image in (noise[0], noise[1], mirrored)]
    for index, image in enumerate([*near_copies, noise[7], Image.blend(noise[3], noise[4], 0.4)]):
        save_image(image, f"generated/{index:04}.png")
    save_image(noise[0], "generated/grid.png")
    shutil.copy("generated/0003.png", "generated/0005.png")
    Path("generated/0006.png").touch()  # as a kill can leave it
    run_main(novelty, "--data train --samples generated")
    output = capsys.readouterr().out
    assert (
        "copies: 3 of 6" in output and "earlier sample: 1 of 6" in output and "0006.png" in output
    )
    assert Path("generated/novelty.png").exists()
    assert "no numbered" in capture_cli_error(novelty, "--data train --samples missing")


def test_jpeg_duplicates_hide_no_copy_and_accuse_no_held_out_image():
    paths = sorted((ROOT / "emojis/noto").glob("*.png"))[::3]
    paths.remove(ROOT / "emojis/noto/imp.png")  # it is the horned face, but for the mouth
    faces = [data.flatten_alpha(data.load_image(path, 64), "white") for path in paths]
    training, held_out = faces[:30], faces[30:]
    duplicates = [data.load_image(save_image(face, "a.jpg"), 64) for face in training]
    dataset = stack_rgb(training + duplicates)
    imperfect = (stack_rgb(training) + 4 * torch.randn(30, 3, 64, 64)).clamp(0, 255).byte()
    assert count_copies(imperfect, dataset) == 30
    assert count_copies(stack_rgb(held_out), dataset) == 0


def test_opaque_copies_of_a_transparent_dataset_are_found(capsys):
    for index, path in enumerate(sorted((ROOT / "emojis/twemoji").glob("*.png"))[:20]):
        save_image(data.flatten_alpha(data.load_image(path, 64), "white"), f"opaque/{index}.png")
    run_main(novelty, "--samples opaque --data", ROOT / "emojis")
    assert "copies: 20 of 20" in capsys.readouterr().out


def test_white_icons_are_compared_by_their_alpha():
    icons = torch.full((6, 4, 16, 16), 255, dtype=torch.uint8)
    icons[:, 3] = 255 * torch.randint(2, (6, 16, 16))
    assert count_copies(icons[:3], icons[:3]) == 3 and count_copies(icons[3:], icons[:3]) == 0


def test_distances_are_exact_and_skip_any_number_of_duplicates():
    dataset = stack_rgb([create_noise_image(0)] * 1000 + [create_noise_image(1)])
    samples = stack_rgb([Image.blend(create_noise_image(0), create_noise_image(1), 0.4)])
    expected = ((dataset[[0, -1]].double() - samples) / 255).square().mean((1, 2, 3)).sqrt()
    actual = torch.cat(copies.find_two_nearest(samples, dataset))
    assert actual.tolist() == pytest.approx(expected.tolist(), abs=1e-4)


def test_the_sheet_traces_regions_to_their_sources():
    top, bottom, other = (create_noise_image(index, 64) for index in range(3))
    joined = bottom.copy()
    joined.paste(top.crop((0, 0, 64, 21)))
    sheet = novelty.render_sheet(stack_rgb([joined]), stack_rgb([other, top, bottom]))
    cells = np.split(get_pixels(sheet)[novelty.HEADER_HEIGHT :], sheet.width // 64, axis=1)[-9:]
    assert (np.minimum.reduce(cells) == get_pixels(joined)).mean() > 0.75  # the rest is faded


# ---- toy.py: the model ----


@pytest.fixture(scope="session")
def spiral_model():
    torch.manual_seed(SEED)
    points, labels = toy.sample_shape("spiral")
    diffusion = ddpm.Diffusion(ddpm.cosine_schedule(), predict="v")
    return diffusion, toy.train_network(diffusion, points, labels, steps=2000), points, labels


def test_toy_samples_match_and_cover_the_shape(spiral_model):
    diffusion, network, points, _ = spiral_model
    samples = toy.sample_trajectory(diffusion, diffusion.denoiser(network), "ddpm", 200)[-1]
    real = points[:900]

    def get_mean_distance(a, b):
        return torch.cdist(a, b).amin(1).mean()

    baseline = get_mean_distance(points[-900:], real)
    assert max(get_mean_distance(samples, real), get_mean_distance(real, samples)) < 1.5 * baseline
    assert get_mean_distance(torch.randn_like(real), real) > 3 * baseline


def test_toy_guidance_reduces_class_variance(spiral_model):
    diffusion, network, *_ = spiral_model
    conditional = diffusion.denoiser(network, label=torch.tensor(0))
    variances = []
    for w in (0, 7):
        denoise = ddpm.apply_guidance(diffusion.denoiser(network), conditional, w)
        variances.append(toy.sample_trajectory(diffusion, denoise, "ddpm", 50)[-1].var(0).sum())
    assert variances[1] < variances[0] / 2


def test_toy_network_copy_is_trainable(spiral_model):
    diffusion, network, points, _ = spiral_model
    student = copy.deepcopy(network)
    student.zero_grad()
    diffusion.loss(student, points[:8]).backward()
    assert all(parameter.grad.any() for parameter in student.parameters())


def test_chamfer_distance_counts_outliers_and_gaps():
    points = torch.tensor([[0.0, 0.0], [2.0, 0.0]])
    assert toy.get_chamfer_distance(points, points) == 0
    assert toy.get_chamfer_distance(points[:1], points) == 1
    assert toy.get_chamfer_distance(torch.tensor([[0.0, 0], [2, 0], [2, 3]]), points) == 1


# ---- toy.py: drawings ----

HOUSE_PATH = np.array([[0, 4], [0, 10], [8, 10], [8, 4], [0, 4], [4, 0], [8, 4]]) / 10
PAPER_SIZE = (620, 877)


def create_drawing_mask(kind, size=PAPER_SIZE, origin=(150, 250), extent=300, line_width=3):
    mask = Image.new("L", size)
    canvas = ImageDraw.Draw(mask)

    def scale_points(points):
        return (np.array(points) * extent + origin).ravel().tolist()

    if kind in ("house", "parts"):
        canvas.line(scale_points(HOUSE_PATH), 255, line_width)
    if kind == "parts":
        canvas.ellipse(scale_points([[1.1, -0.4], [1.3, -0.2]]), 255)
        canvas.rectangle(scale_points([[0.3, 0.7], [0.5, 1]]), 255)
    if kind == "filled":
        canvas.polygon(scale_points(HOUSE_PATH[[0, 1, 2, 3, 5]]), 255)
    if kind == "triangle":
        canvas.polygon(scale_points([[0, 1], [1, 1], [0.5, 0]]), 255)
    if kind == "ring":
        canvas.ellipse(scale_points([[0, 0], [1, 1]]), outline=255, width=extent // 4)
    if kind in ("dots", "face"):
        for angle in np.linspace(0, 2 * np.pi, 24, endpoint=False):
            canvas.circle(scale_points([0.5 + np.cos(angle) / 2, 0.5 + np.sin(angle) / 2]), 4, 255)
    if kind == "face":
        canvas.arc(scale_points([[0.2, 0.2], [0.8, 0.8]]), 20, 160, 255, line_width)
    return mask


def paint_mask(mask, ink="black", paper="white", mode="RGB"):
    image = Image.new(mode, mask.size, paper)
    image.paste(ink, mask=mask)
    return image


def photograph_page(image, shadow_depth=0.65, noise=4):
    """Darken the bottom right corner smoothly, and add sensor noise."""
    rows, columns = np.indices(image.size[::-1])
    distance = np.hypot(1 - rows / image.height, 1 - columns / image.width)
    light = 0.92 - shadow_depth * np.exp(-((distance / 0.4) ** 2))
    pixels = get_pixels(image) * light[..., None]
    pixels += np.random.default_rng(SEED).normal(0, noise, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def assert_shape_matches_mask(image, mask, name="drawing.png", **save_options):
    """The points cover the mask and nothing else, centered, with a longer side of 4."""
    points, labels = toy.sample_shape(str(save_image(image, name, **save_options)), 3000)
    expected = torch.tensor(np.argwhere(get_pixels(mask)[::-1].T > 0)).float()
    low, high = expected.aminmax(dim=0)
    expected = 2 * (2 * expected - low - high) / (high - low).max()
    expected = expected[torch.randperm(len(expected))[:4000]]
    distances = torch.cdist(points, expected)
    assert distances.amin(1).quantile(0.99) < 0.1 and distances.amin(0).quantile(0.99) < 0.1
    assert points.abs().max().item() == pytest.approx(2, abs=1e-3)
    assert labels.bincount().tolist() == [1000] * 3
    assert points[labels == 0, 0].max() <= points[labels == 1, 0].min()


@pytest.mark.parametrize("kind", ["house", "filled", "ring", "dots", "face", "parts"])
def test_drawing_is_found_in_shaded_noisy_jpeg(kind):
    mask = create_drawing_mask(kind)
    assert_shape_matches_mask(photograph_page(paint_mask(mask, "#223")), mask, "a.jpg", quality=60)


@pytest.mark.parametrize("kind", ["house", "filled"])
@pytest.mark.parametrize(
    "ink, paper",
    [
        ("yellow", "white"),
        ("#ddd", "white"),
        ("white", "black"),
        ("#c00", "#060"),  # equal luma
        ("white", "#fff0"),
        ("black", "#0000"),
        ("gray", "#0000"),
    ],
)
def test_drawing_is_found_in_any_colors(kind, ink, paper):
    mask = create_drawing_mask(kind)
    assert_shape_matches_mask(paint_mask(mask, ink, paper, "RGBA"), mask)


@pytest.mark.parametrize(
    "ink, other_ink, paper",
    [("black", "yellow", "white"), ("black", "#999", "white"), ("black", "white", "#0000")],
)
def test_drawing_keeps_every_pen(ink, other_ink, paper):
    mask = create_drawing_mask("parts")
    image = paint_mask(mask, other_ink, paper, "RGBA")
    image.paste(ink, mask=create_drawing_mask("house"))
    assert_shape_matches_mask(image, mask)


def test_white_fill_inside_outline_is_not_ink():
    mask = create_drawing_mask("house")
    image = paint_mask(create_drawing_mask("filled"), "white", "#0000", "RGBA")
    image.paste("black", mask=mask)
    assert_shape_matches_mask(image, mask)


def test_small_drawing_on_dusty_a4_scan_fills_the_plot():
    mask = create_drawing_mask("house", (2480, 3508), (300, 400), extent=160)
    image = paint_mask(mask, 40, 245, "L")
    for x, y in np.random.default_rng(SEED).integers(700, 2400, (40, 2)):
        image.paste(0, (x, y, x + 3, y + 3))
    assert_shape_matches_mask(image, mask, "scan.jpg")


@pytest.mark.parametrize("corner", [(20, 20), (580, 840), (260, 450)])
def test_black_speck_does_not_replace_pencil_drawing(corner):
    mask = create_drawing_mask("house")
    image = paint_mask(mask, "#ccc")
    image.paste("black", (*corner, corner[0] + 4, corner[1] + 4))
    assert_shape_matches_mask(image, mask)


@pytest.mark.parametrize("blur_radius", [0, 5, 15, 60])
def test_corner_shadow_is_not_ink(blur_radius):
    mask = create_drawing_mask("house")
    shadow = Image.new("L", PAPER_SIZE)
    ImageDraw.Draw(shadow).polygon([(620, 400), (620, 877), (200, 877)], 170)
    image = paint_mask(mask, "#888")
    image.paste("black", mask=shadow.filter(ImageFilter.GaussianBlur(blur_radius)))
    assert_shape_matches_mask(photograph_page(image, shadow_depth=0), mask)


def test_drawing_inside_shadow_is_complete():
    mask = create_drawing_mask("house", origin=(330, 540), extent=280)
    assert_shape_matches_mask(photograph_page(paint_mask(mask, "#555"), 0.75, noise=2), mask)


def test_table_around_page_is_not_ink():
    mask = create_drawing_mask("house")
    image = Image.new("RGB", PAPER_SIZE, "#532")
    ImageDraw.Draw(image).polygon([(60, 50), (580, 80), (560, 830), (30, 800)], "white")
    image.paste("navy", mask=mask)
    assert_shape_matches_mask(photograph_page(image, shadow_depth=0.3), mask, "photo.jpg")


def test_ruled_lines_are_not_ink():
    mask = create_drawing_mask("house")
    image = Image.new("RGB", PAPER_SIZE, "white")
    for y in range(30, 877, 30):
        image.paste("#cde", (0, y, 620, y + 1))
    image.paste("#223", mask=mask)
    assert_shape_matches_mask(image, mask)


@pytest.mark.parametrize("kind", ["filled", "triangle", "ring"])
def test_filled_drawing_may_touch_the_border(kind):
    mask = create_drawing_mask(kind, (300, 300), (0, 0))
    assert_shape_matches_mask(paint_mask(mask), mask)


@pytest.mark.parametrize("kind", ["filled", "ring"])
def test_large_white_shape_is_not_a_page(kind):
    mask = create_drawing_mask(kind, (320, 320), (10, 10))
    assert_shape_matches_mask(paint_mask(mask, "white", "black"), mask)


def test_thick_strokes_may_cover_every_corner():
    mask = Image.new("L", (400, 400))
    for line in [(0, 0, 400, 400), (400, 0, 0, 400)]:
        ImageDraw.Draw(mask).line(line, 255, 30)
    assert_shape_matches_mask(paint_mask(mask), mask)


def test_filled_quadrant_becomes_centered_square():
    mask = Image.new("L", (64, 64))
    mask.paste(255, (32, 0, 64, 32))
    assert_shape_matches_mask(paint_mask(mask), mask.resize((512, 512), Image.Resampling.NEAREST))


def test_thin_line_in_large_jpeg_stays_thin():
    image = Image.new("RGB", (3000, 3000), "white")
    ImageDraw.Draw(image).line((0, 0, 3000, 3000), (60, 60, 120), 2)
    x, y = toy.sample_shape(str(save_image(image, "pen.jpg")), 300)[0].T
    assert (x + y).abs().max() < 0.02 and x.min() < -1.5 and x.max() > 1.5


def test_toy_rejects_shape_without_drawing():
    paper = Image.new("RGB", PAPER_SIZE, "white")
    blanks = [paper, photograph_page(paper), Image.new("RGBA", (9, 9)), Image.new("L", (1, 1))]
    for image in blanks:
        assert "no drawing" in capture_cli_error(toy, "--shape", save_image(image, "blank.png"))
    assert "spiral" in capture_cli_error(toy, "--shape nonesuch")
    Path("notes.png").write_text("not an image")
    assert "notes.png" in capture_cli_error(toy, "--shape notes.png")


def test_label_components_returns_lowest_connected_node():
    edges = np.array([[5, 3, 4, 2], [3, 1, 2, 6]])
    assert drawings.label_components(7, edges).tolist() == [0, 1, 2, 1, 2, 1, 2]


# ---- The pages ----

PORTRAIT_VIEWPORT = {"width": 360, "height": 740}
LANDSCAPE_VIEWPORTS = [{"width": 740, "height": 360}, {"width": 568, "height": 280}]
DESKTOP_VIEWPORT = {"width": 1280, "height": 800}


@pytest.fixture(scope="session")
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    if not shutil.which("chromium"):
        pytest.skip("no chromium on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser
        browser.close()


@pytest.fixture
def browser_tab(chromium):
    """A phone-sized tab that must log no error, load no other file and not scroll sideways."""
    tab = chromium.new_page(viewport=PORTRAIT_VIEWPORT)
    errors = []
    urls = set()
    tab.on("console", lambda message: message.type == "error" and errors.append(message.text))
    tab.on("pageerror", lambda error: errors.append(error))
    tab.on("request", lambda request: urls.add(request.url))
    yield tab
    assert not errors and not has_horizontal_scroll(tab)
    assert len([url for url in urls if not url.startswith("data:")]) == 1
    tab.close()


@pytest.fixture(scope="session")
def toy_page(spiral_model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(toy, "GUIDANCE_STEP_COUNT", 10)  # guidance is most of the rendering time
        return toy.render_page(*spiral_model)


def open_page(tab, content):
    Path("page.html").write_bytes(content)
    tab.goto(Path("page.html").resolve().as_uri())


def has_horizontal_scroll(tab):
    return tab.evaluate("document.documentElement.scrollWidth") > tab.viewport_size["width"]


def assert_stage_changes(section, action):
    stage = section.locator(".stage").element_handle()
    before = stage.inner_html()
    action()
    predicate = "([stage, before]) => stage.innerHTML !== before"
    section.page.wait_for_function(predicate, arg=[stage, before], timeout=10_000)


def get_player_height(section):
    boxes = [section.locator(part).bounding_box() for part in ("h2", ".stage", ".settings")]
    return max(box["y"] + box["height"] for box in boxes) - boxes[0]["y"]


def create_progress_frames(*steps):
    frames = []
    for step in steps:
        png = files.encode_png(create_noise_image(step).resize((640, 64)))
        frames.append({"step": step, "loss": 1 / step, "copies": None, "png": png})
    return frames


def render_test_progress_page(*steps):
    return pages.render_progress_page("run", "Running.", create_progress_frames(*steps), [])


def test_toy_command_writes_signed_page(monkeypatch, capsys):
    monkeypatch.setattr(toy, "TRAINING_STEPS", 2)
    monkeypatch.setattr(toy, "PLOT_POINT_COUNT", 20)
    monkeypatch.setattr(toy, "GUIDANCE_STEP_COUNT", 2)
    Path("toy.html").write_text("the user's file")
    run_main(toy, "--shape flower")
    assert "wrote toy-2.html" in capsys.readouterr().out
    assert files.has_output_signature(Path("toy-2.html"))
    assert Path("toy.html").read_text() == "the user's file"


def test_toy_page_controls(browser_tab, toy_page):
    assert len(toy_page) < 5e6
    open_page(browser_tab, toy_page)
    forward, reverse, samplers, guidance = browser_tab.locator("section").all()
    circles = forward.locator(".stage circle")
    assert circles.count() == toy.PLOT_POINT_COUNT and circles.first.is_visible()
    assert_stage_changes(forward, lambda: forward.get_by_role("slider").press("End"))
    assert forward.locator("output").inner_text() == "t = 200"
    assert_stage_changes(reverse, lambda: reverse.locator("button").press("Enter"))
    reverse.get_by_text("Pause").click()
    assert int(reverse.locator("output").inner_text().split()[-1]) < 200
    assert_stage_changes(reverse, lambda: reverse.get_by_label("ideal").check())

    def is_ancestral_equation_visible():
        return "σ · z" in "".join(samplers.locator(".equation:visible").all_inner_texts())

    assert is_ancestral_equation_visible()
    assert_stage_changes(samplers, lambda: samplers.get_by_label("unipc").check())
    assert not is_ancestral_equation_visible()
    assert "% off the shape" in samplers.locator("output").inner_text()
    assert_stage_changes(samplers, lambda: samplers.get_by_label("25", exact=True).check())
    assert samplers.locator("tr:last-child td:last-child").get_attribute("class") == "selected"
    assert_stage_changes(guidance, lambda: guidance.get_by_role("slider").press("End"))
    assert_stage_changes(guidance, lambda: guidance.get_by_label("2", exact=True).check())
    assert re.fullmatch(r"w = 7.0: [\d.]+% off the shape", guidance.locator("output").inner_text())
    assert get_player_height(samplers) < 640
    browser_tab.goto("about:blank")
    browser_tab.go_back()
    index = int(guidance.get_by_role("slider").input_value())
    assert guidance.locator("output").inner_text().startswith(f"w = {index / 2}")
    assert samplers.get_by_label("ddpm").is_checked() == is_ancestral_equation_visible()


def test_toy_page_text_matches_model(browser_tab, toy_page, spiral_model):
    diffusion, network, points, _ = spiral_model
    open_page(browser_tab, toy_page)
    forward, reverse, samplers, guidance = browser_tab.locator("section").all()
    assert f"trained to predict {diffusion.predict} =" in reverse.inner_text()
    scores = samplers.locator("td").all_inner_texts()
    samples = toy.sample_trajectory(diffusion, diffusion.denoiser(network), "ddim", 10)[-1]
    assert len(scores) == len(set(scores)) == 12
    assert float(scores[4]) == pytest.approx(toy.get_chamfer_distance(samples, points), abs=1e-4)
    spreads = [float(text) for text in guidance.locator("td").all_inner_texts()]
    assert len(spreads) == 9 and min(spreads) > 0 and spreads[2] < spreads[0]
    width, height = np.ptp(points.numpy(), axis=0)
    assert f"{width:.1f} wide and {height:.1f} high" in browser_tab.locator("footer").inner_text()
    assert re.findall(r"class \d", forward.locator(".key").inner_text()) == [
        f"class {number}" for number in (1, 2, 3)
    ]
    get_styles = "(nodes, name) => nodes.map(node => getComputedStyle(node)[name])"
    for section in (forward, reverse, samplers, guidance):
        point_colors = section.locator(".stage circle").evaluate_all(get_styles, "fill")
        key_colors = section.locator(".key [style]").evaluate_all(get_styles, "color")
        assert set(point_colors) <= set(key_colors)


def test_score_table_adds_digits_until_scores_differ(browser_tab, toy_page):
    scores = [f"0.0384{index:02}" for index in range(12)]
    remaining = iter(scores)
    page = re.sub(r'(?<="score":)[\d.]+', lambda _: next(remaining), toy_page.decode())
    open_page(browser_tab, page.encode())
    assert browser_tab.locator("[data-table=scores] td").all_inner_texts() == scores
    browser_tab.set_viewport_size(LANDSCAPE_VIEWPORTS[-1])
    assert not has_horizontal_scroll(browser_tab)


def test_toy_page_fits_each_viewport(browser_tab, toy_page):
    open_page(browser_tab, toy_page)
    list_broken_formulas = """nodes => nodes
        .filter(node => node.getClientRects().length > 1 || node.scrollWidth > node.clientWidth
                        || getComputedStyle(node).whiteSpace !== "nowrap")
        .map(node => node.textContent)"""
    for viewport in [PORTRAIT_VIEWPORT, *LANDSCAPE_VIEWPORTS, DESKTOP_VIEWPORT]:
        browser_tab.set_viewport_size(viewport)
        assert not has_horizontal_scroll(browser_tab)
        assert browser_tab.locator(".formula, .equation").evaluate_all(list_broken_formulas) == []
        for section in browser_tab.locator("section").all():
            assert get_player_height(section) <= viewport["height"]


def test_pages_follow_color_scheme(browser_tab, toy_page):
    def get_brightness(selector, name):
        color = browser_tab.locator(selector).first.evaluate(f"e => getComputedStyle(e).{name}")
        return np.mean([int(value) for value in re.findall(r"\d+", color)])

    for content in (toy_page, render_test_progress_page(1, 2)):
        open_page(browser_tab, content)
        for scheme, sign in [("light", 1), ("dark", -1)]:
            browser_tab.emulate_media(color_scheme=scheme)
            for selector in ("body", "section"):
                background = get_brightness(selector, "backgroundColor")
                assert sign * (background - get_brightness(selector, "color")) > 150


def test_progress_page_controls(browser_tab):
    name = "<img src=x onerror=alert(1)> &amp; {{content}} $status"
    frames = create_progress_frames(5, 40)
    frames[1]["copies"] = 0.07
    open_page(browser_tab, pages.render_progress_page(name, "It has finished.", frames, ["<b>"]))
    assert name in browser_tab.locator("h1").inner_text()
    assert browser_tab.locator("header p").inner_text() == "It has finished."
    assert browser_tab.locator("footer").inner_text().endswith("<b>")
    assert browser_tab.locator(".copies b").inner_text() == "7% at step 40"
    assert browser_tab.locator("text.x").all_text_contents() == ["0", "20", "40"]
    assert browser_tab.locator("text.y").all_text_contents() == ["0", "0.1", "0.2"]
    section = browser_tab.locator("section")
    output = section.locator("output")
    marker = section.locator("circle")
    assert output.inner_text() == "step 40" and marker.get_attribute("cx") == "300"
    assert_stage_changes(section, lambda: section.get_by_role("slider").press("ArrowLeft"))
    assert output.inner_text() == "step 5" and marker.get_attribute("cx") == "37.5"
    assert_stage_changes(section, lambda: section.get_by_role("button").click())


def test_progress_page_step_ticks_are_integers(browser_tab):
    for step, expected in [(219, ["0", "110", "219"]), (1, ["0", "1"])]:
        open_page(browser_tab, render_test_progress_page(step))
        assert browser_tab.locator("text.x").all_text_contents() == expected


def test_progress_page_previews_fit_phones(browser_tab):
    open_page(browser_tab, render_test_progress_page(1, 2))
    first, second = (half.bounding_box() for half in browser_tab.locator(".half").all())
    assert first["height"] >= 64 and second["y"] == pytest.approx(first["y"] + first["height"])
    for viewport in LANDSCAPE_VIEWPORTS:
        browser_tab.set_viewport_size(viewport)
        box = browser_tab.locator(".player").bounding_box()
        assert box["y"] + box["height"] <= viewport["height"]


def test_progress_page_without_frames_or_finite_loss(browser_tab):
    open_page(browser_tab, render_test_progress_page())
    assert browser_tab.locator("header p").inner_text() == "Running."
    assert browser_tab.locator("section").count() == 0
    frames = create_progress_frames(1, 2)
    frames[1]["loss"] = float("nan")
    open_page(browser_tab, pages.render_progress_page("run", "", frames, []))
    assert browser_tab.locator("figcaption").inner_text().endswith("NaN")


def test_progress_page_escapes_text_and_embeds_previews():
    name = "</script><!--{status}$status"
    frames = [{"step": 1, "loss": 1, "copies": 0, "png": files.encode_png(create_quadrant_image())}]
    content = pages.render_progress_page(name + "\udcff", name, frames, [name])
    assert files.SIGNATURE.encode() in content[:1024]
    page = content.decode()
    assert page.count(html.escape(name)) == 4 and page.count("<!--") == 1
    assert "0% at step 1" in page
    (section,) = json.loads(re.search(r"<script>(.*)\.forEach", page)[1])
    preview = Image.open(io.BytesIO(base64.b64decode(section[""][0]["png"])))
    assert are_images_close(preview, create_quadrant_image(), 0)


# ---- bench.py ----


def test_scores_tell_copies_from_new_images_and_find_a_seam():
    real, new = torch.randint(256, (2, 100, 3, 16, 16), dtype=torch.uint8)
    real_features, new_features = torch.randn(2, 2, 100, 4, dtype=torch.float64)
    copied = scores.get_scores(real, real_features, real, real_features)
    assert (copied["copies"], copied["fresh"], copied["coverage"], copied["seam"]) == (1, 0, 1, 1)
    good = scores.get_scores(new, new_features, real, real_features)
    assert good["copies"] == 0 and good["fresh"] > 0.8 and abs(good["kid"]) < 0.5
    new[:, :, 7], new[:, :, 8] = 0, 255
    bad = scores.get_scores(new, new_features + 9, real, real_features)
    assert bad["kid"] > 100 and bad["fresh"] == bad["coverage"] == 0 and bad["seam"] > 1.5


def test_the_ablation_ends_at_the_default():
    rows = list(bench.get_ablation_flags().values())
    assert rows[-1] == {} and all(a != b for a, b in pairwise(rows))
    omitted = train.PRESETS["baseline"].keys() - rows[0].keys()
    assert omitted == {"size", "steps", "sample_all_timesteps", "copy_samples"}


@pytest.mark.parametrize(
    ("min_sharp_steps", "min_copying_steps", "expected_attempts", "expected_steps"),
    [
        (200, math.inf, [100, 150, 225], 225),
        (math.inf, math.inf, [100, 150, 225, 338, 507], 507),
        (200, 150, [100, 150, 225], 225),
        (40, 60, [100, 66, 44, 29], 44),
        (40, 40, [100, 66, 44, 29], 100),
    ],
)
def test_race_finds_the_shortest_good_run_or_reports_the_longest(
    min_sharp_steps, min_copying_steps, expected_attempts, expected_steps
):
    attempts = []

    def run_attempt(steps):
        attempts.append(steps)
        kid = 0 if steps >= min_sharp_steps else 99
        return {"kid": kid, "copies": float(steps >= min_copying_steps), "seconds": steps / 10}

    result = bench.find_shortest_run(run_attempt, 100, timeout=60)
    assert attempts == expected_attempts and result["seconds"] == expected_steps / 10
    assert bench.is_good(result) == (min_sharp_steps <= expected_steps < min_copying_steps)


def test_bench_runs_its_parts(monkeypatch, capsys, random_checkpoint):
    def extract_thumbnails(pixels):  # in place of DINOv2, which is a download
        return clusters.get_thumbnails(pixels).double().expand(2, -1, -1)

    for index in range(6):
        save_image(create_noise_image(index), f"set/{index}.png")
    monkeypatch.setattr(features, "load_extractor", lambda device: extract_thumbnails)
    monkeypatch.setitem(train.PRESETS, "default", TINY)
    monkeypatch.setitem(unet.NETWORKS, "flat", FlatNetwork)
    for name, value in {
        "ABLATION_SIZE": 16, "CALIBRATION_STEPS": (1, 2), "FIRST_RACE_STEPS": 2,
        "MAX_GOOD_KID": math.inf, "TARGET_SPEEDUP": 0.01,
        "PEER_LEARNING_RATES": (1e-3, 2e-3), "RACE_SAMPLING_STEPS": 1,
        "COMMANDS": ["novelty.py --help"], "ABLATIONS": dict(list(bench.ABLATIONS.items())[:2]),
    }.items():  # fmt: skip
        monkeypatch.setattr(bench, name, value)
    monkeypatch.setattr(bench.peers, "NETWORKS", {"flat": FlatNetwork})
    flags = "--data set --n 4 --steps 2 --seconds 0.001 --ckpt"
    run_main(bench, "quality samplers ablation race speed", flags, random_checkpoint)
    output = capsys.readouterr().out
    for label in ("default", "unipc 12", "predict x0", "flat", "novelty.py --help"):
        assert re.search(rf"^\| {label} \| \d", output, re.M)
    assert re.search(r"nanoddpm has good samples after \d+ s.*flat has good", output, re.S)
    assert {path.stem for path in Path("runs/bench").glob("*.png")} == {
        "quality",
        "samplers",
        "ablation",
        "race",
    }


# ---- As typed, as installed and as documented ----


def test_both_commands_as_typed_on_an_ascii_console_print_no_warning():
    for index in range(3):
        save_image(create_noise_image(index), f"my [pics]/{'猫' if index else 'dog'}_{index}.png")
    run = partial(run_python, "-W error", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    training = run(
        ROOT / "train.py", "--steps 5 --copy-samples 2 --out 出 --data", Path("my [pics]")
    )
    assert (training.returncode, training.stderr) == (0, "") and "3 images" in training.stdout
    sampling = run(ROOT / "sample.py", "--ckpt 出/ema.pt --n 2 --steps 2 --prompt 猫 --gif")
    assert (sampling.returncode, sampling.stderr) == (0, "")
    assert get_pixels("samples/0001.png").shape == (16, 16, 3)
    rejected = run(ROOT / "sample.py", "--ckpt 出/ema.pt --prompt 犬")
    assert rejected.returncode == 1 and rejected.stderr.count("\n") == 1


def read_snippets(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.S)


def test_the_installed_package_runs_the_python_page(shades_directory):
    pytest.importorskip("setuptools")
    shutil.copytree(
        ROOT, "source", ignore=shutil.ignore_patterns(".*", "*.pt", "*.png", "runs", "build")
    )
    installation = run_python(
        "-m pip install --no-deps --no-index --no-build-isolation --ignore-requires-python",
        "-t site ./source",
    )
    assert installation.returncode == 0, installation.stderr
    assert {path.name.split("-")[0] for path in Path("site").iterdir()} == {"bin", "nanoddpm"}
    Path("data.py").write_text("raise SystemExit('this is the data.py of the user')")
    run = partial(run_python, env=os.environ | {"PYTHONPATH": str(Path("site").resolve())})
    assert (
        run("-m nanoddpm.train --steps 1 --copy-samples 0 --data", shades_directory).returncode == 0
    )
    assert run("site/bin/nanoddpm-sample --ckpt ema.pt --steps 1").returncode == 0
    assert Path("progress/index.html").exists() and Path("samples/0009.png").exists()
    for name in ("pretrained", "emojis"):
        shutil.copytree(ROOT / name, name)
    checks = "assert len(images) == 4 == len(edited) and abs(x.mean() - 3) < 0.3 < x.std() < 0.7"
    code = "\n".join(
        [f"import torch; torch.manual_seed({SEED})", *read_snippets("python.md"), checks]
    )
    Path("examples.py").write_text(re.sub(r"steps=\d{3,}", "steps=2, copy_samples=0", code))
    examples = run("examples.py")
    assert examples.returncode == 0, examples.stderr


def test_the_figure_snippets_run():
    for name in ("pretrained", "emojis"):
        shutil.copytree(ROOT / name, name)
    namespace = {}
    for snippet in read_snippets("figures.md"):
        exec(snippet, namespace)
    forward, estimates = get_pixels("forward.png"), get_pixels("estimates.png")
    assert (
        np.abs(np.diff(forward[:, -64:], axis=1)).mean()
        > 3 * np.abs(np.diff(forward[:, :64], axis=1)).mean()
    )
    assert np.abs(estimates[:, :64] - estimates[:, -64:]).mean() > 5
    losses = list(namespace["losses"].values())
    assert losses[0] < losses[len(losses) // 2] < losses[-1]


def test_the_documented_vision_transformer_learns(shades_directory, monkeypatch):
    (snippet,) = [s for s in read_snippets("exercises.md") if "NETWORKS" in s]
    namespace = vars(unet) | {"NETWORKS": {}}
    exec(snippet, namespace)
    monkeypatch.setitem(unet.NETWORKS, "vit", namespace["NETWORKS"]["vit"])
    run_main(
        train, "--network vit --steps 100 --copy-samples 0 --no-previews --data", shades_directory
    )
    shades = generate_pixels("ema.pt", n=20, steps=10).mean((1, 2, 3))
    assert ((shades < 25) | (shades > 230)).all() and shades.min() < 25 < 230 < shades.max()


def test_the_exercises_quote_lines_that_are_in_the_source():
    page = (ROOT / "docs/exercises.md").read_text("utf-8")
    edits = re.findall(r"```diff\n--- (\S+)\n-(.*)\n", page)
    assert len(edits) >= 3
    for name, line in edits:
        assert (ROOT / name).read_text("utf-8").count(line + "\n") == 1


def get_imported_modules(path):
    """Return the project's modules that a file imports, such as "ddpm" and "utils.cli"."""
    names = []
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("nanoddpm"):
            names += [f"{node.module}.{alias.name}".split(".")[1] for alias in node.names]
    return set(names)


def test_imports_run_one_way():
    allowed = {"ddpm.py": set(), "unet.py": set(), "utils/*.py": {"utils"}}
    allowed["algorithms/*.py"] = {"ddpm", "unet", "algorithms"}
    for pattern, modules in allowed.items():
        for path in ROOT.glob(pattern):
            assert get_imported_modules(path) <= modules, path
    assert {"ddpm", "unet", "utils"} <= get_imported_modules(ROOT / "train.py")


def test_importing_has_no_side_effect():
    Path("train.py").write_text("""import signal, warnings, numpy, torch, PIL.Image
def get_state():
    return signal.getsignal(signal.SIGINT), torch.get_rng_state().tolist(), list(warnings.filters)
before = get_state()
from nanoddpm import bench, distill, novelty, sample, toy, train
assert get_state() == before""")
    result = run_python("train.py", env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
