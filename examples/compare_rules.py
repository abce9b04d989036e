"""Trains the small transformer under today's rules, each at three rates, and prints a table."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.nn as nn
from rich.console import Console
from rich.table import Table

import mlx_backend as optim
from examples.train_transformer import Result, default_text, train

RATES = {
    "AdamW": (3e-3, 6e-3, 1.2e-2),
    "Muon": (0.01, 0.02, 0.04),
    "NorMuon": (0.01, 0.02, 0.04),
    "SOAP": (5e-3, 1e-2, 2e-2),
    "AdEMAMix": (1.5e-3, 3e-3, 6e-3),
    "ScheduleFreeAdamW": (5e-3, 1e-2, 2e-2),
    "Prodigy": (0.5, 1.0, 2.0),
}
WEIGHT_DECAY = 0.01


def optimizer_for(name: str, rate: float, steps: int, model: nn.Module) -> Any:
    """The rule with a short warm-up. All but the schedule-free one then decay."""
    warm_up = max(1, steps // 20)
    rising = optim.linear_schedule(0.0, rate, warm_up)
    schedule = optim.join_schedules([rising, optim.cosine_decay(rate, steps - warm_up)], [warm_up])
    kind: Callable[..., Any] = partial(getattr(optim, name), weight_decay=WEIGHT_DECAY)
    if name == "ScheduleFreeAdamW":
        return kind(rate, warmup_steps=warm_up)
    if name == "AdEMAMix":
        # The slow average must forget within the run, which its default of 0.9999 does not.
        betas = (0.9, 0.999, max(0.9, 1 - 10 / steps))
        return kind(schedule, betas, alpha_warmup=steps, beta3_warmup=steps)
    if name == "Prodigy":
        return kind(schedule, bias_correction=True, safeguard_warmup=True)
    if name.endswith("Muon"):
        settings = {"weight_decay": WEIGHT_DECAY, "adamw": {"lr_scale": 0.3}}
        return getattr(optim, name).for_model(model, schedule, **settings)
    return kind(schedule)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rules", nargs="+", choices=RATES, default=list(RATES))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    table = Table("Rule", "Best rate", "Loss", "ms per step", "Bytes per parameter")
    for name in options.rules:
        results: dict[float, Result] = {}
        for rate in RATES[name]:
            make = partial(optimizer_for, name, rate, options.steps)
            results[rate] = train(default_text(), make, options.steps, options.seed)
            print(f"{name} at {rate}: loss {results[rate].loss:.4f}", flush=True)
        rate, best = min(results.items(), key=lambda entry: entry[1].loss)
        figures = f"{best.loss:.3f}", f"{best.step_ms:.1f}", f"{best.bytes_per_parameter:.1f}"
        table.add_row(name, f"{rate:g}", *figures)
    Console().print(table)


if __name__ == "__main__":
    main()
