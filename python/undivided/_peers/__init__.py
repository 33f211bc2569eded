"""The peers: other libraries' kernels, which the Rust lab checks and times beside ours."""

from __future__ import annotations

import importlib
import platform
import sys
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .implementation import Job, Kernel


class Peer(NamedTuple):
    device_types: tuple[str, ...]
    #: The module that it needs, apart from torch.
    module: str = "torch"
    on_request: bool = False


class Availability(NamedTuple):
    name: str
    missing: str | None
    on_request: bool


PEERS = {
    "torch": Peer(("cpu", "cuda")),
    "numpy": Peer(("cpu",), "numpy"),
    "cublas": Peer(("cuda",)),
    "fa2": Peer(("cuda",)),
    "cudnn": Peer(("cuda",)),
    "efficient": Peer(("cuda",)),
    "fa3": Peer(("cuda",), "fa3_fwd_interface"),
    "varlen": Peer(("cuda",), "torch.nn.attention.varlen"),
    "flex": Peer(("cuda",), "torch.nn.attention.flex_attention"),
    "compiled": Peer(("cuda",)),
    # These two take seconds to compile for each shape.
    "torch_flash_compiled_default": Peer(("cpu", "cuda"), on_request=True),
    "torch_flash_compiled_max_autotune": Peer(("cpu", "cuda"), on_request=True),
    # It runs nvcc for each shape.
    "deepgemm": Peer(("cuda",), "deep_gemm", on_request=True),
    "undivided-python": Peer(("cpu", "cuda"), on_request=True),
}

#: For each operation, the module whose `KERNELS` maps a peer's name to a function from a `Job` to a `Kernel`.
OPERATIONS = {
    "attention": "attention",
    "decode": "decode",
    "matmul": "matmul",
    "fp8_linear": "fp8",
    "gated_linear": "fused",
    "linear_cross_entropy": "fused",
    "grouped_matmul": "experts",
    "experts": "experts",
    "softmax": "rowwise",
    "add": "rowwise",
    "norm": "norm",
    "rotary": "norm",
}


def _why_missing(peer: Peer, device_type: str) -> str | None:
    try:
        import torch

        if device_type == "cuda" and not torch.cuda.is_available():
            return f"torch {torch.__version__} cannot use the GPU"
        importlib.import_module(peer.module)
    except Exception as error:  # A broken extension module may raise anything.
        return f"{type(error).__name__}: {error}"
    return None


def versions() -> dict[str, str]:
    """The versions of Python and, if it has been imported, of torch."""
    found = {"py": platform.python_version()}
    if torch := sys.modules.get("torch"):
        found |= {"torch": torch.__version__, "cuda": torch.version.cuda}
        if torch.cuda.is_available():
            found["cudnn"] = torch.backends.cudnn.version()
    return {library: str(version) for library, version in found.items() if version}


def kernel_of(peer: str, job: Job) -> Kernel | None:
    kernels = importlib.import_module(f".{OPERATIONS[job.workload.op]}", __name__).KERNELS
    return kernels[peer](job) if peer in kernels else None


def available(device: str) -> list[Availability]:
    kind = device.partition(":")[0]
    peers = {name: peer for name, peer in PEERS.items() if kind in peer.device_types}
    return [Availability(name, _why_missing(peer, kind), peer.on_request) for name, peer in peers.items()]
