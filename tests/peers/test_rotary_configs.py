"""`RotaryEncoding.from_config` against every model type that transformers ships."""

import functools

import numpy as np
import pytest
import torch
import transformers

from refopt import RotaryEncoding
from refopt.rotary.config.families import table
from tests.peers import rotary_sweep

MODEL_TYPES = sorted(transformers.CONFIG_MAPPING.keys())
verdicts_of = functools.cache(rotary_sweep.verdicts_of)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_no_config_is_misread(model_type):
    verdicts = verdicts_of(model_type)
    assert {name: v.detail for name, v in verdicts.items() if v.outcome == "misread"} == {}


def test_every_family_in_the_table_is_right():
    right = {t for t in MODEL_TYPES if rotary_sweep.outcome_of(verdicts_of(t)) == "right"}
    # Kimi K2 is a name for DeepSeek V3, and RoFormer has a test of its own. MiniMax M3's default
    # config has a rotary_dim of 64 while its model turns 128 channels, and is refused for that.
    assert table()["families"].keys() - right == {"kimi_k2", "roformer", "minimax_m3_vl_text"}
    assert len([t for t in right if not rotary_sweep.is_wrapper(t)]) >= 175


def test_a_model_without_rotary_code_is_refused():
    plain = [t for t in MODEL_TYPES if not rotary_sweep.has_rotary_code(t)]
    plain.remove("fuyu")  # whose flat config is that of Persimmon
    assert len(plain) > 300
    for model_type in plain:
        with pytest.raises(ValueError, match=r"no rotary|several models|text_config|not supported"):
            RotaryEncoding.from_config({"model_type": model_type, "head_dim": 8}, pairing="halves")


def test_roformer():
    modeling = transformers.models.roformer.modeling_roformer
    sines = modeling.RoFormerSinusoidalPositionalEmbedding(50, 64).create_weight()
    x = torch.rand(50, 64, generator=torch.Generator().manual_seed(0))
    y, _ = modeling.RoFormerSelfAttention.apply_rotary_position_embeddings(sines, x, x)
    rope = RotaryEncoding.from_config(transformers.RoFormerConfig().to_dict())
    np.testing.assert_allclose(rope(x.numpy()), y, atol=rotary_sweep.TOLERANCE)


@pytest.mark.parametrize(
    ("model_type", "spelling", "mistake"),
    [
        ("llama", "as saved", {"pairing": "adjacent"}),
        ("llama", "as saved", {"base": 10010.0}),
        ("llama", "old linear", {"scaling": None}),
        ("llama", "new dynamic", {"scaling": None}),
        ("llama", "old yarn", {"attention_factor": 1.0}),
        ("gpt_neox", "as saved", {"dims": 96}),
        ("phi", "as saved", {"side": "last"}),
        ("deepseek_v3", "as saved", {"side": "first"}),
        ("deepseek_v3", "as saved", {"pairing": "halves"}),
        ("gemma3_text", "as saved", {"layer_type": "full_attention"}),
        ("cohere2", "as saved", {"layer_type": "sliding_attention"}),
        ("qwen3_vl_text", "as saved", {"axes": (0,) * 24 + (1,) * 20 + (2,) * 20}),
    ],
)
def test_the_sweep_notices_a_mistake(model_type, spelling, mistake):
    def misreading(config, **options):
        return RotaryEncoding.from_config(config, **options | mistake)

    config, farthest = rotary_sweep.spellings_of(model_type)[spelling]
    assert rotary_sweep.judge(config, farthest).outcome == "right"
    assert rotary_sweep.judge(config, farthest, misreading).outcome == "misread"
