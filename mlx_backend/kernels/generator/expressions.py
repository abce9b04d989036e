"""MLX's primitives and dtypes in C. Whatever starts with `refopt::` is in the launchers' headers.

A 16-bit float is held as its bits, and can only be converted, selected and stored.
"""

import math
from typing import Any

import mlx.core as mx

from mlx_backend.kernels.dtypes import dtype_name


class UnsupportedError(Exception):
    """The function does something that no generated kernel can."""


SIXTEEN_BIT_FLOATS = (mx.bfloat16, mx.float16)
# These change a shape or a gradient, and no value.
IDENTITIES = {"Broadcast", "Reshape", "Flatten", "Unflatten", "Squeeze", "ExpandDims", "Full"}
IDENTITIES |= {"StopGradient", "Copy"}

# A key is a primitive's name, followed by its arguments if they matter.
EXPRESSIONS: dict[tuple[Any, ...], str] = {
    ("Add",): "{0} + {1}",
    ("Subtract",): "{0} - {1}",
    ("Multiply",): "refopt::multiply({0}, {1})",
    ("Square",): "refopt::multiply({0}, {0})",
    ("Divide",): "{0} / {1}",
    ("Negative",): "-{0}",
    ("Abs",): "refopt::abs({0})",
    ("Sign",): "int({0} > 0) - int({0} < 0)",
    ("Maximum",): "refopt::unless_nan({0}, {0} > {1} ? {0} : {1})",
    ("Minimum",): "refopt::unless_nan({0}, {0} < {1} ? {0} : {1})",
    ("Select",): "{0} ? {1} : {2}",
    ("Equal", False): "{0} == {1}",
    ("NotEqual",): "{0} != {1}",
    ("Less",): "{0} < {1}",
    ("LessEqual",): "{0} <= {1}",
    ("Greater",): "{0} > {1}",
    ("GreaterEqual",): "{0} >= {1}",
    ("BitwiseBinary", 0): "{0} & {1}",
    ("BitwiseBinary", 1): "{0} | {1}",
    ("BitwiseBinary", 2): "{0} ^ {1}",
    ("BitwiseBinary", 3): "{0} << {1}",
    ("BitwiseBinary", 4): "{0} >> {1}",
    ("Sqrt", False): "refopt::sqrt({0})",
    ("Sqrt", True): "1.0f / refopt::sqrt({0})",
    ("Round",): "refopt::rint({0})",
    ("Floor",): "refopt::floor({0})",
    ("Ceil",): "-refopt::floor(-{0})",
    ("LogicalAnd",): "{0} & {1}",
    ("LogicalOr",): "{0} | {1}",
    ("LogicalNot",): "!{0}",
    ("Power",): "refopt::pow({0}, {1})",
    ("Exp",): "refopt::exp({0})",
    ("Log", 2): "refopt::log({0})",
    ("Sigmoid",): "1.0f / (1.0f + refopt::exp(-{0}))",
    ("Tanh",): "refopt::tanh({0})",
    ("Expm1",): "refopt::expm1({0})",
    ("Log1p",): "refopt::log1p({0})",
    ("Sinh",): "refopt::sinh({0})",
}
# For signed numbers, MLX rounds a quotient down and C rounds it toward zero.
UNSIGNED_EXPRESSIONS = {("FloorDivide",): "{0} / {1}", ("Remainder",): "{0} % {1}"}
# By MLX's number for the reduction. A maximum of floats would have to pass NaNs on.
REDUCTIONS = {(2, mx.float32): "sum", (5, mx.int32): "max"}


def stored_type(dtype: mx.Dtype) -> str:
    """The type of an element in memory."""
    if dtype in (mx.float64, mx.complex64):
        raise UnsupportedError(f"it computes in {dtype_name(dtype)}")
    if dtype in SIXTEEN_BIT_FLOATS:
        return f"refopt::stored_{dtype_name(dtype)}"
    return {mx.float32: "float", mx.bool_: "bool"}.get(dtype, f"{dtype_name(dtype)}_t")


def held_type(dtype: mx.Dtype) -> str:
    """The type of a variable."""
    return "uint16_t" if dtype in SIXTEEN_BIT_FLOATS else stored_type(dtype)


def constant(array: mx.array) -> str:
    """A scalar, exactly."""
    if array.size != 1 or array.dtype in SIXTEEN_BIT_FLOATS:
        raise UnsupportedError(f"it has a constant of shape {array.shape} and {array.dtype}")
    value: Any = array.item()
    if not isinstance(value, float):
        return str(int(value)) + ("ul" if value >= 2**32 else "u" if value >= 2**31 else "")
    if math.isfinite(value):
        return f"{value:.9e}f"
    return f"refopt::bit_cast<float>({array.view(mx.uint32).item()}u)"


def expression(name: str, arguments: list[Any], inputs: list[mx.Dtype], output: mx.Dtype) -> str:
    """An elementwise primitive, with {0}, {1} and so on for its operands."""
    if name == "AsType":
        wide = f"refopt::from_{dtype_name(inputs[0])}({{0}})"
        text = wide if inputs[0] in SIXTEEN_BIT_FLOATS else "{0}"
        return f"refopt::to_{dtype_name(output)}({text})" if output in SIXTEEN_BIT_FLOATS else text
    if name == "View" and inputs[0].size == output.size:
        return f"refopt::bit_cast<{held_type(output)}>({{0}})"
    table = EXPRESSIONS | (UNSIGNED_EXPRESSIONS if output in (mx.uint32, mx.uint64) else {})
    found = next((text for key, text in table.items() if key == (name, *arguments)), None)
    is_integer_power = name == "Power" and output != mx.float32
    if found is None or is_integer_power or (name != "Select" and inputs[0] in SIXTEEN_BIT_FLOATS):
        raise UnsupportedError(f"it uses {name} on {dtype_name(inputs[0])}")
    return found
