"""Convolution and pooling agree with their definitions. tests/slow/test_nn.py compares them with torch."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import eagerly as eg
from eagerly import nn, xp
from tests.support.arrays import W0, W1, assert_close, assert_equals

pytestmark = pytest.mark.usefixtures("on_a_worker")

IMAGES, FILTERS = np.ones((2, 4, 5, 5)), np.ones((6, 4, 3, 3))


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def windows_of(x, size, stride, padding, dilation, fill):
    """Return an array of the shape `(batch, channels, *output_lengths, elements_of_a_window)`."""
    rank = x.ndim - 2
    padded = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * rank, constant_values=fill)
    view = sliding_window_view(padded, [(size - 1) * dilation + 1] * rank, range(2, x.ndim))
    view = view[:, :, *[slice(None, None, stride)] * rank, *[slice(None, None, dilation)] * rank]
    return view.reshape(*view.shape[: x.ndim], -1)


@pytest.mark.parametrize("spatial", [(9,), (7, 6), (5, 6, 5)])
@pytest.mark.parametrize(("stride", "padding", "dilation"), [(1, 0, 1), (2, 1, 1), (3, 1, 2)])
def test_convolution_and_pooling_agree_with_their_definitions(spatial, stride, padding, dilation):
    x, weight, bias = normal(2, 4, *spatial), normal(6, 2, *[3] * len(spatial)), normal(6)
    options = {"stride": stride, "padding": padding}
    windows = windows_of(x, 3, stride, padding, dilation, 0)
    groups = zip(np.split(windows, 2, axis=1), np.split(weight.reshape(6, 2, -1), 2), strict=True)
    expected = np.concat([np.einsum("nc...k,ock->n...o", *group) for group in groups], axis=-1) + bias
    assert_close(nn.conv(x, weight, bias, dilation=dilation, groups=2, **options), np.moveaxis(expected, -1, 1))
    maxima = windows_of(x, 3, stride, padding, dilation, -np.inf).max(-1)
    assert_equals(nn.max_pool(x, 3, dilation=dilation, **options), maxima)
    assert_close(nn.avg_pool(x, 3, **options), windows_of(x, 3, stride, padding, 1, 0).mean(-1))
    means = np.nanmean(windows_of(x, 3, stride, padding, 1, np.nan), -1)
    assert_close(nn.avg_pool(x, 3, count_include_pad=False, **options), means)


def test_same_padding_puts_an_odd_zero_at_the_end():
    assert_equals(nn.conv([[[1.0, 2, 3]]], [[[1.0, 10]]], padding="same"), [[[21.0, 32, 3]]])
    assert_equals(nn.conv([[[1.0, 2, 3]]], [[[1.0, 10]]], padding="valid"), [[[21.0, 32]]])


def test_ceil_mode_keeps_a_partial_window():
    x = [[[1.0, 2, 3, 4, 5]]]
    assert_equals(nn.max_pool(x, 2), [[[2.0, 4]]])
    assert_equals(nn.max_pool(x, 2, ceil_mode=True), [[[2.0, 4, 5]]])
    assert_equals(nn.avg_pool(x, 2, ceil_mode=True), [[[1.5, 3.5, 5]]])


def test_padding_takes_no_time_however_wide_it_is():
    assert_equals(nn.max_pool([[[1.0, 2]]], 2 * 10**12, stride=2, padding=10**12), [[[2.0, 2]]])


def test_a_window_that_holds_only_padding_passes_no_gradient():
    x = xp.ones((1, 2, 1))
    with eg.GradientTape() as tape:
        tape.watch(x)
        pooled = nn.max_pool(x, 2, padding=1, dilation=2)
    assert_equals(pooled, np.full((1, 2, 1), -np.inf))
    assert_equals(tape.gradient(pooled, x), np.zeros((1, 2, 1)))


def test_the_first_maximum_or_a_nan_gets_the_gradient():
    x = xp.asarray([[[3, 3, 1, np.nan, -np.inf, -np.inf]]])
    with eg.GradientTape() as tape:
        tape.watch(x)
        pooled = nn.max_pool(x, 2)
    assert_equals(pooled, [[[3, np.nan, -np.inf]]])
    assert_equals(tape.gradient(pooled, x), [[[1.0, 0, 0, 1, 1, 0]]])


def gradients(x, weight):
    with eg.GradientTape() as tape:
        tape.watch([x, weight])
        loss = xp.sum(nn.avg_pool(nn.max_pool(nn.conv(x, weight, padding="same"), 2), 2) ** 2)
    return tape.gradient(loss, [x, weight])


def test_a_batch_of_several_blocks_gives_the_same_gradients_as_its_examples():
    x, weight = normal(5, 4, 48, 48), xp.asarray(normal(2, 4, 5, 5))
    each = [gradients(xp.asarray(example[None]), weight) for example in x]
    by_x, by_weight = gradients(xp.asarray(x), weight)
    assert_close(by_x, np.concat([pair[0].numpy() for pair in each]))
    assert_close(by_weight, sum(pair[1].numpy() for pair in each))


def test_each_replica_of_a_parallel_device_gets_its_own_gradients():
    batches, weight = normal(2, 1, 2, 4, 4), normal(2, 2, 3, 3)
    parallel = eg.ParallelDevice([W0, W1])
    with eg.device(parallel):
        _, by_weight = eg.function(gradients)(parallel.pack(list(batches)), parallel.pack([weight, weight]))
    for found, batch in zip(parallel.unpack(by_weight), batches, strict=True):
        assert_close(found, gradients(xp.asarray(batch), xp.asarray(weight))[1].numpy())


def test_a_trace_need_not_know_the_size_of_the_batch():
    x, weight = xp.asarray(normal(3, 2, 4, 4)), xp.asarray(normal(2, 2, 2, 2))
    traced = eg.function(lambda x, is_used: gradients(x[is_used], weight))
    for is_used in map(xp.asarray, ([True, False, True], [False] * 3)):
        for found, expected in zip(traced(x, is_used), gradients(x[is_used], weight), strict=True):
            np.testing.assert_allclose(found.numpy(), expected.numpy(), strict=True)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32"])
def test_results_and_gradients_keep_the_dtype(name):
    x, weight = (xp.ones(shape, dtype=getattr(xp, name)) for shape in [(1, 1, 4), (1, 1, 1)])
    by_x, by_weight = gradients(x, weight)
    assert_equals(by_x, np.array([[[1, 0, 1, 0]]], x.dtype))
    assert_equals(by_weight, np.array([[[2]]], x.dtype))


def test_integer_images_are_promoted():
    assert_equals(nn.conv(np.uint8([[[200, 100]]]), np.float32([[[1, 1]]])), np.float32([[[300]]]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.conv(IMAGES[0, 0], FILTERS), "1 to 3 spatial axes"),
        (lambda: nn.conv(IMAGES[0], FILTERS, padding="same"), "the weight the shape"),
        (lambda: nn.conv(IMAGES[:, :3], FILTERS), "takes 4 input channels"),
        (lambda: nn.conv(IMAGES, FILTERS, groups=4), "divisor of the 6 output channels"),
        (lambda: nn.conv(IMAGES, FILTERS, groups=0), "groups is 0"),
        (lambda: nn.conv(IMAGES, FILTERS, dilation=3), "spans 7 elements"),
        (lambda: nn.conv(IMAGES, FILTERS, stride=0), "stride is"),
        (lambda: nn.conv(IMAGES, FILTERS, stride=(1, 1, 1)), "2 spatial axes"),
        (lambda: nn.conv(IMAGES, FILTERS, stride=1.5), "Give an integer"),
        (lambda: nn.conv(IMAGES, FILTERS, padding=-1), "padding is"),
        (lambda: nn.conv(IMAGES, FILTERS, padding="full"), "padding is 'full'"),
        (lambda: nn.conv(IMAGES, FILTERS, padding="same", stride=2), "stride of 1"),
        (lambda: nn.conv(IMAGES, FILTERS, np.ones(4)), "6 output channels"),
        (lambda: nn.max_pool(IMAGES, 2, padding=2), "at most half"),
        (lambda: nn.max_pool(IMAGES.astype(int), 2), "floating-point"),
        (lambda: nn.avg_pool(IMAGES, 6), "does not fit"),
        (lambda: nn.avg_pool(IMAGES, 0), "size is"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(call, message):
    with pytest.raises(eg.errors.InvalidArgumentError, match=message):
        call()
