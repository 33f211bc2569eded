"""Every operation that a score function may use, and seeded random programs of them, against eager torch."""

import operator
import random

import pytest
import torch
import torch.nn.functional as F
import undivided
from flex_support import assert_same_passes, grid, inputs, plain_flex, t5_bucket

SIZE = 48


def evaluated(function, device):
    """`function(x, n)` at each of some floats and integers. With one key, a row's log-sum-exp is its score."""
    x = (
        torch.cat([torch.linspace(-6, 6, 97), torch.tensor([1e-4, -1e-3, 0.3, 41.0, -300.5])])
        .to(device)
        .requires_grad_()
    )
    n = torch.arange(len(x), device=device) - 50
    q = torch.zeros(1, 1, len(x), 8, device=device)
    _, lse = undivided.flex_attention(
        q, q[:, :, :1], q[:, :, :1], lambda s, b, h, i, j: function(x[i], n[i]), return_lse=True
    )
    # On a GPU torch divides by a number through its reciprocal, so its whole quotients are not whole.
    return x, lse.flatten(), function(x.cpu(), n.cpu()).float().to(device)


UNARY = (
    "abs neg ceil floor round trunc sign square reciprocal exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan "
    "tanh sigmoid erf relu isnan isinf isfinite logical_not"
)
FUNCTIONS = {
    **{name: lambda x, n, name=name: getattr(torch, name)(x) for name in UNARY.split()},
    **{f"{name} of integers": lambda x, n, name=name: getattr(n, name)() for name in ("abs", "sign", "tanh", "floor")},
    **{name: lambda x, n, name=name: getattr(F, name)(x) for name in ("gelu", "silu", "softplus", "logsigmoid")},
    "tanh gelu": lambda x, n: F.gelu(x, approximate="tanh") + F.leaky_relu(x, 0.2),
    "powers": lambda x, n: x**2 + (x.abs() + 1) ** -1.5 + 1.5 ** x.clamp(max=9) + n**2,
    "odd powers": lambda x, n: x**3 + x**5,
    "integer powers": lambda x, n: (n ** (n % 7) + 2 ** (n % 62)) % 1009,
    "float division": lambda x, n: (
        x.detach() // 0.75 + x % -1.25 + torch.fmod(x, 2) + torch.div(x, 0.5, rounding_mode="trunc")
    ),
    "integer division": lambda x, n: n // 7 + n % -5 + 100 // (n * 2 + 1) + torch.div(n, -3, rounding_mode="trunc"),
    "whole quotients": lambda x, n: (n * 41 / 41).long() + ((n * n).sqrt() == n.abs()),
    "bits": lambda x, n: (n << 3 ^ n >> 1 | ~n & 12) + (1 << n + 50) % 97 + (n >> 70),
    "narrow types": lambda x, n: (n.to(torch.uint8) * 7 - 200) + (n.int() * 2**30).float() + n.to(torch.int8) * 9,
    "extremes": lambda x, n: torch.maximum(x, n / 8) + torch.min(x * 2, x) + x.clamp(-1.1, 2.1) + n.clamp(min=-3),
    "booleans": lambda x, n: ((x > 0) ^ (n % 2 == 0)) * 2.0 + ((x < 1) + (n >= 3)) * 4 + ((x != 0) == n.bool()),
    "detach": lambda x, n: x * x.detach() + x.where(n > 0, 2 * x) + torch.add(x, n, alpha=2),
    "poles behind a select": lambda x, n: (
        x.relu().sqrt() + (x.clamp(min=0.01) - 0.01 + (-x - 2).relu()) ** 0.5 + torch.where(n > 0, x * x + 1, 0).sqrt()
    ),
    "erf near 0": lambda x, n: torch.erf(x / 1000) * 1000,
    "types of others": lambda x, n: (n * 300).type_as(n.byte() + 1) + (n * 3000).to((n.short() * (n > 0)).dtype),
    "t5": lambda x, n: t5_bucket(n * 2) + t5_bucket(n * 32, 64, 1024),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_operation_has_torchs_value_and_derivative(device, name):
    x, found, expected = evaluated(FUNCTIONS[name], device)
    is_finite = expected.abs() < 1e30
    assert is_finite.sum() > 40
    torch.testing.assert_close(found[is_finite], expected[is_finite], rtol=2e-5, atol=2e-6)
    if expected.requires_grad:
        found, expected = (torch.autograd.grad(y[is_finite].sum(), x)[0] for y in (found, expected))
        is_finite &= expected.abs() < 1e30
        torch.testing.assert_close(found[is_finite], expected[is_finite], rtol=1e-4, atol=1e-5)


def test_rows_of_captured_tensors_have_a_dot_product(device):
    (q, k, v), (a, b) = inputs(device, queries=20, keys=20), torch.randn(2, 4, 20, 3, device=device)
    found = undivided.flex_attention(q, k, v, lambda s, _, h, i, j: s + torch.dot(a[h][i], b[h, j]), enable_gqa=True)
    torch.testing.assert_close(found, plain_flex(q, k, v, lambda s, *_: s + a @ b.mT)[0].float())


class Programs:
    """Draws functions of (score, b, h, i, j), which work on whole tensors too."""

    def __init__(self, seed, device):
        self.random, generator = random.Random(seed), torch.Generator().manual_seed(seed)

        def integers(dtype, limit):
            return torch.randint(-limit, limit, (SIZE,), generator=generator).to(device, dtype)

        self.lists = [integers(torch.int64, 2**45), integers(torch.int32, 2**31), integers(torch.int16, 99)]
        self.lists += [integers(torch.uint8, 99)[::2], integers(torch.bool, 1)]
        self.tables = [torch.randn(shape, generator=generator).to(device).requires_grad_() for shape in ((7,), (5, 3))]

    def of(self, function, *operands):
        return lambda *arguments: function(*(operand(*arguments) for operand in operands))

    def element(self, tensor, depth):
        indices = [self.integer(depth - 1) for _ in tensor.shape]
        # Half of the indices are negative.
        return self.of(
            lambda *at: tensor[tuple(x % (2 * n) - n for x, n in zip(at, tensor.shape, strict=True))], *indices
        )

    def integer(self, depth):
        choice, number = self.random.randrange(12 if depth > 0 else 2), self.random.choice([1, 2, 3, 7, 64, -5, 2**35])
        if choice < 2:
            at = self.random.choice([1, 2, 3, 3, 4, 4])
            return lambda *arguments: arguments[at]
        a, b = self.integer(depth - 1), self.integer(depth - 1)
        if choice < 5:
            binary = [operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor]
            return self.of(self.random.choice([*binary, torch.minimum, torch.maximum]), a, b)
        if choice < 8:
            function = self.random.choice([operator.floordiv, operator.mod, operator.mul, operator.sub])
            return self.of(lambda x: function(x, number), a)
        if choice == 8:
            return self.of(lambda x, y: x // (y | 1) + (x.abs() >> y % 9), a, b)
        if choice == 9:
            return self.of(torch.where, self.condition(depth - 1), a, b)
        return self.of(lambda x: (x * 3).long(), self.element(self.random.choice(self.lists), depth))

    def condition(self, depth):
        if depth > 0 and self.random.random() < 0.4:
            logic = self.random.choice([operator.and_, operator.or_, operator.xor, lambda x, y: ~x | y])
            return self.of(logic, self.condition(depth - 1), self.condition(depth - 1))
        compare = self.random.choice([operator.lt, operator.le, operator.ne, operator.ge])
        return self.of(compare, self.integer(depth), self.integer(depth))

    def real(self, depth):
        choice, number = self.random.randrange(10 if depth > 0 else 2), self.random.uniform(0.5, 2)
        if choice == 0:
            return lambda score, *_: score * number
        if choice == 1:
            return self.element(self.random.choice(self.tables), 2)
        if choice == 2:
            return self.of(lambda x: x % 11 / 4, self.integer(depth))
        a, b = self.real(depth - 1), self.real(depth - 1)
        if choice == 3:
            return self.of(torch.where, self.condition(depth - 1), a, b)
        if choice < 7:
            return self.of(self.random.choice([operator.add, operator.sub, operator.mul]), a, b)
        return self.of(self.random.choice([torch.sigmoid, torch.sin, F.softplus, lambda x: (x * x + 1).rsqrt()]), a)


@pytest.mark.parametrize("seed", [*range(24), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(24, 60))])
def test_a_random_program_has_eager_torchs_meaning(device, seed):
    programs, qkv = Programs(seed, device), inputs(device, queries=SIZE + 25, keys=SIZE + 30)
    change, condition = programs.real(3), programs.condition(3)

    def score_mod(score, *indices):
        return score + change(score, *indices)

    def mask_mod(*indices):
        return condition(None, *indices)

    options = {"layout": "bhsd", "score_mod": score_mod, "mask_mod": mask_mod, "return_lse": True}
    assert mask_mod(*grid(1, 1, 1, 1, device)).dtype == torch.bool
    exact = plain_flex(*qkv, score_mod, mask_mod)
    leaves = qkv + [
        table
        for table in programs.tables
        if torch.autograd.grad(exact[1].sum(), table, retain_graph=True, allow_unused=True)[0] is not None
    ]
    assert_same_passes(lambda: undivided.attention(*qkv, **options), lambda: exact, leaves)
