"""Runs the backend's rewrites on any device, with a compiler behind them that builds no kernels."""

import torch
from torch._dynamo.backends.registry import lookup_backend
from torch.utils._pytree import tree_leaves
from undivided._backend import graphs
from undivided._backend.policy import Policy


class Backend:
    """Takes all that it can, and keeps its decisions."""

    def __init__(self, inner="aot_eager"):
        self.decisions, self.modules, self.inner = [], [], lookup_backend(inner)

    def __call__(self, module, inputs):
        self.decisions += graphs.rewrite(module, Policy(takes_all=True))
        self.modules.append(module)
        return self.inner(module, inputs)

    @property
    def taken(self):
        return sorted(decision.what for decision in self.decisions if not decision.reason)

    @property
    def reasons(self):
        return " ".join(decision.reason for decision in self.decisions if decision.reason)


def results_of(call, inputs, parameters=()):
    """The results of `call` on copies of the inputs, those copies, and all gradients."""
    leaves = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
    torch.manual_seed(1)
    results = [x for x in tree_leaves(call(*leaves)) if isinstance(x, torch.Tensor)]
    wanted, trained = [x for x in (*leaves, *parameters) if x.requires_grad], [x for x in results if x.requires_grad]
    if not trained:
        return [*results, *leaves]
    loss = sum((x.float() + 1).sin().sum() for x in trained)
    return [*results, *leaves, *torch.autograd.grad(loss, wanted, materialize_grads=True)]


def assert_same_meaning(call, *samples, parameters=(), tolerance=2e-5, backend=None, **options):
    """Values, types, strides, writes and gradients are eager's on every sample of inputs. Gives the backend."""
    torch.compiler.reset()
    backend, parameters = backend or Backend(), list(parameters)
    compiled = torch.compile(call, backend=backend, fullgraph=True, **options)
    for inputs in samples:
        found, expected = results_of(compiled, inputs, parameters), results_of(call, inputs, parameters)
        assert found[0].stride() == expected[0].stride()
        largest = max(x.abs().max().item() for x in expected if x.numel())
        for ours, eager in zip(found, expected, strict=True):
            assert (ours.shape, ours.dtype, ours.requires_grad) == (eager.shape, eager.dtype, eager.requires_grad)
            # Some gradients are zero but for roundings.
            scale = max(eager.abs().max().item() if eager.numel() else 0, largest * 1e-3)
            torch.testing.assert_close(ours, eager, rtol=0, atol=tolerance * scale)
    return backend
