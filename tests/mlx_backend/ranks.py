"""What each rank does under `mlx.launch`. Arguments: a folder, and the first and last step."""

import json
import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.nn.layers.distributed import fully_shard
from mlx.utils import tree_map

import mlx_backend as optim
from refopt.trees import flatten, with_leaves
from tests.mlx_backend.helpers import packed

SKIPPED_STEP = 4


def setups(shard_state):
    common = {"max_grad_norm": 1.0, "shard_state": shard_state}
    return {
        "adamw": optim.AdamW(0.01, **common),
        "muon": optim.Muon(0.01, groups=[optim.Group(optim.not_a_matrix, optim.AdamW)], **common),
        "averages": optim.ScheduleFreeAdamW(0.01, ema=0.5, lookahead=(3, 0.5), **common),
        "sums": optim.Prodigy(d0=1e-3, growth_rate=1.1, **common),
        "int8": optim.AdamW(0.01, state_dtype="int8", rounding="stochastic", **common),
    }


def network(name, scalar=True):
    mx.random.seed(0)
    model = nn.Sequential(*(nn.Linear(18, 18) for _ in range(6)))
    if scalar:
        model.gain, model.odd = mx.array(1.0), mx.ones(7)
    model.set_dtype(mx.bfloat16 if name == "int8" else mx.float32)
    return model


def gradients(model, step, rank, ranks):
    """The ranks' gradients differ. Their mean does not depend on how many there are."""
    mx.random.seed(step)
    spread = mx.inf if step == SKIPPED_STEP and rank == 0 else rank - (ranks - 1) / 2
    return tree_map(
        lambda x: (
            mx.random.randint(1, 9, x.shape) * mx.random.randint(-1, 2, x.shape)
            + mx.array(float(spread))
        ),
        model.parameters(),
    )


def train(name, optimizer, model, folder, steps, rank=0, ranks=1, compiled=False):
    path, state = folder / f"{name}.cbor", [model.state, optimizer.state]
    if steps.start:
        optimizer.load(path, model)

    def step(own):
        optimizer.update(model, nn.average_gradients(own))

    step = mx.compile(step, inputs=state, outputs=state) if compiled else step
    for number in steps:
        step(gradients(model, number, rank, ranks))
        mx.eval(state)
    optimizer.save(path, model)


def train_fully_sharded(folder, steps, rank=0, ranks=1):
    """The ring backend cannot differentiate through `fully_shard`, so gradients are cut here."""
    whole, optimizer, path = (
        network("", False),
        setups(False)["adamw"],
        folder / "fully-sharded.cbor",
    )
    model = fully_shard(network("", False))
    if steps.start:
        optimizer.load(path, model)
    for number in steps:
        parts = [mx.split(g, ranks)[rank] for g in flatten(gradients(whole, number, 0, 1)).values()]
        tree = model.trainable_parameters()
        optimizer.update(model, with_leaves(tree, dict(zip(flatten(tree), parts, strict=True))))
    optimizer.save(path, model)
    return model


def in_lists(tree):
    return [x.tolist() for x in flatten(tree).values()]


def random_keys(path, rank):
    """This rank's key after loading what an earlier launch saved, and after loading its own."""
    optimizer, model, keys = setups(True)["adamw"], network(""), []
    multi = optim.MultiOptimizer([optim.SGD(0.1), optimizer], [lambda path, _: path == "gain"])
    multi.init(model)
    mx.random.seed(99)
    if path.exists():
        multi.load(path, model)
    keys.append(mx.random.state[0].tolist())
    mx.distributed.all_sum(mx.array(1)).item()  # all have loaded before the file is replaced
    mx.random.seed(rank << 32 | 7)
    multi.save(path, model)
    mx.random.seed(99)
    multi.load(path, model)
    return [*keys, mx.random.state[0].tolist()]


if __name__ == "__main__":
    folder, steps, world = Path(sys.argv[1]), range(*map(int, sys.argv[2:])), mx.distributed.init()
    rank, ranks, facts = world.rank(), world.size(), {}
    for sharded in (False, True):
        for name, optimizer in setups(sharded).items():
            model, label = network(name), f"{name}-{'sharded' if sharded else 'replicated'}"
            train(label, optimizer, model, folder, steps, rank, ranks, compiled=name == "adamw")
            facts[label] = {
                "bytes": sum(a.nbytes for a in flatten(packed(optimizer)["packs"]).values()),
                "evaluated": in_lists(optimizer.evaluation_parameters(model)),
                "skipped": optimizer.skipped_steps.item(),
                "weights": in_lists(model.parameters()),
            }
    facts["keys"] = random_keys(folder / "keys", rank)
    model = train_fully_sharded(folder, steps, rank, ranks)
    try:
        optim.Muon().update(model, model.trainable_parameters())
    except ValueError as error:
        facts["refusal"] = str(error)
    (folder / f"rank{rank}.json").write_text(json.dumps(facts))
