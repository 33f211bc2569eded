"""Checks calls against torch's own, and then times them in turns by the wall clock."""

import statistics
import time
from operator import truediv

import torch

ROUNDS = 9
# Between two results, relative to their RMS: a few roundings of 2⁻⁸, or a deep model's many of 2⁻²⁴.
MOST_RMS_DIFFERENCE = {torch.bfloat16: 0.02, torch.float32: 1e-5}


def compare(title, implementations, calls, device, waits=True, rounds=ROUNDS):
    """`implementations` maps names to a context and a call, which take turns. The first is torch's.

    Returns each one's speed over torch's.
    """
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    times, expected = {name: [] for name in implementations}, None
    for name, (context, call) in implementations.items():
        with context():
            results = call()
        found = [x.detach().float() for x in results]
        expected = expected or found
        difference = max(((x - y).norm() / y.norm()).item() for x, y in zip(found, expected, strict=True))
        if not difference <= MOST_RMS_DIFFERENCE[results[0].dtype]:
            raise SystemExit(f"{title}: {name} differs from torch by {difference:.3g} of the RMS")
    for _ in range(rounds):
        for name, (context, call) in implementations.items():
            with context():
                call()
                synchronize()
                start = time.perf_counter()
                for _ in range(calls):
                    call()
                if waits:
                    synchronize()
                times[name].append((time.perf_counter() - start) / calls)
    # Each round's ratio is of neighbours in time, which a drifting clock moves together.
    torchs = next(iter(times.values()))
    ratios = {name: statistics.median(map(truediv, torchs, seconds)) for name, seconds in times.items()}
    print(title)
    for name, seconds in times.items():
        spread = f"{min(seconds) * 1e6:.1f} to {max(seconds) * 1e6:.1f}"
        print(f"  {name:<32}{statistics.median(seconds) * 1e6:10.1f} µs {ratios[name]:6.3f}×  ({spread})", flush=True)
    return ratios
