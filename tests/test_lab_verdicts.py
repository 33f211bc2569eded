"""`lab.run`: careless kernels fail by default, and honest ones pass."""

import functools
import itertools
import math
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import undivided
from lab_support import SOFTMAX, assert_passed, benchmark, failure, softmax, write_zeros
from undivided import lab

pytestmark = pytest.mark.usefixtures("empty_lab")
ATTENTION = SimpleNamespace(
    gen=lab.attn.gen_qkv,
    ref=lab.attn.ref_math,
    cmp=lab.attn.cmp_allclose,
    workload=lambda **changes: {"batch": 1, "seq_len": 63, "heads": 2, "head_dim": 64} | changes,
)


def sdpa(q, k, v, **options):
    out = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), enable_gqa=True, **options)
    return out.transpose(1, 2)


def own_softmax(inputs):
    return inputs[0].double().softmax(-1).to(inputs[0].dtype)


@pytest.mark.parametrize("ref", [SOFTMAX.ref, own_softmax])
@pytest.mark.slow
def test_small_weights_count(device, ref):
    def without_last(x):
        return F.pad(softmax(x)[:, :-1], (0, 1))

    kernels = {"last": without_last, "small": lambda x: F.threshold(softmax(x), 2e-6, 0), "right": softmax}
    records = benchmark(kernels, device, sizes={"rows": 2, "columns": 131_073, "dtype": "bfloat16"}, ref=ref)
    assert "2 of 262146 wrong, in columns 131072 of 131073 (the last, partial tile of 256)" in failure(records["last"])
    assert "is 0.000000e0" in failure(records["small"])
    assert_passed(records["right"])


@pytest.mark.parametrize("ref", [SOFTMAX.ref, own_softmax])
@pytest.mark.slow
def test_a_zero_padded_load_fails_in_softmax(device, ref):
    kernels = {"padded": lambda x: softmax(F.pad(x, (0, 1)))[:, :-1], "right": softmax}
    records = benchmark(kernels, device, sizes={"rows": 8, "columns": 4095}, ref=ref)
    assert failure(records["padded"])
    assert_passed(records["right"])


def test_a_zero_padded_load_fails_in_attention(device):
    def padded(q, k, v):
        return undivided.attention(q, *(F.pad(x, (0, 0, 0, 0, 0, 1)) for x in (k, v)))

    records = benchmark({"padded": padded, "ours": undivided.attention}, device, ATTENTION, {"dtype": "float32"})
    assert "off by" in failure(records["padded"])
    assert_passed(records["ours"])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("length", [16, 300])
@pytest.mark.parametrize("ref", [ATTENTION.ref, lambda inputs: sdpa(*(x.double() for x in inputs))])
@pytest.mark.slow
def test_attention_that_is_scaled_or_of_another_type_fails(device, dtype, length, ref):
    other = torch.float16 if dtype == "float32" else torch.float32
    kernels = {
        "ours": undivided.attention,
        "torch": sdpa,
        "scaled": lambda *inputs: undivided.attention(*inputs) * 1.015,
        "other": lambda *inputs: undivided.attention(*inputs).to(other),
    }
    records = benchmark(kernels, device, ATTENTION, {"dtype": dtype, "seq_len": length}, ref=ref)
    assert_passed(records["ours"], records["torch"])
    assert failure(records["scaled"]) and f"out is {str(other)[6:]} on " in failure(records["other"])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("name", lab.basics.TASKS)
@pytest.mark.slow
def test_each_task_passes_torch_and_fails_a_scaled_result(name, dtype):
    plain = {"vector_add": torch.add, "matmul": torch.matmul, "attention": F.scaled_dot_product_attention}
    right = plain.get(name, softmax)
    kernels = {"right": right, "scaled": lambda *inputs: right(*inputs) * 1.015}
    records = benchmark(kernels, task=lab.basics.TASKS[name], sizes={"dtype": dtype})
    assert_passed(records["right"])
    assert failure(records["scaled"])


@pytest.mark.slow
def test_the_rule_agrees_with_the_commands(tmp_path):
    def rounds_scores(q, k, v):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return ((q @ k.mT / 8).softmax(-1) @ v).transpose(1, 2)

    kernels = {"torch_sdpa": sdpa, "rounds_scores": rounds_scores, "scaled": lambda *inputs: sdpa(*inputs) * 1.008}
    (tmp_path / "one.toml").write_text('[[workload]]\nname="a"\nseq_len=256\nheads=2\nhead_dim=64\ninputs="spiky"')
    by_command = lab.bench("one.toml", kernels=kernels, device="cpu", peers=[], rounds=1).records[1:]
    on_device = benchmark(kernels, "cpu", ATTENTION, {"seq_len": 256}).values()
    assert [record["ok"] for record in by_command] == [record["ok"] for record in on_device] == [True, False, False]


def test_a_rounded_dominant_weight_breaks_the_bound_on_the_tail(device):
    def attend(q, k, v, lift):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        scores = q.float() @ k.float().mT / 8
        weights = ((scores - scores.amax(-1, keepdim=True)).exp() * lift).to(v.dtype).float()
        return (weights @ v.float() / weights.sum(-1, keepdim=True)).to(v.dtype).transpose(1, 2)

    kernels = {"exact": functools.partial(attend, lift=1.0), "rounded": functools.partial(attend, lift=1.0038)}
    records = benchmark(kernels, device, ATTENTION, {"dtype": "bfloat16", "seq_len": 600})
    assert_passed(records["exact"])
    assert "is allowed (" in failure(records["rounded"])


def test_a_tolerance_keeps_its_meaning():
    kernels = {"scaled": lambda *inputs: sdpa(*inputs) * 1.005, "wider": lambda *inputs: sdpa(*inputs).double()}
    for tolerance, passes in [(2e-2, True), (1e-3, False)]:
        cmp = functools.partial(ATTENTION.cmp, rtol=tolerance, atol=tolerance)
        records = benchmark(kernels, "cpu", ATTENTION, {"dtype": "float32"}, cmp=cmp)
        assert (records["scaled"]["ok"], records["scaled"]["corr"]["rtol"]) == (passes, tolerance)
        assert_passed(records["wider"])


def test_a_reference_that_is_changed_is_no_longer_the_helpers():
    inputs = SOFTMAX.gen(SOFTMAX.workload(device="cpu"))
    doubled = SOFTMAX.ref(inputs).mul_(1024)
    assert SOFTMAX.cmp(softmax(*inputs) * 1024, doubled)["ok"] and not SOFTMAX.cmp(softmax(*inputs), doubled)["ok"]


@pytest.mark.parametrize("changes", [{}, {"ref": own_softmax}, {"cmp": lab.allclose}])
@pytest.mark.slow
def test_a_softmax_without_a_maximum_fails_on_large_values(device, changes):
    records = benchmark({"naive": lambda x: x.exp() / x.exp().sum(-1, True), "right": softmax}, device, **changes)
    assert failure(records["naive"]).startswith("on large values, out at [") and "is NaN" in failure(records["naive"])
    assert_passed(records["right"])


def test_attention_without_a_maximum_fails_on_large_values(device):
    def naive(q, k, v):
        powers = (q.double() @ k.double().mT / math.sqrt(32)).float().exp().double()
        return (powers / powers.sum(-1, True) @ v.double()).float()

    assert failure(benchmark({"naive": naive}, device, lab.basics.attention)["naive"]).startswith("on large values")


@pytest.mark.parametrize("allocate", [torch.empty_like, torch.zeros_like, torch.clone, lambda x: x.new_empty(x.shape)])
@pytest.mark.slow
def test_a_write_outside_an_allocation_fails_and_is_not_repeated(device, allocate):
    def strays(offset):
        def kernel(x):
            out = allocate(x).copy_(softmax(x))
            write_zeros(out.data_ptr() + offset(out), out.device)
            return out

        return kernel

    records = benchmark({"after": strays(lambda out: out.nbytes), "before": strays(lambda out: -8)}, device)
    assert "guard zone, up to 4 bytes past the end of the float32 [128, 257] from" in failure(records["after"])
    assert "8 bytes before the start" in failure(records["before"]) and records["after"]["lat_ms"] is None


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_a_kernel_may_grow_what_it_has_allocated(device):
    kernels = {
        "resize": lambda x: x.new_empty(1).resize_(x.shape).copy_(softmax(x)),
        "out": lambda x: torch.mul(softmax(x), 1, out=x.new_empty(1)),
    }
    assert_passed(*benchmark(kernels, device).values())


def test_a_write_past_an_argument_fails(device):
    def strays(x):
        write_zeros(x.data_ptr() + x.nbytes, x.device)
        return softmax(x)

    assert "4 bytes past the end of inputs[0]" in failure(benchmark({"strays": strays}, device)["strays"])


@pytest.mark.slow
def test_a_compiled_kernel_compiles_once_in_its_first_call(fresh_compiler):
    graphs = []
    compiled = torch.compile(softmax, backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
    assert_passed(benchmark({"compiled": compiled})["compiled"])
    assert len(graphs) == 1


def test_a_kernel_that_is_wrong_now_and_then_fails(device):
    def flaky(is_wrong):
        def kernel(x):
            out = softmax(x)
            out[64:96] *= 1 + is_wrong()
            return out

        return kernel

    # Neither is wrong before its timing is over, and a graph would fix what it drew.
    def after_the_check(draws):
        seen = []
        return lambda x: flaky(lambda: len(seen) > 2 and next(draws))(note(seen, x))

    def note(seen, x):
        if (value := x[0, 0].item()) not in seen[-1:] or len(seen) == 2:
            seen.append(value)
        return x

    generator = random.Random(1)
    tenth, chance = itertools.cycle([False] * 9 + [True]), iter(lambda: generator.random() < 0.1, None)
    records = benchmark({"tenth": after_the_check(tenth), "chance": after_the_check(chance)}, device)
    for record in records.values():
        assert "in repeated call" in failure(record) and "rows 64 to 95 of 128 (tile 2 of" in failure(record)


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ((slice(None), slice(31, None, 32)), "in columns 31, 63, 95, … 255 of 257 (the end of tiles of 32)"),
        ((slice(127, None), slice(3, 9)), "in rows 127 of 128 (the last) and columns 3 to 8 of 257"),
        ((slice(None),), "throughout"),
    ],
)
@pytest.mark.parametrize("cmp", [SOFTMAX.cmp, torch.allclose, torch.testing.assert_close])
@pytest.mark.slow
def test_a_failure_says_where(wrong, words, cmp):
    def kernel(x):
        out = softmax(x)
        out[wrong] += 1
        return out

    assert words in failure(benchmark({"kernel": kernel}, cmp=cmp)["kernel"])


def test_an_exception_shows_its_traceback(capsys):
    def divides_by_zero(x):
        return x * (1 / 0)

    record = benchmark({"raises": divides_by_zero})["raises"]
    assert record["err"] == {"type": "ZeroDivisionError", "msg": "division by zero"}
    assert "in divides_by_zero" in record["traceback"] and record["traceback"] in capsys.readouterr().err
    assert record["traceback"].count('File "') == 1, "the lab's own frames are left out"


def test_another_shape_fails_whatever_the_cmp():
    record = benchmark({"more": lambda x: softmax(x)[None]}, cmp=torch.allclose)["more"]
    assert failure(record) == "out has the shape [1, 128, 257] but the reference has [128, 257]"
    turned = benchmark({"more": lambda x: softmax(x).T}, cmp=lambda out, ref: torch.allclose(out.T, ref))
    assert_passed(turned["more"])


@pytest.mark.slow
def test_a_cmp_may_assert_or_return_nothing():
    kernels = {"right": softmax, "wrong": torch.zeros_like}
    for cmp, words in [(torch.testing.assert_close, "not close"), (lambda out, ref: None, "would pass zeros")]:
        records = benchmark(kernels, cmp=cmp)
        assert_passed(records["right"])
        assert words in failure(records["wrong"])


def three_matrices(wl):
    generator = torch.Generator().manual_seed(wl["seed"])
    return [torch.randn(32, 32, generator=generator).to(wl["device"]) for _ in range(3)]


def close(out, ref):
    return torch.allclose(out, ref, atol=1e-4)


def linear_into(a, b, c):
    return F.linear(a, b, out=c)


def test_a_kernel_may_write_where_the_reference_does(device):
    kernels = {
        "returns": linear_into,
        "only writes": lambda a, b, c: c.copy_(a @ b.T).detach().shape and None,
        "only returns": lambda a, b, c: a @ b.T,
        "nothing": lambda a, b, c: None,
        "overwrites": lambda a, b, c: a @ b.T + 0 * c.add_(1),
        "elsewhere": lambda a, b, c: linear_into(a, b, c) + 0 * a.zero_(),
    }
    records = benchmark(kernels, device, gen=three_matrices, ref=lambda inputs: linear_into(*inputs), cmp=close)
    assert_passed(records["returns"], records["only writes"], records["only returns"])
    assert "out at [" in failure(records["nothing"]) and "inputs[2] at [" in failure(records["overwrites"])
    assert failure(records["elsewhere"]).startswith("it changed inputs[0]")


@pytest.mark.parametrize("kernel", [lambda x, y, z: x.add_(y), lambda x, y, z: torch.nn.ReLU(inplace=True)(x)])
def test_a_kernel_may_work_in_place(device, kernel):
    kernels = {"right": kernel, "twice": lambda *inputs: kernel(*inputs).mul_(2)}
    records = benchmark(kernels, device, gen=three_matrices, ref=lambda xs: kernel(*xs), cmp=lab.allclose, reps=2)
    assert_passed(records["right"])
    assert failure(records["twice"]) and records["right"]["lat_ms"]["clock"] == ("wall" if device == "cpu" else "graph")


def test_what_the_reference_writes_beside_its_result_is_compared():
    def appends(x, y, cache):
        cache[0] = x[0]
        return x + y

    kernels = {"right": appends, "forgets": lambda x, y, cache: x + y}
    records = benchmark(kernels, gen=three_matrices, ref=lambda inputs: appends(*inputs), cmp=lab.allclose)
    assert_passed(records["right"])
    assert failure(records["forgets"]).startswith("inputs[2] at [0, ")


def test_writes_names_the_arguments_that_are_results():
    kernels = {"writes": lambda *inputs: linear_into(*inputs).shape and None, "returns": lambda a, b, c: a @ b.T}
    checks = {"gen": three_matrices, "ref": lambda inputs: inputs[0] @ inputs[1].T, "cmp": close}
    records = benchmark(kernels | {"both": linear_into}, writes=[2], **checks)
    assert_passed(records["writes"], records["both"])
    assert "inputs[2] at [" in failure(records["returns"])
    assert failure(benchmark({}, include="both", **checks)["both"]).startswith("it changed inputs[2]")
    with pytest.raises(ValueError, match="among 3 arguments, got 3"):
        benchmark({}, writes=[3], **checks)


def test_gen_may_give_a_new_module(device):
    def gen(wl):
        layer = torch.nn.Linear(8, 8, device=device)
        return layer, torch.randn(4, 8, device=device), layer.weight

    kernels = {"calls": lambda layer, x, weight: layer(x), "reads": lambda layer, x, w: F.linear(x, w, layer.bias)}
    kernels["no bias"] = lambda layer, x, weight: F.linear(x, weight)
    records = benchmark(kernels, device, gen=gen, ref=lambda inputs: inputs[0](inputs[1]), cmp=close)
    assert_passed(records["calls"], records["reads"])
    assert failure(records["no bias"])


def test_a_kernel_may_run_a_backward_pass(device):
    def gen(wl):
        x, grad, _ = three_matrices(wl)
        return x.requires_grad_(), grad

    def gradient(x, grad, function=torch.tanh):
        function(x).backward(grad)
        return x.grad

    kernels = {"right": gradient, "leaves it": lambda x, grad: x.tanh().backward(grad)}
    kernels["wrong"] = functools.partial(gradient, function=torch.sin)
    records = benchmark(kernels, device, gen=gen, ref=lambda inputs: gradient(*inputs), cmp=close)
    assert_passed(records["right"], records["leaves it"])
    assert failure(records["wrong"])


def test_gen_may_give_a_graph_whose_backward_pass_alone_is_timed(device):
    def gen(wl):
        x, grad, _ = three_matrices(wl)
        return x.requires_grad_().tanh(), x, grad

    def backward(y, x, grad):
        y.backward(grad, retain_graph=True)
        return x.grad

    first = []

    def replays(*inputs):
        first[:] = first or [backward(*inputs).clone()]
        return first[0].clone()

    kernels = {"backward": backward, "grad": lambda y, x, g: torch.autograd.grad(y, x, g, retain_graph=True)[0]}
    checks = {"gen": gen, "ref": lambda inputs: torch.autograd.grad(*inputs)[0], "cmp": close}
    records = benchmark(kernels | {"replays": replays}, device, **checks)
    assert_passed(records["backward"], records["grad"])
    assert failure(records["replays"]).startswith("on fresh inputs")


@pytest.mark.slow
def test_a_kernel_may_seed(device):
    def drops(x):
        torch.manual_seed(5)
        return F.dropout(x, 0.5)

    assert_passed(benchmark({"drops": drops}, device, ref=lambda inputs: drops(*inputs), cmp=lab.allclose)["drops"])


@pytest.mark.parametrize("ref", [ATTENTION.ref, lambda inputs: ATTENTION.ref(list(inputs))])
@pytest.mark.slow
def test_attn_heeds_the_mask_and_the_sizes_of_keys(device, ref):
    sizes = {"seq_len": 40, "kv_len": 70, "heads": 4, "kv_heads": 2, "causal": True}
    kernels = {
        "causal": functools.partial(undivided.attention, causal=True),
        "plain": undivided.attention,
        "top left": functools.partial(sdpa, is_causal=True),
    }
    records = benchmark(kernels, device, ATTENTION, sizes, ref=ref)
    assert [record["ok"] for record in records.values()] == [True, False, False]


def test_attn_counts_visible_pairs_and_refuses_what_it_cannot_heed():
    workload = ATTENTION.workload(seq_len=5, kv_len=3, kv_heads=1, value_dim=32, causal=True, window=1, device="cpu")
    inputs = lab.attn.gen_qkv(workload)
    assert [x.shape for x in inputs] == [(1, 5, 2, 64), (1, 3, 1, 64), (1, 3, 1, 32)]
    assert lab.attn.ref_math.work(inputs)["flops"] == 2 * (1 + 2 + 2) * 2 * (64 + 32)
    assert ATTENTION.cmp(undivided.attention(*inputs, causal=True, window=(1, -1)), lab.attn.ref_math(inputs))["ok"]
    for changes, words in [({"layout": "bhsd"}, "layout"), ({"causal": "no"}, "True or False"), ({"kv_heads": 3}, "3")]:
        with pytest.raises(ValueError, match=words):
            lab.attn.ref_math(lab.attn.gen_qkv(workload | changes))


def test_a_helpers_reference_has_gradients():
    q, k, v = (x.requires_grad_() for x in lab.attn.gen_qkv(ATTENTION.workload(dtype="float32", device="cpu")))
    grads = [torch.autograd.grad(out.sum(), (q, k, v)) for out in (lab.attn.ref_math((q, k, v)), sdpa(q, k, v))]
    torch.testing.assert_close(*grads, atol=1e-3, rtol=1e-3)


@pytest.mark.gpu
def test_a_record_names_the_gpu_kernels_and_nothing_large_comes_to_the_host():
    def kernel(x):
        return undivided.softmax(x + 0)

    name = benchmark({"two": kernel}, "cuda")["two"]["kernel"]
    assert "elementwise" in name and name.count(" + ") == 1, name

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            made = func(*args, **kwargs or {})
            assert not isinstance(made, torch.Tensor) or made.is_cuda or made.numel() < 2000, func
            return made

    inputs = SOFTMAX.gen(SOFTMAX.workload(rows=1024, columns=1024, device="cuda"))
    with Watch():
        ref = SOFTMAX.ref(inputs)
        assert SOFTMAX.cmp(softmax(*inputs), ref)["ok"] and not lab.allclose(inputs[0], ref)["ok"]
