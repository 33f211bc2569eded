"""Serves a pretrained model over a paged cache, and compares its tokens a second with those of `generate`.

python examples/generate.py [--model NAME] [--tokens 64] [--rows 4]

Requests of mixed lengths share a few rows of a batch. One that ends gives its row and its pages to the next. On a GPU,
one CUDA graph runs every decoding step.
"""

from __future__ import annotations

import argparse
import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import transformers
import undivided
from torch import Tensor

PAGE_SIZE = 16
PROMPTS = [
    "What is the capital of France?",
    "Explain in a few sentences why the sky is blue by day, and why it turns red when the sun sets.",
    "Write a haiku about rain.",
    "I have eggs, flour, milk, two apples and some cinnamon. What could I bake with them, and how would I do it?",
    "Count from one to twenty.",
    "Give me three tips for writing clear commit messages.",
    "Who wrote Hamlet?",
    "Tell a short story about a lighthouse keeper who finds a message in a bottle.",
]


@dataclass
class Request:
    prompt: list[int]
    max_new_tokens: int
    generated: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    # Its tokens that are in the cache.
    cached: int = 0


class Batch(NamedTuple):
    """One step's inputs, as int32 tensors. The requests' tokens lie end to end, and an idle row has none."""

    tokens: Tensor
    positions: Tensor
    offsets: Tensor
    lengths: Tensor
    table: Tensor


def attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, *, batch: Batch, caches: Tensor, **keywords: Any
) -> tuple[Tensor, None]:
    """Each layer calls this, with (1, heads, tokens, dim) and the keywords that the model was given."""
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    window = keywords.get("sliding_window")
    out = undivided.attention_cached(
        q,
        *caches[module.layer_idx],
        batch.lengths,
        pages=batch.table,
        new_k=k,
        new_v=v,
        cu_seqlens_q=batch.offsets,
        causal=True,
        window=(window - 1, 0) if window else None,
        scale=keywords.get("scaling"),
        softcap=keywords.get("softcap"),
        sinks=keywords.get("s_aux"),
    )
    return out[None], None


transformers.AttentionInterface.register("undivided_pages", attend)


class Server:
    """Greedy decoding of up to `rows` requests at a time, each of at most `longest` tokens. It takes `model` over."""

    def __init__(self, model: Any, rows: int, longest: int) -> None:
        config, stop = model.config, model.generation_config.eos_token_id
        model.set_attn_implementation("undivided_pages")
        self.model, self.rows, self.longest, self.width = model, rows, longest, -(-longest // PAGE_SIZE)
        self.stop_tokens = stop if isinstance(stop, list) else [stop]
        self.free_pages = list(range(rows * self.width))
        kv_heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        dim = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        # Neither the slots nor the table need clearing: what is not in use is never read.
        shape = config.num_hidden_layers, 2, len(self.free_pages), PAGE_SIZE, kv_heads, dim
        self.caches = torch.empty(shape, dtype=model.dtype, device=model.device)
        self.decode = self._captured() if model.device.type == "cuda" else self.forward

    @torch.no_grad()
    def forward(self, batch: Batch) -> Tensor:
        """Each row's next token."""
        batch = Batch(*(x.to(self.model.device) for x in batch))
        inputs = {"input_ids": batch.tokens[None], "position_ids": batch.positions[None], "use_cache": False}
        last = (batch.offsets[1:] - 1).clamp_min(0)
        logits: Tensor = self.model(**inputs, logits_to_keep=last, batch=batch, caches=self.caches).logits
        return logits[0].argmax(-1)

    def _captured(self) -> Callable[[Batch], Tensor]:
        """A decoding step as a graph. The host reads no length, so it serves any requests in any rows."""
        static = Batch(*(x.to(self.model.device) for x in self._batch([])))
        undivided.warm_up(lambda: self.forward(static))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            chosen = self.forward(static)

        def replay(batch: Batch) -> Tensor:
            for target, source in zip(static, batch, strict=True):
                target.copy_(source)
            graph.replay()
            return chosen

        return replay

    def _batch(self, running: Sequence[Request]) -> Batch:
        """Gives pages to the new tokens. A decoding step always has `rows` tokens; the last may be in no row."""
        requests = [*running, *[Request([], 0)] * (self.rows - len(running))]
        new = [(request.prompt + request.generated)[request.cached :] for request in requests]
        for request, tokens in zip(requests, new, strict=True):
            while len(request.pages) * PAGE_SIZE < request.cached + len(tokens):
                request.pages.append(self.free_pages.pop())
        padding = [0] * (self.rows - sum(map(len, new)))
        positions = [request.cached + at for request, own in zip(requests, new, strict=True) for at in range(len(own))]
        lists = (
            [*itertools.chain(*new), *padding],
            positions + padding,
            [0, *itertools.accumulate(map(len, new))],
            [request.cached for request in requests],
            [request.pages + [-1] * (self.width - len(request.pages)) for request in requests],
        )
        return Batch(*(torch.tensor(x, dtype=torch.int32) for x in lists))

    def run(self, requests: Sequence[Request]) -> None:
        """Fills each request's `generated`."""
        for request in requests:
            prompt, new = len(request.prompt), request.max_new_tokens
            if min(prompt, new) < 1 or prompt + new > self.longest:
                raise ValueError(f"expected a prompt and new tokens, {self.longest} at most, got {prompt} and {new}")
        waiting, running = deque(requests), list[Request]()
        while waiting or running:
            while waiting and len(running) < self.rows:
                running.append(waiting.popleft())
            # New prompts and the others' single tokens share a step.
            batch = self._batch(running)
            step = self.decode if len(batch.tokens) == self.rows else self.forward
            for request, token in zip(list(running), step(batch).tolist(), strict=False):
                request.cached = len(request.prompt) + len(request.generated)
                request.generated.append(token)
                if token in self.stop_tokens or len(request.generated) == request.max_new_tokens:
                    self.free_pages += request.pages
                    running = [other for other in running if other is not request]


def with_generate(model: Any, requests: Sequence[Request], rows: int) -> list[list[int]]:
    """The same tokens from transformers, whose batches are padded and run until their last request ends."""
    stop, results = model.generation_config.eos_token_id, []
    stop_tokens = stop if isinstance(stop, list) else [stop]
    for first in range(0, len(requests), rows):
        group = requests[first : first + rows]
        width, count = max(len(x.prompt) for x in group), max(x.max_new_tokens for x in group)
        padded = torch.tensor([[-1] * (width - len(x.prompt)) + x.prompt for x in group], device=model.device)
        options = {"max_new_tokens": count, "do_sample": False, "repetition_penalty": 1.0, "pad_token_id": 0}
        found = model.generate(padded.clamp_min(0), attention_mask=(padded >= 0).long(), **options)
        for request, row in zip(group, found[:, width:].tolist(), strict=True):
            end = next((at + 1 for at, token in enumerate(row) if token in stop_tokens), len(row))
            results.append(row[: min(end, request.max_new_tokens)])
    return results


def timed(run: Callable[[], list[list[int]]]) -> tuple[list[list[int]], float]:
    """The tokens, and how many came in a second. A first run compiles what it needs."""
    run()
    start = time.perf_counter()
    tokens = run()
    return tokens, sum(map(len, tokens)) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=64, help="the most new tokens of a request")
    parser.add_argument("--rows", type=int, default=4, help="the requests in a batch")
    arguments = parser.parse_args()
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)

    def encoded(text: str) -> list[int]:
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": text}]
            text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        return list(tokenizer(text, add_special_tokens=not tokenizer.chat_template).input_ids)

    prompts = [encoded(text) for text in PROMPTS]

    def requests() -> list[Request]:
        return [Request(prompt, arguments.tokens) for prompt in prompts]

    theirs, their_rate = timed(lambda: with_generate(model, requests(), arguments.rows))
    server = Server(model, arguments.rows, max(map(len, prompts)) + arguments.tokens)

    def serve() -> list[list[int]]:
        server.run(served := requests())
        return [request.generated for request in served]

    ours, our_rate = timed(serve)
    for text, tokens in zip(PROMPTS, ours, strict=True):
        print(f"> {text}\n{tokenizer.decode(tokens, skip_special_tokens=True)}\n")
    same = sum(one == other for one, other in zip(ours, theirs, strict=True))
    print(f"On {device}: {our_rate:.1f} tokens a second; generate gives {their_rate:.1f}.")
    print(f"{same} of {len(ours)} requests got generate's tokens. In 16 bits, a near tie may go either way.")


if __name__ == "__main__":
    main()
