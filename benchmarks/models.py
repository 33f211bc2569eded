"""Whole models with random weights. Each result is checked before it is timed.

    python benchmarks/models.py [MODEL...] [--fp8] [--together] [--kernels N] [--rounds N]
    python benchmarks/models.py cpu [--threads N] [--tokens 96 256 512] [--dtype bfloat16] [--rounds N]

The models are flux, wan, llama, llama_causal, llama_with_logits, decoding and experts.

The first form needs a GPU, diffusers and transformers. It times the backend beside eager torch and `torch.compile`, in
bfloat16, with the time by kind of kernel, the peak memory, and the first step, which compiles.

The second is the default without a GPU. It times BERT-base and GPT-2, with no output layer, under `patch()` beside
torch's own SDPA on the same threads.
"""

import argparse
import contextlib
import statistics

import gpu_turns
import torch
import undivided
from comparing import ROUNDS, compare


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--together", action="store_true", help="compile all at once, which may disturb the times")
    parser.add_argument("--fp8", action="store_true", help="time the backend in FP8 too")
    parser.add_argument("--kernels", type=int, default=0, help="list so many kernels, the longest first")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--tokens", type=int, nargs="+", default=[96, 256, 512])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    arguments = parser.parse_args()
    models = arguments.models or (list(gpu_turns.MODELS) if torch.cuda.is_available() else ["cpu"])
    if models == ["cpu"]:
        return on_cpu(arguments)
    if not set(models) <= gpu_turns.MODELS.keys():
        parser.error(f"expected cpu, or any of {', '.join(gpu_turns.MODELS)}, got {', '.join(models)}")
    print(f"{torch.cuda.get_device_name()}, with torch {torch.__version__}")
    groups = [models] if arguments.together else [[model] for model in models]
    options = arguments.rounds, arguments.kernels, arguments.fp8
    if failed := [model for group in groups for model in gpu_turns.race(group, *options)]:
        raise SystemExit(f"Failed: {', '.join(failed)}")


def on_cpu(arguments):
    import transformers

    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    print(f"{arguments.dtype} on {arguments.threads} threads, with torch {torch.__version__}")
    ratios = []
    for name, config in {"BERT": transformers.BertConfig, "GPT-2": transformers.GPT2Config}.items():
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
