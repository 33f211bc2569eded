"""Checks each model that is given our name: which of its layers call us, and which of those read the text."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch.nn import Module
from transformers import AttentionInterface, PreTrainedModel

from .._torch import constant_when_compiled

NAME = "undivided"
OffsetsRule = Literal["apply", "ignore", "warn"]


@functools.cache
def watch_models() -> None:
    """transformers accepts a registered name for any model, and has no hook, so these methods get one."""
    post_init, set_implementation = PreTrainedModel.post_init, PreTrainedModel.set_attn_implementation
    get_implementation = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(get_implementation)
    def checked_get(model: Any, *arguments: Any, **keywords: Any) -> Any:
        name = get_implementation(model, *arguments, **keywords)
        if name == NAME:
            _refuse_in_tables(type(model))
        return name

    @functools.wraps(post_init)
    def checked_post_init(model: Any, *arguments: Any, **keywords: Any) -> None:
        post_init(model, *arguments, **keywords)
        if (parts := _parts_with_our_name(model)) and not _is_part_of_another(model):
            _check(model, parts)

    @functools.wraps(set_implementation)
    def checked_set(model: Any, attn_implementation: Any, *arguments: Any, **keywords: Any) -> None:
        set_implementation(model, attn_implementation, *arguments, **keywords)
        if parts := _parts_with_our_name(model):
            _check(model, parts)
        elif attn_implementation == NAME:
            _warn_of(model, "transformers does not switch its implementation once it is built, so it keeps its own")

    PreTrainedModel.get_correct_attn_implementation = checked_get
    PreTrainedModel.post_init = checked_post_init
    PreTrainedModel.set_attn_implementation = checked_set


def offsets_rule(layer: Module) -> OffsetsRule:
    """What to do with the caller's `cu_seq_lens_q`."""
    return getattr(layer, "_undivided_offsets", "apply")


def warn_of_offsets(module: Module) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(
            f"undivided cannot apply cu_seq_lens_q in {type(module).__name__}, so as in eager attention only the "
            "mask keeps its sequences apart",
            stacklevel=1,
        )


@constant_when_compiled
def eager_function(layer_type: type) -> Callable[..., Any] | None:
    """The function that a layer calls under `attn_implementation="eager"`."""
    found = (x for name, x in _globals_used(layer_type).items() if "eager" in name and inspect.isfunction(x))
    return next(found, None)


def _refuse_in_tables(model_type: type) -> None:
    """Older models look a layer's class up by the implementation's name, and would raise a bare KeyError."""

    def refuse(names: list[str], *arguments: object, **keywords: object) -> None:
        raise ValueError(
            f"{model_type.__name__} picks its attention layers by name from a table of its own, so it cannot call "
            f"undivided; expected one of {names} as attn_implementation, got {NAME!r}"
        )

    for name, table in vars(sys.modules.get(model_type.__module__, model_type)).items():
        if name.endswith("ATTENTION_CLASSES") and isinstance(table, dict):
            table[NAME] = functools.partial(refuse, [key for key in table if key != NAME])


def _parts_with_our_name(model: Any) -> list[Any]:
    return [x for x in model.modules() if isinstance(x, PreTrainedModel) and x.config._attn_implementation == NAME]


def _is_part_of_another(model: Any) -> bool:
    """Whether an enclosing model is being built. It is checked as a whole, since its parts may share a config."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(owner, PreTrainedModel) and owner is not model:
            return True
    return False


def _check(model: Any, parts: list[Any]) -> None:
    _mark_layers(model, "warn" if getattr(model.config, "is_encoder_decoder", False) else "apply", "apply")
    if _drops_keywords(model) and _warn_if_packed not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_warn_if_packed, with_kwargs=True)
    callers = {id(part.config) for part in parts if any(calls_us(type(layer)) for layer in part.modules())}
    left = [part for part in parts if id(part.config) not in callers]
    for part in left:
        # Its own attention expects eager's masks.
        part.config._attn_implementation_internal = "eager"
    # A part with no attention at all, such as a convolutional codec, loses nothing.
    named = [x for x in left if any("Attention" in type(layer).__name__ for layer in x.modules())]
    for part in named if callers else [model]:
        _warn_of(part, "no layer of it calls transformers' attention interface, so its eager attention runs")


def _warn_of(model: Any, reason: str) -> None:
    warnings.warn(f"undivided cannot run the attention of {type(model).__name__}: {reason}", stacklevel=1)


def _mark_layers(module: Module, for_text: OffsetsRule, rule: OffsetsRule) -> None:
    """The offsets count the text's tokens. An encoder and a decoder cannot both be meant."""
    if isinstance(module, PreTrainedModel):
        rule = for_text if "input_ids" in inspect.signature(module.forward).parameters else "ignore"
    if calls_us(type(module)):
        vars(module)["_undivided_offsets"] = rule
    for child in module.children():
        _mark_layers(child, for_text, rule)


def _drops_keywords(module: Module, is_dropped: bool = False) -> bool:
    """Whether the caller's offsets never get to some layer that they are meant for."""
    forward = inspect.unwrap(type(module).forward)
    if not forward.__module__.startswith("torch.") and inspect.isfunction(forward):
        is_dropped = is_dropped or not _uses_keywords(forward)
    if calls_us(type(module)):
        return is_dropped and offsets_rule(module) != "ignore"
    return any(_drops_keywords(child, is_dropped) for child in module.children())


@functools.cache
def _uses_keywords(function: Callable[..., Any]) -> bool:
    name = inspect.getfullargspec(function).varkw
    # From Python 3.13, one instruction may load two names.
    loaded = (x.argval if isinstance(x.argval, tuple) else (x.argval,) for x in dis.get_instructions(function))
    return name is not None and any(name in names for names in loaded)


def _warn_if_packed(model: Any, arguments: object, keywords: dict[str, Any]) -> None:
    if keywords.get("cu_seq_lens_q") is not None and model.config._attn_implementation == NAME:
        warn_of_offsets(model)


def calls_us(layer_type: type) -> bool:
    return any(isinstance(value, AttentionInterface) for value in _globals_used(layer_type).values())


@functools.cache
def _globals_used(layer_type: type) -> dict[str, Any]:
    """By a layer's methods, and by the functions of their own module that they call."""
    classes = [x for x in layer_type.__mro__ if not x.__module__.startswith("torch.") and x is not object]
    waiting = [] if issubclass(layer_type, PreTrainedModel) else [y for x in classes for y in vars(x).values()]
    used: dict[str, Any] = {}
    while waiting:
        function = waiting.pop()
        function = inspect.unwrap(function) if inspect.isfunction(function) else None
        if not inspect.isfunction(function):
            continue
        for name in function.__code__.co_names:
            if name in function.__globals__ and name not in used:
                used[name] = value = function.__globals__[name]
                if inspect.isfunction(value) and value.__module__ == function.__module__:
                    waiting.append(value)
    return used
