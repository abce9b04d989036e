"""Lets `mx.grad`, `mx.jvp` and `mx.vmap` go through a custom kernel, by way of an equal graph."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

Function = Callable[..., Sequence[mx.array]]


def transformed_as(kernel: Function, graph: Function) -> Function:
    """`kernel`, with the derivatives and the vmap of `graph`. Both take two arrays or more."""
    function: Any = mx.custom_function(lambda *arrays: list(kernel(*arrays)))

    def of_some(primals: Sequence[mx.array], chosen: list[int]) -> Function:
        def restricted(*some: mx.array) -> Sequence[mx.array]:
            given = dict(enumerate(primals)) | dict(zip(chosen, some, strict=True))
            return graph(*given.values())

        return restricted

    @function.vjp
    def backward(primals: Any, cotangents: Any, outputs: Any) -> list[mx.array]:
        inputs, results = _floats(primals), _floats(outputs)
        restricted = of_some(primals, inputs)
        _, found = mx.vjp(
            lambda *some: list(map(restricted(*some).__getitem__, results)),
            [primals[i] for i in inputs],
            [cotangents[i] for i in results],
        )
        by_position = dict(zip(inputs, found, strict=True))
        return [by_position.get(i, mx.zeros_like(primal)) for i, primal in enumerate(primals)]

    @function.jvp
    def forward(primals: Any, tangents: Any) -> list[mx.array]:
        moving = [i for i in _floats(primals) if tangents[i] is not None]
        chosen = [primals[i] for i in moving], [tangents[i] for i in moving]
        return mx.jvp(of_some(primals, moving), *chosen)[1]

    @function.vmap
    def mapped(inputs: Any, axes: Any) -> tuple[list[mx.array], list[int]]:
        # An input that is the same for the whole batch can come with a batch axis of length 1.
        pairs = [
            (a.squeeze(axis), None) if axis is not None and a.shape[axis] == 1 else (a, axis)
            for a, axis in zip(inputs, axes, strict=True)
        ]
        if any(axis is not None for _, axis in pairs):
            inputs, axes = zip(*pairs, strict=True)
        outputs = list(mx.vmap(graph, tuple(axes))(*inputs))
        return outputs, [0] * len(outputs)

    return function


def as_linear_map(forward: Callable[..., Any], transposed: Callable[..., Any]) -> Any:
    """`forward(x, integers)`, which is linear in x, with derivatives that call the two given."""
    function = mx.custom_function(forward)
    function.vjp(lambda given, back, _: (transposed(back, given[1]), mx.zeros_like(given[1])))
    function.jvp(lambda given, tangents: forward(tangents[0], given[1]))
    return function


def _floats(arrays: Sequence[mx.array]) -> list[int]:
    return [i for i, array in enumerate(arrays) if mx.issubdtype(array.dtype, mx.floating)]
