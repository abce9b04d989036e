"""A run's settings. Flags come first, then the YAML file, and then mlx-lm's defaults."""

import argparse
import copy
import os
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple

from mlx_lm.lora import CONFIG_DEFAULTS, build_parser

from mlx_backend.lora.yaml_file import read_yaml, whole_if_possible, with_known_keys
from refopt.records.files import expanded
from refopt.registry import rule_named
from refopt.validation import Count, DecayRate, NonNegative, PositiveCount, Range, conform

Settings = SimpleNamespace  # as mlx-lm's functions take them

FEATURES = {
    "text_feature": "text",
    "chat_feature": "messages",
    "prompt_feature": "prompt",
    "completion_feature": "completion",
}
OUR_DEFAULTS = {
    "resume": False,
    "overwrite": False,
    "max_loss": None,
    "clear_cache_threshold": None,
}
DEFAULTS = CONFIG_DEFAULTS | FEATURES | {"hf_dataset": None} | OUR_DEFAULTS
HF_DATASET_KEYS = ("path", "config", "train_split", "valid_split", "test_split", *FEATURES)
PATHS = ("model", "data", "adapter_path", "resume_adapter_file")
# A resumed run does not inherit these. Above all, no folder decides whose code may run.
NOT_INHERITED = ("resume", "overwrite", "adapter_path", "trust_remote_code", "config")
RANGES: dict[str, Any] = {
    **dict.fromkeys(("batch_size", "iters", "grad_accumulation_steps"), PositiveCount),
    **dict.fromkeys(("steps_per_report", "steps_per_eval", "save_every"), PositiveCount),
    **dict.fromkeys(("val_batches", "test_batches", "num_layers"), Annotated[int, Range(-1)]),
    "max_seq_length": Annotated[int, Range(2)],
    "seed": Annotated[int, Range(0, 2**32)],
    "clear_cache_threshold": Count | None,
    "learning_rate": NonNegative,
    "max_loss": Annotated[float, Range(0, closed=True)] | None,
}
LORA_RANGES = {"rank": PositiveCount, "scale": float, "dropout": DecayRate}


class Given(NamedTuple):
    """What the user has said. `file` is None if no file was named."""

    flags: dict[str, Any]
    file: dict[str, Any] | None

    def values(self) -> dict[str, Any]:
        """The value of each key that was given."""
        values = (self.file or {}) | self.flags
        for flag, opposite in (("resume", "overwrite"), ("overwrite", "resume")):
            if flag in self.flags and opposite not in self.flags:
                values.pop(opposite, None)
        return values

    def after(self, earlier: "Given") -> "Given":
        """These, with what the run was started with wherever they say nothing new."""
        flags, file = (
            {key: value for key, value in (own or {}).items() if key not in NOT_INHERITED}
            for own in earlier
        )
        now = file if self.file is None else self.file
        kept = {key: value for key, value in flags.items() if now.get(key) == file.get(key)}
        return Given(kept | self.flags, now)


def parser(exit_on_error: bool = True) -> argparse.ArgumentParser:
    """mlx-lm's flags, and ours."""
    flags = argparse.ArgumentParser(
        prog="refopt lora",
        description="Fine-tune a language model, with the flags and the YAML of mlx_lm.lora.",
        epilog="With --rules FILE.py, the optimizer may be a rule that this file registers. "
        "Exit status: 0 if the run has ended, 1 if it has diverged, 2 for bad input, and "
        "128 plus the signal's number if it was stopped.",
        parents=[build_parser()],
        conflict_handler="resolve",
        add_help=False,
        exit_on_error=exit_on_error,
    )
    flags.add_argument("--optimizer", help="Any rule of refopt, such as adamw, muon or soap.")
    for name, meaning in (
        ("--resume", "Go on exactly from the last checkpoint in the adapter path."),
        ("--overwrite", "Replace the run that is in the adapter path."),
    ):
        flags.add_argument(name, action="store_true", help=meaning)
    flags.add_argument(
        "--max-loss",
        type=float,
        help="Stop if the loss stays above this. By default, the loss before training plus 2.",
    )
    flags.set_defaults(**dict.fromkeys(vars(flags.parse_args([]))))
    return flags


def given_in(argv: Sequence[str]) -> Given:
    """The flags, and the file that they name."""
    flags = {k: v for k, v in vars(parser().parse_args(argv)).items() if v is not None}
    if "config" not in flags:
        return Given(flags, None)
    path = flags["config"]
    file = with_known_keys(path, read_yaml(expanded(path)), DEFAULTS.keys() - {"config"})
    return Given(flags, {k: _as_its_flag(k, v) for k, v in file.items() if v is not None})


def _as_its_flag(key: str, value: Any) -> Any:
    """A file's value gets the checks and conversions that mlx-lm's parser gives the flag's."""
    flags = parser(exit_on_error=False)
    if isinstance(DEFAULTS[key], bool):
        return conform(key, value, bool)
    if key not in flags.parse_args([]):
        return value
    if isinstance(value, dict | list):
        raise ValueError(f"{key} must be one value, got {value!r:.60}")
    text = str(whole_if_possible(value) if key in RANGES else value)
    text = text.lower() if key == "fine_tune_type" else text
    try:
        return getattr(flags.parse_args([f"--{key.replace('_', '-')}={text}"]), key)
    except argparse.ArgumentError as error:
        raise ValueError(f"{key}: {error.message}") from None


def settings_of(given: Given) -> Settings:
    """Every setting, after the checks that need neither the model nor the data."""
    own = copy.deepcopy(DEFAULTS | given.values())
    own |= {key: conform(key, own[key], annotation) for key, annotation in RANGES.items()}
    own |= {key: os.path.expanduser(own[key]) for key in PATHS if own[key]}  # noqa: PTH111
    rule = rule_named(own["optimizer"].replace("-", "").replace("_", ""))
    own["optimizer"], own["train"] = rule.__name__.lower(), own["train"] or own["resume"]
    if "learning_rate" not in given.values() and rule().learning_rate == 1:
        own["learning_rate"] = 1.0  # such a rule finds its own rate, and this only multiplies it
    is_full = own["fine_tune_type"] == "full"
    own["lora_parameters"] = None if is_full else _lora_parameters(own["lora_parameters"])
    if sets := own["hf_dataset"]:
        sets = sets if isinstance(sets, list) else [sets]
        own["hf_dataset"] = [with_known_keys("hf_dataset", one, HF_DATASET_KEYS) for one in sets]
        if not all("path" in one for one in own["hf_dataset"]):
            raise ValueError("each hf_dataset needs a path")
    _check_purpose(settings := Settings(**own))
    return settings


def _lora_parameters(section: Any) -> dict[str, Any]:
    if isinstance(section, dict) and not section.keys().isdisjoint(("alpha", "lora_alpha")):
        raise ValueError("lora_parameters has no alpha. Set scale, which is alpha divided by rank")
    given = with_known_keys("lora_parameters", section, [*LORA_RANGES, "keys"])
    own = DEFAULTS["lora_parameters"] | {k: v for k, v in given.items() if v is not None}
    own["rank"] = whole_if_possible(own["rank"])
    own |= {k: conform(f"lora_parameters: {k}", own[k], kind) for k, kind in LORA_RANGES.items()}
    if "keys" in own:
        keys = [own["keys"]] if isinstance(own["keys"], str) else own["keys"]
        own["keys"] = list(conform("lora_parameters: keys", keys, tuple[str, ...]))
    return own


def _check_purpose(settings: Settings) -> None:
    if not settings.train and not settings.test:
        raise ValueError("there is nothing to do: pass --train or --test")
    if settings.resume and settings.overwrite:
        raise ValueError("pass either --resume or --overwrite, and not both")
    if settings.test and not settings.test_batches:
        raise ValueError("test_batches is 0, so nothing would be tested. With -1, all are")
    if settings.train and settings.iters < settings.grad_accumulation_steps:
        raise ValueError("iters is below grad_accumulation_steps, so no step would be taken")
    if settings.train and Path(settings.adapter_path).is_file():
        raise ValueError(f"adapter_path must be a folder, but {settings.adapter_path} is a file")
