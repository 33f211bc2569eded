"""Attention and experts for Hugging Face transformers: call `register()`, then name `"undivided"` as either."""

import torch
import transformers

from .._versions import require

# Before the imports that an older version would fail, with an error that does not say why.
require("torch", torch.__version__)
require("transformers", transformers.__version__)

from ._attend import attend  # noqa: E402
from ._batching import allow_batching  # noqa: E402
from ._experts import allow_experts  # noqa: E402
from ._masking import make_mask  # noqa: E402
from ._models import NAME, watch_models  # noqa: E402

__all__ = ["register"]


def register() -> None:
    """Makes `"undivided"` a value of `attn_implementation` and `experts_implementation`, and of their setters."""
    transformers.AttentionInterface.register(NAME, attend)
    transformers.AttentionMaskInterface.register(NAME, make_mask)
    watch_models()
    allow_batching()
    allow_experts()
