"""`for_model` gives Muon the hidden matrices, and AdamW the rest."""

import copy

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_map

import mlx_backend as optim
from tests.mlx_backend.helpers import module, snapshot
from tests.support import same_bits

WORDS = 12
BLOCKS = {f"blocks.{i}.{name}.weight" for i in range(2) for name in ("up", "down")}
pytestmark = pytest.mark.usefixtures("unfused")


class Block(nn.Module):
    """Its first layer has as many outputs as the vocabulary has words."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(4, WORDS), nn.Linear(WORDS, 4), nn.RMSNorm(4)


def transformer(**more):
    return module(table=nn.Embedding(WORDS, 4), blocks=[Block(), Block()], **more)


def hidden(model, **arguments):
    names = optim.Muon.for_model(model, **arguments).rule_names(model)
    assert set(names.values()) <= {"Muon", "AdamW"}
    return {path for path, name in names.items() if name == "Muon"}


def train(optimizer, model):
    for _ in range(2):
        optimizer.update(model, tree_map(lambda x: mx.sin(99 * x), model.trainable_parameters()))
    return snapshot(model.parameters())


def test_the_output_layer_is_found_whatever_its_name_and_when_it_is_tied():
    assert hidden(transformer()) == BLOCKS
    assert hidden(transformer(last=nn.Linear(4, WORDS), token=mx.ones((1, 1, 4)))) == BLOCKS
    layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2), nn.Sigmoid())
    assert hidden(layers) == {"layers.0.weight", "layers.1.weight"}


@pytest.mark.parametrize(
    "more",
    [
        {"classes": nn.Linear(4, 3)},
        {"matrix": mx.ones((WORDS, 4))},
        {"wide": nn.Linear(4, WORDS), "classes": nn.Linear(WORDS, 3)},
        {"first": nn.Linear(4, WORDS), "second": nn.Linear(4, WORDS)},
    ],
    ids=list,
)
def test_it_asks_where_it_cannot_tell(more):
    model = transformer(**more)
    with pytest.raises(ValueError, match="cannot tell which is the output layer"):
        optim.Muon.for_model(model)
    assert hidden(model, output=list(more)) == BLOCKS < hidden(model, output=[])


def test_the_output_layer_is_named_by_its_module_or_its_whole_path():
    model = transformer(head=nn.Linear(4, 3), header=nn.Linear(4, 4))
    assert (
        hidden(model, output=model.head)
        == hidden(model, output="head")
        == {*BLOCKS, "header.weight"}
    )
    for wrong in ("hea", "", nn.Linear(4, 3)):
        with pytest.raises(ValueError, match="is no layer of this model"):
            optim.Muon.for_model(model, output=wrong)
    with pytest.raises(TypeError, match="found in a Module"):
        optim.Muon.for_model(model.parameters())


@pytest.mark.parametrize("kind", [optim.Muon, optim.NorMuon])
def test_it_is_the_optimizer_with_that_group_and_resumes(kind, tmp_path):
    rate = optim.linear_schedule(0.0, 0.1, 4)
    rest = ["table.*", "last.*", "*.bias", "*.norm.*"]
    group = optim.Group(rest, optim.AdamW, lr_scale=0.015, betas=(0.9, 0.95), weight_decay=0.5)
    by_hand = kind(rate, groups=[group], max_grad_norm=1.0)
    model, twin, fresh = (transformer(last=nn.Linear(4, WORDS)) for _ in range(3))
    twin.update(model.parameters())
    first = kind.for_model(model, rate, adamw={"weight_decay": 0.5}, max_grad_norm=1.0)
    second = copy.deepcopy(first)
    assert same_bits(train(first, model), train(by_hand, twin))
    first.save(tmp_path / "run.cbor", model)
    second.load(tmp_path / "run.cbor", fresh)
    assert same_bits(train(second, fresh), train(first, model))


def test_own_groups_come_first_and_adamw_gets_the_rate_that_was_meant():
    model = transformer()
    optimizer = optim.Muon.for_model(model, groups=[optim.Group("table.*", optim.Lion)])
    assert optimizer.rule_names(model)["table.weight"] == "Lion"
    for given in ({"scale": "adamw"}, {"adamw": {"learning_rate": 1e-3}}):
        assert optim.Muon.for_model(model, **given).groups[-1].lr_scale == 1
