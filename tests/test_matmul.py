"""matmul and linear against float64, with their gradients."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import undivided
from tracing import assert_compiles, assert_passes_opcheck

ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}
SHAPES = [
    ((24,), (24,)),
    ((5, 24), (24,)),
    ((24,), (3, 24, 7)),
    ((33, 17), (17, 9)),
    ((2, 5, 24), (24, 16)),
    ((5, 24), (3, 24, 16)),
    ((2, 1, 5, 8), (3, 8, 16)),
    ((2, 1, 3, 5, 8), (4, 1, 8, 2)),
    ((2, 1, 3, 5, 8), (8,)),
    ((0, 4, 8), (8, 3)),
    ((4, 0), (0, 3)),
]


def assert_agrees(ours, theirs, inputs, roundings=1):
    """The result and every gradient, to within roundings of the largest."""
    own = [x.detach().requires_grad_() for x in inputs]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    found, expected = ours(*own), theirs(*exact)
    grad = torch.randn_like(found)
    found = [found, *torch.autograd.grad(found, own, grad)]
    expected = [expected, *torch.autograd.grad(expected, exact, grad.double())]
    for one, other, like in zip(found, expected, [inputs[0], *inputs], strict=True):
        assert (one.shape, one.dtype) == (other.shape, like.dtype)
        allowed = max(torch.finfo(inputs[0].dtype).eps * roundings, 4e-6) * max(other.abs().flatten().tolist() or [0])
        torch.testing.assert_close(one.double(), other, rtol=0, atol=allowed)


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_matmul_has_the_shapes_and_gradients_of_torch(device, dtype, shapes):
    assert_agrees(undivided.matmul, torch.matmul, [torch.randn(shape, device=device, dtype=dtype) for shape in shapes])


@pytest.mark.parametrize("kind", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_transposed_operands_get_gradients_that_lie_as_they_do(device, kind):
    a, b = (torch.randn(shape, device=device, dtype=kind).mT.requires_grad_() for shape in [(40, 24), (56, 40)])
    assert_agrees(undivided.matmul, torch.matmul, [a, b])
    grads = torch.autograd.grad(undivided.matmul(a, b).sum(), [a, b])
    assert [grad.stride() for grad in grads] == [a.stride(), b.stride()]


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("batch", [(), (3, 7), (2, 1, 2, 3)], ids=str)
def test_linear_and_its_gradients(device, dtype, activation, batch):
    inputs = [torch.randn(shape, device=device, dtype=dtype) / 2 for shape in [(*batch, 24), (41, 24), (41,)]]
    expected = ACTIVATIONS[activation](F.linear(*(x.double() for x in inputs)))
    torch.testing.assert_close(undivided.linear(*inputs, activation=activation), expected.to(dtype))
    assert_agrees(
        lambda *inputs: undivided.linear(*inputs, activation=activation),
        lambda *inputs: ACTIVATIONS[activation](F.linear(*inputs)),
        inputs,
        roundings=3,
    )


def test_linear_takes_a_vector_no_bias_and_a_float32_bias(device):
    x, weight = (torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in [(6, 16), (8, 16)])
    assert_agrees(undivided.linear, F.linear, [x, weight])
    assert_agrees(undivided.linear, F.linear, [x, weight[0]])
    assert_agrees(undivided.linear, F.linear, [x, weight, torch.randn(8, device=device)])


def test_second_derivatives(device):
    def penalty(multiply):
        return lambda a, b: torch.autograd.grad(multiply(a, b).square().sum(), a, create_graph=True)[0]

    inputs = [torch.randn(shape, device=device) for shape in [(2, 4, 8), (8, 5)]]
    assert_agrees(penalty(undivided.matmul), penalty(torch.matmul), inputs)


@pytest.mark.gpu
def test_an_odd_vocabulary_takes_at_most_one_copy():
    x, weight = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in [(512, 256), (50257, 256)])
    grad = torch.randn(512, 50257, device="cuda", dtype=torch.bfloat16)
    out = undivided.linear(x.requires_grad_(), weight.requires_grad_())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = [out, *torch.autograd.grad(out, [x, weight], grad)]
    assert torch.cuda.max_memory_allocated() - before < 1.01 * grad.nbytes + weight.nbytes + (32 << 20)
    x, weight, grad = (each.detach().double() for each in (x, weight, grad))
    for one, exact in zip(found, [x @ weight.T, grad @ weight, grad.T @ x], strict=True):
        torch.testing.assert_close(one.double(), exact, rtol=2**-8, atol=1e-3 * exact.std().item())


@pytest.mark.gpu
def test_a_chain_of_products_replays_in_a_graph():
    x, weight = (torch.randn(shape, device="cuda", dtype=torch.float16) / 32 for shape in [(4, 1024), (1024, 1024)])
    layers = lambda: undivided.linear(undivided.linear(undivided.linear(x, weight), weight), weight)  # noqa: E731
    layers()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layers()
    x.normal_()
    graph.replay()
    assert torch.equal(out, layers())


def test_out_is_overwritten_where_it_lies(device, dtype):
    whole = torch.randn(16, 40, device=device, dtype=dtype)
    a, out, b = whole[:, :24], whole[:, 24:], torch.randn(24, 16, device=device, dtype=dtype)
    for target in (out, out.mT):
        out.fill_(torch.nan)
        version = whole._version
        assert undivided.matmul(a, b, out=target) is target
        torch.testing.assert_close(target, (a.double() @ b.double()).to(dtype))
        assert whole._version > version
    assert undivided.linear(a, b.mT, activation="relu", out=out) is out
    torch.testing.assert_close(out, (a.double() @ b.double()).relu().to(dtype))
    deep = torch.empty(1, 2, 2, 4, 16, device=device, dtype=dtype)
    assert undivided.linear(a.reshape(1, 2, 2, 4, 24), b.mT, activation="relu", out=deep) is deep
    torch.testing.assert_close(deep.reshape(16, 16), out)


@pytest.mark.parametrize("kind", [torch.float16, torch.bfloat16], ids=str)
def test_sums_are_float32(device, kind):
    b = torch.ones(8192, 8, device=device, dtype=kind)
    b[4096:], b[0] = -1, 2
    assert undivided.matmul(torch.ones(3, 8192, device=device, dtype=kind), b).eq(1).all()


def test_numpy_arrays():
    random = np.random.default_rng(0)
    a, b = random.standard_normal((2, 1, 3, 5, 7), np.float32), random.standard_normal((7, 4), np.float32)[::-1]
    for left in (a, a[0, 0], a[0, 0, 0, 0]):
        out = np.full((left @ b).shape, np.nan, np.float32)
        assert undivided.matmul(left, b, out=out) is out
        np.testing.assert_allclose(out, left @ b, atol=1e-5)
        np.testing.assert_allclose(
            undivided.linear(left, b.T, b[0], activation="relu"), (out + b[0]).clip(0), atol=1e-5
        )
    with pytest.raises(ValueError, match="out to be writable"):
        undivided.matmul(b.T, b, out=np.broadcast_to(np.zeros((4, 4), np.float32), (4, 4)))
    with pytest.raises(ValueError, match=r"expected out .* byte-swapped"):
        undivided.matmul(b.T, b, out=np.zeros((4, 4), ">f4"))


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_out_with_many_axes(convert, is_transposed):
    x, weight = torch.randint(9, (2, 3, 2, 4, 4)).float(), torch.randint(9, (4, 4)).float()
    for function, right in (undivided.matmul, x @ weight), (undivided.linear, x @ weight.T):
        out = convert(torch.full_like(x, torch.nan).mT if is_transposed else torch.full_like(x, torch.nan))
        assert function(convert(x), convert(weight), out=out) is out
        assert out.tolist() == right.tolist()


def test_out_with_many_axes_may_lie_beside_an_input():
    both, weight = torch.randint(9, (2, 3, 2, 4, 8)).float(), torch.randint(9, (4, 4)).float()
    x, out = both.split(4, -1)
    assert torch.equal(undivided.matmul(x, weight, out=out), x @ weight)


SQUARE = torch.ones(4, 4)
DEEP = torch.ones(2, 2, 2, 4, 4)
SLIDING = torch.ones(128).as_strided(DEEP.shape, (16, 32, 16, 4, 1))
TALL = torch.ones(1, 1).expand(2**28, 1)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: undivided.matmul(SQUARE, torch.ones(5, 4)), ValueError, "inner sizes, got 4 in a .* 5 in b"),
        (lambda: undivided.matmul(torch.ones(1, 1, 1, 2, 3), SQUARE), ValueError, "equal inner sizes"),
        (lambda: undivided.matmul(torch.ones(2, 4, 4), torch.ones(3, 4, 4)), ValueError, "axes that broadcast"),
        (lambda: undivided.matmul(SQUARE, SQUARE.half()), TypeError, "b to be float32 like a, got float16"),
        (lambda: undivided.matmul(SQUARE.double(), SQUARE.double()), TypeError, "expected a .* got float64"),
        (lambda: undivided.matmul(SQUARE, SQUARE.numpy()), TypeError, "expected b .* got ndarray"),
        (lambda: undivided.matmul(SQUARE, SQUARE + 1, out=SQUARE), ValueError, "that overlaps a"),
        (lambda: undivided.matmul(SQUARE, SQUARE, out=torch.ones(4).expand(4, 4)), ValueError, "internal overlap"),
        (lambda: undivided.matmul(SQUARE, SQUARE, out=torch.ones(4)), ValueError, r"out of shape .* got \[4\]"),
        (lambda: undivided.matmul(SQUARE, SQUARE, out=torch.ones(4, 4, requires_grad=True)), ValueError, "gradient"),
        (lambda: undivided.linear(SQUARE + 1, SQUARE, out=SQUARE), ValueError, "that overlaps weight"),
        (lambda: undivided.matmul(DEEP, SQUARE + 1, out=DEEP), ValueError, "that overlaps a"),
        (lambda: undivided.linear(DEEP, SQUARE + 1, out=DEEP), ValueError, "that overlaps x"),
        (lambda: undivided.matmul(DEEP, SQUARE + 1, out=DEEP.mT), ValueError, "that overlaps a"),
        (lambda: undivided.matmul(DEEP + 1, DEEP[:1], out=DEEP), ValueError, "that overlaps b"),
        (lambda: undivided.linear(DEEP.transpose(0, 2), SQUARE, out=DEEP), ValueError, "that overlaps x"),
        (lambda: undivided.linear(DEEP + 1, SQUARE, DEEP[0, 0, 0, 0], out=DEEP.mT), ValueError, "that overlaps bias"),
        (lambda: undivided.matmul(DEEP, SQUARE, out=SLIDING), ValueError, "internal overlap"),
        (lambda: undivided.matmul(DEEP.numpy(), SQUARE.numpy(), out=SLIDING.numpy()), ValueError, "internal overlap"),
        (lambda: undivided.linear(SQUARE, None), TypeError, "expected weight .* got NoneType"),
        (lambda: undivided.matmul(TALL, TALL.T), torch.OutOfMemoryError, "out of host memory"),
        (lambda: undivided.linear(SQUARE, SQUARE, torch.ones(3)), ValueError, r"bias .* got \[3\]"),
        (lambda: undivided.linear(SQUARE, SQUARE, activation="tanh"), ValueError, "activation .* got 'tanh'"),
    ],
)
def test_errors_name_the_cause(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_autocast(device):
    layer, x = torch.nn.Linear(16, 8, device=device), torch.randn(4, 16, device=device)
    with torch.autocast(device, torch.bfloat16):
        found = undivided.linear(x, layer.weight, layer.bias)
        torch.testing.assert_close(found, layer(x))
    found.sum().backward()
    torch.testing.assert_close(layer.bias.grad, torch.full_like(layer.bias, 4))


@pytest.mark.slow
def test_compiles(device, fresh_compiler):
    def block(x, weight, bias):
        return undivided.matmul(undivided.linear(x, weight, bias, activation="gelu"), weight)

    def into(x, weight, out):
        return undivided.matmul(x, weight, out=out) + 1

    def draw(*shapes):
        return [torch.randn(shape, device=device) for shape in shapes]

    assert_passes_opcheck(block, *draw((2, 5, 8), (12, 8), (12,)))
    assert_compiles(block, draw((2, 5, 8), (12, 8), (12,)), draw((3, 7, 16), (20, 16), (20,)))
    assert_compiles(into, draw((5, 8), (8, 12), (5, 12)), trains=False)
