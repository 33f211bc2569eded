"""Whole models on the CPU under `patch()`, beside torch's own SDPA on the same threads.

    python benchmarks/models.py [--threads N] [--tokens 96 256 512] [--dtype bfloat16] [--rounds N]

It needs torch and transformers. The models have the sizes of BERT-base and GPT-2, random weights and no output layer.
Each result is compared with torch's before it is timed.
"""

import argparse
import contextlib
import statistics

import torch
import transformers
import undivided
from comparing import ROUNDS, compare

MODELS = {"BERT": transformers.BertConfig, "GPT-2": transformers.GPT2Config}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--tokens", type=int, nargs="+", default=[96, 256, 512])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    print(f"{arguments.dtype} on {arguments.threads} threads, with torch {torch.__version__}")
    ratios = []
    for name, config in MODELS.items():
        model = transformers.AutoModel.from_config(config(), attn_implementation="sdpa")
        model = model.to(getattr(torch, arguments.dtype)).eval()
        for tokens in arguments.tokens:
            ids = torch.randint(model.config.vocab_size, (1, tokens))

            @torch.inference_mode()
            def call(model=model, ids=ids):
                return (model(ids).last_hidden_state,)

            implementations = {"torch": (contextlib.nullcontext, call), "patch()": (undivided.patch, call)}
            found = compare(f"{name}, {tokens} tokens", implementations, 1, "cpu", rounds=arguments.rounds)
            ratios.append(found["patch()"])
    print(f"Mean {statistics.geometric_mean(ratios):.3f}×, least {min(ratios):.3f}×")


if __name__ == "__main__":
    main()
