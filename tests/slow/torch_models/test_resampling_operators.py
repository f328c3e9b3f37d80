"""Interpolation and grid sampling give torch's values and gradients."""

import torch

from tests.slow.torch_models.operators import check_operators, floats, in_groups, integers, sample

SIGNALS, IMAGES, VOLUMES = floats(2, 2, 7), floats(2, 2, 7, 5), floats(1, 2, 3, 4, 5)
GRID = floats(2, 3, 4, 2, low=-3, high=3)

SAMPLES = {
    "upsample_nearest1d": [sample(SIGNALS, [11], 1.7)],
    "upsample_nearest2d.vec": [
        sample(IMAGES, None, [2.0, 0.7]),
        sample(integers(1, 2, 3, 4, low=0, dtype=torch.uint8), [5, 4], None),
    ],
    "_upsample_nearest_exact3d.vec": [sample(VOLUMES, [5, 3, 7], None)],
    "upsample_linear1d.vec": [sample(SIGNALS, [1], True, None), sample(SIGNALS[:0], [3], False, None)],
    "upsample_bilinear2d.vec": [sample(IMAGES, None, False, [1.7, 0.7]), sample(IMAGES.half(), [9, 5], True, None)],
    "upsample_trilinear3d": [sample(VOLUMES, [4, 2, 7], False)],
    "upsample_bicubic2d.vec": [sample(IMAGES, None, False, [1.1, 2.0]), sample(IMAGES, [3, 8], True, None)],
    "_upsample_bilinear2d_aa.vec": [sample(IMAGES, [3, 8], False, None)],
    "_upsample_bicubic2d_aa.vec": [sample(IMAGES, None, False, [0.45, 1.5])],
    "_upsample_lanczos2d_aa.vec": [sample(IMAGES, [3, 8], False, None)],
    "grid_sampler_2d": [
        sample(IMAGES, GRID, mode, padding_mode, (mode + padding_mode) % 2 == 1)
        for mode, padding_mode in [(0, 0), (0, 1), (0, 2), (1, 0), (1, 2), (2, 2)]
    ],
    "grid_sampler_3d": [sample(VOLUMES, floats(1, 2, 3, 2, 3, low=-1.3, high=1.3), 0, 0, False)],
    **{f"{name}1d.vec": [sample(SIGNALS, [11], None)] for name in ("upsample_nearest", "_upsample_nearest_exact")},
    **{name: [sample(IMAGES, [3, 8])] for name in ("upsample_nearest2d", "_upsample_nearest_exact2d")},
    **{name: [sample(VOLUMES, [5, 3, 7])] for name in ("upsample_nearest3d", "_upsample_nearest_exact3d")},
    **{f"upsample_{mode}2d": [sample(IMAGES, [3, 8], False)] for mode in ("bilinear", "bicubic")},
    **{f"_upsample_{mode}2d_aa": [sample(IMAGES, [3, 8], False)] for mode in ("bilinear", "bicubic", "lanczos")},
    "_upsample_nearest_exact1d": [sample(SIGNALS, [4])],
    "_upsample_nearest_exact2d.vec": [sample(IMAGES, None, [1.5, 0.7])],
    "upsample_linear1d": [sample(SIGNALS, [10], False)],
    "upsample_nearest3d.vec": [sample(VOLUMES, None, [2.0, 0.5, 1.5])],
    "upsample_trilinear3d.vec": [sample(VOLUMES, [4, 2, 7], True, None)],
}


@in_groups(SAMPLES)
def test_an_operator_agrees_with_torch(samples, clusters):
    check_operators(samples, clusters)
