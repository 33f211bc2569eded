"""Checks a model's implementations against float32, and times them in turns under sustained load.

Each has a process of its own, so that it compiles from empty caches and its memory is its own.
"""

import collections
import contextlib
import gc
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from functools import partial
from operator import truediv

import torch
from gpu_models import MODELS

BACKENDS = {"eager": None, "torch.compile": "inductor", "undivided": "undivided"}
FP8 = "undivided FP8"
SPAWN = multiprocessing.get_context("spawn")
TURN_SECONDS = 0.3
# How much further from float32 than eager torch an implementation may be.
MOST_ERROR = 1.5
# FP8 has four bits fewer than bfloat16.
MOST_FP8_ERROR = 16
KINDS = {"attention": "flash|fmha|sdpa|attention|decode", "GEMM": "gemm|gemv|nvjet|matmul|split_?k", "rest": ""}


class Worker:
    """One implementation of one model."""

    def __init__(self, model, name):
        self.make, self.backend, self.is_fp8 = MODELS[model], BACKENDS.get(name, "undivided"), name == FP8

    def _compile(self, model, mode=None):
        if self.is_fp8:
            options = {"precision": "fp8"} | torch._inductor.list_mode_options(mode or "default")
            return torch.compile(model, backend=self.backend, options=options)
        return torch.compile(model, backend=self.backend, mode=mode) if self.backend else model

    def _first_results(self, dtype):
        compile = partial(self._compile)
        compile.is_ours = self.backend == "undivided"
        with torch.device("cuda"):
            self.step = self.make(dtype, compile)
        self.step.prepare()
        start = time.perf_counter()
        results = [x.float().cpu().numpy() for x in self.step.results(self.step.run())]
        return results, time.perf_counter() - start

    def start(self):
        """The results in float32 if it is eager, its own results, and the time of its first step."""
        reference = None if self.backend else self._first_results(torch.float32)[0]
        self.step = None
        gc.collect()
        self.rest()
        results, seconds = self._first_results(torch.bfloat16)
        self.rest()
        return reference, results, seconds

    def turn(self, steps):
        self.step.prepare()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(min(steps, self.step.most_in_a_turn)):
            self.step.run()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / min(steps, self.step.most_in_a_turn)

    def peak_bytes(self):
        torch.cuda.reset_peak_memory_stats()
        self.turn(1)
        return torch.cuda.max_memory_allocated()

    def kernels(self):
        """The time of each kernel in a step."""
        self.step.prepare()
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(3):
                self.step.run()
            torch.cuda.synchronize()
        events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        found, end = collections.defaultdict(list), 0
        # With programmatic dependent launch, a kernel starts early and waits for the one before.
        for event in sorted(events, key=lambda event: event.time_range.end):
            found[event.name].append((event.time_range.end - max(end, event.time_range.start)) / 1e6)
            end = event.time_range.end
        return {name: (sum(times) / 3, len(times) / 3) for name, times in found.items()}

    def rest(self):
        torch.cuda.empty_cache()


def serve(pipe, model, name, lock):
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache, CUDA_CACHE_PATH=cache)
        worker = Worker(model, name)
        # The eager ones need the most memory, and have nothing to compile, so they start one at a time.
        with contextlib.nullcontext() if worker.backend else lock:
            start = worker.start()
        pipe.send(start)
        for method, *arguments in iter(pipe.recv, None):
            pipe.send(getattr(worker, method)(*arguments))


def kind_of(kernel):
    return next(
        kind
        for kind, words in KINDS.items()
        if kind == "rest" or (re.search(words, kernel, re.I) and "triton" not in kernel)
    )


class Race:
    """Starts the implementations of one model, which compile side by side."""

    def __init__(self, model, lock, with_fp8):
        self.model, self.pipes = model, {}
        for name in [*BACKENDS, FP8] if with_fp8 else BACKENDS:
            self.pipes[name], theirs = SPAWN.Pipe()
            SPAWN.Process(target=serve, args=(theirs, model, name, lock)).start()
            theirs.close()

    def wait(self):
        """Gives whether all have started."""
        self.starts = {}
        for name, pipe in self.pipes.items():
            with contextlib.suppress(EOFError):
                self.starts[name] = pipe.recv()
        return len(self.starts) == len(self.pipes)

    def ask(self, name, *request):
        self.pipes[name].send(request)
        return self.pipes[name].recv()

    def errors(self):
        """Each implementation's largest error in any result, relative to that result's RMS."""
        expected = [torch.tensor(x) for x in self.starts["eager"][0]]

        def error(results):
            pairs = zip(map(torch.tensor, results), expected, strict=True)
            return torch.stack([(found - right).norm() / right.norm() for found, right in pairs]).max().item()

        return {name: error(results) for name, (_, results, _) in self.starts.items()}

    def run(self, rounds, lists_kernels):
        """Prints its table, and gives whether every result was right."""
        print(f"\n{MODELS[self.model].__doc__}")
        errors = self.errors()
        limits = {name: (MOST_FP8_ERROR if name == FP8 else MOST_ERROR) * errors["eager"] for name in errors}
        if wrong := [name for name, error in errors.items() if not error <= limits[name]]:
            print(f"  {' and '.join(wrong)} failed the check. The errors against float32 are {errors}")
            return False
        for name in self.pipes:
            self.ask(name, "turn", 3)
        steps = {name: max(1, round(TURN_SECONDS / self.ask(name, "turn", 1))) for name in self.pipes}
        times = {name: [] for name in self.pipes}
        for at in range(rounds):
            for name in list(self.pipes)[:: -1 if at % 2 else 1]:
                times[name].append(self.ask(name, "turn", steps[name]))
        print(f"  {'':<14}{'ms':>8}{'ratio':>7}", *(f"{x:>10}" for x in (*KINDS, "peak GB", "first, s", "error")))
        for name, seconds in times.items():
            ratio = statistics.median(map(truediv, times["torch.compile"], seconds))
            peak, kernels = self.ask(name, "peak_bytes"), self.ask(name, "kernels")
            kinds = [sum(own for kernel, (own, _) in kernels.items() if kind_of(kernel) == kind) for kind in KINDS]
            figures = [f"{x:10.2f}" for x in (*(x * 1e3 for x in kinds), peak / 1e9, self.starts[name][2])]
            print(f"  {name:<14}{statistics.median(seconds) * 1e3:8.2f}{ratio:7.3f}", *figures, f"{errors[name]:10.4f}")
            for kernel, (own, count) in sorted(kernels.items(), key=lambda item: item[1], reverse=True)[:lists_kernels]:
                print(f"{own * 1e3:24.3f} {count:5.0f} × {kernel[:110]}")
        return True

    def close(self):
        for pipe in self.pipes.values():
            with contextlib.suppress(BrokenPipeError):
                pipe.send(None)


def race(models, rounds, lists_kernels, with_fp8):
    """All of `models` start to compile at once, and each is timed when it is ready. Gives those that failed."""
    lock = SPAWN.Lock()
    races, passed = [Race(model, lock, with_fp8) for model in models], []
    for one in races:
        # A worker that fails prints why.
        with contextlib.suppress(EOFError):
            passed += [one.model] * (one.wait() and one.run(rounds, lists_kernels))
        one.close()
    return [model for model in models if model not in passed]
