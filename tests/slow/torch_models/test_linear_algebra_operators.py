"""Matrix products, decompositions and Fourier transforms give torch's values, dtypes and gradients."""

from math import inf, nan

import torch

from tests.slow.torch_models.operators import check_operators, floats, in_groups, integers, sample

A, B, LEFT, RIGHT = floats(2, 3), floats(3, 4), floats(2, 2, 3), floats(2, 3, 4)
SQUARES = RIGHT @ RIGHT.mT + torch.eye(3)
COMPLEX = torch.complex(floats(3, 4), floats(3, 4))

SAMPLES = {
    "mm": [sample(A, B), sample(integers(2, 3), integers(3, 2)), sample(floats(2, 0), floats(0, 3))],
    "bmm": [sample(LEFT, RIGHT), sample(LEFT.bfloat16(), RIGHT.bfloat16())],
    "addmm": [sample(floats(4), A, B), sample(floats(2, 1), A, B, beta=0.5, alpha=2), sample(B[0] * nan, A, B, beta=0)],
    "addmv": [sample(floats(2), A, floats(3))],
    "baddbmm": [sample(floats(4), LEFT, RIGHT, alpha=0.5)],
    "addbmm": [sample(floats(4), LEFT, RIGHT)],
    "_cdist_forward": [sample(LEFT, A, 1.0, None), sample(A, A, 2.0, 2), sample(floats(26, 3), A, 2.0, None)],
    "_pdist_forward": [sample(B), sample(B, inf), sample(floats(1, 2))],
    # The next operators are decomposed into the ones that have lowerings, as they are in a model.
    "linalg_inv": [sample(SQUARES)],
    "linalg_cholesky": [sample(SQUARES, upper=True)],
    "linalg_det": [sample(SQUARES)],
    "linalg_slogdet": [sample(SQUARES)],
    "linalg_solve": [sample(SQUARES, A), sample(SQUARES, LEFT, left=False)],
    "linalg_solve_triangular": [sample(SQUARES, RIGHT, upper=False, unitriangular=True)],
    "linalg_qr": [sample(floats(3, 2))],
    "linalg_eigvalsh": [sample(SQUARES, "U")],
    "linalg_svdvals": [sample(B)],
    "_fft_r2c": [sample(B, [0, 1], 1, True), sample(A.float(), [1], 0, False)],
    "_fft_c2r": [sample(COMPLEX, [0, 1], 2, 6), sample(COMPLEX, [0], 0, 5)],
    "_fft_c2c": [sample(COMPLEX, [0], 2, True), sample(COMPLEX, [1], 0, False)],
    "fft_irfft": [sample(B)],
    "complex": [sample(A, floats(3))],
    "polar": [sample(A.abs(), A)],
    "view_as_complex": [sample(floats(3, 2))],
    "view_as_real": [sample(COMPLEX)],
    "imag": [sample(COMPLEX)],
    "conj_physical": [sample(COMPLEX)],
    "angle": [sample(COMPLEX), sample(A)],
}


@in_groups(SAMPLES)
def test_an_operator_agrees_with_torch(samples, clusters):
    check_operators(samples, clusters)
