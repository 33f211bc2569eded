"""What every operation must do under torch's compiler."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def step(call, inputs, trains=True):
    """The results of `call` on copies of the inputs, then the floats' gradients or, if not `trains`, the copies."""
    inputs = [x.detach().clone().requires_grad_(trains and x.is_floating_point()) for x in inputs]
    results = tree_leaves(call(*inputs))
    if not trains:
        return [*results, *inputs]
    loss = sum(x.float().nan_to_num(0, 0, 0).sin().sum() for x in results if x.requires_grad)
    return [*results, *torch.autograd.grad(loss, [x for x in inputs if x.requires_grad])]


def assert_compiles(call, *samples, trains=True, backend="aot_eager"):
    """One whole graph, with dynamic sizes, gives eager's values and strides on every sample of inputs."""
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for inputs in samples:
            found, expected = step(compiled, inputs, trains), step(call, inputs, trains)
            # Inductor rounds torch's own 16-bit operations less often than eager does.
            tolerance = 2e-2 if backend == "inductor" and inputs[0].element_size() == 2 else None
            torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
            assert found[0].stride() == expected[0].stride()


def assert_passes_opcheck(call, *inputs, trains=True):
    """Each of our operations that `call` and its backward pass run passes opcheck, with the arguments that it got."""
    calls = []

    def copy(x):
        same_strides = x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
        return same_strides.requires_grad_(x.requires_grad and torch._C._current_graph_task_id() < 0)

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            if op.namespace == "undivided":
                copies = tree_map_only(torch.Tensor, copy, arguments)
                if not torch.is_grad_enabled() and op.__name__.partition(".")[0].endswith("_backward"):
                    copies = tree_map_only(torch.Tensor, torch.Tensor.detach, copies)
                calls.append((op, copies))
            return op(*arguments, **keywords or {})

    with Recorder():
        step(call, inputs, trains)
    assert calls
    for op, arguments in calls:
        # Its test of the schema compares tensors with `allclose`, which has no kernel for FP8.
        has_fp8 = any(getattr(x, "dtype", None) == torch.float8_e4m3fn for x in arguments)
        checks = ("test_schema", "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
        torch.library.opcheck(op, arguments, test_utils=checks[has_fp8:])
    return {op.name() for op, _ in calls}
