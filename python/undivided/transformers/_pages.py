"""Lets `generate_batch` hand its pages and their table to attention, in place of a gathered copy of the cache."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from contextvars import ContextVar
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from .._cached import attention_cached
from ._models import NAME, calls_us

# Of the manager that this thread is building. transformers decides on the table without seeing the model.
_takes_pages = ContextVar("takes_pages", default=False)


# The caches are views of one pool of bytes, which a compiler would copy in order to change them.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend_pages(q: Tensor, k: Tensor, v: Tensor, keywords: dict[str, Any], options: dict[str, Any]) -> Tensor:
    """On (1, tokens, heads, dim). k and v are only the new tokens, which the offsets of the keys count already."""
    offsets, caches = keywords["cu_seq_lens_q"], (keywords["k_cache"], keywords["v_cache"])
    lengths, new = (keywords["cu_seq_lens_k"] - offsets).diff(), {"new_k": k[0], "new_v": v[0]}
    options = {**options, **new, "pages": keywords["block_table"], "cu_seqlens_q": offsets}
    out: Tensor = attention_cached(q[0], *caches, lengths, **options)
    return out.contiguous()[None]


def allow_pages() -> None:
    """transformers would keep the table for flash-attn alone."""
    try:
        module: Any = import_module("transformers.generation.continuous_batching.initialization")
        ensure, allocators = module.ensure_block_table_is_available, module.ATTN_TYPE_TO_ALLOCATOR
    except (ImportError, AttributeError):
        # Versions without these give attention no pages.
        return

    @functools.wraps(ensure)
    def keep_table(config: Any, *arguments: Any, **keywords: Any) -> None:
        is_ours = config._attn_implementation == NAME and _takes_pages.get()
        if not (is_ours and all(allocators[x].supports_block_table for x in module.group_layers_by_attn_type(config))):
            ensure(config, *arguments, **keywords)

    module.ensure_block_table_is_available = keep_table


def note_model(model: Any) -> None:
    """Call it before the manager resolves its configuration."""
    layers: set[Any] = {type(layer) for layer in model.modules() if calls_us(type(layer))}
    _takes_pages.set(all(map(passes_cache_on, layers)))


@functools.cache
def passes_cache_on(layer_type: Any) -> bool:
    """Whether a layer attends once, to just what its cache's `update` returns. If it cannot tell, it says no.

    With a table, `update` returns the new tokens and attention appends them. So a layer that changes them in between,
    or attends twice, would put wrong values into the cache.
    """
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(layer_type.forward))))))
    except (OSError, TypeError, SyntaxError):
        return False
    updates = [x for x in nodes if isinstance(x, ast.Assign) and _callee(x.value).endswith(".update")]
    calls = [x for x in nodes if isinstance(x, ast.Call) and _callee(x) == "attention_interface"]
    if not updates:
        # Such as an image encoder's layer.
        return not any(isinstance(x, ast.Name) and x.id in ("cache", "past_key_values") for x in nodes)
    if len(updates) != 1 or len(calls) != 1 or not isinstance(updates[0].targets[0], ast.Tuple):
        return False
    names, given = [ast.unparse(x) for x in updates[0].targets[0].elts], calls[0].args[2:4]
    later = [x for x in nodes if isinstance(x, ast.Name) and x.id in names and x.lineno > updates[0].value.lineno]
    in_update = set(ast.walk(updates[0]))
    return [ast.unparse(x) for x in given] == names and all(x in given or x in in_update for x in later)


def _callee(node: ast.AST) -> str:
    return ast.unparse(node.func) if isinstance(node, ast.Call) else ""
