"""Checks and times a Triton kernel of your own, beside undivided's and torch's.

    python examples/triton_softmax.py [FOLDER]

Without a GPU, Triton's interpreter runs the kernel: the verdict holds, but the time says nothing.
"""

import os
import sys
from pathlib import Path

import torch
import undivided
from undivided import lab

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

# Triton reads that variable when it is imported.
import triton  # noqa: E402
import triton.language as tl  # noqa: E402


@triton.jit
def softmax_row(source, target, columns, BLOCK: tl.constexpr):
    within = tl.arange(0, BLOCK)
    places = tl.program_id(0) * columns + within
    row = tl.load(source + places, mask=within < columns, other=float("-inf"))
    weights = tl.exp(row - tl.max(row, axis=0))
    tl.store(target + places, weights / tl.sum(weights, axis=0), mask=within < columns)


def triton_softmax(x):
    out, (rows, columns) = torch.empty_like(x), x.shape
    block = triton.next_power_of_2(columns)
    softmax_row[(rows,)](x, out, columns, BLOCK=block, num_warps=min(max(block // 512, 4), 16))
    return out


def main(folder):
    lab.add("my_triton", triton_softmax)
    lab.add("undivided", undivided.softmax)
    lab.add("torch", lambda x: x.softmax(-1))

    task, records = lab.basics.row_softmax, folder / "softmax.jsonl"
    rows = 4096 if ON_GPU else 4
    workloads = [task.workload(rows=rows, columns=columns) for columns in (257, 1024, 4096)]
    result = lab.run(workloads, jsonl=records, reps=5, gen=task.gen, ref=task.ref, cmp=task.cmp)
    lab.summarize([records])
    lab.viz([records], folder / "softmax.html")
    return result


if __name__ == "__main__":
    sys.exit(0 if main(Path(*sys.argv[1:])) else 1)
