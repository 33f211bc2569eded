"""The implementations that the command races. The lab, in Rust, does all the timing and checking."""

from __future__ import annotations

import importlib
import json
import platform
import sys
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .implementation import Implementation, Job, Kernel


class Peer(NamedTuple):
    device_types: tuple[str, ...]
    #: What it imports, beside torch.
    module: str = "torch"
    on_request: bool = False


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
    # These two take seconds to compile for each shape.
    "torch_flash_compiled_default": Peer(("cpu", "cuda"), on_request=True),
    "torch_flash_compiled_max_autotune": Peer(("cpu", "cuda"), on_request=True),
    "undivided-python": Peer(("cpu", "cuda"), on_request=True),
}

#: The module that says how each peer takes an operation: its KERNELS map a peer to a function from a Job to a Kernel.
OPERATIONS = {
    "attention": "attention",
    "decode": "decode",
    "matmul": "matmul",
    "softmax": "rowwise",
    "add": "rowwise",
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
    """Of Python and, if it has been imported, of torch."""
    found = {"py": platform.python_version()}
    if torch := sys.modules.get("torch"):
        found |= {"torch": torch.__version__, "cuda": torch.version.cuda}
        if torch.cuda.is_available():
            found["cudnn"] = torch.backends.cudnn.version()
    return {library: str(version) for library, version in found.items() if version}


def kernel_of(peer: str, job: Job) -> Kernel | None:
    kernels = importlib.import_module(f".{OPERATIONS[job.workload.op]}", __name__).KERNELS
    return kernels[peer](job) if peer in kernels else None


class Peers:
    """The Python side of the lab's trait of that name. It imports torch only when it is asked for a peer."""

    def __init__(self) -> None:
        self._last_job = ""

    def available(self, device: str) -> list[tuple[str, str | None, bool]]:
        kind = device.partition(":")[0]
        peers = [(name, peer) for name, peer in PEERS.items() if kind in peer.device_types]
        return [(name, _why_missing(peer, kind), peer.on_request) for name, peer in peers]

    def versions(self) -> list[tuple[str, str]]:
        return list(versions().items())

    def user_kernels(self, sources: list[str], operations: list[str]) -> list[str]:
        if sources:
            raise ValueError("these peers load no user's kernel")
        return []

    def is_user_kernel(self, name: str) -> bool:
        return False

    def note(self, record: str) -> None:
        """Is shown each record as it is made."""

    def implementation(self, name: str, job: Job) -> Implementation | None:
        from .implementation import Implementation

        kernel = kernel_of(name, job)
        return kernel and Implementation(job, kernel)

    def prepare(self, name: str, job: str) -> Implementation | None:
        import torch

        from .implementation import Job

        if job != self._last_job:
            # The last workload's graphs are gone, but only this frees their memory.
            torch.cuda.empty_cache()
            self._last_job = job
        parsed = Job(**json.loads(job))
        with parsed.on_stream():
            return self.implementation(name, parsed)
