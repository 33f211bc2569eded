"""What a model gains from switching: whole layers, and the host's time for a call, beside torch's own SDPA.

    python benchmarks/switching.py [host] [flux] [llama] [--device cpu]

It needs torch, and for the layers diffusers and transformers. Each result is compared with torch's before it is timed.
On the CPU the sequences are short, and there is no host time to tell apart.
"""

import argparse
import contextlib
import functools
from collections import deque

import torch
import torch.nn.functional as F
import undivided
from comparing import compare
from undivided.flash_attn import flash_attn_func


def host(device):
    """The kernels are far shorter than the calls, so the host never waits."""
    torchs, ours = F.scaled_dot_product_attention, undivided.scaled_dot_product_attention
    for title, trains, differentiates in (
        ("inference", 0, 0),
        ("training, forward", 1, 0),
        ("training, both passes", 1, 1),
    ):
        inputs = [torch.randn(1, 128, 8, 64, device=device, dtype=torch.bfloat16) for _ in "qkv"]
        heads_first = [x.transpose(1, 2).requires_grad_(bool(trains)) for x in inputs]
        inputs = [x.detach().requires_grad_(bool(trains)) for x in inputs]

        def passes(attend, tensors, differentiates=differentiates):
            grad = tensors[0].detach().clone()
            if differentiates:
                return lambda: torch.autograd.grad(attend(*tensors), tensors, grad)
            return lambda: (attend(*tensors),)

        calls = {"torch": (torchs, heads_first), "scaled_dot_product_attention": (ours, heads_first)}
        implementations = {name: (contextlib.nullcontext, passes(*call)) for name, call in calls.items()}
        implementations["patch()"] = undivided.patch, passes(torchs, heads_first)
        compare(f"Host time, {title}: (batch, heads, sequence, dim)", implementations, 200, device, waits=False)
        seen = torch.rand(1, 1, 128, 128, device=device) > 0.1
        for kind, mask in () if trains else (("a boolean mask", seen), ("an additive mask", seen.bfloat16().log())):
            call = passes(functools.partial(torchs, attn_mask=mask), heads_first)
            implementations = {"torch": (contextlib.nullcontext, call), "patch()": (undivided.patch, call)}
            compare(f"Host time, {title}, with {kind}", implementations, 200, device, waits=False)
        calls = {
            "torch, with its transposes": (lambda *x: torchs(*(y.transpose(1, 2) for y in x)).transpose(1, 2), inputs),
            "attention": (undivided.attention, inputs),
            "flash_attn_func": (flash_attn_func, inputs),
        }
        implementations = {name: (contextlib.nullcontext, passes(*call)) for name, call in calls.items()}
        compare(f"Host time, {title}: (batch, sequence, heads, dim)", implementations, 200, device, waits=False)


def flux(device):
    from diffusers.models.transformers import transformer_flux

    text, image = (512, 4096) if device == "cuda" else (16, 48)
    states = [torch.randn(1, tokens, 3072, device=device, dtype=torch.bfloat16) for tokens in (image, text)]
    angles = torch.rand(text + image, 64, device=device).repeat_interleave(2, 1) * 6
    inputs = *states, states[0][:, 0], (angles.cos(), angles.sin())
    for kind in "FluxTransformerBlock", "FluxSingleTransformerBlock":
        with torch.device(device):
            block = getattr(transformer_flux, kind)(3072, 24, 128).bfloat16()
        attended = deque(maxlen=1)
        block.attn.register_forward_hook(lambda _, __, output, attended=attended: attended.append(output[0]))

        @torch.no_grad()
        def call(block=block, attended=attended):
            # The stream that a block adds to would hide a fault, so attention's own result is compared too.
            return *block(*inputs), *attended

        implementations = {"torch": (contextlib.nullcontext, call), "patch()": (undivided.patch, call)}
        compare(f"{kind}, {text + image} tokens", implementations, 20 if device == "cuda" else 1, device)


def llama(device):
    import transformers

    undivided.transformers.register()
    tokens = 8192 if device == "cuda" else 32
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device(device):
        model = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=1, vocab_size=8, **sizes)).bfloat16()
    states, grad = (torch.randn(1, tokens, 4096, device=device, dtype=torch.bfloat16) for _ in range(2))
    leaves = [states.requires_grad_(), *model.layers.parameters()]

    def call():
        return torch.autograd.grad(model(inputs_embeds=states, use_cache=False).last_hidden_state, leaves, grad)

    def using(implementation, context=contextlib.nullcontext):
        return lambda: (model.set_attn_implementation(implementation), context())[1]

    implementations = {
        "torch": (using("sdpa"), call),
        "patch()": (using("sdpa", undivided.patch), call),
        'attn_implementation="undivided"': (using("undivided"), call),
    }
    compare(
        f"A layer of Llama 3 8B, both passes, {tokens} tokens", implementations, 3 if device == "cuda" else 1, device
    )


def main():
    parts = {"host": host, "flux": flux, "llama": llama}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="host, flux or llama [default: all]")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"expected the part host, flux or llama, got {unknown.pop()}")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU; use --device cpu")
    print(torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU", "with torch", torch.__version__)
    torch.manual_seed(0)
    for name in arguments.parts or parts:
        parts[name](arguments.device)


if __name__ == "__main__":
    main()
