"""Runs a model of transformers without weights, and watches how its layers turn a query.

The model is built from its own config and runs its own `forward`. Its weights are zeros that take
no memory. Where a layer calls its rotary function, random vectors are put through the same call.
"""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import re
import sys
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import transformers

TOKENS = 7
ROTARY_FUNCTION = re.compile(r"apply_(?!.*vision).*(rotary|rope)")
ROTARY_MODULE = re.compile(r"Rotary|RoFormerSinusoidal")
ATTENTION = re.compile(r"(Attention|MLA)$")
# These turn nothing, and would take gigabytes.
HEAVY_MODULE = re.compile(r"(Experts|Mixer|MambaLayer|DeltaNet|DeltaAttention|LinearAttention)$")
# These choose which keys a layer attends to, and have heads of their own.
SELECTOR = re.compile(r"Indexer|Compressor")


class Rotation(NamedTuple):
    """`x` became `y`, both [TOKENS, channels]. `positions` is [TOKENS] or [axes, TOKENS]."""

    positions: np.ndarray
    x: np.ndarray
    y: np.ndarray


class NotComparableError(Exception):
    """transformers gives no rotated vectors for this config."""


def modeling_of(config_class):
    """The module with the models of this config, or None."""
    name = _modeling_name(config_class)
    if importlib.util.find_spec(name) is None:
        borrowed = _borrowed_model(config_class)
        return borrowed and inspect.getmodule(borrowed)
    return importlib.import_module(name)


def _borrowed_model(config_class):
    """A few model types have only a config, and run on the code of another."""
    if importlib.util.find_spec(_modeling_name(config_class)):
        return None
    return transformers.MODEL_MAPPING.get(config_class, None)


def _modeling_name(config_class):
    return config_class.__module__.replace(".configuration_", ".modeling_")


def rotations_of(config, farthest):
    """For each layer, its Rotation or None. The last token is at the position `farthest`."""
    modeling, failures = modeling_of(type(config)), []
    for model_class in _models_of(type(config), modeling):
        watch = _Watch(farthest)
        try:
            with watch.over(modeling), torch.no_grad():
                return watch.run(_without_weights(model_class, config))
        except Exception as error:
            failures.append(f"{type(error).__name__}: {error}")
    raise NotComparableError(failures[0] if failures else "no model takes this config")


def _models_of(config_class, modeling):
    """The bare model of a config, which has no head, and others to try if that does not run."""

    def takes_the_config(model):
        annotation = getattr(model.__init__, "__annotations__", {}).get("config")
        own = config_class in (getattr(model, "config_class", None), annotation)
        return own or model is _borrowed_model(config_class)

    models = [
        model
        for name, model in (vars(modeling) if modeling else {}).items()
        if inspect.isclass(model)
        and re.search(r"(?<!PreTrained)(Model|Encoder|Decoder|Transformer)$", name)
        and takes_the_config(model)
    ]
    return sorted(models, key=lambda model: not model.__name__.endswith("Model"))


def _without_weights(model_class, config):
    config._attn_implementation = "eager"
    with (
        torch.device("meta"),
        mock.patch.object(transformers.PreTrainedModel, "init_weights", lambda _: None),
        mock.patch.object(torch.nn.Linear, "reset_parameters", lambda _: None),
    ):
        model = model_class(config).eval()
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if tensor is not None and tensor.is_meta:
                    tensors[name] = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
        if HEAVY_MODULE.search(type(module).__name__):
            module.forward = lambda hidden_states, *_, **__: torch.zeros_like(hidden_states)
    return model


class _Watch:
    def __init__(self, farthest):
        self.farthest, self.layer, self.seen = farthest, None, {}
        self.positions = np.arange(TOKENS)

    @contextlib.contextmanager
    def over(self, modeling):
        def linear(x, weight, bias=None):
            return x.new_zeros(*x.shape[:-1], len(weight))

        with contextlib.ExitStack() as patches:
            patches.enter_context(mock.patch("torch.nn.functional.linear", linear))
            for name, value in list(vars(modeling).items()):
                if inspect.isclass(value) and ROTARY_MODULE.search(name):
                    build = _on_the_cpu(value.__init__)
                    patches.enter_context(mock.patch.object(value, "__init__", build))
                elif ROTARY_FUNCTION.match(name):
                    patches.enter_context(mock.patch.object(modeling, name, self._watched(value)))
            yield

    def run(self, model):
        rotaries = [m for m in model.modules() if ROTARY_MODULE.search(type(m).__name__)]
        for rotary in rotaries:
            rotary.register_forward_pre_hook(self._choose_positions, with_kwargs=True)
        layers = _layers_of(model)
        for index, layer in enumerate(layers):
            layer.register_forward_pre_hook(lambda *_, index=index: setattr(self, "layer", index))
        try:
            model(input_ids=torch.ones((1, TOKENS), dtype=torch.long), use_cache=False)
        except Exception:
            # The model takes sound or another model's output, so its layers are called one by one.
            for index, layer in enumerate(layers):
                self.layer = index
                self._attend(layer, rotaries, model.config)
            if not self.seen:
                raise
        return [self.seen.get(index) for index in range(len(layers))]

    def _attend(self, layer, rotaries, config):
        attention = next((m for m in layer.modules() if ATTENTION.search(type(m).__name__)), None)
        if attention is None or self.layer in self.seen or not rotaries:
            return
        x, positions = torch.zeros(1, TOKENS, config.hidden_size), torch.arange(TOKENS)[None]
        rotary = next((r for r in rotaries if getattr(r, "config", None) is config), rotaries[0])
        by_type = "layer_type" in inspect.signature(rotary.forward).parameters
        turns = rotary(x, positions, *([config.layer_types[self.layer]] if by_type else []))
        offer = {"position_embeddings": turns, "position_ids": positions, "attention_mask": None}
        offer |= {"context_hidden_states": x[:, :0], "shared_kv_states": {}}
        offer |= {"encoder_hidden_states": x, "merged_attention_mask": None}
        takes = inspect.signature(attention.forward).parameters
        attention(x, **{name: value for name, value in offer.items() if name in takes})

    def _choose_positions(self, rotary, args, kwargs):
        call = inspect.signature(rotary.forward).bind(*args, **kwargs)
        # DeepSeek V4 also turns summaries of blocks of tokens, of which there are fewer.
        if (
            "position_ids" not in call.arguments
            or call.arguments["position_ids"].shape[-1] != TOKENS
        ):
            return None
        line = np.linspace(0, self.farthest, TOKENS).astype(int)
        axes = _axes_of(rotary)
        self.positions = np.stack([line // (1 + axis) for axis in range(axes)]) if axes else line
        call.arguments["position_ids"] = torch.tensor(self.positions).unsqueeze(-2)
        return call.args, call.kwargs

    def _watched(self, function):
        def watched(query, *args, **kwargs):
            caller = sys._getframe(1).f_locals.get("self")
            if self.layer not in self.seen and not SELECTOR.search(type(caller).__name__):
                x = torch.rand(query.shape, generator=torch.Generator().manual_seed(0)) + 0.5
                y = function(x, *args, **kwargs)
                x, y = _one_head(x), _one_head(y[0] if isinstance(y, tuple) else y)
                self.seen[self.layer] = Rotation(
                    self.positions, *_whole_head(x, _in_the_order_of(x, y), query, caller)
                )
            return function(query, *args, **kwargs)

        return watched


def _on_the_cpu(build):
    @functools.wraps(build)
    def built(*args, **kwargs):
        with torch.device("cpu"):
            build(*args, **kwargs)

    return built


def _layers_of(model):
    stacks = [
        (name.count("."), -len(stack), index, stack)
        for index, (name, stack) in enumerate(model.named_modules())
        if isinstance(stack, torch.nn.ModuleList)
        and any(ATTENTION.search(type(m).__name__) for m in stack.modules())
    ]
    return min(stacks)[-1]


def _axes_of(rotary):
    """How many coordinates a position has for this module, or 0 if it is a plain number."""
    expands = re.search(r"position_ids\.expand\((\w+)", _source_of(type(rotary)))
    if not expands:
        return 0
    return int(expands[1]) if expands[1].isdigit() else len(rotary.mrope_section)


_source_of = functools.cache(inspect.getsource)


def _one_head(heads):
    tokens = list(heads.shape[:-1]).index(TOKENS)
    return heads.movedim(tokens, -2).reshape(-1, TOKENS, heads.shape[-1])[0].double().numpy()


def _in_the_order_of(x, y):
    """Undo DeepSeek's sorting of the result into even and odd channels.

    Queries and keys are sorted alike, so no score changes. The first token shows whether it was
    done, because position 0 turns nothing.
    """
    order = np.r_[0 : x.shape[1] : 2, 1 : x.shape[1] : 2]
    return y[:, np.argsort(order)] if np.ptp(y[0] / x[0, order]) < 1e-5 else y


def _whole_head(x, y, query, attention):
    """Put back the channels that the layer cut off before it called its rotary function."""
    head = getattr(attention, "qk_head_dim", None) or getattr(attention, "head_dim", 0)
    cut = max(head - x.shape[1], 0)
    # LongCat scales its part of the head first, which hides from the tensor where it came from.
    last = query.storage_offset() or hasattr(attention, "mla_scale_q_lora")
    sides = (cut, 0) if last else (0, cut)
    return (np.pad(rows, [(0, 0), sides], constant_values=1) for rows in (x, y))
