"""Times attention and `linear` alone, and beside a kernel that holds some SMs as a collective's does.

python benchmarks/contention.py [SMS]
"""

from __future__ import annotations

import ctypes
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
import undivided
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention

# Each block spins for a time. Its shared memory leaves no room for another block on its SM.
HOLDER = b"""
.version 8.0
.target sm_80
.address_size 64
.entry hold(.param .u64 nanoseconds) {
    .reg .u64 %now, %end;
    .reg .pred %waits;
    ld.param.u64 %end, [nanoseconds];
    mov.u64 %now, %globaltimer;
    add.u64 %end, %end, %now;
SPIN:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %waits, %now, %end;
    @%waits bra SPIN;
    ret;
}
"""
MAX_DYNAMIC_SHARED_BYTES = 8
HOLD_NANOSECONDS, REST_SECONDS, ROUNDS, CALLS = 20_000_000, 0.03, 7, 3


def holder(sms: int) -> Callable[[], None]:
    driver, module, function = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    stream, shared_bytes = torch.cuda.Stream(), torch.cuda.get_device_properties().shared_memory_per_block_optin

    def call(name: str, *arguments: object) -> None:
        if status := getattr(driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with CUDA error {status}")

    call("cuModuleLoadData", ctypes.byref(module), HOLDER)
    call("cuModuleGetFunction", ctypes.byref(function), module, b"hold")
    call("cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
    arguments = ctypes.pointer(ctypes.pointer(ctypes.c_uint64(HOLD_NANOSECONDS)))
    handle = ctypes.c_void_p(stream.cuda_stream)
    return partial(call, "cuLaunchKernel", function, sms, 1, 1, 32, 1, 1, shared_bytes, handle, arguments, None)


def microseconds(work: Callable[[], object], before: Callable[[], None]) -> float:
    samples = []
    for _ in range(ROUNDS + 1):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        time.sleep(REST_SECONDS)
        before()
        # The host gets ahead of the GPU meanwhile.
        torch.cuda._sleep(3_000_000)
        start.record()
        for _ in range(CALLS):
            work()
        end.record()
        torch.cuda.synchronize()
        samples.append(start.elapsed_time(end) * 1000 / CALLS)
    return statistics.median(samples[1:])


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def cudnn(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(q, k, v, is_causal=causal)


def workloads() -> dict[str, list[Callable[[], object]]]:
    """Ours, and the peer's."""
    found: dict[str, list[Callable[[], object]]] = {}
    for shape, causal in [((2, 16, 8192, 128), False), ((2, 16, 8192, 128), True), ((1, 24, 4608, 128), False)]:
        inputs, name = [random(*shape) for _ in range(3)], f"{shape}{', causal' * causal}"
        both = [partial(undivided.attention, causal=causal, layout="bhsd"), partial(cudnn, causal=causal)]
        leaves = [x.detach().requires_grad_() for x in inputs]
        found[f"forward {name}"] = [partial(attend, *inputs) for attend in both]
        found[f"backward {name}"] = [
            partial(torch.autograd.grad, attend(*leaves), leaves, inputs[0], retain_graph=True) for attend in both
        ]
    for rows, depth, columns in [(8192, 8192, 8192), (8192, 4096, 14336), (4096, 4096, 4096)]:
        x, weight = random(rows, depth), random(columns, depth)
        found[f"linear {rows, depth, columns}"] = [partial(it, x, weight) for it in (undivided.linear, linear)]
    return found


def main() -> None:
    calls = workloads()
    hold = holder(int(sys.argv[1]) if len(sys.argv) > 1 else 8)
    print(f"{'':42} {'alone, µs':>10} {'beside':>7} {'peer, µs':>10} {'beside':>7}")
    for name, pair in calls.items():
        times = [(microseconds(work, lambda: None), microseconds(work, hold)) for work in pair]
        print(f"{name:42}", *(f"{alone:10.0f} {beside / alone:6.2f}×" for alone, beside in times), flush=True)


if __name__ == "__main__":
    main()
