"""Convolution and pooling give torch's values and gradients."""

import torch

from tests.slow.torch_models.operators import check_operators, floats, in_groups, integers, sample

IMAGES = floats(2, 4, 7, 6)
TIES = integers(2, 2, 6, 5, low=0, high=2, dtype=torch.float64)
NANS = floats(2, 4, 4).masked_fill(torch.eye(4, dtype=torch.bool), torch.nan)
MAX_WINDOW = ([3, 2], [2, 1], [1, 0], [1, 2], True)
MAXIMA, INDICES = torch.ops.aten.max_pool2d_with_indices(IMAGES, *MAX_WINDOW)
TRANSPOSED = ([2, 1], [1, 0], [1, 3], True, [1, 2], 2)  # The second output padding is more than a stride.
CUBE = ([2, 2, 2], [2, 2, 2], [0, 0, 0], [1, 1, 1], False)
MAXIMA_3D, INDICES_3D = torch.ops.aten.max_pool3d_with_indices(IMAGES, *CUBE)
ALL = [True] * 3

SAMPLES = {
    "convolution": [
        sample(IMAGES, floats(6, 2, 3, 2), floats(6), [2, 1], [1, 0], [1, 2], False, [0, 0], 2),
        sample(floats(0, 2, 5), floats(3, 2, 2), None, [1], [0], [1], False, [0], 1),
        sample(floats(1, 2, 4, 3, 3).half(), floats(2, 2, 2, 2, 1).half(), None, [2], [1], [1], True, [1], 1),
        sample(IMAGES, floats(4, 3, 3, 2), floats(6), *TRANSPOSED),
    ],
    "convolution_backward": [
        sample(floats(2, 6, 4, 3), IMAGES, floats(6, 2, 3, 3), [6], [2, 2], [1, 1], [1, 1], False, [0, 0], 2, ALL),
        sample(floats(2, 6, 14, 11), IMAGES, floats(4, 3, 3, 2), [6], *TRANSPOSED, ALL).without_gradient(),
    ],
    "im2col": [sample(IMAGES, [3, 2], [1, 2], [1, 0], [2, 1])],
    "col2im": [sample(floats(2, 12, 16), [7, 6], [3, 2], [1, 2], [1, 0], [2, 1])],
    "max_pool2d_with_indices": [
        sample(IMAGES, *MAX_WINDOW),
        sample(TIES, [3], [2], [1]),
        sample(NANS, [2]).without_gradient(),
        sample(floats(0, 2, 4, 4, dtype=torch.bfloat16), [2]),
    ],
    "max_pool3d_with_indices": [sample(floats(2, 4, 5, 3), [2, 3, 1], [], [1, 1, 0])],
    "max_pool2d_with_indices_backward": [sample(MAXIMA, IMAGES, *MAX_WINDOW, INDICES)],
    "adaptive_max_pool2d": [sample(TIES, [4, 7]), sample(IMAGES[0], [1, 3])],
    "fractional_max_pool2d": [sample(IMAGES, [2, 3], [4, 2], floats(2, 4, 2, low=0, high=1)).without_gradient()],
    "fractional_max_pool3d": [sample(IMAGES, [1, 2, 2], [3, 4, 1], floats(1, 2, 3, low=0, high=1)).without_gradient()],
    "avg_pool1d": [sample(floats(3, 8), [3], [2], [1], True, False)],
    "avg_pool2d": [sample(IMAGES.half(), [2]), sample(IMAGES, [3, 3], [2, 2], [1, 1], True, True, 5)],
    "avg_pool3d": [sample(IMAGES, [2, 3, 2], [], [1, 0, 1], True, False)],
    "avg_pool2d_backward": [sample(floats(2, 4, 4, 4), IMAGES, [3, 3], [2, 2], [1, 1], True, False, 5)],
    "adaptive_avg_pool1d": [sample(floats(2, 3, 7), [4])],
    "_adaptive_avg_pool2d": [sample(IMAGES, [1, 1]), sample(IMAGES.bfloat16(), [7, 3]), sample(IMAGES[0], [9, 4])],
    "_adaptive_avg_pool3d": [sample(IMAGES, [3, 2, 4])],
    "_adaptive_avg_pool2d_backward": [sample(floats(2, 4, 3, 8), IMAGES)],
    "_adaptive_avg_pool3d_backward": [sample(floats(2, 3, 2, 4), IMAGES)],
    "avg_pool3d_backward": [sample(floats(2, 2, 3, 3), IMAGES, [2, 2, 2], [2, 2, 2], [0, 0, 0], False, True, None)],
    "adaptive_max_pool3d": [sample(IMAGES, [3, 2, 4])],
    "max_pool3d_with_indices_backward": [sample(MAXIMA_3D, IMAGES, *CUBE, INDICES_3D)],
}


@in_groups(SAMPLES)
def test_an_operator_agrees_with_torch(samples, clusters):
    check_operators(samples, clusters)
