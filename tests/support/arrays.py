import numpy as np

import eagerly as eg

LOCAL = "/job:localhost"
W0, W1, W2 = (f"/job:worker/task:{index}" for index in range(3))

M = np.array([[1.0, 2.0], [3.0, 4.0]], np.float32)
MM = np.array([[7.0, 10.0], [15.0, 22.0]], np.float32)


def cpu(task, number=0):
    """Return the full name of a task's CPU device."""
    job, _, index = task.partition("/task:")
    return f"{job}/replica:0/task:{index or 0}/device:CPU:{number}"


def assert_equals(tensor, expected):
    """Assert that the tensor's value, and the dtype and shape that the client inferred, match the array."""
    expected = np.asarray(expected)
    assert (tensor.dtype, tensor.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(tensor.numpy(timeout=60), expected, strict=True)


def assert_close(tensor, expected):
    """Assert the same as `assert_equals`, but allow rounding errors."""
    expected, value = np.asarray(expected), tensor.numpy(timeout=60)
    assert (tensor.dtype, tensor.shape) == (value.dtype, value.shape) == (expected.dtype, expected.shape)
    if eg.xp.isdtype(value.dtype, ("bool", "integral")):
        np.testing.assert_array_equal(value, expected)
    else:
        tolerance = eg.xp.finfo(value.dtype).eps ** 0.6
        np.testing.assert_allclose(value.astype(complex), expected.astype(complex), tolerance, tolerance)


def check_product(device):
    """Assert that the device can compute a matrix product."""
    with eg.device(device):
        assert_equals(eg.xp.asarray(M) @ M, MM)


def cluster_of(*servers, job="worker"):
    """Return a cluster dict with these servers or relays as its tasks. None skips a task index."""
    return {job: {index: server.address for index, server in enumerate(servers) if server is not None}}
