from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypedDict

from ._types import ExpertsCall

__version__: str

# What holds the memory, its address, the element type's name, the shape, the strides in elements, and the GPU's index.
Description: TypeAlias = tuple[object, int, str, Sequence[int], Sequence[int], int | None]

# A score function and a mask function: their text, the numbers and the tensors that it names, and a bit for each tensor
# whose gradient the backward pass gives.
Functions: TypeAlias = tuple[str, Sequence[float], Sequence[Any], int]
# The block size; and kv_num_blocks, kv_indices, the same two of full blocks, q_num_blocks and full_q_num_blocks.
BlockMask: TypeAlias = tuple[Sequence[int], Sequence[Any]]

class SharedOptions(TypedDict, total=False):
    """Options cross into Rust by name. One that is left out is off, and so is a tensor that is None."""

    scale: float | None
    causal: bool | str
    window: Sequence[int | None] | None
    softcap: float | None
    alibi: Any
    sinks: Any
    functions: Functions

class Options(SharedOptions, total=False):
    layout: str
    diagonal: int | None
    bias: Any
    mask: Any
    # A prepared mask's. With it, `mask` gives only the shape.
    mask_bits: Any
    key_start: Any
    key_end: Any
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    block_mask: BlockMask
    precision: str | None
    dropout: float
    seed: int | None
    stored_seed: Any

class CacheOptions(SharedOptions, total=False):
    pages: Any
    rows: Any
    starts: Any
    new_k: Any
    new_v: Any
    k_scale: Any
    v_scale: Any
    cu_seqlens_q: Any
    cos: Any
    sin: Any
    interleaved: bool
    # Where RoPE puts the queries: see `QueryPositions` in Rust.
    query_positions: Literal["own", "rising", "fixed"]
    tree_mask: Any
    batch_invariant: bool

class Backward(TypedDict):
    """What the backward pass takes besides the forward pass's arguments. One of `lse` and `statistics` is None."""

    grad: Any
    grad_lse: Any
    out: Any
    lse: Any
    statistics: Any
    wants_dbias: bool
    wants_dsinks: bool
    deterministic: bool

class NormOptions(TypedDict, total=False):
    """The fields of `norm::Call` in Rust."""

    residual: Any
    weight: Any
    bias: Any
    cos: Any
    sin: Any
    positions: Any
    kind: str | None
    eps: float
    plus_one: bool
    # Of the output.
    dtype: object
    # With it the tables are a `Rotary`'s. Without it they broadcast to the rows.
    layout: str
    head_dim: int | None
    interleaved: bool
    per_column: bool
    transposed: bool

class Factories(TypedDict):
    """Functions of `(shape, strides, dtype)` that make a dense tensor, or None where the library has none."""

    on_cpu: Callable[..., object] | None
    on_current_gpu: Callable[..., object] | None
    current_gpu: Callable[[], int] | None
    dtypes: Sequence[tuple[str, object]]

class ThreadPool:
    """A library's threads. `count()` is their number, and `parallel_for` the address of a C function with the signature
    of `torch_parallel_for`. Without it, our own pool supplies that many threads.
    """

    def __init__(self, count: Callable[[], int], parallel_for: int | None) -> None: ...

class Framework:
    """A library of tensors.

    `describe(name, tensor)` says where a tensor lies, or raises. `empty(beside, shape, strides, dtype)` makes a dense
    one on the device of another. `announce_writes(tensors)` comes before those are written in place, and gives the
    index of one that is read-only, or None. `stream(index)` is a GPU's current stream. Tensors of just the
    `plain_types` are read through the first type's DLPack exchange table, if it has one, and must have torch's methods.
    `factories` are tried before `empty`. Calls on the CPU run on `thread_pool`.
    """

    def __init__(
        self,
        describe: Callable[[str, object], Description],
        empty: Callable[[Any, tuple[int, ...], tuple[int, ...], str], object],
        announce_writes: Callable[[tuple[Any, ...]], int | None],
        *,
        stream: Callable[[int], int] | None = None,
        plain_types: Sequence[type] = (),
        factories: Factories | None = None,
        thread_pool: ThreadPool | None = None,
    ) -> None: ...

def check_memory(framework: Framework, inputs: Sequence[tuple[str, object]], out: object) -> None: ...
def attention(
    framework: Framework,
    q: object,
    k: object,
    v: object,
    options: Options,
    wants_lse: bool,
    wants_statistics: bool,
    out: object,
) -> tuple[Any, Any, Any]: ...
def attention_backward(
    framework: Framework, q: object, k: object, v: object, options: Options, backward: Backward
) -> tuple[Any, ...]: ...
def sdpa(
    framework: Framework, q: object, k: object, v: object, options: Options, enable_gqa: bool, wants_statistics: bool
) -> tuple[Any, Any, bool] | None: ...
def judge(
    framework: Framework,
    q: object,
    k: object,
    v: object,
    options: Options,
    grad: object,
    grad_lse: object,
    results: Sequence[Any],
) -> list[str]: ...
def attention_cached(
    framework: Framework,
    q: object,
    k_cache: object,
    v_cache: object,
    lengths: object,
    options: CacheOptions,
    wants_lse: bool,
    out: object,
) -> tuple[Any, Any]: ...
def write_cache(
    framework: Framework,
    k_cache: object,
    v_cache: object,
    new_k: object,
    new_v: object,
    slots: object,
    k_scale: object = None,
    v_scale: object = None,
) -> None: ...
def merge(framework: Framework, outs: Sequence[Any], lses: Sequence[Any], layout: str) -> tuple[Any, Any]: ...
def merge_backward(
    framework: Framework,
    outs: Sequence[Any],
    lses: Sequence[Any],
    layout: str,
    out: object,
    lse: object,
    grad: object,
    grad_lse: object,
) -> list[Any]: ...
def warm_up(function: Callable[[], object]) -> None: ...
def prepare_mask(framework: Framework, mask: object) -> Any: ...
def norm(framework: Framework, x: Any, options: NormOptions, out: Any = None) -> tuple[Any, Any]: ...
def norm_backward(
    framework: Framework, grad: Any, grad_sum: Any, x: Any, options: NormOptions, wanted: Sequence[bool]
) -> tuple[Any, Any, Any]: ...
def softmax(framework: Framework, x: object, dim: int, log: bool, algorithm: str | None, out: object = None) -> Any: ...
def softmax_backward(
    framework: Framework, grad: object, out: object, dim: int, log: bool, algorithm: str | None
) -> Any: ...
def activate(framework: Framework, x: object, activation: str) -> Any: ...
def activate_backward(framework: Framework, grad: object, x: object, activation: str) -> Any: ...
def add(framework: Framework, x: object, y: object, out: object = None) -> Any: ...
def add_backward(framework: Framework, grad: object, shape: Sequence[int]) -> Any: ...
def matmul(framework: Framework, a: object, b: object, out: object = None) -> Any: ...
def linear(
    framework: Framework, x: object, weight: object, bias: object, activation: str | None, out: object = None
) -> Any: ...
def fused_linear(
    framework: Framework,
    x: object,
    weight: object,
    activation: str | None,
    *,
    bias: object = None,
    scale: object = None,
    residual: object = None,
    gate: object = None,
    up: object = None,
    second: bool = False,
    out: object = None,
    scales: Sequence[object] = ...,
    dtype: str | None = None,
) -> tuple[Any, Any]: ...
def elementwise(
    framework: Framework,
    x: object,
    dtype: str,
    activation: str | None,
    *,
    scale: object = None,
    gate: object = None,
    up: object = None,
    second: bool = False,
) -> tuple[Any, Any]: ...
def gated_linear(
    framework: Framework,
    x: object,
    gate_weight: object,
    up_weight: object,
    activation: str,
    keep: bool,
    out: object = None,
    *,
    scales: Sequence[object] = ...,
    dtype: str | None = None,
) -> tuple[Any, Any, Any]: ...
def quantize(
    framework: Framework, x: object, by_rows: Sequence[int] | None, by_columns: Sequence[int] | None
) -> list[Any]: ...
def dequantize(framework: Framework, data: object, scale: object, dtype: str) -> Any: ...
def quantizing_norm(framework: Framework, x: object, options: NormOptions) -> tuple[Any, Any, Any]: ...
def grouped_matmul(
    framework: Framework, a: object, b: object, offsets: object, out: object = None, *, scales: Sequence[object] = ...
) -> Any: ...
def experts(
    framework: Framework,
    call: ExpertsCall,
    keep: bool,
    out: object = None,
    *,
    scales: Sequence[object] = ...,
    is_fp8: bool = False,
) -> tuple[Any, Any]: ...
def experts_backward(
    framework: Framework, call: ExpertsCall, grad: object, saved: object, wanted: Sequence[bool]
) -> list[Any]: ...
def linear_cross_entropy(
    framework: Framework,
    x: object,
    weight: object,
    target: object,
    bias: object,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    softcap: float | None,
    *,
    wanted: Sequence[bool] = ...,
    sums_in_f32: bool = False,
    grad: object = None,
    out: object = None,
) -> tuple[Any, list[Any]]: ...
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
