"""Attention on sequences that are split over the processes of a `torch.distributed` group."""

from ._chunks import shard, unshard
from ._ring import ring_attention
from ._ulysses import ulysses_attention

__all__ = ["ring_attention", "shard", "ulysses_attention", "unshard"]
