"""A language model and a data set that are small enough for a run to take a second."""

import json
import random
import string

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models import llama
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

SYMBOLS = ["<eos>", "<unk>", *string.ascii_lowercase, *" :?."]
TEMPLATE = "{% for m in messages %}{{ m.content }}{{ ':' if loop.first else '<eos>' }}{% endfor %}"
CONFIG = {
    "model_type": "llama",
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "rms_norm_eps": 1e-5,
    "vocab_size": len(SYMBOLS),
    "tie_word_embeddings": False,
    "eos_token_id": 0,
}


def write_model(folder, dtype=mx.float32, quantized=False, seed=0):
    mx.random.seed(seed)
    model, config = llama.Model(llama.ModelArgs.from_dict(CONFIG)), dict(CONFIG)
    model.set_dtype(dtype)
    if quantized:
        config["quantization"] = {"group_size": 32, "bits": 4}
        nn.quantize(model, **config["quantization"])
    core = Tokenizer(models.WordLevel({s: i for i, s in enumerate(SYMBOLS)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    mx.save_safetensors(folder / "model.safetensors", dict(tree_flatten(model.parameters())))
    return folder


def examples(count, seed=0):
    rng = random.Random(seed)
    words = ("".join(rng.choices("abcdef", k=rng.randint(3, 9))) for _ in range(count))
    return [{"prompt": word, "completion": f"it is {word[0]}."} for word in words]


def write_data(folder, **sets):
    folder.mkdir(exist_ok=True)
    usual = {"train": examples(14), "valid": examples(8, 1), "test": examples(4, 2)}
    for name, rows in (usual | sets).items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder
