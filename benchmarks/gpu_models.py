"""The models that `models.py` times on a GPU, at their real widths and with random weights.

Each function takes the type and `torch.compile` or a stand-in for it, whose `is_ours` tells the backend. It gives a
`Step`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

PROMPT, CACHE = 1024, 2048


class Step(NamedTuple):
    #: What is timed.
    run: Callable
    #: From what `run` gives to the tensors that are checked.
    results: Callable = lambda out: [out]
    #: Comes before each turn, untimed.
    prepare: Callable = lambda: None
    most_in_a_turn: int = 1000


def made(make, dtype):
    """The weights are the same in every type."""
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    model = make()
    torch.set_default_dtype(torch.float32)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def normal(*shape, dtype):
    return torch.randn(shape).bfloat16().to(dtype)


def inference(model, compile, **inputs):
    model = compile(model.eval())
    return Step(torch.no_grad()(lambda: model(**inputs, return_dict=False)[0]))


def flux(dtype, compile):
    """Flux.1-dev, 2 + 4 blocks, 4096 + 512 tokens"""
    from diffusers import FluxTransformer2DModel

    model = made(lambda: FluxTransformer2DModel(num_layers=2, num_single_layers=4, guidance_embeds=True), dtype)
    return inference(
        model,
        compile,
        hidden_states=normal(1, 4096, 64, dtype=dtype),
        encoder_hidden_states=normal(1, 512, 4096, dtype=dtype),
        pooled_projections=normal(1, 768, dtype=dtype),
        # A thousand times these are exact in bfloat16.
        timestep=torch.tensor([0.5], dtype=dtype),
        guidance=torch.tensor([4.0], dtype=dtype),
        img_ids=torch.cartesian_prod(*(torch.arange(size, dtype=dtype) for size in (1, 64, 64))),
        txt_ids=torch.zeros(512, 3, dtype=dtype),
    )


def wan(dtype, compile):
    """Wan 2.1 1.3B, 2 blocks, 32,760 tokens"""
    from diffusers import WanTransformer3DModel

    model = made(lambda: WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=2), dtype)
    # As `from_pretrained` keeps its tables.
    model.rope.float()
    video, text = normal(1, 16, 21, 60, 104, dtype=dtype), normal(1, 512, 4096, dtype=dtype)
    return inference(model, compile, hidden_states=video, timestep=torch.tensor([500]), encoder_hidden_states=text)


def llama_1b(dtype):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128_256}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    return made(lambda: LlamaForCausalLM(LlamaConfig(**sizes, **heads, tie_word_embeddings=True)), dtype)


def training(dtype, make_loss):
    model = llama_1b(dtype).train()
    ids, loss_of = torch.randint(model.config.vocab_size, (2, 4096)), make_loss(model)
    if dtype == torch.float32:
        model.gradient_checkpointing_enable()

    def run():
        model.zero_grad()
        loss = loss_of(ids)
        loss.backward()
        return loss.detach()

    # Some of each gradient, from all its rows and columns.
    return Step(
        run, lambda loss: [loss, *(x.grad.flatten()[:: 1 if x.dim() == 1 else 1021] for x in model.parameters())]
    )


def llama(dtype, compile):
    """Llama 3.2 1B, loss and gradients, 2 × 4096 tokens"""
    return training(dtype, lambda model: compile(lambda ids: model(ids, labels=ids).loss))


def llama_causal(dtype, compile):
    """Llama 3.2 1B, loss and gradients, 2 × 4096 tokens, with is_causal in place of a mask"""
    from transformers import AttentionInterface

    def make_loss(model):
        # Under the compiler transformers builds a mask for its own SDPA, and none for a name that it does not know.
        AttentionInterface.register("causal", AttentionInterface()["sdpa"])
        model.config._attn_implementation = "causal"
        return compile(lambda ids: model(ids, labels=ids).loss)

    return training(dtype, make_loss)


def llama_with_logits(dtype, compile):
    """Llama 3.2 1B, logits, loss and gradients, 2 × 4096 tokens"""

    def make_loss(model):
        compiled = compile(model)
        return lambda ids: compiled(ids, labels=ids).loss

    return training(dtype, make_loss)


def decoding(dtype, compile):
    """Llama 3.2 1B, one token after 1024, with a static cache and CUDA graphs"""
    from transformers import StaticCache

    model = llama_1b(dtype).eval()
    ids, cache = torch.randint(model.config.vocab_size, (1, PROMPT + 1)), StaticCache(model.config, CACHE)
    token = ids[:, PROMPT:].clone()
    step = compile(lambda token: model(token, past_key_values=cache).logits, mode="reduce-overhead")

    @torch.no_grad()
    def prepare():
        cache.reset()
        model(ids[:, :PROMPT], past_key_values=cache, logits_to_keep=1)

    return Step(torch.no_grad()(lambda: step(token)), prepare=prepare, most_in_a_turn=CACHE - PROMPT)


def experts(dtype, compile):
    """Qwen3-30B-A3B's experts, both passes, 8192 tokens"""
    import undivided.transformers
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    def make():
        # torch's grouped GEMM has no float32 kernel.
        name = "undivided" if compile.is_ours else "grouped_mm" if dtype == torch.bfloat16 else "eager"
        sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
        block = Qwen3MoeExperts(Qwen3MoeConfig(**sizes, experts_implementation=name))
        for weight in block.parameters():
            torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
        return block

    undivided.transformers.register()
    block = made(make, dtype)
    x, grad = normal(8192, 2048, dtype=dtype).requires_grad_(), normal(8192, 2048, dtype=dtype)
    logits, ids = torch.randn(8192, 128).topk(8)
    weights, compiled = logits.softmax(-1).bfloat16().to(dtype).requires_grad_(), compile(block)

    def run():
        out = compiled(x, ids, weights)
        return out.detach(), *torch.autograd.grad(out, [x, weights, *block.parameters()], grad)

    return Step(run, lambda results: [result.flatten()[::1021] for result in results])


MODELS = {model.__name__: model for model in (flux, wan, llama, llama_causal, llama_with_logits, decoding, experts)}
