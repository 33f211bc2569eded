"""`FlopCounterMode` counts our operations as it counts torch's."""

import pytest
import torch
import undivided
from support import int32, normal, run_python
from torch.utils import flop_counter
from tracing import step


def flops(call, *inputs, trains=True):
    with flop_counter.FlopCounterMode(display=False) as counter:
        step(call, inputs, trains)
    return counter.get_total_flops()


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_attention(layout):
    inputs = normal("cpu", queries=5, keys=7, key_heads=2, dim=16, value_dim=8)
    inputs = [x.transpose(1, 2) if layout == "bhsd" else x for x in inputs]
    shapes = (2, 4, 5, 16), (2, 4, 7, 16), (2, 4, 7, 8)
    expected = flop_counter.sdpa_flop_count(*shapes) + flop_counter.sdpa_backward_flop_count((2, 4, 5, 8), *shapes)
    assert flops(lambda *x: undivided.attention(*x, layout=layout, causal=True), *inputs) == expected


def test_packed_and_cached_attention_count_the_keys_in_use():
    q, k, v = normal("cpu", queries=3, keys=9, dim=8, value_dim=8)
    per_score, offsets = 4 * 2 * (8 + 8), (int32([0, 1, 3], "cpu"), int32([0, 2, 9], "cpu"))
    assert flops(undivided.attention_varlen, q[0], k[0], v[0], *offsets, trains=False) == (1 * 2 + 2 * 7) * per_score
    lengths, starts = int32([1, 6], "cpu"), int32([0, 2], "cpu")
    assert flops(undivided.attention_cached, q, k, v, lengths, trains=False) == 3 * (1 + 6) * per_score

    def append(k, v):
        return undivided.attention_cached(q, k, v, lengths, starts=starts, new_k=q, new_v=q)

    assert flops(append, k, v, trains=False) == 3 * (4 + 7) * per_score


def test_gemms_and_what_has_none():
    x, weight, bias = torch.randn(2, 3, 5), torch.randn(7, 5), torch.randn(7)
    assert flops(undivided.matmul, x, weight.T) == flops(torch.matmul, x, weight.T) == 3 * 2 * 6 * 5 * 7
    assert flops(lambda *x: undivided.linear(*x, activation="gelu"), x, weight, bias) == 3 * 2 * 6 * 5 * 7
    assert flops(lambda x: undivided.softmax(undivided.add(x, x[0])), x) == 0


@pytest.mark.slow
def test_a_counter_from_before_the_first_call():
    run_python("""
        import undivided
        import torch
        from torch.utils.flop_counter import FlopCounterMode

        x, later = torch.ones(1, 2, 4, 8), FlopCounterMode(display=False)
        for counter in FlopCounterMode(display=False), later:
            with counter:
                undivided.scaled_dot_product_attention(x, x, x)
            assert counter.get_total_flops() == 1024
    """)
