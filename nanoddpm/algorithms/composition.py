"""Prompt composition: each feature of a prompt is generated in its own region of the image.

A rare token such as "halo" occurs in one or two training images. Applied everywhere, it brings back
the whole of such an image, and overrides the other tokens. So a few quick samples show where each
token's images are unusual, and the tokens' estimates are blended by those masks (as in
MultiDiffusion, arXiv 2302.08113). A rare token with no region applies outside the masks, and a
common token, such as a style, applies everywhere.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoddpm import ddpm
from nanoddpm.algorithms.editing import blur_image

COMMON_IMAGE_COUNT = 10  # a token that this many images have cannot single out one of them
MAX_PROBED_TOKENS = 8  # the rarest of a long caption, which bounds the time to find the masks
PROBE_COUNT = 4  # samples of a token; what most of them show is its feature, and the rest is chance
REFERENCE_COUNT = 32  # samples with no token, which show what is usual at each position
REFERENCE_RANK = 2  # a patch is usual if this many of them have it; one may be the feature itself
PATCH_FRACTION = 1 / 64  # of the side: the radius of the patches that are compared
MASK_BLUR_FRACTION = 1 / 12  # of the side; joins the parts of a feature into one region
MIN_FEATURE_CONTRAST = 0.2  # RMS at the peak, where the pixels' range is 2; chance gives less
MAX_FEATURE_AREA = 0.6  # of the image; a token that changes more, as "skull" does, is no feature
MAX_FEATURE_COUNT = 3  # each costs a network call per step
MAX_MASK_SIMILARITY = 0.95  # cosine; above it, two tokens name one feature, as "cowboy hat" does
MASK_POWER = 8  # gives a contested pixel to one feature, since a mixture of two is ghostly
BACKGROUND_LEVEL = 0.55  # of a feature's peak; below it, a pixel is left free to vary
NEGATIVE_POWER = 0.7  # of a likelihood ratio; below 1, since one estimate understates a likelihood
PRIOR_COUNT = 0.01  # added to each count, so that tokens that share no cluster still select one

Tokens = tuple[int, ...]  # indices in the vocabulary


@dataclass(frozen=True)
class Prompt:
    tokens: Tokens
    negative: Tokens = ()
    features: tuple[Tokens, ...] = ()  # groups of `tokens` that apply only inside their masks
    masks: Tensor = torch.empty(0)  # (len(features), H, W); their sum is at most 1
    common_tokens: Tokens = ()  # those that also apply inside the masks

    @property
    def background_tokens(self) -> Tokens:
        return tuple(sorted(set(self.tokens).difference(*self.features)))


def locate_features(
    prompt: Prompt,
    cooccurrence: Tensor | None,
    sample_probes: Callable[[Tokens, int], Tensor],  # (tokens, count) -> (count, C, H, W)
) -> Prompt:
    """Find which tokens are local features, and their masks. Unknown counts are taken as rare."""
    counts = {i: 0 if cooccurrence is None else int(cooccurrence[i, i]) for i in prompt.tokens}
    rare = sorted((i for i in counts if counts[i] < COMMON_IMAGE_COUNT), key=lambda i: counts[i])
    references = sample_probes((), REFERENCE_COUNT) if rare else torch.empty(0)
    regions: dict[Tokens, Tensor] = {}
    for token in rare[:MAX_PROBED_TOKENS]:
        difference = measure_difference(sample_probes((token,), PROBE_COUNT), references)
        region = difference / difference.max()
        area = (region > BACKGROUND_LEVEL).float().mean()
        if difference.max() > MIN_FEATURE_CONTRAST and area < MAX_FEATURE_AREA:
            regions[token,] = region
    if not regions:
        return prompt
    regions = merge_regions(regions)
    weights = torch.stack(list(regions.values())) ** MASK_POWER
    masks = weights / (weights.sum(dim=0) + BACKGROUND_LEVEL**MASK_POWER)
    common_tokens = tuple(token for token in prompt.tokens if token not in rare)
    return replace(prompt, features=tuple(regions), masks=masks, common_tokens=common_tokens)


def measure_difference(probes: Tensor, references: Tensor) -> Tensor:
    """Return the (H, W) RMS difference between the probes' patches and the nearest usual ones."""
    squared = (probes[:, None] - references)[:, :, :3].square().mean(dim=2)
    distance = blur_image(squared, PATCH_FRACTION).sqrt()  # (probes, references, H, W)
    nearest = distance.kthvalue(REFERENCE_RANK, dim=1).values
    return blur_image(nearest.median(dim=0).values, MASK_BLUR_FRACTION)


def merge_regions(regions: dict[Tokens, Tensor]) -> dict[Tokens, Tensor]:
    """Join the two most similar regions, until the rest are few and distinct."""
    features = list(regions)
    vectors = F.normalize(torch.stack(list(regions.values())).flatten(1), dim=1)
    similarity = (vectors @ vectors.T).triu(diagonal=1)
    if len(features) <= MAX_FEATURE_COUNT and similarity.max() < MAX_MASK_SIMILARITY:
        return regions
    similarity = (similarity + 1).triu(diagonal=1)  # so that even disjoint regions are a pair
    first, second = (features[i] for i in divmod(int(similarity.argmax()), len(features)))
    others = {feature: regions[feature] for feature in features if feature not in (first, second)}
    return merge_regions(others | {first + second: regions[first].maximum(regions[second])})


def compose_denoiser(
    diffusion: ddpm.Diffusion,
    prompt: Prompt,
    build_denoiser: Callable[[Tokens], ddpm.Denoiser],
    w: float,
    can_occur: Tensor | float = 1,  # (B, 1, 1, 1): 0 if a sample's cluster never has the negative
) -> ddpm.Denoiser:
    """Blend the features' estimates by their masks, and guide away from the negative tokens.

    The network has never seen sunglasses under a hat, and would drop them to fit the hat. So each
    feature sees x with its own last estimate in place of the last blend. The returned denoiser
    keeps those differences between calls, and so serves one trajectory.
    """
    # The background and the baseline of guidance are often the same, and then share a call.
    baseline = lru_cache(maxsize=1)(build_denoiser(()))
    tokens = prompt.background_tokens
    denoise_background = build_denoiser(tokens) if tokens else baseline
    denoise_negative = build_denoiser(prompt.negative)
    denoisers = [build_denoiser(prompt.common_tokens + feature) for feature in prompt.features]
    differences = [torch.tensor(0.0) for _ in denoisers]

    def denoise(x: Tensor, t: ddpm.Timestep) -> Tensor:
        x0_scale = diffusion.get_alpha_bar(t, like=x).sqrt()
        estimates = [
            denoise_feature(x + x0_scale * difference, t)
            for denoise_feature, difference in zip(denoisers, differences, strict=True)
        ]
        x0 = background = denoise_background(x, t)
        for estimate, mask in zip(estimates, prompt.masks, strict=True):
            x0 = x0 + mask * (estimate - background)
        differences[:] = [estimate - x0 for estimate in estimates]
        if not prompt.negative:
            return x0 + w * (x0 - baseline(x, t)) if w else x0
        # Guidance away from a token that x already lacks would exaggerate its opposite without
        # end. So the negative counts only as far as it explains x as well as the prompt does.
        negative = denoise_negative(x, t)
        excess = (x / x0_scale - negative).square() - (x / x0_scale - x0).square()
        log_likelihood_ratio = -excess.sum((1, 2, 3), keepdim=True) / (2 * diffusion.sigma[t] ** 2)
        weight = can_occur * (NEGATIVE_POWER * log_likelihood_ratio).exp().clamp(max=1)
        return x0 + w * (x0 - baseline(x, t).lerp(negative, weight))

    return denoise


def get_cluster_log_prior(cooccurrence: Tensor, cluster_count: int, prompt: Prompt) -> Tensor:
    """Return log p(cluster | prompt) plus a constant, with the tokens taken as independent."""
    sizes = cooccurrence.diagonal()[-cluster_count:].double()  # the clusters are the last labels
    likelihood = (cooccurrence[:, -cluster_count:] + PRIOR_COUNT) / (sizes + 2 * PRIOR_COUNT)
    factors = [sizes[None], likelihood[list(prompt.tokens)], 1 - likelihood[list(prompt.negative)]]
    return torch.cat(factors).log().sum(dim=0).float()
