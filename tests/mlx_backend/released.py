"""The runs behind the files in `format1`, which version 0.1.0 wrote and which never change.

Each run was saved after step 3, as a checkpoint and as a flattened `optimizer.state`. The
safetensors file also holds the parameters then ("before") and after step 5 ("after").
"""

from pathlib import Path

import mlx.core as mx

import mlx_backend as optim

FOLDER = Path(__file__).parent / "format1"
SHAPES = [(2, 3)] * 9 + [(n,) for n in range(1, 10)] + [(), (70,), (4, 6)]
RUNS = {
    "adamw": (mx.float32, lambda: optim.AdamW(0.1, max_grad_norm=1.0)),
    "residual": (mx.bfloat16, lambda: optim.AdamW(0.01)),
    "int8": (mx.bfloat16, lambda: optim.AdamW(0.1, state_dtype="int8", rounding="stochastic")),
    "muon": (
        mx.float32,
        lambda: optim.Muon(0.1, groups=[optim.Group(optim.not_a_matrix, optim.Adam)]),
    ),
}


def start(name):
    dtype, make = RUNS[name]
    return make(), {f"w{i}": values(shape, i).astype(dtype) for i, shape in enumerate(SHAPES)}


def values(shape, seed):
    return mx.random.randint(-64, 64, shape, key=mx.random.key(seed)) / 64


def train(name, optimizer, parameters, steps):
    for step in steps:
        gradients = {k: values(x.shape, 99 * step + len(k)) for k, x in parameters.items()}
        if step == 0:
            del gradients["w19"]
        if name == "adamw":
            gradients["w20"] = optim.RowGradient(mx.array([step % 4]), gradients["w20"][:1])
        parameters.update(optimizer.apply_gradients(gradients, parameters))
