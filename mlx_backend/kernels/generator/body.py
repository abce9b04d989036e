"""Prints a traced function as the body of a kernel.

The body works out the scalars, and then goes through its rows in small blocks. It passes along
each row once for each round of sums that depend on one another, and once more to store the
results. Between the passes it works out the values that belong to a whole row.

A launcher puts before it the constants `WIDTH` and `WHOLE_ROWS`, the variables `member`, `tag`,
`size` and `first_row`, and a pointer `in_name` or `out_name` to the member's part of each array.
The other names in capitals are macros of its header, which say which rows and columns are this
thread's.
"""

import functools
from collections.abc import Iterable, Iterator

import mlx.core as mx

from mlx_backend.kernels.generator.expressions import SIXTEEN_BIT_FLOATS, held_type, stored_type
from mlx_backend.kernels.generator.kernel import Kernel, Role
from mlx_backend.kernels.generator.program import Level, Output, Value, buffer_name, traced

# A later pass needs values of an earlier one. A row this short keeps them in registers, and a
# longer one computes them again.
WIDEST_HELD = 256

# Where each starts, and how it takes in one more value.
REDUCTIONS = {"sum": ("0.0f", "{0} + {1}"), "max": ("-2147483647 - 1", "{0} > {1} ? {0} : {1}")}


@functools.lru_cache(maxsize=512)
def body_of(kernel: Kernel) -> str:
    """The source that every device runs."""
    return "\n".join(_Printer(kernel).lines())


class _Printer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, outputs = kernel, traced(kernel)
        self.per_member = {k: o for k, o in outputs.items() if kernel.role_of(k) is Role.PER_MEMBER}
        self.outputs = {k: output for k, output in outputs.items() if k not in self.per_member}
        self.values = _in_order(output.value for output in outputs.values())
        self.names = {value: f"v{number}" for number, value in enumerate(self.values)}

    def lines(self) -> Iterator[str]:
        yield from (self._computed(value) for value in self.values if value.level is Level.SCALAR)
        if stores := [self._stored(name, output) for name, output in self.per_member.items()]:
            yield from _block("if (first_row == 0 && FIRST_LANE)", stores)
        yield from _block("FOR_BLOCKS", self._one_block())

    def _one_block(self) -> Iterator[str]:
        of_row = [value for value in self.values if value.level is Level.ROW]
        last = max(output.value.passes_needed for output in self.outputs.values())
        rounds = [
            [v for v in of_row if v.reduces and v.passes_needed == i + 1] for i in range(last)
        ]
        stored = {name: output for name, output in self.outputs.items() if not output.per_row}
        wanted = [[total.operands[0] for total in totals] for totals in rounds]
        passes, held = self._passes([*wanted, [output.value for output in stored.values()]])
        for value in of_row:
            yield f"{held_type(value.dtype)} {self.names[value]}[BLOCK];"
        for value in held:
            yield f"{held_type(value.dtype)} held_{self.names[value]}[BLOCK][COLUMNS_HELD];"
        for number, lines in enumerate(passes):
            if ready := [v for v in of_row if v.passes_needed == number and not v.reduces]:
                yield from _for_rows("omp simd", map(self._computed, ready))
            if number < last:
                yield from self._along_rows(self._reducing(rounds[number], lines))
            elif stored:
                stores = [self._stored(name, output) for name, output in stored.items()]
                yield from self._along_rows(_block("FOR_COLUMNS(omp simd)", lines + stores))
        if stores := [self._stored(k, o) for k, o in self.outputs.items() if k not in stored]:
            yield from _block("if (FIRST_LANE)", _for_rows("", stores))

    def _read(self, value: Value) -> str:
        return self.names[value] + "[at]" * (value.level is Level.ROW)

    def _computed(self, value: Value) -> str:
        text, kind = value.text.format(*map(self._read, value.operands)), held_type(value.dtype)
        if kind == "bool" and value.level is Level.SCALAR:
            return f"SCALAR_FLAG({self.names[value]}, {text});"
        declaration = "" if value.level is Level.ROW else f"const {kind} "
        return f"{declaration}{self._read(value)} = {kind}({text});"

    def _passes(self, wanted: list[list[Value]]) -> tuple[list[list[str]], list[Value]]:
        """The statements of each pass, and the values that one pass holds for another."""
        passes: list[list[str]] = []
        computed_in: dict[Value, list[str]] = {}
        held: list[Value] = []
        for results in wanted:
            passes.append(lines := [])
            earlier = dict(computed_in)
            for value in _in_order(results, stop=earlier, level=Level.ELEMENT):
                name = self.names[value]
                if value not in earlier:
                    lines.append(self._computed(value))
                    # A comparison is quicker to repeat, and g++ vectorizes no load of a bool.
                    is_costly = value.operands and value.dtype != mx.bool_
                    if is_costly and self.kernel.width <= WIDEST_HELD:
                        computed_in[value] = lines
                    continue
                lines.append(f"const {held_type(value.dtype)} {name} = held_{name}[at][turn];")
                if value not in held:
                    held.append(value)
                    earlier[value].append(f"held_{name}[at][turn] = {name};")
        return passes, held

    def _along_rows(self, lines: Iterable[str]) -> list[str]:
        start = [
            "const int64_t first = row * WIDTH;",
            "const int width = WHOLE_ROWS || size - first >= WIDTH ? WIDTH : int(size - first);",
        ]
        for name, operand in self.kernel.operands.items():
            if operand.strided and operand.role is Role.SEPARATE:
                start += _located(name)
        return _for_rows("", [*start, *lines])

    def _reducing(self, totals: list[Value], lines: list[str]) -> Iterator[str]:
        clauses, steps, ends = [], [], []
        for total in totals:
            name, (start, step) = f"total_{self.names[total]}", REDUCTIONS[total.text]
            yield f"{held_type(total.dtype)} {name} = {start};"
            clauses.append(f"reduction({'+' if total.text == 'sum' else 'max'}:{name})")
            steps.append(f"{name} = {step.format(name, self._read(total.operands[0]))};")
            ends.append(f"ACROSS_LANES({name}, {step.format(name, 'other')});")
            ends.append(f"{self._read(total)} = {name};")
        # A compiler needs permission to reorder a sum of floats. A maximum it does better unasked.
        hint = f"omp simd {' '.join(clauses)}" if any(t.text == "sum" for t in totals) else ""
        yield from _block(f"FOR_COLUMNS({hint})", lines + steps) + ends

    def _stored(self, name: str, output: Output) -> str:
        text, dtype = self._read(output.value), output.value.dtype
        if dtype in SIXTEEN_BIT_FLOATS:
            text = f"refopt::bit_cast<{stored_type(dtype)}>({text})"
        at = "0" if name in self.per_member else "row" if output.per_row else "first + column"
        return f"out_{name}[{at}] = {text};"


def _in_order(
    results: Iterable[Value], stop: Iterable[Value] = (), level: Level = Level.SCALAR
) -> list[Value]:
    """The values of this level or above that the results need, each after its operands."""
    ordered: dict[Value, None] = {}
    ends = set(stop)

    def visit(value: Value) -> None:
        if value not in ordered and value.level >= level:
            for operand in () if value in ends else value.operands:
                visit(operand)
            ordered[value] = None

    for result in results:
        visit(result)
    return list(ordered)


def _located(name: str) -> list[str]:
    """Where a row of a strided input begins, and how far apart its columns are."""
    buffer = buffer_name(name)
    return [
        f"const int64_t stride_{name} = {buffer}_strides[{buffer}_ndim - 1];",
        f"int64_t first_{name} = 0;",
        f"uint32_t rest_{name} = uint32_t(row);",
        *_block(
            f"for (int axis = {buffer}_ndim - 2; axis >= 0; axis--)",
            [
                f"const uint32_t length = uint32_t({buffer}_shape[axis]);",
                f"first_{name} += int64_t(rest_{name} % length) * {buffer}_strides[axis];",
                f"rest_{name} /= length;",
            ],
        ),
    ]


def _for_rows(hint: str, lines: Iterable[str]) -> list[str]:
    return _block(f"FOR_ROWS({hint})", ["const int64_t row = block + at;", *lines])


def _block(head: str, lines: Iterable[str]) -> list[str]:
    return [head + " {", *(f"  {line}" for line in lines), "}"]
