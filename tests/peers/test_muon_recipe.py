"""The usual recipe and the stacks of experts, on tiny models of mlx-lm with random weights."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models import deepseek_v3, llama, mixtral
from mlx_lm.models.switch_layers import SwitchLinear
from mlx_lm.tuner.utils import linear_to_lora_layers

import mlx_backend as optim
from refopt.trees import flatten

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MODELS = {
    "llama": (llama, {"tie_word_embeddings": False}),
    "tied llama": (llama, {"tie_word_embeddings": True}),
    "mixtral": (mixtral, {"num_local_experts": 4}),
    "deepseek": (deepseek_v3, LATENT | EXPERTS | {"v_head_dim": 16}),
}
ADAPTED = ["self_attn.o_proj", "model.embed_tokens", "lm_head"]
ADAPTED += [f"{parent}.switch_mlp.up_proj" for parent in ("block_sparse_moe", "mlp")]


def loss(model, tokens):
    return nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:], reduction="mean")


@pytest.mark.usefixtures("unfused")
@pytest.mark.parametrize("tuning", ["full", "lora", "quantized lora"])
@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, optim.NorMuon if i % 2 else optim.Muon) for i, name in enumerate(MODELS)],
)
def test_each_parameter_gets_its_rule_and_the_loss_falls(name, kind, tuning):
    family, own = MODELS[name]
    model = family.Model(family.ModelArgs.from_dict({"model_type": name} | SIZES | own))
    if tuning == "quantized lora":
        nn.quantize(model, 32, 8, class_predicate=lambda path, _: path.endswith(tuple(ADAPTED)))
    if tuning != "full":
        model.freeze()
        linear_to_lora_layers(model, 2, {"rank": 4, "scale": 1.0, "dropout": 0.0, "keys": ADAPTED})
    optimizer, leaves = kind.for_model(model), flatten(model.trainable_parameters())
    outer = {p for p, x in leaves.items() if x.ndim < 2 or "embed_tokens" in p or "lm_head" in p}
    assert outer and outer < leaves.keys()
    assert optimizer.rule_names(model) == {
        path: "AdamW" if path in outer else kind.__name__ for path in leaves
    }
    tokens = mx.random.randint(0, 64, (2, 9))
    before = loss(model, tokens).item()
    for _ in range(4):
        optimizer.update(model, nn.value_and_grad(model, loss)(model, tokens)[1])
    assert loss(model, tokens).item() < before
    stacks = {path: 1 for path, x in leaves.items() if x.ndim == 3}
    assert optimizer.settings.found_batch_axes == stacks and bool(stacks) == (family is not llama)


def test_the_biases_of_a_stack_are_vectors():
    layer = SwitchLinear(4, 6, 3)
    names = optim.Muon.for_model(layer, output=[]).rule_names(layer)
    assert names == {"weight": "Muon", "bias": "AdamW"}
