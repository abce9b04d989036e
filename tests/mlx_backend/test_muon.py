"""The iterations of Muon and NorMuon: their coefficients, precision and long sums."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_backend as optim
import refopt
from conformance.protocol.judge import shares
from conformance.suite.recipes import Recipes
from conformance.suite.tolerances import with_expectations
from mlx_backend.kernels.counting import cost_of_step
from tests.mlx_backend.beside import Beside, random_tree
from tests.mlx_backend.helpers import snapshot
from tests.mlx_backend.states import through_safetensors
from tests.support import same_bits

RNG = np.random.default_rng(0)
G = RNG.standard_normal((3, 5), "f")
CUBIC, QUINTIC = (1.5, -0.5, 0.0), (1.875, -1.25, 0.375)


def moved(optimizer, g):
    return np.array(optimizer.apply_gradients(mx.array(g), mx.zeros(g.shape)))


def expected(g, **settings):
    rule, x = refopt.Muon(1.0, **settings), np.zeros(g.shape)
    return rule.step(x, g, rule.init(x))[0]


def test_the_cubic_iteration_converges_to_the_nearest_orthogonal_matrix():
    u, _, vt = np.linalg.svd(G.astype(float), full_matrices=False)
    settings = {"ns_coefficients": CUBIC, "ns_steps": 20}
    np.testing.assert_allclose(expected(G, **settings), -u @ vt, atol=1e-12)
    np.testing.assert_allclose(moved(optim.Muon(1.0, **settings), G), -u @ vt, atol=1e-6)


def test_new_coefficients_take_effect_without_a_new_trace():
    optimizer, traces = optim.Muon(1.0, momentum=0.0), []
    optimizer.init(mx.zeros(G.shape))

    def step(g):
        traces.append(g)
        return optimizer.apply_gradients(g, mx.zeros(G.shape))

    step = mx.compile(step, inputs=optimizer.state, outputs=optimizer.state)
    for given, plain in ((CUBIC, CUBIC), (mx.array(QUINTIC), QUINTIC), (list(CUBIC), CUBIC)):
        optimizer.ns_coefficients = given
        wanted = expected(G, momentum=0.0, ns_coefficients=plain)
        np.testing.assert_allclose(step(mx.array(G)), wanted, atol=1e-6)
    assert len(traces) == 1


def test_a_coefficient_follows_a_schedule_in_a_group():
    group = optim.Group("*", ns_coefficients=(lambda step: 1.5 - step / 4, -0.5, 0.0))
    optimizer = optim.Muon(1.0, momentum=0.0, groups=[group])
    for a in (1.5, 1.25):
        wanted = expected(G, momentum=0.0, ns_coefficients=(a, -0.5, 0.0))
        np.testing.assert_allclose(moved(optimizer, G), wanted, atol=1e-6)


@pytest.mark.parametrize("kind", [refopt.Muon, optim.Muon])
@pytest.mark.parametrize("bad", [(1.0, 2.0), (1.0, 2.0, np.nan), (-np.inf, 0.0, 0.0)], ids=str)
def test_coefficients_are_three_finite_numbers(kind, bad):
    with pytest.raises(ValueError, match="ns_coefficients"):
        kind(ns_coefficients=bad)


@pytest.mark.parametrize("shape", [(1, 4_000_037), (2_000_003, 2)], ids=str)
def test_the_norm_of_a_long_matrix_keeps_its_digits(shape):
    g = RNG.uniform(0.5, 1, shape).astype("f")
    got = moved(optim.Muon(1.0, ns_steps=0), g)
    np.testing.assert_allclose(got, expected(g, ns_steps=0), rtol=2e-6)


@pytest.mark.parametrize("shape", [(2, 1_000_003), (1_000_003, 2), (3, 20_480)], ids=str)
def test_so_do_the_products_of_a_batch_of_long_matrices(shape):
    gs = [RNG.uniform(-1, 1, shape).astype("f") for _ in range(2)]
    got = optim.Muon(1.0).apply_gradients(list(map(mx.array, gs)), [mx.zeros(shape)] * 2)
    for step, wanted in zip(got, map(expected, gs), strict=True):
        assert np.linalg.norm(np.array(step) - wanted) < 1e-5 * np.linalg.norm(wanted)


@pytest.mark.parametrize("size", [1e-25, 1e25, 1e38])
@pytest.mark.parametrize("eps_as_floor", [True, False])
def test_squares_beyond_the_range_of_float32_do_no_harm(size, eps_as_floor):
    settings = {"eps": 1e-35, "eps_as_floor": eps_as_floor, "momentum": 0.0, "ns_steps": 1}
    g = (size * RNG.uniform(-1, 1, (8, 16))).astype("f")
    got = moved(optim.Muon(1.0, **settings), g)
    np.testing.assert_allclose(got, expected(g, **settings), atol=1e-6)


@pytest.mark.parametrize("eps_as_floor", [True, False])
@pytest.mark.parametrize("shape", [(3, 5), (2, 20_001)], ids=str)
def test_a_zero_gradient_is_a_zero_step_when_eps_reaches_zero(shape, eps_as_floor):
    optimizer = optim.Muon(1.0, eps=optim.linear_schedule(0.5, 0, 1), eps_as_floor=eps_as_floor)
    assert not any(moved(optimizer, np.zeros(shape, "f")).any() for _ in range(3))


def test_an_iteration_is_three_products_and_one_pass_over_the_gram_matrix():
    few, more = (cost_of_step(optim.Muon(ns_steps=n), [mx.ones((8, 16))]) for n in (2, 3))
    # The pass is a product and a sum, which are counted before they are fused.
    assert more.dispatches - few.dispatches == 3 + 2


def with_singular_values(values, columns=96):
    u, v = (np.linalg.qr(RNG.standard_normal((n, len(values))))[0] for n in (len(values), columns))
    return (u * values @ v.T).astype("f")


def singular_values(matrix):
    return np.linalg.svd(matrix.astype(float), compute_uv=False)


@pytest.mark.usefixtures("unfused")
@pytest.mark.parametrize(
    ("polar_express", "steps", "least", "most"),
    [
        (False, 5, 0.68, 1.21),
        (False, 8, 0.68, 1.14),
        (True, 5, 0.86, 1.14),
        (True, 8, 0.99999, 1.00001),
        (True, 12, 0.99999, 1.00001),
    ],
)
def test_the_singular_values_end_where_the_docs_say(polar_express, steps, least, most):
    values = np.geomspace(0.002, 0.35, 64)
    g = with_singular_values([*values, np.sqrt(1 - values @ values)])
    settings = {"polar_express": polar_express, "ns_steps": steps}
    for step in (expected(g, **settings), moved(optim.Muon(1.0, **settings), g)):
        found = singular_values(step)
        assert least <= found.min() and found.max() <= most


@pytest.mark.parametrize("kind", [refopt.Muon, optim.Muon, optim.NorMuon])
def test_polar_express_refuses_coefficients(kind):
    with pytest.raises(ValueError, match="ns_coefficients would do nothing"):
        kind(polar_express=True, ns_coefficients=CUBIC)


def test_it_refuses_them_later_and_in_a_group():
    optimizer = optim.Muon(polar_express=True)
    with pytest.raises(ValueError, match="would do nothing"):
        optimizer.ns_coefficients = CUBIC
    with pytest.raises(ValueError, match="would do nothing"):
        optim.Muon(polar_express=True, groups=[optim.Group("*", ns_coefficients=CUBIC)])


@pytest.mark.usefixtures("unfused")
@pytest.mark.parametrize("polar_express", [False, True])
@pytest.mark.parametrize("shape", [(24, 40), (300, 16), (2, 17_000)], ids=str)
def test_bfloat16_iterations_keep_to_their_derived_tolerance(shape, polar_express):
    settings = {"ns_dtype": "bfloat16", "polar_express": polar_express, "scale": "none"}
    g = RNG.standard_normal(shape, "f")
    case = Recipes(refopt.Muon).case("narrow", "", x=0 * g, g=g, rate=1, **settings)
    exact = with_expectations(case).expected["parameters.w"]
    for step in (expected(g, **settings), moved(optim.Muon(1.0, **settings), g)):
        assert np.array_equal(step.astype("bfloat16"), step)
        assert shares(step, exact["value"], exact["tolerance"]).max() <= 1
        assert np.linalg.norm(step - exact["value"]) < 0.1 * np.linalg.norm(step)


@pytest.mark.usefixtures("unfused")
def test_rounding_does_not_make_polar_express_run_away():
    """In a matrix of rank 1 or 2, a singular value is where the first polynomial is largest."""
    stack = [with_singular_values([s, np.sqrt(1 - s * s)], 3) for s in np.linspace(0, 0.7, 500)]
    optimizer = optim.Muon(1.0, polar_express=True, ns_dtype="bfloat16", batch_axes=1)
    assert singular_values(moved(optimizer, np.stack(stack))).max() < 1.2


@pytest.mark.usefixtures("unfused")
@pytest.mark.parametrize("kind", [optim.Muon, optim.NorMuon])
@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_narrow_state_follows_the_reference(kind, state_dtype):
    optimizer = kind(0.125, 0.5, ns_steps=2, batch_axes=1, state_dtype=state_dtype)
    run = Beside(optimizer, random_tree(0)).step().check()
    state = optimizer.checkpoint().state.parameters["w0"]
    assert getattr(state.velocity, "codes", state.velocity).dtype.name == state_dtype
    assert kind is optim.Muon or state.row_var.dtype == np.float32
    run.step(2).check()


@pytest.mark.usefixtures("unfused")
def test_normuon_evens_out_the_rows_and_keeps_the_norm():
    g = (RNG.standard_normal((40, 4)) * np.geomspace(0.01, 1, 40)[:, None]).astype("f")
    plain, even = (np.linalg.norm(moved(k(1.0), g), axis=1) for k in (optim.Muon, optim.NorMuon))
    assert plain.max() > 20 * plain.min()
    np.testing.assert_allclose(even, np.sqrt(np.mean(plain**2)), rtol=1e-5)
    as_in_the_paper = moved(optim.NorMuon(1.0, scale="adamw", keep_norm=False), g)
    assert np.sqrt(np.mean(as_in_the_paper**2)) == pytest.approx(0.2)


@pytest.mark.usefixtures("unfused")
@pytest.mark.parametrize("keep_norm", [True, False])
def test_rows_of_zeros_stay_when_row_eps_reaches_zero(keep_norm):
    optimizer = optim.NorMuon(1.0, row_eps=optim.linear_schedule(0.5, 0, 1), keep_norm=keep_norm)
    assert not any(moved(optimizer, 0 * G).any() for _ in range(2))
    step = moved(optimizer, G * np.float32([[1], [0], [1]]))
    assert np.isfinite(step).all() and step.any(1).tolist() == [True, False, True]


@pytest.mark.usefixtures("unfused")
@pytest.mark.parametrize("form", ["file", "flattened"])
def test_normuon_resumes_bit_for_bit(form, tmp_path):
    first, second = (optim.NorMuon(batch_axes=1) for _ in range(2))
    x = Beside(first, random_tree(0)).step(2).parameters
    if form == "file":
        first.save(tmp_path / "run.cbor")
        second.load(tmp_path / "run.cbor")
    else:
        second.state = through_safetensors(first.state, tmp_path)
    assert same_bits(*(snapshot(o.apply_gradients(random_tree(9), x)) for o in (first, second)))
