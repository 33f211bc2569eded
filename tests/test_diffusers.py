"""Flux's transformer, through the patch and through flash-attn's name."""

from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import undivided
from support import run_python
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = pytest.mark.skipif(not find_spec("diffusers"), reason="skipped without diffusers")


def flux(device, dtype):
    """A call of a tiny model with one block of each kind, and the model."""
    import diffusers

    sizes = {"in_channels": 8, "joint_attention_dim": 16, "pooled_projection_dim": 16, "axes_dims_rope": (16, 24, 24)}
    blocks = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 64, "num_attention_heads": 2}
    model = diffusers.FluxTransformer2DModel(**sizes, **blocks).to(device).to(dtype)
    shapes = {"hidden_states": (2, 36, 8), "encoder_hidden_states": (2, 7, 16), "pooled_projections": (2, 16)}
    shapes |= {"timestep": (2,), "img_ids": (36, 3), "txt_ids": (7, 3)}
    inputs = {name: torch.randn(shape, device=device, dtype=dtype) for name, shape in shapes.items()}
    return lambda: model(**inputs).sample, model


def test_flux_gives_the_same_result_under_the_patch(device, dtype, kernel_calls):
    run, model = flux(device, dtype)

    def step():
        image = run()
        return image, *torch.autograd.grad(image.square().mean(), model.x_embedder.weight)

    # cuDNN's gradient is wrong here in torch 2.11.
    with sdpa_kernel(SDPBackend.MATH):
        expected, tolerance = step(), 1e-5 if dtype == torch.float32 else 1e-2
    with undivided.patch():
        for ours, torchs in zip(step(), expected, strict=True):
            torch.testing.assert_close(ours, torchs, rtol=0, atol=tolerance * torchs.abs().max().item())
    assert kernel_calls["forward"] == kernel_calls["backward"] == 2


@pytest.mark.slow
def test_diffusers_flash_backends_find_us_after_install():
    run_python(f"""
        import sys
        import torch
        import undivided
        undivided.flash_attn.install()
        sys.path.append({str(Path(__file__).parent)!r})
        from test_diffusers import flux

        run, model = flux("cpu", torch.float32)
        expected = run()
        torch.nn.functional.scaled_dot_product_attention = None
        for backend in "flash", "flash_varlen", "_flash_varlen_3":
            model.set_attention_backend(backend)
            torch.testing.assert_close(run(), expected)
    """)
