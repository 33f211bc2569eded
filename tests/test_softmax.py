"""Softmax and add from Python. The kernels' own cases are in crates/cases."""

import numpy as np
import pytest
import torch
import undivided
from tracing import assert_compiles, assert_passes_opcheck

TYPES = [torch.float32, torch.bfloat16, torch.float16]
PAIRS = [(undivided.softmax, torch.softmax), (undivided.log_softmax, torch.log_softmax)]


def assert_near(found, exact, roundings=1):
    """Within some roundings of the largest value, so that tiny values cannot pass as zeros."""
    assert found.shape == exact.shape
    share = roundings * max(torch.finfo(found.dtype).eps, 1e-6)
    assert (found.double() - exact).abs().max() <= share * exact.abs().max()


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize(("shape", "dim"), [((128, 257), -1), ((30, 40), 0), ((2, 3, 4, 5, 6), -3)])
def test_softmax_and_its_gradient_match_float64(device, ours, theirs, kind, shape, dim):
    x = torch.randn(shape, dtype=kind, device=device, requires_grad=True)
    wide, grad = x.detach().double().requires_grad_(), torch.randn_like(x)
    out, exact = ours(x, dim), theirs(wide, dim)
    assert out.dtype == kind
    assert_near(out, exact)
    assert_near(*torch.autograd.grad(out, x, grad), *torch.autograd.grad(exact, wide, grad.double()), roundings=4)


@pytest.mark.parametrize("algorithm", [None, "row", "online"])
def test_every_algorithm_takes_a_long_row(device, algorithm):
    x = torch.randn(2, 400_000, device=device)
    found = undivided.softmax(x, algorithm=algorithm)
    torch.testing.assert_close(found.double(), x.double().softmax(-1), rtol=1e-5, atol=0)


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_special_values_and_shapes_are_as_in_torch(device, ours, theirs):
    inf, nan = float("inf"), float("nan")
    special = torch.tensor([[-inf, -inf], [0, -inf], [inf, 1], [nan, 1], [3e38, -3e38], [-3e38, -3e38]], device=device)
    for x in (special, special[0, 0].exp(), special[:0], special[:, :0]):
        torch.testing.assert_close(ours(x), theirs(x, -1), equal_nan=True)


def test_the_result_has_the_stride_order_of_x(device):
    x = torch.randn(4, 5, 6, device=device).permute(2, 0, 1)
    assert undivided.softmax(x).stride() == undivided.add(x[0, 0], x).stride() == x.stride()
    torch.testing.assert_close(undivided.softmax(x[::2], 1), x[::2].softmax(1))


SHAPES = [
    ((4097,), (4097,)),
    ((300, 64), (64,)),
    ((), (3, 5)),
    ((1, 7), (7,)),
    ((5, 1, 7, 1), (6, 1, 8)),
    ((2, 3, 4, 5, 6), (2, 1, 1, 5, 6)),
    ((2, 1, 4, 1, 6, 1), (3, 1, 5, 1, 7)),
]


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("shapes", SHAPES)
def test_add_is_exact_and_its_gradients_are_sums(device, kind, shapes):
    inputs = [torch.randn(shape, dtype=kind, device=device, requires_grad=True) for shape in shapes]
    wide = [x.detach().double().requires_grad_() for x in inputs]
    out = undivided.add(*inputs)
    assert torch.equal(out, inputs[0] + inputs[1])
    # Sums of zeros and ones are exact here, in any order.
    grad = torch.randint_like(out, 2)
    exact = torch.autograd.grad(wide[0] + wide[1], wide, grad.double())
    for found, right in zip(torch.autograd.grad(out, inputs, grad), exact, strict=True):
        assert torch.equal(found, right.to(kind))


@pytest.mark.parametrize("shapes", SHAPES)
def test_numpy_arrays_give_numpy_arrays(shapes):
    x, y = (np.random.default_rng(0).standard_normal(shape, dtype=np.float32) for shape in shapes)
    total = undivided.add(x, y[..., ::-1])
    assert type(total) is np.ndarray
    np.testing.assert_array_equal(total, x + y[..., ::-1])
    np.testing.assert_allclose(undivided.softmax(total, 0), np.exp(total) / np.exp(total).sum(0), rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda x: undivided.softmax(x, 2), ValueError, r"dim from -2 to 1 for shape \[2, 3\], got 2"),
        (lambda x: undivided.softmax(x, None), TypeError, "dim .* got None"),
        (lambda x: undivided.softmax(x, algorithm="fast"), ValueError, "algorithm .* got 'fast'"),
        (lambda x: undivided.log_softmax(x.int()), TypeError, "expected x .* got int32"),
        (lambda x: undivided.softmax(x.double()), TypeError, "expected x .* got float64"),
        (lambda x: undivided.softmax([1.0]), TypeError, "expected x .* got list"),
        (lambda x: undivided.add(x, x.half()), TypeError, "y to be float32 like x, got float16"),
        (lambda x: undivided.add(x, x.T), ValueError, r"got shapes \[2, 3\] and \[3, 2\]"),
        (lambda x: undivided.add(x[None, None, None], x.T), ValueError, r"and y \[3, 2\]"),
        (lambda x: undivided.add(x, 1.0), TypeError, "expected y .* got float"),
        (lambda x: undivided.add(x, x.numpy()), TypeError, "expected y .* got ndarray"),
    ],
)
def test_bad_input_is_named(call, kind, words):
    with pytest.raises(kind, match=words):
        call(torch.zeros(2, 3))


@pytest.mark.gpu
def test_add_names_an_operand_on_another_device():
    with pytest.raises(ValueError, match="expected y on cuda:0 like x, got cpu"):
        undivided.add(torch.zeros(2, device="cuda"), torch.zeros(2))


@pytest.mark.gpu
def test_indices_beyond_32_bits():
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GB on the GPU")
    zeros = torch.zeros(65537, 65536, dtype=torch.float16, device="cuda")
    weights = undivided.softmax(zeros)
    assert weights.min() == weights.max() == 2**-16
    zeros[-1, -1] = 1
    total = undivided.add(zeros, weights)
    assert total[-1, -1] == 1
    assert total.min() == total.view(-1)[:-1].max() == 2**-16


def test_autocast_gives_the_types_of_torch(device):
    x = torch.randn(3, 8, device=device)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(undivided.softmax(x.bfloat16()), x.bfloat16().softmax(-1))
        torch.testing.assert_close(undivided.add(x, x.bfloat16()), x + x.bfloat16())


def test_a_second_derivative_is_refused():
    x = torch.randn(5, requires_grad=True)
    (gradient,) = torch.autograd.grad(undivided.softmax(x)[0], x, create_graph=True)
    with pytest.raises(RuntimeError, match="softmax has no second derivative"):
        gradient[0].backward()


@pytest.mark.slow
def test_a_compiled_graph_holds_them_all(fresh_compiler):
    def block(x, bias):
        return undivided.log_softmax(undivided.softmax(undivided.add(x.transpose(0, 1), bias), 0))

    assert_passes_opcheck(block, torch.randn(3, 4, 5), torch.randn(5))
    assert_compiles(block, *([torch.randn(3 + more, 7, 5 * more), torch.randn(5 * more)] for more in (1, 2)))
