"""The reference's Shampoo and SOAP beside pytorch-optimizer, in float64."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import pytorch_optimizer as library
import torch
from pytorch_optimizer.optimizer import soap
from pytorch_optimizer.optimizer.shampoo import utils

import refopt

RATES = 0.01 * (1.5 + np.cos(np.arange(50) / 5))
# SOAP's first bases are unique, up to signs, only if the sides differ in length by at most one.
UNAMBIGUOUS = [(4, 4), (5, 4), (3, 4), (6,), ()]
ANY = [(4, 4), (7, 3), (2, 5), (6,)]


def assert_agrees(rule, shapes, peer, as_peer=lambda a: a):
    """`peer` makes, from the parameters, a function that takes step t at some rate."""
    rng = np.random.default_rng(0)
    xs = [rng.standard_normal(shape) for shape in shapes]
    states = [rule.init(x) for x in xs]
    theirs = [torch.tensor(as_peer(x)) for x in xs]
    step, starts = peer(theirs), list(xs)
    for t, rate in enumerate(RATES, 1):
        for i, their in enumerate(theirs):
            g = rng.standard_normal(shapes[i])
            xs[i], states[i] = replace(rule, learning_rate=rate).step(xs[i], g, states[i])
            their.grad = torch.tensor(as_peer(g))
        step(t, float(rate))
        for x, their in zip(xs, theirs, strict=True):
            np.testing.assert_allclose(as_peer(x), their.numpy(), rtol=0, atol=1e-9)
    assert all(abs(x - start).max() > 1e-3 for x, start in zip(xs, starts, strict=True))


def as_it_is(kind, **settings):
    def peer(parameters):
        optimizer = kind(parameters, **settings)

        def step(t, rate):
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()

        return step

    return peer


@pytest.fixture(autouse=True)
def qr_in_float64(monkeypatch):
    """The library's SOAP casts to float32 for its QR decomposition, whatever it is given."""
    monkeypatch.setattr(soap, "torch", SimpleNamespace(**vars(torch) | {"float32": torch.float64}))


@pytest.mark.parametrize(
    ("ours", "theirs", "shapes"),
    [
        *(
            (same, same, UNAMBIGUOUS)
            for same in (
                {},
                {"betas": (0.8, 0.9), "eps": 0.1, "weight_decay": 0.5},
                {"shampoo_beta": 0.5},
                {"precondition_frequency": 1},
                {"precondition_frequency": 3},
                {"maximize": True},
            )
        ),
        ({"max_precondition_dim": 4}, {"max_precondition_dim": 4}, [(9, 4), (3, 9), (5, 6)]),
        ({"bias_correction": False}, {"correct_bias": False}, UNAMBIGUOUS),
        ({"precondition_vectors": True}, {"precondition_1d": True}, [(2,), (3, 3)]),
    ],
    ids=str,
)
def test_soap_in_the_librarys_dialect(ours, theirs, shapes):
    rule = refopt.SOAP.like("pytorch_optimizer", **ours)
    assert_agrees(rule, shapes, as_it_is(library.SOAP, **theirs))


@pytest.mark.parametrize("settings", [{}, {"eps": 0.1, "weight_decay": 0.5}], ids=str)
def test_plain_soap_is_the_librarys_with_adamws_decay_and_eps(settings):
    rule = refopt.SOAP(**settings)

    def peer(parameters):
        optimizer = library.SOAP(parameters, weight_decay=0.0)

        def step(t, rate):
            eps = rule.eps * (1 - rule.betas[1] ** (t - 1)) ** 0.5
            optimizer.param_groups[0].update(lr=rate, eps=eps)
            for x in parameters if t > 1 else ():
                x.mul_(1 - rate * rule.weight_decay)
            optimizer.step()

        return step

    assert_agrees(rule, UNAMBIGUOUS, peer)


def test_soap_on_a_convolution_is_the_librarys_on_the_flattened_one():
    """Given the tensor itself, the library keeps a basis for each axis."""
    rule, peer = refopt.SOAP.like("pytorch_optimizer"), as_it_is(library.SOAP)
    assert_agrees(rule, [(5, 2, 3), (4, 2, 1, 2)], peer, lambda a: a.reshape(len(a), -1))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        *((same, same) for same in ({}, {"matrix_eps": 0.5, "weight_decay": 0.5})),
        ({"maximize": True}, {"maximize": True}),
        (
            {"weight_decay": 0.5, "decoupled_decay": True},
            {"weight_decay": 0.5, "weight_decouple": True},
        ),
    ],
    ids=str,
)
def test_the_papers_shampoo_in_the_librarys_dialect(ours, theirs):
    rule = refopt.Shampoo.like("pytorch_optimizer", **ours)
    assert_agrees(rule, ANY, as_it_is(library.Shampoo, **theirs))


def test_shampoo_grafted_onto_rmsprop_is_the_scalable_one():
    """The library's statistics start at `matrix_eps`, which then decays. Square matrices have
    statistics of full rank, and so can do without it."""
    rule = refopt.Shampoo(
        beta1=0, damping=0, matrix_eps=0, bias_correction=False, precondition_frequency=1
    )
    peer = as_it_is(
        library.ScalableShampoo,
        betas=(0.0, rule.beta2),
        graft_type=utils.LayerWiseGrafting.RMSPROP,
        diagonal_eps=rule.eps,
        matrix_eps=0.0,
        use_svd=True,
        shape_interpretation=False,
        start_preconditioning_step=1,
        preconditioning_compute_steps=1,
    )
    assert_agrees(rule, [(3, 3), (5, 5), (6,)], peer)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"beta1": 0.5, "beta2": 0.8, "eps": 0.1, "weight_decay": 0.5},
        {"damping": 0.1, "matrix_eps": 0.2, "precondition_frequency": 3},
        {"damping": 0.1, "matrix_eps": 0.2, "graft": False},
        {"max_precondition_dim": 4},
    ],
    ids=str,
)
def test_shampoo_is_the_algorithm_of_shi_et_al(settings):
    """The library has no Shampoo that preconditions the momentum. So this is the paper's algorithm,
    with PyTorch's Adam for the grafting and the library's inverse root."""
    rule = refopt.Shampoo(**settings)

    def root(statistics, order):
        shift = rule.matrix_eps + rule.damping * torch.linalg.matrix_norm(statistics, 2)
        identity = torch.eye(len(statistics), dtype=torch.float64)
        return utils.compute_power_svd(statistics + shift * identity, order)

    def peer(parameters):
        moves = [torch.zeros_like(x) for x in parameters]
        adam = torch.optim.Adam(moves, 1.0, (rule.beta1, rule.beta2), rule.eps)
        statistics, roots = {}, {}

        def direction(x, move, t):
            axes = [i for i, n in enumerate(x.shape) if n <= rule.max_precondition_dim]
            if x.ndim < 2 or not axes:
                return -move
            d = adam.state[move]["exp_avg"] / (1 - rule.beta1**t)
            for axis in axes:
                key, g = (id(x), axis), x.grad.movedim(axis, 0)
                statistics[key] = rule.beta2 * statistics.get(key, 0) + (1 - rule.beta2) * g @ g.T
                if t in range(1, 51, rule.precondition_frequency):
                    roots[key] = root(statistics[key] / (1 - rule.beta2**t), 2 * len(axes))
                d = (roots[key] @ d.movedim(axis, 0)).movedim(0, axis)
            return d * move.norm() / d.norm() if rule.graft else d

        def step(t, rate):
            for x, move in zip(parameters, moves, strict=True):
                move.zero_().grad = x.grad
            adam.step()
            for x, move in zip(parameters, moves, strict=True):
                x.mul_(1 - rate * rule.weight_decay).sub_(rate * direction(x, move, t))

        return step

    assert_agrees(rule, [*ANY, (5, 6), ()], peer)
