"""Flux's attention: flash SDPA, compiled in default and in max-autotune mode, beside undivided.

    python examples/flux.py [FOLDER]

It is a script for kernels-benchmark-tools with another import. It writes flux.jsonl and flux.html.
"""

import sys
from pathlib import Path

import torch
import undivided
import undivided.lab as kbt
from torch.nn.attention import SDPBackend, sdpa_kernel


def flash(q, k, v):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        out = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2).contiguous() for x in (q, k, v)))
    return out.transpose(1, 2).contiguous()


def workloads():
    if torch.cuda.is_available():
        image, texts = 1024, [128, 256, 320, 384, 448, 512]
        shared = {"heads": 24, "head_dim": 128, "dtype": "bfloat16", "device": "cuda"}
    else:
        image, texts = 512, [64, 128, 192, 256]
        shared = {"heads": 8, "head_dim": 64, "dtype": "float32", "device": "cpu"}
    return [{"name": f"flux_L{text}", "batch": 1, "seq_len": image + text, **shared} for text in texts]


def main(folder, workloads):
    # Each length is compiled anew, in both modes.
    torch._dynamo.config.cache_size_limit = 32
    kbt.add("undivided", undivided.attention)
    for mode in ("default", "max-autotune"):
        compiled = torch.compile(flash, mode=mode, fullgraph=True, dynamic=False)
        kbt.add(f"torch_flash_compiled_{mode.replace('-', '_')}", compiled, tags={"compile": mode})

    records = folder / "flux.jsonl"
    checks = {"gen": kbt.attn.gen_qkv, "ref": kbt.attn.ref_math, "cmp": kbt.attn.cmp_allclose}
    result = kbt.run(workloads, jsonl=records, reps=5, warmup=2, **checks)
    kbt.summarize([records])
    kbt.viz([records], folder / "flux.html")
    return result


if __name__ == "__main__":
    sys.exit(0 if main(Path(*sys.argv[1:]), workloads()) else 1)
