"""Prints the peak memory of a process that trains, saves and loads, or that only loads."""

import json
import re
import sys
from pathlib import Path

import mlx.core as mx

import mlx_backend as optim
from tests.mlx_backend.helpers import module

SHAPES = {
    "matrices": [(1024, 1024)] * 16 + [(1024,)] * 16,
    "packs": [(128, 128)] * 1000,
    "converted": [(2048, 4096)] * 2,
    "one table": [(16384, 1024)],
}


def peaks():
    resident = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return {"mlx": mx.get_peak_memory(), "resident": 1024 * int(resident[1])}


def gradient(x, by_rows):
    return optim.RowGradient(mx.arange(4), x[:4] * 2) if by_rows else x * 2


if __name__ == "__main__":
    path, name, found = Path(sys.argv[1]), sys.argv[2], {}
    state_dtype, precision = ("bfloat16", "full") if name == "converted" else (None, None)
    model = module(w=[mx.ones(shape) * 2 for shape in SHAPES[name]])
    optimizer = optim.AdamW(state_dtype=state_dtype)
    mx.eval(model.state)
    if not path.exists():
        for _ in range(2):
            optimizer.update(model, {"w": [gradient(x, name == "one table") for x in model.w]})
            mx.eval(model.state, optimizer.state)
        found["training"] = peaks()
        optimizer.save(path, model, precision)
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
    optimizer.load(path, model)
    print(json.dumps(found | {"loading": peaks()}))
