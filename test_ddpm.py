"""Every test, in reading order. They create their own images, and use a GPU if there is one.

No test may depend on a lucky seed: `SEED=4 python -m pytest` runs them all under another.
"""

import ast
import csv
import errno
import hashlib
import json
import math
import os
import re
import shlex
import shutil
import signal
import socket
import struct
import subprocess
import sys
import uuid
import zlib
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, pairwise, product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import EpsImagePlugin, ExifTags, Image, ImageCms, ImageDraw, ImageOps
from torch import nn

from nanoddpm import (
    bench,
    checkpoint,
    data,
    ddpm,
    distill,
    migrations,
    novelty,
    requests,
    runs,
    sample,
    toy,
    train,
    unet,
)
from nanoddpm.algorithms import (
    clusters,
    composition,
    constraints,
    copies,
    editing,
    ideal,
    muon,
    solvers,
    variance,
    windows,
)
from nanoddpm.inputs import images, labels, masks
from nanoddpm.inputs.labels import parse_prompt, read_labels
from nanoddpm.system import devices, files
from nanoddpm.system.cli import InputError

ROOT = Path(__file__).parent
PRETRAINED = ROOT / "pretrained/emojis.pt"
SEED = int(os.environ.get("SEED", 0))
DEVICE = devices.find_device()
TINY = {"size": 16, "widths": (16, 32), "bottleneck": 32, "attention": (1,), "patch": 2}
TINY |= {"pointwise_levels": 0, "batch": 8, "lr": 6e-3, "seed": SEED, "copy_samples": 0}
every_sampler = pytest.mark.parametrize("sampler", sample.SAMPLERS)
copy_directory = partial(shutil.copytree, copy_function=shutil.copyfile)  # no read-only bits


@pytest.fixture(autouse=True)
def isolate_test(monkeypatch, tmp_path):
    torch.manual_seed(SEED)
    monkeypatch.chdir(tmp_path)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it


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


def save_image(image, name, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    image.save(name, **options)
    return Path(name)


def create_noise_image(seed, size=(16, 16)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


def create_quadrant_image(size=(32, 32)):
    colors = [[[220, 30, 30], [30, 220, 30]], [[30, 30, 220], [240, 240, 240]]]
    return Image.fromarray(np.uint8(colors)).resize(size, Image.Resampling.NEAREST)


def get_pixel_error(first, second):
    return abs(
        images.convert_to_pixels(first) - images.convert_to_pixels(second).astype(int)
    ).mean()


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


def save_noise_images(directory, image_count, size=(16, 16)):
    for index in range(image_count):
        save_image(create_noise_image(index, size), f"{directory}/{index}.png")
    return directory


@pytest.fixture(scope="session")
def shades_directory(tmp_path_factory):
    """Black and white squares, in a format whose bytes no library version can change."""
    directory = tmp_path_factory.mktemp("shades")
    for shade, index in product(["black", "white"], range(3)):
        save_image(Image.new("RGB", (16, 16), shade), directory / shade / f"{index}.ppm")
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
    randomize_weights(model.network)
    model.settings.update(palette=None, grayscale=False)
    path = tmp_path_factory.mktemp("random") / "ema.pt"
    path.write_bytes(model.serialize())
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


# ---- ddpm.py, the solvers and the variances ----


def clip_denoiser(denoise):
    return lambda x, t: denoise(x, t).clamp(-1, 1)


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
    return list(sample.SAMPLERS[name](diffusion, denoise, x, times, noise, **options))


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


@pytest.mark.parametrize("name", sample.SAMPLERS)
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


@pytest.mark.parametrize("name", sample.SAMPLERS)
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


@pytest.mark.parametrize("denoise", [denoise_nonlinearly, clip_denoiser(denoise_nonlinearly)])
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
        denoise = clip_denoiser(denoise)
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


def test_registered_sampler_is_offered_by_the_flag(monkeypatch, random_checkpoint):
    def skip_to_white(diffusion, denoise, x, times, noise):
        yield torch.ones_like(x)

    monkeypatch.setitem(sample.SAMPLERS, "white", skip_to_white)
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


@pytest.mark.parametrize(
    ("inner_weight", "expected"), [(1, [14.2, 16, 16.9]), (0.001, [0, 16, 32])]
)
def test_row_relies_on_the_window_that_centers_it(inner_weight, expected):
    def network(x, t, row_offset):
        return x + row_offset.view(-1, 1, 1, 1)

    blend = windows.apply_windows(network, 32, inner_weight)
    offsets = blend(torch.zeros(1, 1, 64, 1), torch.tensor([1])).flatten()
    assert offsets[[0, 25, 32, 38, 48]].tolist() == pytest.approx([0, *expected, 32], abs=1)


def test_kmeans_separates_groups_and_samples_them_by_frequency():
    levels = torch.tensor([10] * 12 + [128] * 6 + [240] * 2).view(-1, 1, 1, 1)
    pixels = (levels + torch.randint(10, (20, 3, 16, 16))).byte()
    membership = clusters.assign_clusters(pixels, clusters.find_centroids(pixels, 3))
    assert sorted(membership.T.tolist()) == sorted(
        (levels.flatten() == level).tolist() for level in (10, 128, 240)
    )
    sampled = clusters.sample_clusters(
        membership.sum(0).float(), devices.sample_uniform(SEED, range(2000))
    )
    assert (sampled.sum(1) == 1).all()
    assert sampled.mean(0).tolist() == pytest.approx(membership.float().mean(0).tolist(), abs=0.04)
    assert len(clusters.find_centroids(pixels, 1)) == 0
    assert len(clusters.find_centroids(pixels[[0, 0, 0, 19]], 4)) == 2


def test_ideal_denoiser_is_bayes_rule_in_blocks_of_any_size(monkeypatch):
    monkeypatch.setattr(clusters, "BLOCK_SIZE", 3)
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
        model = requests.build_ideal_model(shades_directory, 4, cluster_count, DEVICE)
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
    sprite.paste(
        create_noise_image(SEED, (6, 6)).resize((48, 48), Image.Resampling.NEAREST), (8, 8)
    )
    x0 = data.normalize(data.stack_images([sprite, create_quadrant_image((64, 64))]))
    denoise = model.diffusion.denoiser(
        windows.apply_windows(model.network, model.settings["window"])
    )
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


# ---- Images and masks ----

TRANSPARENT = (0, 0, 0, 0)

MASK_BOX = (5, 6, 9, 11)


def load_image_directory(size=None, channels=None):
    return images.load_directory(Path("set"), size, channels)


def get_report_line(loaded, text):
    (line,) = (line for line in loaded.report if text in line)
    return line


def paint_box(background, box=MASK_BOX, color="white", size=(16, 16)):
    is_image = isinstance(background, Image.Image)
    image = background.copy() if is_image else Image.new("RGBA", size, background)
    image.paste(color, box)
    return image


def get_editable_box(init, mask, size=(16, 16), channels=4):
    return Image.fromarray(masks.load_edit_input(init, mask, size, channels)[1]).getbbox()


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
def test_format_is_detected_from_content_and_truncation_is_named(file_format):
    path = save_image(create_quadrant_image(), "odd name [1].TXT", format=file_format)
    assert get_pixel_error(images.load_image(path, 32), create_quadrant_image()) < 6
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(InputError, match=r"odd name \[1\].TXT: \w"):
        images.load_image(path, 32)


def test_deep_gray_is_scaled_or_rejected():
    def load_constant(value, name="a.tif"):
        return images.load_image(save_image(Image.fromarray(np.full((8, 8), value)), name), 8)

    for name in ["a.png", "a.tif", "a.pgm"]:
        assert load_constant(np.uint16(100 * 257), name).getpixel((3, 3)) == (100, 100, 100, 255)
    for value in [np.float32(0.4), np.int32(2**30), np.float32("nan")]:
        with pytest.raises(InputError, match="a.tif: gray values"):
            load_constant(value)


@pytest.mark.parametrize(
    ("suffix", "mode"), [*product(["jpg", "png", "webp", "tif"], ["RGB", "L"])]
)
def test_exif_rotation_is_applied_once_to_pixels_and_aspect_ratio(suffix, mode):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright = create_quadrant_image((48, 32)).convert(mode)
    path = save_image(upright.rotate(90, expand=True), f"set/a.{suffix}", exif=exif)
    assert get_pixel_error(images.open_image(images.open_image(path, 48), 48), upright) < 6
    assert load_image_directory().pixels.shape == (1, 32, 48, 3)


@pytest.mark.filterwarnings("ignore:::PIL")
def test_damaged_exif_is_ignored():
    for suffix, exif in product(["jpg", "png", "webp"], [b"junkjunk", b"II*\0\xff\xff\xff"]):
        save_image(create_quadrant_image(), f"set/{len(exif)}.{suffix}", exif=b"Exif\0\0" + exif)
    assert load_image_directory().pixels.shape == (6, 32, 32, 3)


def test_color_profile_is_applied_once_unless_damaged():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"gXYZ", b"rXYZ").replace(b"____", b"gXYZ")
    image = Image.new("RGBA", (16, 16), (200, 0, 0, 128))
    loaded = images.open_image(save_image(image, "a.png", icc_profile=swapped), 16)
    expected = Image.new("RGBA", (16, 16), (0, 200, 0, 128))
    assert get_pixel_error(images.open_image(loaded, 16), expected) < 1
    assert images.open_image(save_image(image, "b.png", icc_profile=b"junk"), 16) == image


def test_eps_never_reaches_ghostscript(monkeypatch):
    monkeypatch.setattr(EpsImagePlugin, "Ghostscript", lambda *_: pytest.fail("ran Ghostscript"))
    with pytest.raises(InputError, match="a.png: .*unsupported format"):
        images.load_image(save_image(create_quadrant_image(), "a.png", format="EPS"), 16)


def test_opaque_images_are_cropped_and_transparent_images_padded():
    photo = paint_box("black", (32, 0), create_quadrant_image(), size=(96, 32))
    photo.putpixel((0, 0), TRANSPARENT)
    assert get_pixel_error(images.load_image(photo, 32), create_quadrant_image()) == 0
    assert images.load_image(photo, (32, 64)) == photo.crop((16, 0, 80, 32))
    art = Image.new("RGBA", (64, 32), (0, 0, 0, 200))
    assert images.load_image(art, 32).getbbox() == (0, 8, 32, 24)
    assert images.load_image(art, (8, 32)).getbbox() == (8, 0, 24, 8)
    assert images.load_image(art.resize((900, 2)), 32).getbbox()


@pytest.mark.parametrize("size", [12, 16, 32])
def test_color_of_transparent_pixels_has_no_effect(size):
    red, blue = (paint_box(color) for color in [(255, 0, 0, 0), (0, 0, 255, 0)])
    assert images.load_image(red, size) == images.load_image(blue, size)


@pytest.mark.parametrize(("saved_size", "size"), [(8, 20), (16, 8), (50, 8), (96, 32), (512, 8)])
def test_pixel_art_is_resized_without_blur(saved_size, size):
    sprite = paint_box(create_noise_image(0, (8, 8)).convert("RGBA"), (0, 0, 8, 1), TRANSPARENT)
    saved = sprite.resize((saved_size, saved_size), Image.Resampling.NEAREST)
    assert images.load_image(saved, size) == sprite.resize((size, size), Image.Resampling.NEAREST)


def test_thin_lines_and_gradients_are_interpolated():
    drawing = paint_box("white", (0, 41, 128, 42), "black", size=(128, 128))
    assert np.asarray(images.load_image(drawing, 16))[..., 0].min() < 240
    ramp = Image.linear_gradient("L").resize((100, 100))
    assert len(set(np.asarray(images.load_image(ramp, 256))[:, 0, 0])) > 200


@pytest.mark.parametrize(
    ("file_sizes", "size", "expected_shape", "cropped_count"),
    [
        ([(24, 24), (48, 48)], None, (48, 48), 0),
        ([(8, 8)], None, (16, 16), 0),
        ([(99, 99)], None, (64, 64), 0),
        ([(48, 20)] * 3, None, (20, 48), 0),
        ([(20, 48)] * 3, 24, (24, 10), 0),
        ([(48, 20)] * 3 + [(20, 48)], (24,), (10, 24), 1),
        ([(48, 20)] * 3, (16, 32), (16, 32), 3),
        ([(200, 10)], None, (8, 64), 1),
        ([(48, 20), (20, 48), (30, 30)], None, (48, 48), 2),
    ],
)
def test_shared_aspect_ratio_is_kept_and_crops_are_reported(
    file_sizes, size, expected_shape, cropped_count
):
    for index, file_size in enumerate(file_sizes):
        save_image(create_noise_image(index, file_size), f"set/{index}.png")
    loaded = load_image_directory(size)
    assert loaded.pixels.shape == (len(file_sizes), *expected_shape, 3)
    expected_report = [f"cropped or padded {cropped_count}"] if cropped_count else []
    assert [line.split(" (")[0] for line in loaded.report] == expected_report


def test_alpha_is_kept_only_if_most_images_have_it():
    save_image(create_noise_image(0), "set/photo.png")
    for channels in (3, 4):
        save_image(paint_box(TRANSPARENT), f"set/icon{channels}.png")
        loaded = load_image_directory()
        assert loaded.pixels.shape[-1] == channels
        assert any("single color" in line for line in loaded.report) == (channels == 3)
    assert load_image_directory(channels=3).pixels.shape[-1] == 3


@pytest.mark.parametrize("min_threaded_bytes", [0, 2**30])
def test_images_are_in_digest_order_and_notices_name_causes(min_threaded_bytes, monkeypatch):
    monkeypatch.setattr(images, "MIN_THREADED_BYTES", min_threaded_bytes)
    names = ["a b/[c]/猫.PNG", "no-suffix", ".a.png", "@eaDir/a.png", "0-masklabel.png"]
    for seed, name in enumerate(names):
        save_image(create_noise_image(seed), f"set/{name}", format="PNG")
    save_image(create_noise_image(5), "set/a.gif", append_images=[create_noise_image(6)])
    save_image(create_noise_image(7).convert("L").convert("I;16"), "set/dark.png")
    png = Path("set/no-suffix").read_bytes()
    for size in (20_000, 20_001):
        header = b"IHDR" + struct.pack(">IIBBBBB", size, size, 8, 2, 0, 0, 0)
        checksum = struct.pack(">I", zlib.crc32(header))
        Path(f"set/{size}.png").write_bytes(png[:12] + header + checksum + png[33:])
    for name, content in {"cut.png": png[:99], "a.heic": b"", "a.txt": b"BMW", "b.md": b""}.items():
        Path("set", name).write_bytes(content)
    loaded = load_image_directory()
    assert {path.name for path in loaded.paths} == {"猫.PNG", "no-suffix", "a.gif", "dark.png"}
    digests = [hashlib.sha256(path.read_bytes()).hexdigest() for path in loaded.paths]
    assert loaded.digests == digests == sorted(digests)
    assert (loaded.pixels[loaded.paths.index(Path("set/no-suffix"))] == create_noise_image(1)).all()
    assert loaded.other_paths == [Path("set/a.txt"), Path("set/b.md")]
    assert get_report_line(loaded, "exceeds limit").endswith("20000.png, 20001.png")
    assert get_report_line(loaded, "@eaDir").startswith("skipped 3 ")
    assert "truncated" in get_report_line(loaded, "cut.png")
    assert "HEIC" in get_report_line(loaded, "a.heic")
    assert "first page or frame" in get_report_line(loaded, "a.gif")
    assert "single color" in get_report_line(loaded, "dark.png")


@pytest.mark.skipif(os.name == "nt", reason="Windows has no FIFOs, and symlinks need a privilege")
def test_links_are_followed_once_and_directories_keep_their_names():
    for seed, name in enumerate(["set/pets/cats/0.png", "external/1.png"]):
        save_image(create_noise_image(seed), name)
    links = {"a": "pets/cats", "b": "../external", "pets/loop": "..", "broken": "x", "self": "self"}
    for name, target in links.items():
        Path("set", name).symlink_to(target)
    os.mkfifo("set/0.txt")
    loaded = load_image_directory()
    assert sorted(loaded.paths) == [Path("set/b/1.png"), Path("set/pets/cats/0.png")]
    assert get_report_line(loaded, "already read").endswith("a, pets/loop")
    assert all(get_report_line(loaded, f": {name}") for name in ["broken", "self", "0.txt"])


def test_unusable_directory_is_rejected_with_the_causes(monkeypatch):
    with pytest.raises(InputError, match="set is not a directory"):
        load_image_directory()
    Path("set").mkdir()
    with pytest.raises(InputError, match="no readable images in set: it has no files"):
        load_image_directory()
    Path("set/a.heic").touch()
    Path("set/images.zip").touch()
    with pytest.raises(InputError, match="HEIC.*a.heic.*not an image.*images.zip"):
        load_image_directory()
    monkeypatch.setattr(images, "MAX_DATASET_BYTES", 4 * 16**2)
    monkeypatch.setattr(images, "load_image", lambda *_: pytest.fail("decoded an image"))
    for seed in range(2):
        save_image(create_noise_image(seed), f"set/{seed}.png")
    with pytest.raises(InputError, match="2 images exceed the limit of 1"):
        load_image_directory()


def test_own_samples_are_read_only_when_alone():
    for name, text in {"0003.png": {}, "favorite.png": {"index": "4"}, "grid.png": {}}.items():
        files.write_output(Path("set", name), files.encode_png(create_noise_image(0), **text))
    animation = files.encode_gif([create_noise_image(0), create_noise_image(1)])
    Path("set/a.gif").write_bytes(animation)
    Path("set/loss.csv").write_text(files.CSV_HEADER)
    loaded = load_image_directory()
    assert loaded.report == ["skipped 2 (written by nanoddpm): a.gif, grid.png"]
    assert len(loaded.paths) == 2 and not loaded.other_paths
    path = save_image(create_noise_image(1), "set/0000.png")
    assert load_image_directory().paths == [path]


def test_mask_may_be_painted_or_erased(capsys):
    photo = create_noise_image(0).convert("RGBA")
    sprite = paint_box(TRANSPARENT, (2, 2, 14, 14), "yellow")
    erased = paint_box(photo, color=TRANSPARENT)
    for init, mask in [
        (photo, paint_box("black")),
        (sprite, paint_box(TRANSPARENT)),
        (paint_box(photo), paint_box(TRANSPARENT)),
        (photo, paint_box("black", color=TRANSPARENT)),
        (photo, erased),
        (erased, erased),
        (sprite, paint_box(sprite, color=TRANSPARENT)),
    ]:
        assert get_editable_box(init, mask) == MASK_BOX
        assert "7.8%" in capsys.readouterr().out
    thin_line = paint_box("black", (0, 500, 1024, 506), size=(1024, 1024))
    assert get_editable_box(photo, thin_line, (64, 64)) == (0, 31, 64, 32)


def test_ambiguous_masks_are_rejected():
    photo = create_noise_image(0)
    for mask, cause in [
        (paint_box("white", color=TRANSPARENT), "ambiguous"),
        (paint_box(TRANSPARENT, color="black"), "ambiguous"),
        (paint_box(paint_box("black"), (0, 0, 2, 2), TRANSPARENT), "ambiguous"),
        (paint_box(photo), "has colors"),
        (paint_box("black", color="black"), "no white"),
        (paint_box("black", size=(64, 16)), "aspect ratio 4.00"),
    ]:
        with pytest.raises(InputError, match=cause):
            get_editable_box(photo, mask)


def test_mask_is_padded_or_cropped_with_its_image():
    mask = paint_box("black", (0, 0, 8, 16), size=(32, 16))
    art = Image.new("RGBA", (32, 16), (9, 99, 199, 200))
    assert get_editable_box(art, mask) == (0, 4, 4, 12)
    assert get_editable_box(art, mask, (8, 32)) == (8, 0, 12, 8)
    photo = create_noise_image(0, (32, 16)).convert("RGBA")
    erased = paint_box(photo, (8, 0, 12, 16), TRANSPARENT)
    assert get_editable_box(erased, erased, channels=3) == (0, 0, 4, 16)
    with pytest.raises(InputError, match="cropped"):
        get_editable_box(photo, mask)


def test_edit_input_is_exact_and_has_the_channels_of_the_model():
    rgba = Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 24, 4), np.uint8))
    original, editable = masks.load_edit_input(rgba, None, (8, 24), 4)
    assert original == rgba and editable.shape == (8, 24) and editable.all()
    rgb, _ = masks.load_edit_input(rgba, None, (8, 24), 3)
    assert np.array_equal(rgb, images.convert_to_pixels(rgba)[..., :3])
    assert masks.load_edit_input(rgb, None, (8, 24), 3)[0] == rgb


# ---- Labels and prompts ----

PROMPT_VOCABULARY = ["a", "c++", "crying", "grinning", "halo", "hat", "hot_dog", "puppy", "smiling"]
PROMPT_VOCABULARY += ["smirking", "sunglasses", "tears", "type1", "unhappy", "without_mouth"]


def label_image_names(names, directory, vocabulary=None, digests=None):
    """Label PNG files that need not exist. The other files are those in `directory`."""
    paths = [directory / f"{name}.png" for name in names]
    digests = digests or [f"{index:04}" for index in range(len(paths))]
    return read_labels(directory, paths, digests, sorted(directory.glob("**/*.*")), vocabulary)


def get_row_tokens(result):
    return [" ".join(np.array(result.vocabulary)[row]) for row in result.multi_hot]


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["type1_00{}", "00{}-type2"], ["type1", "type2"]),
        (["Tabby_0{}", "cat0{}", "3d render ({})"], ["tabby", "cat", "3d render"]),
        (["IMG_000{}", "IMG_001{}"], ["", ""]),
        (["x/1f60{}", "y/1f60{}"], ["x", "y"]),
        (["7/img{}", "red_car/img{}", "+/img{}", "😎/img{}"], ["7", "car red", "+", "😎"]),
        (["n01440764/n01440764_{}", "other/{}"], ["n01440764", "other"]),
        (["10_dog/{}", "5_hot dog/{}", "5/{}", "2_1girl/{}"], ["dog", "hot_dog", "5", "1girl"]),
        (["2023_trip/{}", "2024_trip/{}", "1_5/{}"], ["2023 trip", "2024 trip", "1 5"]),
        (["hat_{}", "no hat {}", "without a hat {}"], ["hat", "no_hat", "without_hat"]),
        (["cat and the dog {}", "a bird {}", "no, cat {}"], ["cat dog", "bird", "cat no"]),
        (["a/{}", "light_on_{}", "light_off_{}"], ["a", "light on", "light off"]),
        (["Straße-КОТ_猫 बिल्ली {}", "CAFE\u0301 {}"], ["strasse кот बिल्ली 猫", "café"]),
        ([f"{uuid.UUID(int=7**45)}_{{}}", f"{uuid.UUID(int=3**80)}/{{}}"], ["", ""]),
    ],
)
def test_names_give_tokens(tmp_path, patterns, expected):
    names = [pattern.format(index) for index in range(2) for pattern in patterns]
    result = label_image_names(names, tmp_path)
    assert get_row_tokens(result) == 2 * expected
    assert get_row_tokens(label_image_names(names, tmp_path, result.vocabulary)) == 2 * expected


@pytest.mark.parametrize(
    "names",
    [
        ["hat", "no hat", "cap"],
        ["with_mask", "without_mask"],
        ["dog", "hot-dog", "not hot dog"],
        ["red_car", "red_bus", "blue_car"],
        ["yes", "no", "on", "off", "a"],
        ["c", "c++", "+"],
        ["-1", "1", "1.5"],
        ["cat", "cats", "cat 2"],
    ],
)
def test_directory_name_selects_its_class(tmp_path, names):
    result = label_image_names([f"{name}/{i}" for i in range(2) for name in names], tmp_path)
    for name in names:
        indices, _ = parse_prompt(name, result.vocabulary)
        assert list(result.multi_hot[:, indices].all(1)) == [other == name for other in 2 * names]


def test_vocabulary_keeps_the_most_frequent_informative_tokens(tmp_path, monkeypatch):
    names = [f"10_pets/{name}" for name in ["cat_red", "Cat_big", "dog_red", "cat"]]
    assert label_image_names(names, tmp_path).report == [
        "ignored the repeat count in 10_pets",
        "kept 2 tokens: cat (3), red (2)",
        "dropped (in every image): pets",
        "dropped (in only one image): big, dog",
    ]
    monkeypatch.setattr(labels, "MAX_VOCABULARY_SIZE", 1)
    assert label_image_names(names, tmp_path).vocabulary == ["cat"]


def test_given_vocabulary_may_have_stop_words_and_negations(tmp_path):
    vocabulary = ["without", "with", "no", "mouth", "hat", "absent"]
    result = label_image_names(["with_hat", "without_mouth", "no_hat/0"], tmp_path, vocabulary)
    assert result.vocabulary == vocabulary
    assert get_row_tokens(result) == ["with hat", "without mouth", "no hat"]


def test_dataset_digests_depend_on_content_and_labels_but_not_on_numbering():
    def get_digests(directory, names):
        for index, name in enumerate(names.split()):
            save_image(create_noise_image(index), f"{directory}/{name}.png")
        return data.load_dataset(directory).digests

    digests = get_digests("set", "cat/0 cat/1 dog/2 dog/3")
    assert get_digests("moved", "cat/9 cat/z dog/0 0_dog") == digests
    swapped = get_digests("swapped", "dog/0 dog/1 cat/2 cat/3")
    assert swapped["images"] == digests["images"] and swapped["labels"] != digests["labels"]


def test_label_order_of_identical_files_is_independent_of_names(tmp_path):
    names = ["cat/0", "dog/1", "cat/2", "dog/3"]
    results = [label_image_names(n, tmp_path, digests=4 * ["0"]) for n in (names, names[::-1])]
    assert get_row_tokens(results[0]) == get_row_tokens(results[1])


@pytest.mark.parametrize("suffix", [".txt", ".TXT", ".caption", ".png.txt", ".png.caption"])
def test_caption_files_are_read(tmp_path, suffix):
    texts = ["A red café\n1920", "\ufeffCafe\u0301, red. 1920\r\n", *2 * ["BMW X5 in the snow"]]
    for index, text in enumerate(texts):
        (tmp_path / f"{index}{suffix}").write_bytes(text.encode())
    result = label_image_names(range(4), tmp_path)
    assert get_row_tokens(result) == 2 * ["1920 café red"] + 2 * ["bmw snow x5"]
    assert "did not read" not in str(result.report)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("café", "cp1252"), ("cat", "utf-16"), ("cat", "utf-16-le"), ("кот", "utf-16-be")],
)
def test_caption_in_another_encoding_is_rejected_only_if_needed(tmp_path, text, encoding):
    (tmp_path / "1.txt").write_text(text, encoding=encoding)
    with pytest.raises(InputError, match="1.txt is not UTF-8"):
        label_image_names(range(2), tmp_path)
    assert label_image_names(range(2), tmp_path, []).multi_hot.shape == (2, 0)


def test_metadata_jsonl_is_read_and_other_metadata_reported(tmp_path):
    rows = [
        {"file_name": "e\u0301/0.png", "text": "red"},
        {"file_name": "./é/1.png", "caption": ["red", "round"]},
        {"file_name": "é\\2.png", "text": None, "prompt": "round"},
        {"file_name": "é/3.png", "label": "red"},
        {"file_name": "missing.png", "text": "red"},
    ]
    path = tmp_path / "metadata.jsonl"
    path.write_text("\r\n".join(map(json.dumps, rows)) + "\n\n", encoding="utf-8-sig", newline="")
    (tmp_path / "metadata.csv").touch()
    result = label_image_names([f"é/{index}" for index in range(4)], tmp_path)
    assert get_row_tokens(result) == ["red", "red round", "round", ""]
    expected = "did not read metadata.csv, line 4 of metadata.jsonl, line 5 of metadata.jsonl"
    assert result.report[0] == expected
    for line in ("{", "[]"):
        path.write_text(f"{{}}\n{line}", encoding="utf-8")
        with pytest.raises(InputError, match="metadata.jsonl, line 2"):
            label_image_names(range(2), tmp_path)


@pytest.mark.parametrize(
    ("prompt", "expected", "reported"),
    [
        ("HALO,sunglasses", "halo sunglasses", ""),
        ("C++ hot dog, a", "a c++ hot_dog", ""),
        ("photo of sks, halo.", "halo", "ignored in the prompt: photo, of, sks"),
        ("smile", "smiling", "using 'smiling' for 'smile'"),
        ("cry grin hats", "crying grinning hat", "using 'hat' for 'hats'"),
        ("cried tear puppies", "crying puppy tears", "using 'tears' for 'tear'"),
        ("glasses", "sunglasses", "using 'sunglasses' for 'glasses'"),
        ("no mouth", "without_mouth", "using 'without_mouth' for 'no_mouth'"),
        ("halo😎\ufe0f", "halo smiling sunglasses", "'smiling face with sunglasses' for '😎'"),
        ("halo without a hat", "halo", "without_hat (use --negative hat)"),
        ("halo -hat", "halo", "-hat (use --negative hat)"),
    ],
)
def test_prompt_selects_matching_tokens(prompt, expected, reported):
    indices, report = parse_prompt(prompt, PROMPT_VOCABULARY)
    assert [PROMPT_VOCABULARY[index] for index in indices] == expected.split()
    assert reported in "\n".join(report) and bool(report) == bool(reported)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("halp", r"halp \(nearest: halo"),
        ("type2", "nearest: type1"),
        ("no hat", "--negative hat"),
        ("-hat", "--negative hat"),
        *((prompt, "no known token") for prompt in ("king", "happy", "hate", "the", ",", "")),
    ],
)
def test_prompt_without_known_token_is_rejected(prompt, message):
    with pytest.raises(InputError, match=message):
        parse_prompt(prompt, PROMPT_VOCABULARY)
    with pytest.raises(InputError, match="no vocabulary"):
        parse_prompt(prompt, [])


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("a face with a halo and sunglasses", "halo sunglasses"),
        ("face", "face"),
        ("round face", "round"),
        ("a face with a hat", "face hat"),
        ("ghost hat", "ghost hat"),
    ],
)
def test_common_token_is_ignored_only_where_implied(tmp_path, prompt, expected):
    names = [f"round face {feature}" for feature in ("halo", "sunglasses", "", "hat")]
    result = label_image_names(2 * [*names, "ghost hat"], tmp_path)
    multi_hot = np.pad(result.multi_hot, [(0, 0), (0, 1)], constant_values=1).astype(int)  # cluster
    indices, _ = parse_prompt(prompt, result.vocabulary, multi_hot.T @ multi_hot, len(multi_hot))
    assert [result.vocabulary[index] for index in indices] == expected.split()


# ---- data.py and the constraints ----


def test_batch_holds_windows_of_the_images_with_their_labels():
    pixels = data.stack_images([create_noise_image(0), create_noise_image(1)])[:, :3]
    dataset = data.Dataset(pixels, torch.eye(2, dtype=torch.bool), ["a", "b"])
    x0, conditioning = data.get_batch(dataset, 200, 8)
    pairs = zip(conditioning["labels"].argmax(1), conditioning["row_offset"], strict=True)
    assert torch.equal(
        x0, torch.stack([pixels[i, :, row : row + 8] / 127.5 - 1 for i, row in pairs])
    )
    assert conditioning["row_offset"].unique().tolist() == [0, 4, 8]
    assert conditioning["labels"].any(0).all()


def test_alpha_round_trips_and_small_errors_are_rounded():
    ramp = Image.new("RGBA", (16, 16), (200, 100, 0))
    ramp.putalpha(Image.fromarray(np.arange(256, dtype=np.uint8).reshape(16, 16)))
    x = data.normalize(data.stack_images([ramp]))
    restored = get_pixels(data.convert_to_images(x)[0])
    assert (restored[..., 3] == get_pixels(ramp)[..., 3]).all()
    assert np.abs(restored - get_pixels(ramp))[4:].max() <= 2  # no white fringe in the colors
    assert data.convert_to_images(0.95 * x)[0].getchannel("A").getextrema() == (0, 255)
    binary = get_pixels(data.convert_to_images(x, constraints.Constraints(binary_alpha=True))[0])
    assert (binary[:8] == 0).all() and np.abs(binary[8:] - (200, 100, 0, 255)).max() <= 1


def test_constraints_cover_the_whole_dataset_and_bind_samples():
    pixels = torch.full((300, 4, 2, 2), 255, dtype=torch.uint8)
    pixels[:256, 0] = torch.arange(256).view(-1, 1, 1)
    limits = constraints.find_constraints(pixels)
    assert len(limits.palette) == 256 and limits.binary_alpha and not limits.grayscale
    x = data.normalize(pixels)
    x[:, 1:] -= 0.1
    assert torch.equal(data.stack_images(data.convert_to_images(x, limits)), pixels)
    pixels[-1, 3, 0, 0] = 254
    assert constraints.find_constraints(pixels) == (None, False, False)


def test_gray_images_with_soft_alpha_give_gray_samples():
    for index in range(3):
        gray, alpha, _ = create_noise_image(index).split()
        save_image(Image.merge("LA", [gray, alpha]), f"set/{index}.png")
    assert train_tiny("set", steps=10).settings["palette"] is None
    pixels = generate_pixels("ema.pt", n=2, steps=3)
    assert np.ptp(pixels[..., :3], axis=-1).max() == 0 < np.ptp(pixels[..., 0])


@pytest.mark.parametrize("color", ["white", "black"])
def test_white_and_black_icons_are_visible_in_a_grid(color):
    icon = Image.new("RGBA", (16, 16))
    icon.paste(color, (4, 4, 12, 12))
    images = data.convert_to_images(data.normalize(data.stack_images([icon])))
    pixels = get_pixels(data.grid(images))
    assert np.abs(pixels[32, 32] - pixels[0, 0]).min() > 40


@pytest.mark.parametrize(("size", "scale"), [(16, 4), (28, 3), (48, 2), (64, 1), (96, 1)])
def test_grid_enlarges_small_images_by_a_whole_factor(size, scale):
    images = [create_noise_image(seed, (size, size)) for seed in range(3)]
    pixels = get_pixels(data.grid(images, columns=2))
    cell = size * scale
    assert pixels.shape == (2 * cell, 2 * cell, 3)
    assert (pixels[cell:, :cell] == get_pixels(images[2]).repeat(scale, 0).repeat(scale, 1)).all()


# ---- train.py ----


@pytest.fixture
def tiny_preset(monkeypatch):
    monkeypatch.setitem(train.PRESETS, "default", TINY)


@contextmanager
def interrupt_at(stop_step):
    """Send a run Ctrl-C at that step, and expect it to stop."""
    log = runs.Run.log

    def interrupt_and_log(run, step, **values):
        if step == stop_step:
            signal.raise_signal(signal.SIGINT)
        log(run, step, **values)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runs.Run, "log", interrupt_and_log)
        yield


def read_loss_table():
    return list(csv.DictReader(Path("progress/loss.csv").read_text().splitlines()))


def are_weights_equal(path_a, path_b):
    a, b = checkpoint.read(path_a)["weights"], checkpoint.read(path_b)["weights"]
    return all(torch.equal(a[name], b[name]) for name in a)


def test_samples_match_class_frequencies_and_windows_agree(shades_checkpoint):
    pixels = generate_pixels(shades_checkpoint, n=100, steps=25)
    shades = pixels.mean((1, 2, 3))
    assert ((shades < 25) | (shades > 230)).mean() > 0.95 and 25 <= (shades < 25).sum() <= 75
    assert (
        checkpoint.load(shades_checkpoint).settings["window"] < 8
        and get_split_fraction(pixels) <= 0.03
    )


def test_single_image_is_learned_and_reported_as_copied(capsys):
    sprite = Image.new("RGBA", (16, 16))
    ImageDraw.Draw(sprite).rectangle((4, 2, 11, 9), "orange")
    train_tiny(save_image(sprite, "one/a.png").parent, steps=200, copy_samples=10)
    assert (generate_pixels("ema.pt", n=2, steps=10) == get_pixels(sprite)).all(3).mean() > 0.98
    assert re.search(
        "expect copies.*step 200/.*copies: 100%.*--window", capsys.readouterr().out, re.S
    )


def test_copy_rate_of_a_rerun_matches_novelty_and_is_recorded(capsys):
    for index in range(4):
        save_image(create_noise_image(index, (2, 2)).resize((16, 16)), f"set/{index}.png")
    for copy_samples in (0, 1, 100):
        train_tiny("set", steps=120, clusters=1, copy_samples=copy_samples, previews=False)
    percent = int(re.findall(r"copies: (\d+)%", capsys.readouterr().out)[-1])
    run_main(sample, "--ckpt ema.pt --n 100 --seed 0")
    run_main(novelty, "--data set --samples samples")
    assert 0 < percent < 100 and f"copies: {percent} of 100" in capsys.readouterr().out
    assert float(read_loss_table()[-1]["copies"]) == percent / 100
    assert f"{percent}% at step 120" in Path("progress/index.html").read_text("utf-8")
    assert checkpoint.read("resume.pt")["history"][-1]["copies"] == percent / 100
    assert [copies.get_sample_count(None, 16 * steps) for steps in (20, 800, 4000)] == [10, 51, 100]


def test_labels_are_dropped_at_their_rates():
    config = train.TrainingConfig()
    kept = train.drop_labels(torch.ones(9000, 3), 1, config).mean(0)
    token_rate = (1 - config.condition_dropout) * (1 - config.token_dropout)
    assert kept.tolist() == pytest.approx([token_rate, token_rate, 0.9], abs=0.03)


def test_ema_and_learning_rate_follow_their_formulas():
    ema, network = nn.Linear(1, 1), nn.Linear(1, 1)
    for step, decay in [(5000, 0.99), (11, 0.5), (1, 0)]:
        expected = decay * ema.weight + (1 - decay) * network.weight
        train.update_ema(ema, network, step, 0.99)
        assert torch.allclose(ema.weight, expected, atol=1e-6)
    optimizer = torch.optim.SGD([{"params": network.parameters(), "lr_factor": 2}])
    for step, rate in [(1, 1 / 30), (251, 1), (751, 0.5), (1000, 1 / 500)]:
        train.set_learning_rate(optimizer, step, train.TrainingConfig(steps=1000, lr=0.5))
        assert optimizer.param_groups[0]["lr"] == pytest.approx(rate)


def test_mirror_equals_adding_the_flipped_files():
    for index in range(30):
        image = Image.new("RGB", (16, 16), (index, 0, 0))
        image.paste("white", (2, 0, 5, 16))
        for path in ("left/{}.png", "both/{}.png"):
            save_image(image, path.format(index))
        save_image(ImageOps.mirror(image), f"both/{index + 30}.png")
    mirrored = train_tiny("left", steps=300, mirror=True, previews=False).settings
    added = train_tiny("both", "added", steps=1, previews=False).settings
    assert mirrored["config"] | {"mirror": False, "steps": 1} == added["config"]
    is_bar = generate_pixels("ema.pt", n=40)[:, :, [3, 12], 1] > 128  # (N, rows, left and right)
    assert (is_bar == is_bar[:, :1]).all() and (is_bar[:, 0].sum(1) == 1).all()
    assert 8 <= is_bar[:, 0, 0].sum() <= 32


@pytest.mark.parametrize(
    ("flags", "expected"), [("", (48, 20)), ("--size 24", (24, 10)), ("--size 33 17", (17, 33))]
)
def test_aspect_ratio_is_kept_by_every_command(flags, expected, capsys):
    save_noise_images("set", 6, (48, 20))
    for steps in (2, 3):
        run_main(train, f"--data set --batch 2 --copy-samples 2 --steps {steps}", flags)
    assert ("cropped" in capsys.readouterr().out) == (expected == (17, 33))
    run_main(distill, "--ckpt ema.pt --out fast.pt --steps 1")
    save_image(paint_box("black", size=(48, 20)), "mask.png")
    mask_flag = "--mask mask.png" if expected != (17, 33) else ""
    run_main(sample, "--ckpt fast.pt --n 1 --gif --init set/0.png", mask_flag)
    run_main(sample, "--ckpt ema.pt --n 2 --steps 2 --interpolate")
    assert {get_pixels(path).shape[1::-1] for path in Path().glob("samples/0*")} == {expected}
    run_main(sample, "--ideal set --n 3 --out ideal")
    run_main(novelty, "--data set --samples ideal")
    assert get_pixels("ideal/0000.png").shape == (20, 48, 3)
    assert "copies: 3 of 3" in capsys.readouterr().out


def test_plain_field_can_be_added_and_removed(shades_directory, tiny_preset):
    @dataclass(frozen=True)
    class ExtendedConfig(train.TrainingConfig):
        gamma: float = 5

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train, "TrainingConfig", ExtendedConfig)
        run_main(train, "--gamma 2 --steps 1 --data", shades_directory)
    assert checkpoint.read("ema.pt")["settings"]["config"]["gamma"] == 2
    run_main(train, "--steps 2 --data", shades_directory)
    assert checkpoint.read("resume.pt")["step"] == 2


def test_logged_keyword_becomes_a_column(shades_directory, monkeypatch):
    train_tiny(shades_directory, steps=1)
    log = runs.Run.log
    monkeypatch.setattr(runs.Run, "log", lambda run, step, **v: log(run, step, extra=step, **v))
    train_tiny(shades_directory, steps=3)
    train_tiny(shades_directory, steps=4)
    assert [row["extra"] for row in read_loss_table()] == ["", "2.5", "4"]
    assert len(list(Path("progress").glob("*.csv"))) == 1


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
    for name in sample.SAMPLERS:
        prompt = " ".join(model.vocabulary[:1]) or None
        (image,) = sample.generate(model, sample.Request(n=1, sampler=name, steps=3, prompt=prompt))
        assert image.size == (model.size,) * 2
    assert model.network.output_conv.weight.any()


def test_baseline_is_the_papers_method(shades_directory, monkeypatch):
    model = train.train(shades_directory, preset="baseline", steps=1, previews=False, size=16)
    assert torch.equal(model.diffusion.alpha_bar.cpu(), ddpm.linear_schedule(1000))
    assert replace(model.diffusion, alpha_bar=None) == ddpm.Diffusion(None)  # eps, plain MSE
    assert model.settings["window"] == 16 and len(model.network.embedding.labels) == 0
    assert all("exp_avg" in state for state in checkpoint.read("resume.pt")["optimizer"].values())
    steps = []
    monkeypatch.setattr(
        ddpm.Diffusion, "p_sample", lambda d, x, t, *_: steps.append((t, d.noiseless_sigma)) or x
    )
    list(sample.generate(replace(model, network=lambda x, t, **_: x), sample.Request(n=1)))
    assert steps == [(t, 0) for t in range(1000, 0, -1)]


def test_train_rejects_invalid_flags(shades_directory, monkeypatch):
    monkeypatch.setitem(ddpm.SCHEDULES, "line", lambda steps: torch.linspace(1, 0, steps + 1))
    for flags, cause in [
        ("--schedule line", "stay above 0"), ("--steps 0", "--steps 0"), ("--lr nan", "--lr"),
        ("--size 12", "--size"), ("--size 16 16 16", "--size"), ("--window 17", "--window 17"),
        ("--gate --predict v", "--gate"), ("--widths 8 8", "--attention"), ("--widths", "--widths"),
        ("--attention-head-count 3", "divide"), ("--norm group --group-count 5", "divide"),
        ("--from missing.pt", "missing.pt"), ("--device cuda:99", "cuda:99"), ("--device x", "x"),
    ]:  # fmt: skip
        assert cause in capture_cli_error(train, "--data", shades_directory, flags)
    assert not list(Path().iterdir())


def test_bug_keeps_its_traceback_but_out_of_memory_is_one_line(shades_directory, monkeypatch):
    monkeypatch.setattr(data, "get_batch", lambda *_: torch.ones(2) + torch.ones(3))
    with pytest.raises(RuntimeError):
        run_main(train, "--data", shades_directory)
    monkeypatch.setattr(data, "get_batch", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert "memory" in capture_cli_error(train, "--data", shades_directory)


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


def test_registered_network_trains_resumes_and_generates(shades_directory, monkeypatch):
    monkeypatch.setitem(unet.NETWORKS, "flat", FlatNetwork)
    flags = {"network": "flat", "steps": 20, "copy_samples": 0, "device": "cpu"}
    with interrupt_at(7):
        train.train(shades_directory, **flags)
    for out in (".", "whole"):
        train.train(shades_directory, out, **flags)
    assert are_weights_equal("ema.pt", "whole/ema.pt")
    assert checkpoint.read("ema.pt")["weights"]["layers.1.running_mean"].any()
    monkeypatch.setitem(unet.NETWORKS, "flat", nn.Identity)
    assert "do not fit" in capture_cli_error(sample, "--ckpt ema.pt")
    monkeypatch.delitem(unet.NETWORKS, "flat")
    assert "needs the network 'flat'" in capture_cli_error(sample, "--ckpt ema.pt")


def test_compile_wraps_the_network_that_is_trained(shades_directory, monkeypatch):
    compile_eagerly, modes = partial(torch.compile, backend="eager"), []
    monkeypatch.setattr(torch, "compile", lambda f, mode: modes.append(mode) or compile_eagerly(f))
    for out in ("plain", "compiled"):
        train_tiny(shades_directory, out, steps=2, compile=out == "compiled", device="cpu")
    assert modes == ["reduce-overhead"] and are_weights_equal("plain/ema.pt", "compiled/ema.pt")


# ---- Stopping, resuming and fine-tuning ----


@pytest.mark.parametrize("flags", [{}, {"optimizer": "adam", "mirror": True, "window": 0}])
def test_resume_is_bit_exact_and_makes_no_backup(shades_directory, flags, capsys):
    flags = flags | {"steps": 12, "device": "cpu"}
    train_tiny(shades_directory, "whole", previews=False, **flags)
    for stop_step in (1, 7):
        with interrupt_at(stop_step):
            train_tiny(shades_directory, **flags)
    train.train(copy_directory(shades_directory, "moved"), device="cpu")
    assert re.search(
        "keeps flags.*--widths 16 32.*resuming at step 7", capsys.readouterr().out, re.S
    )
    assert are_weights_equal("ema.pt", "whole/ema.pt") and not Path("ema-2.pt").exists()
    assert [row["step"] for row in read_loss_table()] == ["1", "7", "12"]


def test_resume_is_bit_exact_after_crash_before_each_write(shades_directory, monkeypatch):
    monkeypatch.setattr(runs, "MIN_CHECKPOINT_INTERVAL", 2)
    monkeypatch.setattr(runs, "MAX_LOSS_FACTOR", 100)
    train_briefly = partial(train_tiny, shades_directory, steps=4, previews=False, device="cpu")
    train_briefly("whole")
    write = files.write_atomically
    for crash_index in range(5):
        counter = count()

        def write_or_crash(path, content, counter=counter, crash_index=crash_index):
            if path.suffix == ".pt" and next(counter) == crash_index:
                raise SystemExit
            write(path, content)

        monkeypatch.setattr(files, "write_atomically", write_or_crash)
        with pytest.raises(SystemExit):
            train_briefly(f"{crash_index}")
        train_briefly(f"{crash_index}")
        assert are_weights_equal("whole/ema.pt", f"{crash_index}/ema.pt")


@pytest.mark.parametrize("flags", [{"steps": 9}, {"overwrite": True, "steps": 9, "seed": 99}])
def test_finished_model_is_kept(shades_directory, flags):
    train_tiny(shades_directory, steps=3)
    finished = Path("ema.pt").read_bytes()
    train_tiny(shades_directory, steps=3)
    assert Path("ema.pt").read_bytes() == finished and not Path("ema-2.pt").exists()
    with interrupt_at(5):
        train_tiny(shades_directory, **flags)
    train.train(shades_directory)
    assert [path.read_bytes() for path in Path().glob("ema-*.pt")] == [finished]


def test_foreign_model_in_out_is_kept(shades_directory, shades_checkpoint):
    with interrupt_at(1):
        train_tiny(shades_directory, steps=2)
    shutil.copy(shades_checkpoint, "ema.pt")
    train_tiny(shades_directory)
    assert Path("ema-2.pt").read_bytes() == shades_checkpoint.read_bytes()
    Path("ema.pt").rename("finished.pt")
    train_tiny(shades_directory)
    assert are_weights_equal("ema.pt", "finished.pt")
    Path("resume.pt").unlink()
    assert "cannot be resumed" in capture_cli_error(train, "--data", shades_directory)


def test_resume_rejects_other_flags_images_and_labels(shades_directory, shades_checkpoint):
    train_tiny(copy_directory(shades_directory, "set"), steps=1)
    saved = Path("resume.pt").read_bytes()
    assert "--predict x0, not --predict v" in capture_cli_error(train, "--data set --predict v")
    assert "parent" in capture_cli_error(train, "--data set --from", shades_checkpoint)
    assert "overwritten" in capture_cli_error(train, "--data set --from ema.pt --overwrite")
    Path("set/white").rename("set/pale")
    assert "labels" in capture_cli_error(train, "--data set --size 16 16")
    assert "images" in capture_cli_error(train, "--data", save_noise_images("other", 2))
    assert Path("resume.pt").read_bytes() == saved


def test_second_run_in_the_same_out_stops_the_first(shades_directory, monkeypatch):
    def start_second_run(*arguments):
        monkeypatch.setattr(train, "update_ema", update_ema)
        train_tiny(shades_directory, overwrite=True, steps=2, seed=99)

    update_ema = train.update_ema
    monkeypatch.setattr(train, "update_ema", start_second_run)
    with pytest.raises(InputError, match="another run"):
        train_tiny(shades_directory, steps=2)
    assert checkpoint.read("ema.pt")["settings"]["config"]["seed"] == 99


@pytest.mark.parametrize("factor", [math.nan, 300])
def test_divergence_preserves_checkpoint(shades_directory, monkeypatch, factor):
    with interrupt_at(12):
        train_tiny(shades_directory, steps=24)
    loss = ddpm.Diffusion.loss
    monkeypatch.setattr(ddpm.Diffusion, "loss", lambda *a, **k: factor * loss(*a, **k))
    assert "diverged by step 24" in capture_cli_error(train, "--data", shades_directory)
    assert checkpoint.read("resume.pt")["step"] == 12 and are_weights_equal("ema.pt", "resume.pt")


def test_noisy_loss_at_batch_1_is_not_divergence(shades_directory):
    for stop_step in range(1, 16):
        with interrupt_at(stop_step):
            train_tiny(shades_directory, steps=200, batch=1, window=0, previews=False)
    train_tiny(shades_directory, batch=1)
    assert checkpoint.read("resume.pt")["step"] == 200


def test_full_disk_is_found_before_step_1(shades_directory, monkeypatch):
    def fail_to_sync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    train_tiny(shades_directory, steps=1, previews=False)
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    monkeypatch.setattr(os, "fsync", fail_to_sync)
    monkeypatch.delattr(data, "get_batch")
    assert "No space" in capture_cli_error(train, "--overwrite --data", shades_directory)
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before


def test_unwritable_progress_never_stops_a_run(shades_directory, capsys):
    Path("progress").touch()
    train_tiny(shades_directory, steps=2)
    assert checkpoint.read("resume.pt")["step"] == 2 and "not up to date" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK", "closed pipe"])
def test_stop_signal_saves(shades_directory, name):
    if name != "closed pipe" and not hasattr(signal, name):
        pytest.skip(f"this platform has no {name}")
    stop = f"signal.raise_signal(signal.{name})" if "SIG" in name else "os.close(pipe[0])"
    Path("script.py").write_text(f"""import os, signal
from nanoddpm import runs, train
signal.signal(getattr(signal, "SIGHUP", signal.SIGTERM), signal.SIG_DFL)  # nohup ignores it
os.dup2((pipe := os.pipe())[1], 1)
runs.LOG_INTERVAL_SECONDS, train.update_ema = -1, lambda *arguments: {stop}
train.main()""")
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    result = run_python("script.py --no-previews --data", shades_directory, env=environment)
    assert (result.returncode, result.stderr) == (128 + getattr(signal, name, signal.SIGTERM), "")
    assert checkpoint.read("resume.pt")["step"] == 1


def test_fine_tuning_keeps_weights_and_records_no_directory(shades_checkpoint):
    for index, token in product(range(2), ["white", "cat"]):
        save_image(
            create_noise_image(index).convert("RGBA").rotate(30), f"private/{token}{index}.png"
        )
    model = train.train("private", start=shades_checkpoint, steps=1, lr=1e-9, copy_samples=0)
    parent, network = checkpoint.load(shades_checkpoint).network, model.network.cpu()
    assert model.shape == (4, 16, 16) and model.vocabulary == ["cat", "white"]
    assert torch.allclose(network.embedding.labels[1], parent.embedding.labels[1], atol=1e-6)
    assert torch.allclose(network.output_conv.weight[:16], parent.output_conv.weight, atol=1e-6)
    for name, directory in product(["ema.pt", "resume.pt"], ["private", "pytest"]):
        assert directory.encode() not in Path(name).read_bytes()
    flags = "--data private --out other --size 32 --from"
    assert "--from has --size 16" in capture_cli_error(train, flags, shades_checkpoint)


def test_progress_page_shows_previews_and_keeps_users_files(browser, shades_directory, monkeypatch):
    monkeypatch.setattr(runs, "MIN_CHECKPOINT_INTERVAL", 10)
    out = Path("a&amp;b")
    (out / "progress").mkdir(parents=True)
    (out / "progress/index.html").write_text("the user's file")
    train_tiny(shades_directory, out, steps=25)
    train_tiny(shades_directory, out, steps=20, overwrite=True)
    assert sorted(path.stem for path in out.glob("progress/*")) == [
        "index", "index-2", "loss", "step-000010", "step-000020", "training",
    ]  # fmt: skip
    tab = browser.new_page()
    tab.goto((out / "progress/index-2.html").resolve().as_uri())
    assert "a&amp;b" in tab.locator("h1").inner_text()
    tab.get_by_role("slider").press("Home")
    assert tab.locator("output").inner_text() == "step 10"
    assert tab.locator("img").first.evaluate("image => image.naturalWidth") == 640
    tab.close()


# ---- Devices and ranks ----


def test_auto_skips_a_gpu_that_fails(monkeypatch, capsys):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: "cuda:99")
    assert devices.find_device().type == "cpu" and "using the CPU" in capsys.readouterr().err


def test_full_precision_turns_tf32_off_and_restores_it():
    convolutions = torch.backends.cudnn.conv
    assert convolutions.fp32_precision == "tf32"
    with devices.use_full_precision():
        assert convolutions.fp32_precision == "ieee"
    assert convolutions.fp32_precision == "tf32"


@pytest.mark.skipif(os.name != "posix", reason="torchrun needs libuv, which Windows' torch lacks")
def test_two_ranks_share_weights_resume_and_must_agree(shades_directory):
    Path("script.py").write_text(f"""import os, signal, sys, torch
sys.path.insert(0, {str(ROOT)!r})
from nanoddpm import runs, train
train.PRESETS["default"], log, rank = {TINY!r}, runs.Run.log, os.environ["RANK"]
def record_and_log(run, step, loss):
    torch.save((loss.detach(), run.network.state_dict()), f"rank{{rank}}.pt")
    if rank == "1" and step == 3 and "stopped" in sys.argv:
        signal.raise_signal(signal.SIGTERM)
    log(run, step, loss=loss)
runs.Run.log = record_and_log
train.main(sys.argv[1:] + ["--out", "unseen"] * (rank == "1" and "7" in sys.argv))
""")

    def launch(out, steps=6):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-port {port}"
        flags = f"--master-addr 127.0.0.1 script.py --steps {steps} --device cpu --out {out} --data"
        return run_python(launcher, flags, shades_directory)

    whole = launch("whole")
    assert whole.returncode == 0 and whole.stdout.count("parameters") == 1, whole.stderr
    assert "Warning" not in whole.stderr
    (loss0, weights0), (loss1, weights1) = map(torch.load, ["rank0.pt", "rank1.pt"])
    assert loss0 != loss1 and all(torch.equal(weights0[name], weights1[name]) for name in weights0)
    launch("stopped")
    saved = Path("stopped/resume.pt").read_bytes()
    assert "error: the ranks disagree" in launch("stopped", steps=7).stderr
    assert Path("stopped/resume.pt").read_bytes() == saved
    assert "resuming at step 3" in launch("stopped").stdout
    assert are_weights_equal("whole/ema.pt", "stopped/ema.pt")


# ---- checkpoint.py and the migrations ----


class UnsafePickle:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_bad_checkpoint_is_one_line(shades_checkpoint):
    saved = checkpoint.read(shades_checkpoint)
    Path("truncated.pt").write_bytes(shades_checkpoint.read_bytes()[:100_000])
    torch.save({"weights": UnsafePickle()}, "code.pt")
    torch.save(saved["weights"], "foreign.pt")
    torch.save(saved | {"format": 99}, "newer.pt")
    torch.save(saved | {"weights": {}}, "empty.pt")
    saved["weights"]["input_conv.bias"][0] = math.nan
    torch.save(saved, "nan.pt")
    for name, cause in [
        ("missing", "No such file"), ("truncated", "truncated,"), ("code", "plain weights"),
        ("foreign", "not a nanoddpm"), ("newer", "newer nanoddpm"), ("empty", "do not fit"),
        ("nan", "not finite"),
    ]:  # fmt: skip
        assert cause in capture_cli_error(sample, f"--ckpt {name}.pt")
    assert not Path("executed").exists() and not list(Path().glob("samples/*"))


def test_a_format_1_model_generates_the_images_that_it_did():
    directory = ROOT / "pretrained/format-1"
    pixels = [generate_pixels(directory / "ema.pt", n=4, seed=3, prompt=p) for p in (None, "white")]
    assert (
        np.abs(np.hstack(np.concatenate(pixels)) - get_pixels(directory / "samples.png")).max() <= 1
    )


@pytest.mark.parametrize("version", [2, 3])
def test_old_network_computes_what_it_did(version):
    model = checkpoint.load(ROOT / f"pretrained/format-{version}/ema.pt")
    probe = torch.load(ROOT / f"pretrained/format-{version}/probe.pt")
    expected = probe.pop("output")
    assert torch.allclose(model.network(**probe), expected, atol=1e-5)


def test_format_2_optimizer_state_reaches_its_parameters():
    path = ROOT / "pretrained/format-2/resume.pt"
    old, new = torch.load(path)["optim"], checkpoint.read(path)
    assert new["optimizer"].keys() == new["live"].keys()
    for name, state in new["optimizer"].items():
        assert state.get("momentum", state.get("exp_avg")).shape == new["live"][name].shape
    assert torch.equal(new["optimizer"]["input_conv.bias"]["exp_avg"], old["adam"][2]["exp_avg"])
    assert torch.equal(new["optimizer"]["output_conv.weight"]["momentum"], old["muon"][-1])


@pytest.mark.parametrize("version", [1, 2, 3])
def test_old_run_resumes_and_fine_tunes(version, shades_directory, capsys):
    copy_directory(ROOT / f"pretrained/format-{version}", "old")
    before, old_model = torch.load("old/resume.pt"), Path("old/ema.pt").read_bytes()
    for index, token in product(range(2), ["cat", "dog"]):
        save_image(create_noise_image(index), f"other/{token}_{index}.png")
    assert "--from" in capture_cli_error(train, "--out old --steps 42 --data other")
    run_main(train, "--out old --steps 42 --lr 1e-9 --copy-samples 0 --data", shades_directory)
    after = torch.load("old/resume.pt")
    assert (before["format"], after["format"]) == (version, migrations.FORMAT)
    assert "resuming at step 40" in capsys.readouterr().out
    assert [row["step"] for row in after["history"]] == [40, 42]
    for name, weight in migrations.rename_weights(before["live"]).items():
        assert torch.allclose(weight, after["live"][name].cpu(), atol=1e-6)
    assert Path("old/ema-2.pt").read_bytes() == old_model
    assert b"private" not in Path("old/resume.pt").read_bytes()  # format 3 has it in two paths
    model = train.train("other", start="old/ema-2.pt", steps=1, lr=1e-9, copy_samples=0)
    expected = migrations.rename_weights(before["weights"])["output_conv.weight"]
    assert torch.allclose(model.network.output_conv.weight.cpu(), expected, atol=1e-6)


def test_the_pretrained_model_generates_yellow_faces_on_transparency():
    faces = generate_pixels(PRETRAINED, n=20, steps=8)
    assert PRETRAINED.stat().st_size <= 10**7
    assert np.median(faces[:, 0, 0, 3]) == 0 and np.median(faces[:, 32, 32, 3]) == 255
    red, green, blue, _ = np.median(faces[:, 16:48, 16:48], axis=(0, 1, 2))
    assert red > 230 and 170 < green < 230 and blue < 100


# ---- sample.py ----


def load_unseen_face():
    face = data.load_image(ROOT / "emojis/noto/face_throwing_a_kiss.png", 64)
    return ImageOps.mirror(face).rotate(6, Image.Resampling.BICUBIC)


@pytest.mark.parametrize("flags", [{}, {"prompt": "white"}, {"init": create_noise_image(0)}])
def test_sample_depends_only_on_seed_and_index(random_checkpoint, flags):
    generate = partial(generate_pixels, random_checkpoint, steps=5, **flags)
    few = generate(n=4)
    many = generate(n=sample.SAMPLE_BATCH_SIZE + 4)
    assert np.abs(few - many[:4]).max() <= 1
    assert len({pixels.tobytes() for pixels in many}) == len(many)
    assert np.abs(few - generate(n=4, seed=SEED + 2**32)).max() > 1


def test_flags_reach_the_sampler(random_checkpoint):
    generate = partial(generate_pixels, random_checkpoint, n=2, steps=4)
    assert np.abs(generate(sampler="ddim") - generate(sampler="ddim", eta=1)).max() > 5
    assert np.abs(generate(prompt="black") - generate(prompt="black", guidance=9)).max() > 5


def test_default_sampling_guides_at_high_noise_and_ends_without_noise(random_checkpoint):
    model, calls, states = checkpoint.load(random_checkpoint), [], []
    model.network.register_forward_hook(lambda _, inputs, output: calls.append(int(inputs[1][0])))
    list(sample.generate(model, sample.Request(n=1), lambda *state: states.append(state)))
    assert len(states) == 20 and len(calls) == 26
    assert all(calls.count(t) == 1 + (t >= 100) for t in calls)
    assert max(x0.abs().max() for _, _, x0 in states) == 1
    previous_x0 = states[0][2]  # the first step has no change to extrapolate
    for (x, t, x0), (next_x, s, _) in pairwise(states):
        mean = model.diffusion.p_sample(x, t, s, x0 + 0.75 * (x0 - previous_x0), 0 * x)
        assert torch.allclose(next_x, mean) == (model.diffusion.sigma[s] <= sample.NOISELESS_SIGMA)
        previous_x0 = x0


def test_extrapolation_restores_the_variance_that_long_steps_lose():
    diffusion, times = ddpm.Diffusion(ddpm.cosine_schedule(), "x0"), ddpm.timesteps(200, 20, 2.2)

    def get_variance(factor):
        def denoise(x, t):  # exact, for unit Gaussian data
            return diffusion.alpha_bar[t].sqrt() * x

        denoise = solvers.extrapolate_estimates(denoise, times, factor)
        noise = partial(torch.randn, 100_000, 1)
        *_, x = ddpm.ancestral(diffusion, denoise, noise(), times, noise)
        return x.var().item()

    assert get_variance(0) < 0.85 and get_variance(0.5) == pytest.approx(1, abs=0.05)


def test_samples_are_numbered_and_record_flags_that_reproduce_them(random_checkpoint, capsys):
    init = save_image(create_noise_image(0), "private/my face.png").resolve()
    flags = ["--n", "2", "--steps", "6", "--gif", "--prompt", "a white one", "--init", str(init)]
    sample.main([*flags, "--ckpt", str(random_checkpoint)])
    first = Path("samples/0001.png").rename("samples/0041.png")
    with Image.open(first) as image:
        text = image.text
    assert text["index"] == "1" and text["seed"] in capsys.readouterr().out
    assert b"private" not in first.read_bytes()
    shutil.copy(init, ".")
    sample.main(
        [*shlex.split(text["flags"]), "--seed", text["seed"], f"--ckpt={random_checkpoint}"]
    )
    names = sorted(path.stem for path in Path("samples").iterdir())
    assert names == ["0000", "0041", "0042", "0043", "grid", "walk-0000"]
    assert (get_pixels(first) == get_pixels("samples/0043.png")).all()
    assert get_pixels(first).shape == (16, 16, 3)  # an RGB model edits to RGB
    with Image.open("samples/walk-0000.gif") as animation:
        assert animation.n_frames > 3


def test_sample_rejects_invalid_flags(shades_checkpoint, capsys):
    save_image(create_quadrant_image(), "a.png")
    save_image(Image.new("L", (16, 16)), "black.png")
    save_image(create_quadrant_image((64, 16)), "wide.png")
    for flags, cause in [
        ("--prompt whit", "nearest: white"), ("--prompt ,", "no known token"), ("--eta 1", "ddim"),
        ("--strength 0.5", "--init"), ("--mask a.png", "--init"),
        ("--init missing.png", "missing.png"), ("--init a.png --mask black.png", "no white"),
        ("--init a.png --mask wide.png", "aspect ratio 4.00"), ("--steps 201", "--steps"),
        ("--n 0", "--n"), ("--prompt=-white", "--negative white"), ("--window 8", "--ideal"),
        ("--ideal .", "not allowed"), ("--negative black --guidance 0", "--guidance"),
        ("--interpolate --n 1", "--n"), ("--init a.png --strength 0 --prompt black", "--strength"),
        ("--steps 1 --out a.png", "a.png"), ("--words --n 3", "--words"),
        ("--init a.png --strength 0 --mask a.png", "--strength"),
        ("--init a.png --strength 0 --steps 5", "--steps needs"),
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


@pytest.mark.parametrize(("other", "negative", "expected"), [((), (), 4), ((3,), (4,), 6)])
def test_three_features_cost_four_to_six_calls_per_step(other, negative, expected):
    model, calls = checkpoint.load(PRETRAINED), []
    masks = torch.full((3, 64, 64), 0.3)
    prompt = composition.Prompt((0, 1, 2, *other), negative, ((0,), (1,), (2,)), masks)
    model = replace(model, network=lambda x, t, **_: calls.append(t) or x)
    sample.build_denoiser(model, prompt, torch.eye(len(model.centroids))[:1])(
        torch.ones(1, 4, 64, 64), 9
    )
    assert len(calls) == expected


def test_negative_does_not_distort_another_class():
    generator = np.random.default_rng(0)
    for color, index in product(["red", "lime"], range(40)):
        image = Image.new("RGB", (64, 64), "white")
        ImageDraw.Draw(image).circle(generator.uniform(24, 40, 2).tolist(), 12 + index / 5, color)
        save_image(image.reduce(4), f"disks/{color}/{index}.png")
    train_tiny("disks", steps=400, previews=False)
    pixels = generate_pixels("ema.pt", n=20, prompt="lime", negative="red")
    areas = (1 - pixels[..., 2] / 255).sum((1, 2))
    assert (areas > math.pi * 5**2).sum() <= 4  # 5 is the largest radius in the dataset
    assert (pixels[..., 1].mean((1, 2)) > pixels[..., 0].mean((1, 2))).all()


@pytest.mark.parametrize("window", [None, 48])
def test_prompt_shows_all_features(window):
    model = checkpoint.load(PRETRAINED, DEVICE)
    model = replace(model, settings=model.settings | {"window": window or model.settings["window"]})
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
        logits = composition.get_cluster_log_prior(
            labels.T @ labels, 2, composition.Prompt(tokens, negative)
        )
        assert logits.softmax(0)[0].item() == pytest.approx(expected, abs=0.02)


# ---- Edits and interpolation ----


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
    for image in (create_quadrant_image((64, 64)), create_noise_image(SEED, (64, 64))):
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
    is_fixed = torch.ones(64, 64, dtype=torch.bool)
    is_fixed[26:38] = False
    original = torch.full((1, 3, 64, 64), 0.1)
    corrected = editing.correct_boundary_error(torch.zeros_like(original), original, is_fixed)
    assert torch.allclose(corrected, original, atol=1e-3)


def test_kept_pixels_stay_exact_over_repeated_edits():
    original = np.random.default_rng(SEED).integers(0, 256, (64, 64, 4), np.uint8)
    image, mask = Image.fromarray(original), paint_box("black", (0, 0, 64, 4), size=(64, 64))
    for _ in range(3):
        pixels = generate_pixels(PRETRAINED, n=1, steps=2, init=image, mask=mask)[0]
        image = Image.fromarray(pixels.astype(np.uint8))
    assert (pixels[4:] == original[4:]).all()


def test_default_variations_differ_but_resemble_the_original():
    face = data.load_image(ROOT / "emojis/twemoji/grinning_face.png", 64)
    variations = generate_pixels(PRETRAINED, n=8, init=face)
    unrelated = generate_pixels(PRETRAINED, n=8, steps=8)
    change, distance = (np.abs(x - get_pixels(face)).mean() for x in (variations, unrelated))
    assert variations.std(0).mean() > 2 and change < distance / 2


@every_sampler
def test_interpolation_joins_samples_0_and_1_smoothly(random_checkpoint, sampler):
    generate = partial(generate_pixels, random_checkpoint, sampler=sampler, steps=3)
    ends = generate(n=2)
    path = generate(n=sample.SAMPLE_BATCH_SIZE + 5, interpolate=True)
    assert np.abs(path[[0, -1]] - ends).max() <= 1
    largest_step = np.abs(np.diff(path, axis=0)).mean((1, 2, 3)).max()
    assert largest_step < np.abs(ends[0] - ends[1]).mean() / 4


# ---- distill.py ----


def test_student_keeps_classes_and_prompts_in_four_calls(marks_checkpoint):
    run_main(distill, f"--out fast.pt --steps 100 --seed {SEED} --ckpt", marks_checkpoint)
    assert [path.name for path in Path().iterdir()] == ["fast.pt"]
    model, calls = checkpoint.load("fast.pt"), []
    model.network.register_forward_hook(lambda _, inputs, output: calls.append(int(inputs[1][0])))
    list(sample.generate(model, sample.Request(n=1)))
    assert calls == [200, 70, 39, 14]
    for prompt, expected in [(None, [0.5, 0.5]), ("high", [1, 0])]:
        marks = generate_pixels("fast.pt", n=60, prompt=prompt)[:, [3, 12], 8].mean((0, 2)) / 255
        assert marks == pytest.approx(expected, abs=0.25)
    assert "teacher" in capture_cli_error(sample, "--ckpt fast.pt --sampler ddim")
    assert "student already" in capture_cli_error(distill, "--ckpt fast.pt --out b.pt")
    assert "exists" in capture_cli_error(distill, "--out fast.pt --ckpt", marks_checkpoint)


def test_distillation_targets_are_the_endpoints_of_its_points(random_checkpoint, monkeypatch):
    def scale_by_timestep(diffusion, denoise, x, times, noise):
        return (x * (1 + diffusion.T - t) for t in times[1:])

    monkeypatch.setitem(sample.SAMPLERS, "unipc", scale_by_timestep)
    x, t, endpoint, labels = distill.get_batch(checkpoint.load(random_checkpoint), has_prompt=True)
    assert torch.allclose(x / (201 - t.view(-1, 1, 1, 1)), endpoint / 201)
    assert (t == 200).sum() == 2 and len(t.unique()) == 4 and labels[:, :2].any(1).all()


def test_distillation_resumes_bit_exactly(shades_checkpoint):
    flags = ["--device cpu --steps 6 --ckpt", shades_checkpoint]
    with interrupt_at(3):
        distill.distill(shades_checkpoint, Path("fast.pt"), 6, 0, torch.device("cpu"))
    assert "seed" in capture_cli_error(distill, "--out fast.pt --seed 1", *flags)
    for name in ("fast.pt", "whole.pt"):
        run_main(distill, "--out", name, *flags)
    assert are_weights_equal("fast.pt", "whole.pt")
    assert not are_weights_equal("fast.pt", shades_checkpoint)


# ---- novelty.py and the copy test ----


def stack_rgb(images):
    return data.stack_images(images)[:, :3]


def test_novelty_finds_copies_within_families(capsys):
    for index, shift in product(range(12), range(3)):  # each image has two recolors
        save_image(
            create_noise_image(index).point(lambda v, s=shift: v ^ 4 * s),
            f"set/{index}-{shift}.png",
        )
    sources = [create_noise_image(0), ImageOps.mirror(create_noise_image(1))]
    near_copies = [Image.blend(image, create_noise_image(50), 0.2) for image in sources]
    for index, image in enumerate([*near_copies, *map(create_noise_image, [60, 61, 61])]):
        save_image(image, f"generated/{index:04}.png")
    Path("generated/0006.png").touch()  # as a kill can leave it
    run_main(novelty, "--data set --samples generated")
    expected = "0006.png.*copies: 2 of 5.*same test: 100%.*earlier sample: 1 of 5"
    assert re.search(expected, capsys.readouterr().out, re.S)
    assert "no numbered" in capture_cli_error(novelty, "--data set --samples missing")


def test_copy_test_finds_noisy_opaque_copies_and_few_real_faces():
    faces = data.load_dataset(ROOT / "emojis").images
    noisy = (faces[::8, :3] + 4 * torch.randn(30, 3, 64, 64)).clamp(0, 255).byte()
    assert copies.get_copy_rate(noisy, faces) == 1
    assert copies.is_copy(*copies.find_reference_neighbors(faces)).float().mean() < 0.04


def test_white_icons_are_compared_by_their_alpha():
    icons = torch.full((6, 4, 16, 16), 255, dtype=torch.uint8)
    icons[:, 3] = 255 * torch.randint(2, (6, 16, 16))
    assert [copies.get_copy_rate(part, icons[:3]) for part in icons.split(3)] == [1, 0]


def test_distances_are_exact_across_blocks():
    a, b = torch.randint(256, (3, 3, 4, 4)).byte(), torch.randint(256, (600, 3, 4, 4)).byte()
    expected = ((a[:, None].float() - b) / 255).square().mean((2, 3, 4)).sqrt()
    assert torch.allclose(copies.get_distances(a, b, mirror=False), expected, atol=1e-4)


def test_comparison_grid_traces_regions_to_their_sources():
    top, bottom, other = (create_noise_image(index, (64, 64)) for index in range(3))
    joined = bottom.copy()
    joined.paste(top.crop((0, 0, 64, 21)))
    grid = novelty.render_comparison_grid(stack_rgb([joined]), stack_rgb([other, top, bottom]))
    cells = np.split(get_pixels(grid)[novelty.HEADER_HEIGHT :], grid.width // 64, axis=1)[-9:]
    assert (np.minimum.reduce(cells) == get_pixels(joined)).mean() > 0.75  # the rest is faded


# ---- toy.py ----

PAGE_SIZE = (620, 877)

HOUSE_VERTICES = [(150, 370), (150, 550), (390, 550), (390, 370), (270, 250)]


def draw_house(color="black", background="white", fill=None):
    image = Image.new("RGBA", PAGE_SIZE, background)
    ImageDraw.Draw(image).polygon(HOUSE_VERTICES, fill, color, width=3)
    return image


def add_shadow_and_noise(image):
    rows, columns = np.indices(image.size[::-1])
    distance = np.hypot(1 - rows / image.height, 1 - columns / image.width)
    pixels = np.asarray(image.convert("RGB")) * (0.9 - 0.6 * np.exp(-6 * distance**2))[..., None]
    pixels += np.random.default_rng(0).normal(0, 4, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def add_black_boxes(image, *boxes):
    for box in boxes:
        image.paste("black", box)
    return image


SPECK_BOXES = [(80, 100, 84, 104), (520, 740, 524, 744)]

DRAWING_FACTORIES = {
    "photo.jpg": lambda: add_shadow_and_noise(draw_house("#223")),
    "filled.jpg": lambda: add_shadow_and_noise(draw_house(fill="black")),
    "yellow.png": lambda: draw_house("yellow"),
    "equal-luma.png": lambda: draw_house("#c00", "#060"),
    "white-on-transparent.png": lambda: draw_house("white", "#fff0"),
    "black-on-transparent.png": lambda: draw_house("black", "#0000"),
    "pencil-and-specks.png": lambda: add_black_boxes(draw_house("#ccc"), *SPECK_BOXES),
    "scanner-edge.png": lambda: add_black_boxes(draw_house("#aaa"), (0, 0, 15, 877)),
}


@pytest.mark.parametrize("name", DRAWING_FACTORIES)
def test_toy_shape_matches_drawing(name, tmp_path, capsys):
    torch.manual_seed(0)
    DRAWING_FACTORIES[name]().save(tmp_path / name)
    points, labels = toy.sample_shape(str(tmp_path / name), 3000)
    pixels = np.argwhere(np.asarray(draw_house())[::-1, :, 0].T == 0)  # x, and y pointing up
    expected = torch.tensor(pixels - (pixels.min(0) + pixels.max(0)) / 2).float() * 4 / 300
    distances = torch.cdist(points, expected)
    assert distances.amin(0).max() < 0.25 and distances.amin(1).max() < 0.25
    assert labels.bincount().tolist() == [1000] * 3
    assert points[labels == 0, 0].max() <= points[labels == 1, 0].min()
    assert ("ignoring the left margin" in capsys.readouterr().out) == (name == "scanner-edge.png")


def test_toy_rejects_blank_image_and_unknown_shape(tmp_path):
    page = Image.new("RGB", PAGE_SIZE, "white")
    for image in [add_shadow_and_noise(page), page, Image.new("RGBA", (1, 1))]:
        image.save(tmp_path / "blank.png")
        with pytest.raises(SystemExit, match="blank.png has no drawing"):
            toy.main(["--shape", str(tmp_path / "blank.png")])
    with pytest.raises(SystemExit, match="nonexistent is not an image file or one of spiral"):
        toy.main(["--shape", "nonexistent"])


def test_chamfer_distance_counts_outliers_and_gaps():
    points = torch.tensor([[0.0, 0.0], [2.0, 0.0]])
    assert toy.get_chamfer_distance(points, points) == 0
    assert toy.get_chamfer_distance(points[:1], points) == 1
    assert toy.get_chamfer_distance(torch.tensor([[0.0, 0], [2, 0], [2, 3]]), points) == 1


def test_toy_network_learns_shape_and_classes(monkeypatch):
    monkeypatch.setattr(toy, "TRAINING_STEPS", 2000)
    torch.manual_seed(0)
    points, labels = toy.sample_shape("spiral")
    diffusion = ddpm.Diffusion(ddpm.cosine_schedule(), predict="v")
    network = toy.train_network(diffusion, points, labels)
    unconditional = diffusion.denoiser(network)
    samples = toy.sample_trajectory(diffusion, unconditional, "ddpm", 100)[-1]
    noise_distance = toy.get_chamfer_distance(torch.randn_like(samples), points)
    assert toy.get_chamfer_distance(samples, points) < noise_distance / 2

    conditional = diffusion.denoiser(network, label=torch.tensor(0))
    denoisers = [ddpm.apply_guidance(unconditional, conditional, w) for w in (0, 7)]
    unguided, guided = (toy.sample_trajectory(diffusion, d, "ddpm", 50)[-1] for d in denoisers)
    nearest_labels = labels[torch.cdist(unguided, points[:3000]).argmin(1)]
    assert (nearest_labels == 0).float().mean() > 0.9
    assert guided.var(0).sum() < unguided.var(0).sum() / 2


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    if not (executable_path := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        chromium = driver.chromium.launch(executable_path=executable_path)
        yield chromium
        chromium.close()


def test_toy_page_controls_update_plots(browser, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(toy, "TRAINING_STEPS", 2)
    monkeypatch.setattr(toy, "PLOT_POINT_COUNT", 20)
    monkeypatch.setattr(toy, "GUIDANCE_STEP_COUNT", 2)
    (tmp_path / "toy.html").write_text("the user's file")
    toy.main(["--shape", "flower"])
    assert (tmp_path / "toy.html").read_text() == "the user's file"

    tab = browser.new_page(viewport={"width": 360, "height": 740})
    errors, urls = [], []
    tab.on("pageerror", lambda error: errors.append(error))
    tab.on("console", lambda message: errors.append(message.text))
    tab.on("request", lambda request: urls.append(request.url))
    tab.goto((tmp_path / "toy-2.html").as_uri())
    forward, reverse, samplers, guidance = tab.locator("section").all()
    assert forward.locator(".stage circle").count() == toy.PLOT_POINT_COUNT
    for section, control, key, expected_caption in [
        (forward, forward.get_by_role("slider"), "End", "t = 200"),
        (reverse, reverse.get_by_role("slider"), "Home", "t = 0"),
        (reverse, reverse.get_by_label("ideal"), "Space", "t = 0"),
        (samplers, samplers.get_by_label("unipc"), "Space", "step 5 of 5"),
        (samplers, samplers.get_by_label("25", exact=True), "Space", "step 25 of"),
        (guidance, guidance.get_by_role("slider"), "End", "w = 7.0"),
        (guidance, guidance.get_by_label("2", exact=True), "Space", "w = 7.0"),
    ]:
        previous_plot = section.locator(".stage").inner_html()
        control.press(key)
        assert section.locator(".stage").inner_html() != previous_plot
        assert section.locator("output").inner_text().startswith(expected_caption)
    scores = [float(text) for text in samplers.locator("td").all_inner_texts()]
    assert len(scores) == len(sample.SAMPLERS) * len(toy.SAMPLER_STEP_COUNTS) and min(scores) > 0
    assert "σ · z" not in "".join(samplers.locator(".equation:visible").all_inner_texts())
    forward.get_by_role("button").click()  # playback restarts at t = 0
    forward.locator("output").get_by_text("t = 200").wait_for(state="hidden")
    assert tab.evaluate("document.documentElement.scrollWidth") <= tab.viewport_size["width"]
    assert not errors and len([url for url in urls if not url.startswith("data:")]) == 1
    tab.close()


# ---- bench.py ----


def test_bench_scores_and_runs_its_parts(monkeypatch, capsys, random_checkpoint, tiny_preset):
    class Thumbnails(nn.Module):  # in place of DINOv2, which is a download
        def forward(self, x):
            return SimpleNamespace(pooler_output=x[:, :, ::40, ::40].flatten(1))

    pytest.importorskip("diffusers")
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", lambda name: Thumbnails())
    monkeypatch.setitem(unet.NETWORKS, "peer", None)
    for name, value in {
        "CALIBRATION_STEPS": (1, 2), "RACE_STEPS": [2], "MAX_GOOD_KID": math.inf,
        "PEER_TIME_FACTOR": 0.01, "ABLATION_SIZE": 16,
        "COMMANDS": ["sample.py --ckpt {ckpt} --steps 1"],
    }.items():  # fmt: skip
        monkeypatch.setattr(bench, name, value)
    flags = f"--data {save_noise_images('set', 6)} --n 4 --steps 2 --seconds 0.001 --ckpt"
    run_main(bench, "quality samplers ablation race speed", flags, random_checkpoint)
    output = capsys.readouterr().out
    for label in ("default", "unipc 12", "clusters", "nanoddpm", "diffusers.*?", "sample.py.*?"):
        assert re.search(rf"^\| {label} \| \d", output, re.M)
    scorer = bench.Scorer("test", SimpleNamespace(data="set", device="cpu"), 16)
    copied = scorer.report_row("copied", list(map(create_noise_image, range(6))))
    black = scorer.report_row("black", [Image.new("RGB", (16, 16))] * 6)
    assert (copied["copies"], copied["fresh"], copied["coverage"]) == (1, 0, 1)
    assert black["kid"] > copied["kid"] + 10 and black["copies"] == black["coverage"] == 0


# ---- As typed, as installed and as documented ----


def test_commands_print_any_name_through_an_ascii_pipe():
    for index in range(3):
        save_image(create_noise_image(index), f"my [图]/{'猫' if index else 'dog'}_{index}.png")
    run = partial(run_python, "-W error", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    training = run(ROOT / "train.py", "--steps 5 --out 出 --data", Path("my [图]"))
    assert (training.returncode, training.stderr) == (0, "") and "3 images" in training.stdout
    sampling = run(ROOT / "sample.py", "--ckpt 出/ema.pt --n 2 --steps 2 --prompt 猫 --gif")
    assert (sampling.returncode, sampling.stderr) == (0, "")
    assert get_pixels("samples/0001.png").shape == (16, 16, 3)
    rejected = run(ROOT / "sample.py", "--ckpt 出/ema.pt --prompt 犬")
    assert rejected.returncode == 1 and rejected.stderr.count("\n") == 1


def read_snippets(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.S)


def copy_repository_data():
    for name in ("pretrained", "emojis"):
        copy_directory(ROOT / name, name)


def test_readme_algorithms_learn_yellow_faces():
    copy_repository_data()
    (code,) = read_snippets("../README.md")
    Path("script.py").write_text(code.replace("30", "10").replace("2500", "400"))
    result = run_python("script.py", env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert result.returncode == 0, result.stderr
    red, green, blue = np.median(get_pixels("faces.png")[24:48], axis=(0, 1))
    assert red > 200 and green > 150 and blue < 130


def test_wheel_holds_only_the_product_and_runs_the_python_page(shades_directory):
    pytest.importorskip("hatchling")
    copy_directory(ROOT, "source", ignore=shutil.ignore_patterns(".*", "*.pt", "*.png", "runs"))
    Path("source/private.py").touch()
    flags = "--no-deps --no-index --no-build-isolation --ignore-requires-python -t site ./source"
    assert run_python("-m pip install", flags).returncode == 0
    assert {path.name.split("-")[0] for path in Path("site").iterdir()} == {"bin", "nanoddpm"}
    assert not list(Path("site").glob("**/private.py")) + list(Path("site").glob("**/test_*"))
    Path("data.py").write_text("raise SystemExit('this is the data.py of the user')")
    run = partial(run_python, env=os.environ | {"PYTHONPATH": str(Path("site").resolve())})
    assert run("-m nanoddpm.train --steps 1 --data", shades_directory).returncode == 0
    assert run("site/bin/nanoddpm-sample --ckpt ema.pt --steps 1").returncode == 0
    assert Path("progress/index.html").exists() and Path("samples/0009.png").exists()
    copy_repository_data()
    checks = "assert len(images) == 4 == len(edited) and abs(x.mean() - 3) < 0.3 < x.std() < 0.7"
    code = [f"import torch; torch.manual_seed({SEED})", *read_snippets("python.md"), checks]
    Path("examples.py").write_text(re.sub(r"steps=\d{3,}", "steps=2", "\n".join(code)))
    examples = run("examples.py")
    assert examples.returncode == 0, examples.stderr


def test_the_figure_snippets_run():
    copy_repository_data()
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


def test_imports_run_one_way():
    for pattern, allowed in [
        ("ddpm.py", ""), ("unet.py", ""), ("nanoddpm/system/*.py", "system"),
        ("nanoddpm/inputs/*.py", "system inputs"), ("nanoddpm/algorithms/*.py", "ddpm algorithms"),
    ]:  # fmt: skip
        trees = [ast.parse(path.read_text("utf-8")) for path in ROOT.glob(pattern)]
        nodes = [n for tree in trees for n in ast.walk(tree) if isinstance(n, ast.ImportFrom)]
        names = [f"{node.module}.{alias.name}".split(".") for node in nodes for alias in node.names]
        assert {name[1] for name in names if name[0] == "nanoddpm"} == set(allowed.split())


def test_importing_has_no_side_effect():
    Path("train.py").write_text("""import signal, warnings, numpy, torch, PIL.Image
def get_state():
    return signal.getsignal(signal.SIGINT), torch.get_rng_state().tolist(), list(warnings.filters)
before = get_state()
from nanoddpm import bench, distill, novelty, sample, toy, train
assert get_state() == before""")
    result = run_python("train.py", env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
