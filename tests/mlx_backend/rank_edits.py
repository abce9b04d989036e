"""Edits of a sharded `optimizer.state`, under `mlx.launch`. Each rank writes what it ends with."""

import json
import sys
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map, tree_unflatten

import mlx_backend as optim
from tests.mlx_backend.helpers import module


def train(optimizer, model, steps):
    for step in steps:
        optimizer.update(model, tree_map(lambda x: mx.cos(x + step), model.trainable_parameters()))
        mx.eval(model.state, optimizer.state)


def started(shard_state):
    """`b` joins late, so the tensors have other ranks than a fresh optimizer would give them."""
    model = module(w=mx.arange(8.0).reshape(4, 2), b=mx.ones((1, 3)), c=mx.zeros((1, 3)))
    optimizer = optim.Adam(0.1, shard_state=shard_state)
    train(optimizer, model.freeze(keys="b"), [0])
    train(optimizer, model.unfreeze(), [1, 2])
    return model, optimizer


def resumed(source, shard_state):
    optimizer = optim.Adam(0.1, shard_state=shard_state)
    optimizer.state = tree_unflatten(tree_flatten(source.state))
    return optimizer


def own_flattened_state(optimizer, shard_state):
    return resumed(optimizer, shard_state)


def whole_tensors(_, shard_state):
    return resumed(started(False)[1], shard_state)


def single_parameters(optimizer, _):
    optimizer.state["w"]["m"] *= 0.5
    optimizer.state["b"] = {}
    return optimizer


def a_reset_table(optimizer, _):
    optimizer.state["w"] = {}
    return optimizer


def a_reset(optimizer, _):
    optimizer.state = {}
    return optimizer


def weights_after(edit, shard_state):
    model, optimizer = started(shard_state)
    optimizer = edit(optimizer, shard_state)
    optimizer.restore(optimizer.checkpoint())
    train(optimizer, model, [3, 4])
    return [x.flatten().tolist() for x in model.parameters().values()]


def refusal_of_the_first_ranks_state(group):
    optimizer = started(True)[1]
    state = tree_unflatten(tree_flatten(optimizer.state))
    state["sharding"] = mx.distributed.all_gather(state["sharding"][None], group=group)[0]
    try:
        optimizer.state = state
    except optim.RecordError as error:
        return str(error)


if __name__ == "__main__":
    world = mx.distributed.init()
    edits = own_flattened_state, whole_tensors, single_parameters, a_reset_table, a_reset
    facts = {e.__name__: [weights_after(e, shard) for shard in (False, True)] for e in edits}
    facts["refusal"] = refusal_of_the_first_ranks_state(world)
    (Path(sys.argv[1]) / f"rank{world.rank()}.json").write_text(json.dumps(facts))
