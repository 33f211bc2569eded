from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypedDict

__version__: str

# What holds the memory, its address, the element type's name, the shape, the strides in elements, and the GPU's index.
Description: TypeAlias = tuple[object, int, str, Sequence[int], Sequence[int], int | None]
# q, k, v, bias, sinks, alibi, mask, its bits, key_range's start and end, cu_seqlens_q and _k, seed: tensors or None.
Inputs: TypeAlias = tuple[Any, ...]
# layout, scale, causal, diagonal, window, softcap, dropout, seed.
Settings: TypeAlias = tuple[object, ...]
# grad, grad_lse, out, and either lse or statistics: tensors or None.
Results: TypeAlias = tuple[Any, Any, Any, Any, Any]
# q, k_cache, v_cache, lengths, pages, rows, starts, new_k, new_v, cos, sin, cu_seqlens_q, alibi, sinks.
CachedInputs: TypeAlias = tuple[Any, ...]
# scale, causal, window, softcap, interleaved, where rotary puts queries ("own", "rising", "fixed"), batch_invariant.
CachedSettings: TypeAlias = tuple[Any, ...]

class Factories(TypedDict):
    """Functions of `(shape, strides, dtype)` that make a dense tensor, or None where the library has none."""

    on_cpu: Callable[..., object] | None
    on_current_gpu: Callable[..., object] | None
    current_gpu: Callable[[], int] | None
    dtypes: Sequence[tuple[str, object]]

class Framework:
    """A library of tensors.

    `describe(name, tensor)` says where a tensor lies, or raises. `empty(beside, shape, strides, dtype)` makes a dense
    one on the device of another. `stream(index)` is a GPU's current stream. Tensors of just the `plain_types` are read
    through the first type's DLPack exchange table, if it has one, and must have torch's methods. `factories` are tried
    before `empty`.
    """

    def __init__(
        self,
        describe: Callable[[str, object], Description],
        empty: Callable[[Any, tuple[int, ...], tuple[int, ...], str], object],
        stream: Callable[[int], int] | None = None,
        plain_types: Sequence[type] = (),
        factories: Factories | None = None,
    ) -> None: ...

def check_memory(framework: Framework, inputs: Sequence[tuple[str, object]], out: object) -> None: ...
def forward(
    framework: Framework, inputs: Inputs, settings: Settings, wants_lse: bool, wants_statistics: bool
) -> tuple[Any, Any, Any]: ...
def backward(
    framework: Framework,
    inputs: Inputs,
    settings: Settings,
    results: Results,
    wants_dbias: bool,
    wants_dsinks: bool,
    deterministic: bool,
) -> tuple[Any, Any, Any, Any, Any]: ...
def judge(
    framework: Framework, inputs: Inputs, settings: Settings, grads: Sequence[Any], results: Sequence[Any]
) -> list[str]: ...
def attention_cached(
    framework: Framework, inputs: CachedInputs, settings: CachedSettings, wants_lse: bool
) -> tuple[Any, Any]: ...
def merge(framework: Framework, outs: Sequence[Any], lses: Sequence[Any], layout: str) -> tuple[Any, Any]: ...
def merge_backward(
    framework: Framework, outs: Sequence[Any], lses: Sequence[Any], layout: str, results: tuple[Any, ...]
) -> tuple[list[Any], list[Any]]: ...
def prepare_mask(framework: Framework, mask: object) -> Any: ...
def softmax(framework: Framework, x: object, dim: int, log: bool, algorithm: str | None) -> Any: ...
def softmax_backward(
    framework: Framework, grad: object, out: object, dim: int, log: bool, algorithm: str | None
) -> Any: ...
def activate(framework: Framework, z: object, activation: str) -> Any: ...
def activate_backward(framework: Framework, grad: object, z: object, activation: str) -> Any: ...
def add(framework: Framework, x: object, y: object) -> Any: ...
def add_backward(framework: Framework, grad: object, shape: Sequence[int]) -> Any: ...
def matmul(framework: Framework, a: object, b: object, out: object) -> Any: ...
def linear(
    framework: Framework, x: object, weight: object, bias: object, activation: str | None, out: object
) -> Any: ...
def lab(arguments: Sequence[str], peers: object) -> int: ...
def lab_bench(arguments: Sequence[str], peers: object) -> int: ...

class LabRun:
    def __init__(self, path: str, workloads: int, rounds: int, warm_up_calls: int) -> None: ...
    def benchmark(self, device: str, stream: int, description: str, workload: object) -> list[str]: ...

def lab_holds_records(path: str) -> bool: ...
def lab_report(files: Sequence[str], out: str, baseline: str | None, figure_id: str | None) -> list[str]: ...

class LabSummary(TypedDict):
    table: str
    keys: list[tuple[str, str]]
    milliseconds: list[float | None]
    warnings: list[str]

def lab_summarize(files: Sequence[str], baseline: str | None) -> LabSummary: ...
