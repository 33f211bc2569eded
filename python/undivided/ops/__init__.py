"""Registers the operations as `torch.ops.undivided.*`, which a saved `torch.export` program needs before it is loaded.

The names in here are internal. A public function comes here when autograd, autocast or a tracer must see its call.
"""

from ._attention import attention, attention_backward, prepare_mask
from ._cache_write import write_cache
from ._cached import attention_cached
from ._cross_entropy import linear_cross_entropy
from ._experts import experts, grouped_matmul
from ._fp8 import Scaled, dequantize, fp8_linear, quantize, scaled_experts, scaled_grouped_matmul
from ._functions import attention_backward_with_functions, attention_cached_with_functions, attention_with_functions
from ._matmul import linear, matmul
from ._merge import merge
from ._mlp import gated_linear, mlp
from ._norm import norm
from ._rowwise import add, softmax

__all__ = [
    "Scaled",
    "add",
    "attention",
    "attention_backward",
    "attention_backward_with_functions",
    "attention_cached",
    "attention_cached_with_functions",
    "attention_with_functions",
    "dequantize",
    "experts",
    "fp8_linear",
    "gated_linear",
    "grouped_matmul",
    "linear",
    "linear_cross_entropy",
    "matmul",
    "merge",
    "mlp",
    "norm",
    "prepare_mask",
    "quantize",
    "scaled_experts",
    "scaled_grouped_matmul",
    "softmax",
    "write_cache",
]
