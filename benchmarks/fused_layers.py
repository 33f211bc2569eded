"""Times both passes of `gated_linear` and `linear_cross_entropy` beside `torch.compile`, under sustained load on a GPU.

    python benchmarks/fused_layers.py [--rounds 9]

Each result is first compared with float32. Memory is the peak beyond the inputs, the gradients included.
"""

import argparse
import statistics

import torch
import torch.nn.functional as F
import undivided

ROWS, WIDTH, HIDDEN, CLASSES = 8192, 2048, 8192, 128256
TURN_SECONDS = 0.2


def gated(x, gate_weight, up_weight):
    return F.silu(F.linear(x, gate_weight)) * F.linear(x, up_weight)


def loss(x, weight, target):
    return F.cross_entropy(F.linear(x, weight).float(), target)


def draw(*shape, scale=1.0):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).mul_(scale)


def both_passes(function, inputs, grad):
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    out = function(*inputs)
    return [out.detach(), *torch.autograd.grad(out, [x for x in inputs if x.requires_grad], grad.to(out.dtype))]


def milliseconds(call, count):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / count


def compare(name, plain, ours, inputs, grad, rounds):
    exact = both_passes(plain, [x.float() if x.is_floating_point() else x for x in inputs], grad)
    functions = {"torch.compile": torch.compile(plain), "undivided": ours}
    calls = {who: lambda function=function: both_passes(function, inputs, grad) for who, function in functions.items()}
    errors, peaks, times = {}, {}, {who: [] for who in calls}
    for who, call in calls.items():
        errors[who] = [((x - right).norm() / right.norm()).item() for x, right in zip(call(), exact, strict=True)]
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        count = round(1e3 * TURN_SECONDS / milliseconds(call, 2)) + 1
        peaks[who] = torch.cuda.max_memory_allocated() - before
    if not all(
        own <= 2 * other + 1e-5 for own, other in zip(errors["undivided"], errors["torch.compile"], strict=True)
    ):
        raise SystemExit(f"{name}: expected at most twice torch's errors, got {errors}")
    for _ in range(rounds):
        for who, call in calls.items():
            times[who].append(milliseconds(call, count))
    medians = {who: statistics.median(found) for who, found in times.items()}
    for who, median in medians.items():
        speed, relative = medians["torch.compile"] / median, " ".join(f"{error:.1e}" for error in errors[who])
        print(f"{name:21} {who:14} {median:7.3f} ms  {speed:.3f}x  {peaks[who] / 1e9:.2f} GB  errors {relative}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds, x = parser.parse_args().rounds, draw(ROWS, WIDTH)
    weights = [draw(HIDDEN, WIDTH, scale=WIDTH**-0.5) for _ in range(2)]
    compare("gated_linear", gated, undivided.gated_linear, [x, *weights], draw(ROWS, HIDDEN), rounds)
    inputs = [x, draw(CLASSES, WIDTH, scale=WIDTH**-0.5), torch.randint(CLASSES, (ROWS,), device="cuda")]
    compare("linear_cross_entropy", loss, undivided.linear_cross_entropy, inputs, torch.ones((), device="cuda"), rounds)


if __name__ == "__main__":
    main()
