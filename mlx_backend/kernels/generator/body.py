"""Prints a traced function as the body of a kernel.

The body works out the scalars, and then goes through its rows. It passes along each row once for
each round of sums that depend on one another, and once more to store the results.

A launcher puts before it: the constants `WIDTH` and `WHOLE_ROWS`; `member`, `tag` and `size`; a
pointer `in_name` or `out_name` to the member's part of each array; and the macros `FOR_ROWS`,
`FOR_COLUMNS`, `COLUMNS_HELD`, `ACROSS_LANES` and `FIRST_LANE`, which say which rows and columns are
this thread's.
"""

import functools
from collections.abc import Iterable, Iterator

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
    outputs = traced(kernel)
    values = _in_order(output.value for output in outputs.values())
    printer = _Printer(values, holds=kernel.width <= WIDEST_HELD)
    rows = ["const int64_t first = row * WIDTH;"]
    rows += ["const int width = WHOLE_ROWS || size - first >= WIDTH ? WIDTH : int(size - first);"]
    for name, operand in kernel.operands.items():
        if operand.strided and operand.role is Role.SEPARATE:
            rows += _located(name)
    rows += printer.row(outputs)
    scalars = [printer.declared(value) for value in values if value.level is Level.SCALAR]
    return "\n".join([*scalars, *_block("FOR_ROWS", rows)])


class _Printer:
    def __init__(self, values: list[Value], holds: bool) -> None:
        self.values, self.holds = values, holds
        self.names = {value: f"v{number}" for number, value in enumerate(values)}

    def declared(self, value: Value) -> str:
        text = value.text.format(*(self.names[operand] for operand in value.operands))
        kind = held_type(value.dtype)
        return f"const {kind} {self.names[value]} = {kind}({text});"

    def row(self, outputs: dict[str, Output]) -> Iterator[str]:
        """The work on one row."""
        of_row = [value for value in self.values if value.level is Level.ROW]
        last = max(output.value.passes_needed for output in outputs.values())
        rounds = [
            [v for v in of_row if v.reduces and v.passes_needed == i + 1] for i in range(last)
        ]
        stored = {name: output.value for name, output in outputs.items() if not output.per_row}
        wanted = [*([total.operands[0] for total in totals] for totals in rounds), stored.values()]
        passes, held = self._passes(wanted)
        yield from (f"{held_type(v.dtype)} held_{self.names[v]}[COLUMNS_HELD];" for v in held)
        for number, lines in enumerate(passes):
            ready = (v for v in of_row if v.passes_needed == number and not v.reduces)
            yield from map(self.declared, ready)
            if number < last:
                yield from self._reducing(rounds[number], lines)
            elif stored:
                stores = [self._stored(name, v, "first + column") for name, v in stored.items()]
                yield from _block("FOR_COLUMNS(omp simd)", lines + stores)
        for name, (value, per_row) in outputs.items():
            if per_row:
                yield f"if (FIRST_LANE) {self._stored(name, value, 'row')}"

    def _passes(self, wanted: Iterable[Iterable[Value]]) -> tuple[list[list[str]], list[Value]]:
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
                    lines.append(self.declared(value))
                    if self.holds and value.operands:
                        computed_in[value] = lines
                    continue
                lines.append(f"const {held_type(value.dtype)} {name} = held_{name}[turn];")
                if value not in held:
                    held.append(value)
                    earlier[value].append(f"held_{name}[turn] = {name};")
        return passes, held

    def _reducing(self, totals: list[Value], lines: list[str]) -> Iterator[str]:
        clauses, steps = [], []
        for total in totals:
            name, (start, step) = self.names[total], REDUCTIONS[total.text]
            yield f"{held_type(total.dtype)} {name} = {start};"
            clauses.append(f"reduction({'+' if total.text == 'sum' else 'max'}:{name})")
            steps.append(f"{name} = {step.format(name, self.names[total.operands[0]])};")
        # A compiler needs permission to reorder a sum of floats. A maximum it does better unasked.
        hint = f"omp simd {' '.join(clauses)}" if any(t.text == "sum" for t in totals) else ""
        yield from _block(f"FOR_COLUMNS({hint})", lines + steps)
        for total in totals:
            name = self.names[total]
            yield f"ACROSS_LANES({name}, {REDUCTIONS[total.text][1].format(name, 'other')});"

    def _stored(self, name: str, value: Value, at: str) -> str:
        text = self.names[value]
        if value.dtype in SIXTEEN_BIT_FLOATS:
            text = f"refopt::bit_cast<{stored_type(value.dtype)}>({text})"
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


def _block(head: str, lines: Iterable[str]) -> list[str]:
    return [head + " {", *(f"  {line}" for line in lines), "}"]
