"""`from_config` is right or refuses. tests/peers compares it with every model of transformers."""

import contextlib
import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from refopt import RotaryEncoding, rotary_scaling
from refopt.rotary import sectioned
from refopt.rotary.config.families import Family, table

LLAMA = {"model_type": "llama", "hidden_size": 32, "num_attention_heads": 2}
GEMMA = {
    "model_type": "gemma3",
    "text_config": {"rope_scaling": {"rope_type": "linear", "factor": 8}},
}
PHI = {
    "model_type": "phi3",
    "hidden_size": 8,
    "num_attention_heads": 2,
    "max_position_embeddings": 131072,
    "rope_scaling": {"type": "su", "short_factor": [1, 2], "long_factor": [4, 8]},
}
QWEN = {"model_type": "qwen2_vl", "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
STEP = {
    "model_type": "step3p5",
    "layer_types": ["full_attention", "sliding_attention"],
    "rope_theta": [5e6, 1e4],
    "partial_rotary_factors": [0.5, 1.0],
}
GRANITE = {"model_type": "granite_swa", "layer_types": ["full_attention"] * 2}


def read(config, **options):
    return RotaryEncoding.from_config(config, max_sequence_length=1, **options)


def scaled(**section):
    return LLAMA | {"max_position_embeddings": 64, "rope_scaling": section}


@pytest.mark.parametrize(
    ("config", "layer_type", "dims", "base", "pairing", "side"),
    [
        (LLAMA | {"rope_interleaved": False}, None, 16, 1e4, "halves", "first"),
        ({"model_type": "llava", "text_config": {}}, None, 128, 1e4, "halves", "first"),
        ({"model_type": "mixtral"}, None, 128, 1e6, "halves", "first"),
        (LLAMA | {"model_type": "gpt_neox", "rotary_emb_base": 99}, None, 4, 99, "halves", "first"),
        ({"model_type": "gptj", "rotary": True}, None, 64, 1e4, "adjacent", "first"),
        ({"model_type": "glm4"}, None, 64, 1e4, "adjacent", "first"),
        ({"model_type": "kimi_k2", "rope_theta": 5e4}, None, 64, 5e4, "adjacent", "last"),
        ({"model_type": "deepseek_v3", "rope_interleave": False}, None, 64, 1e4, "halves", "last"),
        ({"model_type": "llama4", "text_config": {}}, None, 128, 5e5, "adjacent", "first"),
        ({"model_type": "llama4_text"}, "chunked_attention", 128, 5e5, "adjacent", "first"),
        (GEMMA, "sliding_attention", 256, 1e4, "halves", "first"),
        (STEP, "full_attention", 64, 5e6, "halves", "first"),
        (GRANITE | {"layer_rope_theta": [0, 77]}, None, 128, 77, "halves", "first"),
        ({"qk_rope_head_dim": 8, "rope_interleave": True}, None, 8, 1e4, "adjacent", "last"),
    ],
)
def test_what_real_configs_mean(config, layer_type, dims, base, pairing, side):
    untouched = copy.deepcopy(config)
    rope = read(config, layer_type=layer_type)
    assert (rope.dims, rope.pairing, rope.side, config) == (dims, pairing, side, untouched)
    np.testing.assert_allclose(rope.theta, base ** (-np.arange(0, dims, 2) / dims))


def test_scalings_and_coordinates():
    assert read(GEMMA, layer_type="full_attention").theta[0] == 1 / 8
    phi = read(PHI)
    assert phi.attention_factor == pytest.approx((1 + 5 / 12) ** 0.5)
    assert [*phi.theta_at(4096), *phi.theta_at(4097)] == pytest.approx([1, 0.005, 0.25, 0.00125])
    assert read(QWEN).axes == (0,) * 16 + (1,) * 24 + (2,) * 24
    dynamic = read(scaled(type="dynamic", factor=2))
    larger_base = RotaryEncoding(16, pairing="halves", base=1e4 * 3 ** (16 / 14))
    np.testing.assert_allclose(dynamic.theta_at(128), larger_base.theta)
    still = read(scaled(rope_type="proportional", partial_rotary_factor=0.25)).theta
    assert still == pytest.approx([1, 1e4 ** (-1 / 8), 0, 0, 0, 0, 0, 0])


def test_equal_factors_make_llama3_a_step():
    theta = rotary_scaling.llama3(16, 8192, 1, 1)(np.array([1, 1e-3, 1e-4]))
    assert theta == pytest.approx([1, 1e-3, 1e-4 / 16])


def test_options_replace_what_the_config_says():
    assert read(LLAMA, pairing="adjacent").pairing == "adjacent"
    yarn = scaled(type="yarn", factor=4)
    assert np.array_equal(read(yarn, base=50).theta, read(yarn | {"rope_theta": 50}).theta)
    assert read({"model_type": "new", "n_embd": 64, "n_head": 4}, pairing="halves").dims == 16


@pytest.mark.parametrize(
    ("config", "layer_type", "words"),
    [
        ("config.json", None, "must be a dict"),
        ({"model_type": "new", "head_dim": 8}, None, "'new' is not known: pass pairing"),
        ({"model_type": "gpt2"}, None, "no rotary encoding"),
        ({"model_type": "falcon", "alibi": True}, None, "alibi=True"),
        ({"model_type": "pixtral"}, None, "not supported"),
        ({"model_type": "llava"}, None, "needs its text_config"),
        ({"model_type": "cohere2"}, "full_attention", "no rotary encoding"),
        ({"model_type": "llama4_text", "no_rope_layers": [1, 0]}, "full_attention", "no rotary"),
        (QWEN | {"text_config": {}}, None, "no effect outside text_config"),
        (GEMMA, None, "pass a layer_type out of .*full_attention.*sliding_attention"),
        (GEMMA, "sliding", "layer_type must be one of"),
        (GRANITE | {"layer_rope_theta": [5, 77]}, None, "layers of one type differ"),
        (STEP | {"rope_theta": [1e4]}, None, "1 entries for 2 layers"),
        (LLAMA | {"rope_ratio": 500}, None, "rope_ratio=500"),
        (LLAMA | {"use_rope2d": True}, None, "use_rope2d"),
        (LLAMA | {"use_mrope": True}, None, "use_mrope"),
        (LLAMA | {"rope_interleave": True}, None, "rope_interleave=True"),
        (LLAMA | {"rotary_pct": 0.5}, None, "rotary_pct"),
        (LLAMA | {"partial_rotary_factor": 0.5}, None, "partial_rotary_factor of 0.5"),
        (LLAMA | {"rope_theta": "1e4"}, None, "rope_theta must be of type float"),
        (LLAMA | {"head_dim": 10**12}, None, "head_dim must lie"),
        (LLAMA | {"head_dim": 7}, None, "odd"),
        (scaled(type="linear", factor=2, beta_fast=3), None, "beta_fast is not understood"),
        (scaled(type="linear"), None, "needs factor"),
        (scaled(factor=2), None, "no rope_type"),
        (scaled(type="linear", rope_type="yarn", factor=2), None, "both type"),
        (scaled(type="ntk"), None, "'ntk' is not supported"),
        (scaled(mrope_section=[4, 2, 2]), None, "mrope_section"),
        (scaled(type="linear", factor=2) | {"rope_parameters": {"rope_theta": 5}}, None, "both"),
        (PHI | {"hidden_size": 16}, None, "need 4 entries"),
        (QWEN | {"head_dim": 64}, None, "add up to 32"),
    ],
)
def test_what_cannot_be_read_is_named(config, layer_type, words):
    with pytest.raises((TypeError, ValueError), match=words):
        read(config, layer_type=layer_type)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"max_sequence_length": 10**12}, "too large"),
        ({"axes": sectioned([1, 2])}, "3 entries for 4 pairs"),
        ({"axes": [0, 1, 2, -1]}, r"axes\[3\]"),
        ({"side": "middle"}, "side must be one of"),
    ],
)
def test_bad_settings_are_named(settings, words):
    with pytest.raises(ValueError, match=words):
        RotaryEncoding(8, pairing="halves", **settings)


KEYS = st.sampled_from(
    sorted(
        {*LLAMA, *PHI, *PHI["rope_scaling"], *QWEN["rope_scaling"], *STEP, "text_config", "factor"}
        | {"head_dim", "rope_parameters", "per_layer_config", "no_rope_layers", "rotary_dim"}
    )
)
VALUES = st.recursive(
    st.sampled_from([None, True, 0, -1, 2, 0.5, 10**30, np.nan, np.inf, "yarn", "dynamic"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=4,
)


@given(st.sampled_from([LLAMA, PHI, QWEN, STEP, GEMMA]), st.dictionaries(KEYS, VALUES, max_size=2))
def test_a_damaged_config_gives_an_encoding_or_a_plain_error(config, damage):
    with contextlib.suppress(TypeError, ValueError):
        assert np.isfinite(read(config | damage, pairing="halves").theta).all()


def test_no_model_type_is_in_the_table_twice():
    names = [name for name, row in table()["families"].items() if Family(**row)]
    names += [n for group in ("wrappers", "refused") for ns in table()[group].values() for n in ns]
    assert len(names) == len(set(names))


def test_a_key_in_another_part_of_the_config_must_agree_too():
    dbrx = {"model_type": "dbrx", "d_model": 8, "n_heads": 2, "attn_config": {"rope_theta": 1e6}}
    with pytest.raises(ValueError, match=r"attn_config\.rope_theta=.* repeat it at the top"):
        read(dbrx)
    np.testing.assert_allclose(read(dbrx | {"rope_theta": 1e6}).theta, [1, 1e-3])
    with pytest.raises(ValueError, match="has no effect outside text_config"):
        read({"model_type": "llava", "rope_theta": 5e5, "text_config": LLAMA})


def test_published_configs_with_older_keys():
    olmo = {"model_type": "olmo3", "head_dim": 4, "rope_theta": 5e5}
    olmo["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    kinds = ("sliding_attention", "full_attention")
    assert [read(olmo, layer_type=kind).theta[0] for kind in kinds] == [1, 1 / 8]
    assert read({"model_type": "cohere2", "position_embedding_type": "rope_gptj"}).dims == 128
    bert = {"model_type": "modernbert", "position_embedding_type": "absolute"}
    assert read(bert, layer_type="full_attention").dims == 64
    with pytest.raises(ValueError, match="position_embedding_type='absolute'"):
        read(bert | LLAMA)
