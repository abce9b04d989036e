"""The usual causes of failures with 16-bit parameters, which are many and look unrelated."""

from collections.abc import Iterator, Sequence

from conformance.protocol.judge import Result

NARROW_STATE = (
    "Many cases with 16-bit parameters fail. The usual cause is state or arithmetic in the "
    "parameter's own dtype, as in torch.optim, and float32 mends it. If it is meant, have "
    "`refopt identify --write` declare it."
)
NARROWED_ON_LOAD = (
    "With 16-bit parameters, cases fail that save and load the state. The usual cause is that "
    "torch's load_state_dict casts the state to the parameter's dtype. Put the saved float32 "
    "tensors back after it."
)


def advice_on(results: Sequence[Result]) -> Iterator[str]:
    """Sentences for one target's results on one rule."""
    runs = [r for r in results if r.status != "unsupported" and "steps" in r.case.request]
    narrow = [result for result in runs if "16" in result.case.dtype]
    if _failing([result for result in runs if "16" not in result.case.dtype]) > 0.5:
        return
    reloading = [r for r in narrow if any(step.get("reload") for step in r.case.request["steps"])]
    if _failing([result for result in narrow if result not in reloading]) > 0.5:
        yield NARROW_STATE
    elif _failing(reloading) > 0.5:
        yield NARROWED_ON_LOAD


def _failing(results: Sequence[Result]) -> float:
    return sum(result.status == "failed" for result in results) / max(len(results), 1)
