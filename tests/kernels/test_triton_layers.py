"""The fused layers against float64, one member at a time."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from fednbo_kernels import triton_dense, triton_depthwise
from fednbo_kernels.dense import GradientFactors, Layout, arrange
from fednbo_kernels.normalization import ACTIVATIONS
from fednbo_kernels.randomness import RandomStreams, apply_keyed_dropout
from fednbo_kernels.triton_convolution import TILES, FusedConvolution
from fednbo_kernels.triton_elementwise import apply_fused_affine, apply_fused_dropout

MEMBERS = 2


@pytest.fixture
def dtype(request):
    """Triton's interpreter has no bf16 arithmetic."""
    return torch.bfloat16 if request.node.callspec.params["launch"] == "gpu" else torch.float16


def assert_near(found, expected, dtype):
    assert found.shape == expected.shape
    assert (found.double() - expected).norm() <= 2 * torch.finfo(dtype).eps * expected.norm()


def convolve(images, weight, bias, gradient, *how):
    leaves = [one.detach().requires_grad_() for one in (images, weight, bias) if one is not None]
    maps = FusedConvolution.apply(*leaves, *[None] * (bias is None), *how)
    with patch("fednbo_kernels.triton_convolution.SHARE", 64):  # several shares of few pixels
        return maps.detach(), *torch.autograd.grad(maps, leaves, gradient)


@pytest.mark.parametrize(
    ("rows", "channels", "outputs", "size", "kernel", "padding", "pool", "relu"),
    [
        (3, 1, 16, (12, 12), (3, 3), (1, 1), 2, True),
        (2, 16, 32, (6, 6), (3, 3), (1, 1), 2, True),
        (3, 3, 5, (9, 12), (5, 2), (0, 1), 3, False),
        (1, 9, 70, (5, 3), (2, 3), (2, 0), 1, False),
        (2, 70, 3, (5, 5), (1, 1), (0, 0), 2, True),
    ],
)
def test_a_convolution_and_its_gradients_match_float64(
    launch, dtype, rows, channels, outputs, size, kernel, padding, pool, relu
):
    images = torch.randn(rows, MEMBERS * channels, *size).to(dtype)
    images[0, :, :4] = 0  # a blank background ties in every window
    weight = torch.randn(MEMBERS, outputs, channels, *kernel).to(dtype)
    bias = torch.randn(MEMBERS, outputs).to(dtype) if pool > 1 else None
    leaves = [one.double().requires_grad_() for one in (images, weight, bias) if one is not None]
    each = zip(leaves[0].chunk(MEMBERS, 1), *leaves[1:], strict=True)
    maps = F.max_pool2d(torch.cat([F.conv2d(*own, padding=padding) for own in each], 1), pool)
    maps = maps.relu() if relu else maps
    gradient = torch.randn(maps.shape).to(dtype)
    expected = maps.detach(), *torch.autograd.grad(maps, leaves, gradient.double())
    found = launch(
        convolve, images, weight, bias, gradient, padding, pool, relu, [*TILES][rows % 3]
    )
    for one, true in zip(found, expected, strict=True):
        assert_near(one, true, dtype)


def test_a_diverged_members_maps_show_it_and_disturb_no_other(launch):
    images, gradient = torch.randn(2, 2, 4, 4).half(), torch.randn(2, 6, 2, 2).half()
    weight, bias = torch.randn(2, 3, 1, 3, 3).half(), torch.randn(2, 3).half()
    before = launch(convolve, images, weight, bias, gradient, (1, 1), 2, True, "medium")
    images[:, 0, 1, 1] = torch.nan
    after = launch(convolve, images, weight, bias, gradient, (1, 1), 2, True, "medium")
    assert after[0][:, :3].isnan().any() and torch.equal(after[0][:, 3:], before[0][:, 3:])
    assert after[2][0].isnan().any() and torch.equal(after[2][1], before[2][1])


def differentiate(function, tensors, gradient, *settings):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    output = function(*leaves, *settings)
    return output.detach(), *torch.autograd.grad(output, leaves, gradient)


def convolve_depthwise(*arguments):
    return triton_depthwise.DepthwiseConvolution.apply(*arguments)


@pytest.mark.parametrize(
    ("channels", "size", "kernel", "stride", "padding", "tile_index"),
    [
        (40, (7, 7), (5, 5), (1, 1), (2, 2), 0),
        (8, (8, 7), (5, 5), (2, 2), (2, 2), 1),
        (3, (5, 6), (3, 2), (1, 3), (0, 1), 0),
    ],
)
def test_a_depthwise_convolution_and_its_gradients_match_float64(
    launch, dtype, channels, size, kernel, stride, padding, tile_index
):
    images = torch.randn(2, MEMBERS * channels, *size).to(dtype)
    weight = torch.randn(MEMBERS, channels, 1, *kernel).to(dtype)

    def convolve_exactly(images, weight):
        return F.conv2d(images, weight.flatten(0, 1), None, stride, padding, 1, images.shape[1])

    exact = images.double(), weight.double()
    gradient = torch.randn(convolve_exactly(*exact).shape).to(dtype)
    settings = stride, padding, triton_depthwise.TILES[tile_index]
    actual = launch(differentiate, convolve_depthwise, (images, weight), gradient, *settings)
    expected = differentiate(convolve_exactly, exact, gradient.double())
    for pair in zip(actual, expected, strict=True):
        assert_near(*pair, dtype)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_affine_map_with_its_activation_matches_float64(launch, dtype, activation):
    x = (3 * torch.randn(3, 5, 7, MEMBERS, 24)).to(dtype).permute(3, 0, 4, 1, 2)
    scale, shift, gradient = torch.randn(1, 24), torch.randn(1, 24), torch.randn(x.shape).to(dtype)

    def apply_exactly(x):
        return ACTIVATIONS[activation](x * scale.view(24, 1, 1) + shift.view(24, 1, 1))

    actual = launch(differentiate, apply_fused_affine, [x], gradient, scale, shift, activation)
    for pair in zip(
        actual, differentiate(apply_exactly, [x.double()], gradient.double()), strict=True
    ):
        assert_near(*pair, dtype)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2), (2, 0, 3, 1)])
def test_fused_dropout_has_the_references_mask(launch, dtype, order):
    x = torch.randn(MEMBERS, 16, 9, 12).to(dtype).permute(order)
    keys = RandomStreams(torch.arange(len(x), dtype=torch.int32)).draw_keys(x.shape[1:])
    gradient = torch.randn(x.shape).to(dtype)
    actual = launch(differentiate, apply_fused_dropout, [x], gradient, keys, 0.3)
    expected = differentiate(apply_keyed_dropout, [x.double()], gradient.double(), keys, 0.3)
    for pair in zip(actual, expected, strict=True):
        assert_near(*pair, dtype)


def run_linear(shared, private, states, gradient, layouts, relu, tile_index, *schedule):
    private, gradient = arrange(private, layouts[0]), arrange(gradient, layouts[1])
    weight, bias = states[0][3], states[1][3] if len(states) > 1 else None
    tile = triton_dense.FORWARD_TILES[tile_index]
    results = [triton_dense.forward(shared, private, weight, bias, relu, layouts[1], tile)]
    if shared is None:
        tile = triton_dense.BACKWARD_TILES[tile_index % 2]
        results.append(triton_dense.backward(gradient, weight, private, relu, tile))
    factors = GradientFactors(gradient, shared, private)
    triton_dense.update(factors, states, *schedule, triton_dense.UPDATE_TILES[tile_index])
    return results


@pytest.mark.parametrize(
    ("inputs", "outputs", "biased", "anchors", "fit", "layouts", "relu", "tile_index"),
    [
        (80, 144, True, 128, 24, (Layout.UNITS_LAST, Layout.UNITS_LAST), True, 0),
        (131, 6, True, 5, 0, (Layout.UNITS_LAST, Layout.ROWS_LAST), False, 1),
        (7, 70, False, 0, 67, (Layout.ROWS_LAST, Layout.UNITS_LAST), True, 2),
        (40, 24, True, 0, 49, (Layout.FOLDED, Layout.FOLDED), False, 0),
        (64, 10, True, 0, 20, (Layout.UNITS_LAST, Layout.ROWS_LAST), True, 1),
    ],
)
def test_a_linear_layers_step_is_adamw_on_the_float64_gradient(
    launch, dtype, inputs, outputs, biased, anchors, fit, layouts, relu, tile_index
):
    copies = [(torch.randn(MEMBERS, outputs, inputs) / inputs**0.5).to(dtype)]
    copies += [torch.randn(MEMBERS, outputs).to(dtype)] * biased
    shared, private = (
        torch.randn(anchors, inputs).to(dtype),
        torch.randn(MEMBERS, fit, inputs).to(dtype),
    )
    gradient = torch.randn(MEMBERS, anchors + fit, outputs).to(dtype)

    def apply_exactly(x, weight, bias=None):
        return x @ weight.mT + (0 if bias is None else bias[:, None])

    exact = [
        torch.cat([shared.expand(MEMBERS, -1, -1), private], 1).double(),
        *(t.double() for t in copies),
    ]
    output, input_gradient, *gradients = differentiate(apply_exactly, exact, gradient.double())
    states = [(t.float(), torch.zeros(t.shape), torch.ones(t.shape), t) for t in copies]
    rates, steps = torch.tensor([0.1, 0.02]), torch.tensor([1.0, 30])
    arguments = shared if anchors else None, private, states, gradient, layouts, relu, tile_index
    actual = launch(run_linear, *arguments, rates, steps, 0.1)
    assert_near(actual[0], output.relu() if relu else output, dtype)
    if not anchors:
        assert_near(actual[1], input_gradient * (private > 0) if relu else input_gradient, dtype)
    for (master, mean, _, copy), before, true in zip(states, exact[1:], gradients, strict=True):
        rate, step = (t.double().view(-1, *[1] * (true.ndim - 1)) for t in (rates, steps))
        spread = ((0.999 + 0.001 * true**2) / (1 - 0.999**step)).sqrt() + 1e-8
        assert_near(mean, 0.1 * true, dtype)
        assert_near(
            master - before, -rate * (0.1 * before + 0.1 * true / (1 - 0.9**step) / spread), dtype
        )
        assert_near(copy, master.double(), dtype)
