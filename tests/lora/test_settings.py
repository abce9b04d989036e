import json
import re
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import yaml

import refopt
from mlx_backend.lora.optimizer_config import optimizer_maker
from mlx_backend.lora.settings import given_in, settings_of
from refopt.registry import rules
from tests.lora import tiny
from tests.lora.files import adapters
from tests.pages import ROOT


def append(text):
    path = Path("config.yaml")
    lines = yaml.safe_load(path.read_text())
    kept = {key: value for key, value in lines.items() if f"{key}:" not in text}
    path.write_text(yaml.safe_dump(kept) + text)


def saved():
    return refopt.load(max(Path("adapters").glob("*.cbor")))


@pytest.mark.parametrize("name", sorted(rules().keys() - {"Twiddle"}))
def test_every_rule_trains(name, config, ours, unfused, monkeypatch):
    monkeypatch.setenv("REFOPT_KERNELS", "graph")
    config(optimizer=name, iters=3, num_layers=1, val_batches=0)
    ours()
    assert type(saved().optimizer.rule) is rules()[name] and saved().state.step == 3
    assert all(a.any() for key, a in adapters().items() if key.endswith("lora_b"))


@pytest.mark.parametrize(
    "text", re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/lora.md").read_text("utf-8"))
)
def test_the_settings_in_the_docs_train(text, model, ours):
    append(text)
    ours("--model", model, "--data", "data", "--iters", 8, "--num-layers", 2)
    assert saved().state.step


def test_a_rule_of_your_own_trains_and_resumes(config, ours):
    Path("mine.py").write_text(
        "import mlx.core as mx, mlx_backend as optim\n"
        "@optim.register\n"
        "class SignStep(optim.Rule):\n"
        "    size: float = 1.0\n"
        "    def apply_single(self, gradient, parameter, state):\n"
        "        return parameter - self.learning_rate * self.size * mx.sign(gradient)\n"
    )
    config(optimizer="signstep", optimizer_config={"signstep": {"size": 2}}, iters=1)
    ours("--rules", "mine.py")
    assert all(np.allclose(abs(a), 2e-3) for key, a in adapters().items() if key.endswith("b"))
    assert "2 steps taken" in ours("--rules", "mine.py", "--resume", "--iters", 2).text


def test_values_work_as_they_are_typed(ours):
    append(
        "learning_rate: '1e-5'\niters: 4e0\nclear_cache_threshold: 1GB\nMax-Seq-Length: 64\n"
        "fine_tune_type: LoRA\noptimizer: AdamW\nmask_prompt: yes\nproject_name: 2027\n"
        "lora_parameters: {rank: 2, keys: mlp.up_proj}\nlr_schedule:\n"
        "optimizer_config:\n  AdamW: {eps: 1e-6, weight-decay: 1, betas: [.8, 9E-1]}\n  adam:\n"
    )
    path = Path("config.yaml")
    path.write_bytes(path.read_text().replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    ours()
    rule, written = (
        saved().optimizer.rule,
        json.loads(Path("adapters/adapter_config.json").read_text()),
    )
    assert (rule.eps, rule.weight_decay, rule.betas) == (1e-6, 1, (0.8, 0.9))
    assert rule.learning_rate == 1e-5 and not rule.bias_correction and saved().state.step == 4
    assert (written["clear_cache_threshold"], written["max_seq_length"]) == (10**9, 64)
    assert [a.shape for a in adapters().values() if len(a) == 2] == [(2, 64)] * 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("learning_rat: 1e-5", "Did you mean learning_rate"),
        ("iters: 5\niters: 6", "iters has two values"),
        ("batch_size: 2\nbatch-size: 3", "twice"),
        ("iters: many", "iters: invalid int"),
        ("iters: [1]", "one value"),
        ("save_every: 0", "save_every must lie in"),
        ("learning_rate: .nan", "learning_rate must lie in"),
        ("train: maybe", "train must be of type bool"),
        ("train: false", "--train or --test"),
        ("grad_accumulation_steps: 9", "no step would be taken"),
        ("fine_tune_type: qlora", "choose from"),
        ("optimizer: adamm", "Did you mean Adam"),
        ("optimizer: twiddle", "of an FFT"),
        ("optimizer_config: {adam: {max_grad_nrm: 1}}", "Did you mean max_grad_norm"),
        ("optimizer_config: {max_grad_norm: 1}", "indented below 'adam:'"),
        ("optimizer_config: {adan_w: {}}", "unknown key of optimizer_config"),
        ("optimizer_config: {adam: {learning_rate: 1}}", "at the top"),
        ("optimizer_config: {adam: {eps: -1}}", "eps must lie in"),
        ("optimizer_config: {adam: {dialect: torhc}}", "Did you mean torch"),
        ("optimizer_config: {adam: {groups: [{lr_scale: 2}]}}", "needs a match"),
        ("optimizer_config: {adam: {groups: [{match: '*.weight', eps: 1}]}}", "'*.weight'"),
        ("optimizer_config:\n  adam:\n    groups:\n    - match: *.lora_b", "in quotes"),
        ("optimizer: muon\noptimizer_config: {muon: {adamw: {}}}", "add for_model"),
        ("lora_parameters: {rank: 4, alpha: 8}", "alpha divided by rank"),
        ("lora_parameters: {rnak: 4}", "Did you mean rank"),
        ("lora_parameters: {keys: [q_proj]}", "Did you mean self_attn.q_proj"),
        ("lr_schedule: {name: cosine, arguments: [1, 2]}", "Did you mean cosine_decay"),
        ("lr_schedule: {name: cosine_decay, arguments: [1]}", "decay_steps"),
        ("lr_schedule: {name: cosine_decay, arguments: [1, 9], warm_up: 1}", "Did you mean warmup"),
        ("lr_schedule: {name: cosine_decay, arguments: [-1, 9]}", "arguments[0] must lie"),
        ("lr_schedule: {name: cosine_decay, arguments: [1, 9], warmup: 2.5}", "warmup must be"),
        ("lr_schedule: cosine_decay", "keys and values"),
        ("hf_dataset: {path: a, train_spilt: b}", "Did you mean train_split"),
        ("model: ./absent", "no model in"),
        ("data: data/train.jsonl", "must be a folder"),
        ("batch_size: 9", "valid set of"),
        ("adapter_path: config.yaml", "is a file"),
        ("resume_adapter_file: config.yaml", "config.yaml"),
        ("- a list", "cannot be read"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_file(text, cause, ours):
    append(text)
    assert cause in ours(status=2).text and not list(Path().glob("adapters/*"))


def test_an_overruled_setting_is_pointed_out(config, ours):
    wsd = {"name": "warmup_stable_decay", "arguments": [1e-3, 2, 4, 2]}
    config(optimizer_config={"adamw": {"eps": 1.0}}, lr_schedule=wsd)
    run = ours()
    assert "adamw is not used" in run.text and "learning_rate is not used" in run.text
    rates = [report["learning_rate"] * 1e3 for report in run.reports]
    assert rates == pytest.approx([0, 0.5, 1, 1, 1, 1, 1, 0.5])
    assert "has relative_step" in ours("--optimizer", "adafactor", "--overwrite").text


def test_lora_plus_moves_b_sixteen_times_as_far(config, ours):
    ours("--iters", 1, "--adapter-path", "plain")
    config(optimizer_config={"adam": {"groups": [{"match": "*.lora_b", "lr_scale": 16}]}})
    ours("--iters", 1)
    for name, plain in adapters("plain").items():
        np.testing.assert_allclose(adapters()[name], plain * 16 ** name.endswith("b"), rtol=1e-5)


def test_muons_recipe_gives_the_output_layer_to_adamw(config, ours):
    muon = {"for_model": True, "adamw": {"lr_scale": 0.5}}
    keys = {"keys": ["lm_head", "mlp.up_proj"]}
    config(optimizer="muon", optimizer_config={"muon": muon}, lora_parameters=keys)
    ours()
    kinds = {p.split(".")[-2]: type(s).__name__ for p, s in saved().state.parameters.items()}
    assert kinds == {"lm_head": "AdamState", "up_proj": "MuonState"}
    assert saved().optimizer.groups[0].lr_scale == 0.5


def test_the_adapters_and_the_validation_are_those_of_the_average(config, ours):
    config(optimizer_config={"adam": {"ema": 0.999999}}, val_batches=-1)
    run = ours()
    assert run.validations[7] == pytest.approx(run.validations[0], abs=1e-3)
    for name, average in adapters().items():
        np.testing.assert_equal(average, saved().state.parameters[name].ema)
        assert np.abs(saved().parameters[name] - average).max() > 1e-3


def test_a_float16_model_finds_its_loss_scale(tmp_path, config, ours):
    half = {"model": str(tiny.write_model(tmp_path / "half", mx.float16)), "iters": 40}
    scaling = {"adam": {"loss_scaling": {"initial_scale": 2**40}}}
    config(fine_tune_type="full", optimizer_config=scaling, **half)
    run = ours()
    assert run.text.count("loss scale lowered") > 20 and run.losses[-1] < run.losses[0] - 0.5


def test_the_log_shows_the_norm_of_the_gradient(config, ours):
    config(optimizer="sgd", iters=1, learning_rate=1.0)
    run = ours()
    moved = np.concatenate([a.ravel() for name, a in adapters().items() if name.endswith("b")])
    assert run.reports[0]["grad_norm"] == pytest.approx(np.linalg.norm(moved), rel=1e-5)
    assert "grad norm" in run.text and f"{np.linalg.norm(moved):.4g}" in run.text


def test_a_manifold_is_chosen_by_its_name(config, ours):
    def use(name):
        settings = {"riemanniansgd": {"manifold": {"*.lora_a": name}}}
        config(optimizer="riemanniansgd", optimizer_config=settings, iters=2)

    use("sphere")
    assert "are not on Sphere" in ours(status=2).text
    use("poincare_ball")
    ours()
    assert saved().optimizer.manifolds == (("*.lora_a", refopt.PoincareBall()),)


def test_defaults_that_depend_on_the_rule(config):
    config(learning_rate=None, optimizer_config={"prodigy": {"state_dtype": "int8"}})
    settings = settings_of(given_in(["-c", "config.yaml", "--optimizer", "Prodigy"]))
    optimizer = optimizer_maker(settings)(tiny.nn.Linear(2, 2))
    assert (optimizer.learning_rate, optimizer.rounding) == (1, "stochastic")


def test_data_as_an_editor_saves_it_gives_the_same_run(ours):
    clean, path = ours().losses, Path("data/train.jsonl")
    path.write_bytes(path.read_text().replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert ours("--overwrite").losses == clean


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a"}', "line 15: 'completion' is missing"),
        (b'{"prompt": "a", "completion": null}', "line 15: 'completion'"),
        (b"{'prompt': 1}", "line 15 is not JSON"),
        (b"[1]", "one JSON object"),
        (b'{"prompt": "\xe9"}', "UTF-8"),
    ],
)
def test_a_bad_example_is_found_before_training(line, cause, ours):
    with Path("data/train.jsonl").open("ab") as file:
        file.write(line)
    assert cause in ours(status=2).text


def test_a_bad_message_is_found_before_training(tmp_path, ours):
    good = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}
    tiny.write_data(tmp_path / "data", train=[good, good, {"messages": ["hi"]}])
    assert "line 3: each message needs" in ours(status=2).text


def test_a_data_set_of_the_datasets_library(config, ours):
    config(hf_dataset={"path": "data", "train_split": "train", "valid_split": "validation"})
    through_library = ours("--iters", 4).losses
    config()
    assert ours("--iters", 8, "--overwrite").losses[:4] == through_library
