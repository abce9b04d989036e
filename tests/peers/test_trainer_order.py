"""`from_torch` finds the order in which Hugging Face's Trainer hands parameters to AdamW."""

import numpy as np
import pytest
import torch
import transformers as hf

import refopt
from refopt.interop import from_torch

SIZES = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "max_position_embeddings": 6}
MODELS = {
    "gpt2": (hf.GPT2LMHeadModel, {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 6}),
    "llama": (hf.LlamaForCausalLM, SIZES),
    "bert": (hf.BertForMaskedLM, SIZES),
    "t5": (
        hf.T5ForConditionalGeneration,
        {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 2, "num_heads": 2},
    ),
}
FORMS = {
    "module": lambda model: model,
    "mapping": lambda model: dict(model.named_parameters()),
    "pairs with ties": lambda model: model.named_parameters(remove_duplicate=False),
    "names": lambda model: [name for name, x in model.named_parameters() if x.requires_grad],
}


def built(name, tied=True, frozen=False):
    kind, sizes = MODELS[name]
    tokens = {"vocab_size": 11, "bos_token_id": 0, "eos_token_id": 1}
    model = kind(kind.config_class(tie_word_embeddings=tied, **tokens, **sizes))
    for path, x in model.named_parameters():
        x.requires_grad = not (frozen and ".0." in path)
    return model


def trainers_optimizer(model, weight_decay):
    """The real `create_optimizer`. The constructor would need accelerate, so it is passed over."""
    trainer = object.__new__(hf.Trainer)
    trainer.model, trainer.optimizer = model, None
    trainer.args = type("Arguments", (), {"weight_decay": weight_decay})
    trainer.optimizer_cls_and_kwargs = torch.optim.AdamW, {"lr": 0.01}
    return trainer.create_optimizer()


def step(model, optimizer):
    gradients = {}
    for path, x in model.named_parameters():
        if x.requires_grad:
            x.grad = torch.randn_like(x)
            gradients[path] = x.grad.numpy()
    optimizer.step()
    return gradients


def values(model):
    return {path: x.detach().numpy().copy() for path, x in model.named_parameters()}


def assert_goes_on(model, optimizer, paths):
    checkpoint, before = from_torch(optimizer.state_dict(), refopt.AdamW, paths), values(model)
    after, _ = checkpoint.optimizer.step(before, step(model, optimizer), checkpoint.state)
    for path, x in values(model).items():
        np.testing.assert_allclose(after[path], x, atol=1e-6, err_msg=path)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("frozen", [False, True], ids=["whole", "frozen"])
def test_a_trainers_run_goes_on(name, weight_decay, tied, frozen):
    model = built(name, tied, frozen)
    step(model, optimizer := trainers_optimizer(model, weight_decay))
    for form in FORMS.values():
        assert_goes_on(model, optimizer, form(model))
    path_of = {x: path for path, x in model.named_parameters()}
    in_order = [path_of[x] for group in optimizer.param_groups for x in group["params"]]
    assert_goes_on(model, optimizer, in_order)


@pytest.mark.parametrize("form", FORMS)
def test_adapters_leave_the_second_group_empty(form):
    model = built("llama")
    for path, x in model.named_parameters():
        x.requires_grad = "q_proj" in path
    step(model, optimizer := trainers_optimizer(model, 0.1))
    assert_goes_on(model, optimizer, FORMS[form](model))


def test_a_layer_that_never_had_a_gradient_needs_the_shapes():
    model = built("gpt2")
    step(model, optimizer := trainers_optimizer(model, 0.1))
    for x in model.transformer.h[1].parameters():
        del optimizer.state[x]
    with pytest.raises(refopt.RecordError, match="ambiguous"):
        from_torch(optimizer.state_dict(), refopt.AdamW, FORMS["names"](model))
    assert_goes_on(model, optimizer, FORMS["mapping"](model))


def test_an_optimizer_that_was_given_the_frozen_tensors_too():
    model = built("bert", frozen=True)
    step(model, optimizer := torch.optim.AdamW(model.parameters()))
    assert_goes_on(model, optimizer, model)


def test_another_model_is_refused():
    model = built("llama")
    step(model, optimizer := trainers_optimizer(model, 0.1))
    model.resize_token_embeddings(13, mean_resizing=False)
    with pytest.raises(refopt.RecordError, match=r"embed_tokens\.weight' has shape \(13, 8\)"):
        from_torch(optimizer.state_dict(), refopt.AdamW, model)
