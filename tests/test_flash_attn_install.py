"""After `install()`, what imports flash-attn finds us."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from support import run_python

pytestmark = pytest.mark.slow


@pytest.mark.skipif(not find_spec("einops"), reason="skipped without einops")
def test_install_answers_imports_and_finders(tmp_path):
    (tmp_path / "flash_attn/ops/triton").mkdir(parents=True)
    (tmp_path / "flash_attn/__init__.py").write_text("raise ImportError('the installed package ran')")
    (tmp_path / "flash_attn/ops/triton/layer_norm.py").write_text("from flash_attn import flash_attn_func")
    run_python(f"""
        import importlib.metadata
        import sys
        from importlib.util import find_spec
        import einops
        import pytest
        import undivided

        sys.modules["flash_attn"] = pytest
        with pytest.raises(RuntimeError, match="imported already"):
            undivided.flash_attn.install()
        del sys.modules["flash_attn"]
        undivided.flash_attn.install()
        undivided.flash_attn.install()

        import flash_attn.bert_padding
        import flash_attn_2_cuda
        import flash_attn_3.flash_attn_interface
        import flash_attn_interface
        from flash_attn.bert_padding import rearrange
        from flash_attn.flash_attn_interface import _flash_attn_forward, flash_attn_func, flash_attn_gpu
        from flash_attn.layers.rotary import apply_rotary_emb
        from flash_attn.ops.triton.rotary import apply_rotary
        assert flash_attn_func is flash_attn.flash_attn_func is undivided.flash_attn.flash_attn_func
        assert flash_attn_interface is flash_attn_3.flash_attn_interface is undivided.flash_attn.hopper
        assert flash_attn_gpu is flash_attn_2_cuda and rearrange is einops.rearrange
        assert importlib.metadata.version("flash-attn") == flash_attn.__version__
        assert importlib.metadata.packages_distributions()["flash_attn"] == ["flash_attn"]
        assert find_spec("flash_attn") and find_spec("flash_attn_3")
        assert not find_spec("flash_attn_3._C") and not find_spec("flash_attn.cute")

        with pytest.raises(ModuleNotFoundError):
            import flash_attn.ops.triton.layer_norm
        sys.path.append({str(tmp_path)!r})
        with pytest.warns(UserWarning, match="no flash_attn.ops.triton.layer_norm, so that module is the installed"):
            import flash_attn.ops.triton.layer_norm
        assert flash_attn.ops.triton.layer_norm.flash_attn_func is flash_attn_func
    """)


@pytest.mark.skipif(not find_spec("xformers"), reason="skipped without xformers")
def test_xformers_runs_on_us():
    run_python("""
        import torch
        import undivided
        undivided.flash_attn.install()
        from xformers.ops.fmha import flash

        assert flash.FLASH_VERSION == undivided.flash_attn.__version__
        inputs = [torch.randn(2, 9, 4, 16, requires_grad=True) for _ in "qkv"]
        expected = torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in inputs), is_causal=True
        ).transpose(1, 2)
        gradients = torch.autograd.grad(expected.sin().sum(), inputs)
        # Its operators are for GPUs, so these are the functions behind them.
        forward, backward = flash._flash_fwd._init_fn, flash._flash_bwd._init_fn
        for offsets in None, torch.tensor([0, 9, 18], dtype=torch.int32):
            tensors = [x.detach() if offsets is None else x.detach().flatten(0, 1) for x in inputs]
            settings = 9, 9, 0.0, 0.25, True, -1, -1
            out, lse, state = forward(*tensors, offsets, offsets, None, *settings, False, None)
            found = backward(True, out.cos(), *tensors, out, lse, offsets, offsets, *settings, state)
            torch.testing.assert_close([x.view(expected.shape) for x in (out, *found)], [expected, *gradients])
    """)


@pytest.mark.gpu
def test_transformers_flash_implementations_run_on_us():
    run_python(f"""
        import sys
        import undivided
        undivided.flash_attn.install()
        sys.path.append({str(Path(__file__).parent)!r})
        from models import assert_close_to_eager, tiny, tokens_and_padding

        tokens, used = tokens_and_padding("left", "cuda")
        found = [
            tiny("mistral", "cuda", name).half()(tokens, attention_mask=used).logits[used.bool()]
            for name in ("eager", "flash_attention_2", "flash_attention_3")
        ]
        assert_close_to_eager(found[1:], found[:1] * 2, 2e-2)
    """)
