"""Every architecture that the installed transformers can build small, against its eager attention.

`pytest -s` prints the counts. UNDIVIDED_ARCHITECTURES=llama,bert picks model types.
"""

import contextlib
import logging
import multiprocessing
import os
import re
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import transformers
import undivided
from architectures import build, is_small, model_classes, scenarios, small_configs
from undivided._dropin import fallback

undivided.transformers.register()


def eager_results(kind, class_name):
    """A model's class, a small config, and what eager attention gives in the scenarios that it can run."""
    with contextlib.suppress(Exception):
        model_class = getattr(transformers, class_name)
        for make_config in small_configs(kind):
            with contextlib.suppress(Exception):
                if not is_small(model_class, config := make_config()):
                    continue
                model, results = build(model_class, config, "eager"), {}
                for name, run in scenarios(model).items():
                    with contextlib.suppress(Exception):
                        torch.manual_seed(2)
                        if (expected := run(model, False)).isfinite().all():
                            results[name] = run, expected
                if results:
                    return model_class, config, results
    return None


def verdict(model_class, config, results, kernel_calls):
    """Raises unless the model is right, or is refused or warned of by name."""
    kernel_calls.clear()
    fallback._warned.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model = build(model_class, config, "undivided")
            found = {}
            for name, (run, _) in results.items():
                torch.manual_seed(2)
                found[name] = run(model, True)
        except ValueError as error:
            if re.match(r"[A-Z]\w+ picks .* undivided", str(error)):
                return "refused"
            raise
    messages = [str(x.message) for x in caught if str(x.message).startswith("undivided cannot")]
    names = {type(x).__name__ for x in model.modules()}
    is_named = any(name in message for name in names for message in messages)
    for name, (_, expected) in results.items():
        # Eager attention ignores the offsets too.
        if name == "packed by offsets" and is_named:
            continue
        error = (found[name] - expected).abs().max() / expected.abs().max()
        assert found[name].shape == expected.shape and not error > 1e-3, f"{name}: off by {error:.2g} of the largest"
        assert found[name].isfinite().all(), f"{name}: not finite"
    assert kernel_calls or is_named, "accepted, but neither called nor warned of"
    return "right" if kernel_calls and not messages else "right, with a warning" if kernel_calls else "warned of"


@torch.no_grad()
def examine(kind, class_name):
    """In a worker: the verdict, and the scenarios or the fault."""
    if (prepared := eager_results(kind, class_name)) is None:
        return "not built", []
    try:
        return verdict(*prepared, examine.kernel_calls), list(prepared[2])
    except Exception as error:
        return "wrong", f"{kind}: {type(error).__name__}: {error}".splitlines()[0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_each_architecture_is_right_or_is_refused_or_warned_of(kernel_calls, monkeypatch, caplog):
    # Some default configs name a backbone on the hub.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    caplog.set_level(logging.CRITICAL, "transformers")
    picked, examine.kernel_calls = os.environ.get("UNDIVIDED_ARCHITECTURES"), kernel_calls
    classes = {kind: name for kind, name in model_classes().items() if not picked or kind in picked.split(",")}
    # Forked workers inherit the patches above. One thread each keeps them out of the parent's OpenMP pool.
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork"), torch.set_num_threads, (1,)) as workers:
        found = dict(zip(classes, workers.map(examine, classes, classes.values()), strict=True))
    counts = Counter(name for name, _ in found.values())
    ran = Counter(scenario for name, scenarios in found.values() if name != "wrong" for scenario in scenarios)
    print(f"\ntransformers {transformers.__version__}: {dict(ran)}")
    for name, count in counts.most_common():
        print(f"{count} {name}:", *(kind for kind in found if found[kind][0] == name))
    if counts["wrong"]:
        pytest.fail("\n".join(fault for name, fault in found.values() if name == "wrong"), pytrace=False)
    # A change in transformers that kept most models from being built would otherwise pass.
    assert picked or counts["right"] >= 150
