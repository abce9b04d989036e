"""The command: it checks all that it can, and only then touches the folder and trains."""

import contextlib
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.tuner.callbacks import get_reporting_callbacks
from mlx_lm.tuner.utils import load_adapters

from mlx_backend.lora import model as models
from mlx_backend.lora.datasets import Datasets, check_source, load_datasets
from mlx_backend.lora.folder import ADAPTERS, CHECKPOINT, Folder
from mlx_backend.lora.log import Log
from mlx_backend.lora.optimizer_config import optimizer_maker, unused
from mlx_backend.lora.saved_run import Progress, SavedRun, identity_of
from mlx_backend.lora.settings import (
    DEFAULTS,
    NOT_INHERITED,
    Given,
    Settings,
    given_in,
    settings_of,
)
from mlx_backend.lora.signals import StoppedError
from mlx_backend.lora.trainer import mean_loss
from mlx_backend.lora.training import DivergedError, Training
from refopt import Adafactor
from refopt.trees import flatten

DIVERGED, SIGNALLED = 1, 128


def main(argv: Sequence[str]) -> int:
    """Run `refopt lora`, and return its exit status. Bad input raises ValueError or TypeError."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")
    given, log = given_in(argv), Log()
    if given.values().get("resume"):
        given = _inherited(given, log)
    settings = settings_of(given)
    check_source(settings)
    np.random.seed(settings.seed)
    try:
        model, data = _train(settings, given, log) if settings.train else _trained(settings, log)
    except StoppedError as stop:
        return SIGNALLED + stop.args[0]
    except DivergedError as error:
        print(f"refopt lora: {error}", file=sys.stderr)
        return DIVERGED
    if settings.test:
        loss = mean_loss(model, data.test, settings.test_batches, settings)
        log.say(f"Test loss {loss:.3f}, Test ppl {math.exp(min(loss, 700)):.3f}.")
    return 0


def _inherited(given: Given, log: Log) -> Given:
    path = given.values().get("adapter_path", DEFAULTS["adapter_path"])
    earlier = Folder(os.path.expanduser(path)).given_earlier()  # noqa: PTH111
    if not earlier.values() and "model" not in given.values() and "data" not in given.values():
        raise ValueError(f"{path} has no run to resume. Is --adapter-path right?")
    given = given.after(earlier)
    old, new = earlier.values(), given.values()
    for key, default in DEFAULTS.items() if old else ():
        was, now = old.get(key, default), new.get(key, default)
        if key not in NOT_INHERITED and was != now:
            log.say(f"{key} changes from {was} to {now}.")
    return given


def _trained(settings: Settings, log: Log) -> tuple[nn.Module, Datasets]:
    """As in mlx-lm, an empty `adapter_path` tests the model without adapters."""
    if settings.resume_adapter_file:
        log.say("resume_adapter_file is not used, because a test alone reads adapter_path.")
    model, tokenizer = models.load_model(settings)
    if settings.adapter_path:
        load_adapters(model, settings.adapter_path)
    return model, load_datasets(settings, tokenizer)


def _train(settings: Settings, given: Given, log: Log) -> tuple[nn.Module, Datasets]:
    make_optimizer, folder = optimizer_maker(settings), Folder(settings.adapter_path)
    is_first_rank = mx.distributed.init().rank() == 0
    for words in unused(given, settings):
        log.say(words)
    if is_first_rank:
        folder.refuse_to_lose_results(settings)  # before the wait for the model
    log.say(f"Loading {settings.model}")
    model, tokenizer = models.load_model(settings)
    data = load_datasets(settings, tokenizer)
    identity = identity_of(settings, models.checksum(model), data.train)
    models.prepare_for_training(model, settings)
    optimizer = make_optimizer(model)
    run = SavedRun(folder, model, optimizer, settings, given, identity, data.train.checksum())
    with folder.locked() if is_first_rank else contextlib.nullcontext():
        if is_first_rank:
            folder.refuse_to_lose_results(settings)
        _describe(run, data, log)
        progress = _starting_point(run, log)
        Training(run, progress, data, log).run()
    log.say(f"Done: {int(optimizer.step)} steps taken, and {int(optimizer.skipped_steps)} skipped.")
    log.say(f"The adapters are in {folder.file(ADAPTERS)}.")
    model.update(optimizer.evaluation_parameters(model))
    return model, data


def _starting_point(run: SavedRun, log: Log) -> Progress:
    settings = run.settings
    latest = max(run.folder.iterations(CHECKPOINT), default=0) if settings.resume else 0
    if len(set(mx.distributed.all_gather(mx.array([latest]), stream=mx.cpu).tolist())) > 1:  # type: ignore[arg-type]
        raise ValueError(f"every machine needs the same newest checkpoint in {run.folder.path}")
    if latest > settings.iters:
        raise ValueError(f"the run is at iteration {latest} already, and iters is {settings.iters}")
    if latest:
        progress = run.resume(latest)
    elif settings.resume_adapter_file:
        models.start_from(run.model, settings.resume_adapter_file)
    run.optimizer.init(run.model)  # it refuses a rule that does not suit the parameters
    if mx.distributed.init().rank() == 0:
        names = settings.report_to, settings.project_name, str(Path(settings.adapter_path))
        log.callback = get_reporting_callbacks(*names, vars(settings)) or log.callback
    if not latest:
        if settings.resume:
            log.say(f"{run.folder.path} has no checkpoint yet, so the run starts at the beginning.")
        return run.begin()
    log.say(f"Resuming after iteration {latest}.")
    if run.has_other_data:
        log.say("Some training examples have been edited since the checkpoint.")
    run.write_adapters(progress)  # a kill may have come between the checkpoint and them
    return progress


def _describe(run: SavedRun, data: Datasets, log: Log) -> None:
    trained, settings = flatten(run.model.trainable_parameters()), run.optimizer.settings
    size = sum(x.size for x in trained.values())
    kind = run.settings.fine_tune_type
    log.say(f"Training {size:,} parameters ({kind}) on {len(data.train):,} examples")
    rule = settings.rule
    changed = rule.non_defaults() | settings.clipping.non_defaults()
    words = ", ".join(f"{k}={v}" for k, v in changed.items() if k != "learning_rate")
    log.say(f"Optimizer: {type(rule).__name__}({words})")
    if isinstance(rule, Adafactor) and rule.relative_step and rule.fixed_relative_step:
        log.say("The learning rate is not used, because Adafactor has relative_step, as in MLX.")
    if run.settings.val_batches and not len(data.valid):
        log.say("There is no validation set, so the run is not validated.")
