"""Loads the examples with mlx-lm, after checking a local file for what would stop a run later."""

import copy
import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from mlx_lm.tuner.datasets import CacheDataset, create_dataset, load_dataset

from mlx_backend.lora.settings import Settings

KEY_ATTRIBUTES = ("text_key", "chat_key", "prompt_key", "completion_key")  # of mlx-lm's datasets


class ExampleError(ValueError):
    """An example cannot be turned into tokens."""


class Examples(CacheDataset):
    """The tokens of each example.

    Attributes:
        too_long: The numbers of the examples that have been read and will be cut off.
        is_skipping: Whether the examples that are asked for are only being passed over.
    """

    def __init__(self, name: str, rows: Any, max_seq_length: int) -> None:
        super().__init__(rows)
        self.name, self.rows, self._longest = name, rows, max_seq_length
        self.too_long: set[int] = set()
        self.is_skipping = False

    def __getitem__(self, number: int) -> tuple[list[int], int]:
        if self.is_skipping:
            return [0], 0
        try:
            tokens, offset = super().__getitem__(number)
        except Exception as error:  # a chat template may raise anything
            raise ExampleError(f"example {number + 1} of the {self.name} set: {error!r}") from error
        if len(tokens) > self._longest:
            self.too_long.add(number)
        return tokens, offset

    def checksum(self) -> int:
        """It changes if any example does."""
        checksum = 0
        for number in range(len(self)):
            checksum = zlib.crc32(repr(self.rows[number]).encode(), checksum)
        return checksum


class Datasets(NamedTuple):
    """A set that does not exist, or that this run does not need, is empty."""

    train: Examples
    valid: Examples
    test: Examples


def check_source(settings: Settings) -> None:
    """mlx-lm takes any path that does not exist for the name of a data set on the Hub."""
    path, is_a_path = Path(settings.data), settings.data.startswith((".", "/"))
    if not settings.hf_dataset and not path.is_dir() and (is_a_path or path.exists()):
        raise ValueError(f"data must be a folder with train.jsonl in it, and {path} is none")


def load_datasets(settings: Settings, tokenizer: Any) -> Datasets:
    """The three sets."""
    needed = settings.train, settings.train and settings.val_batches, settings.test
    if settings.hf_dataset or not Path(settings.data).is_dir():
        found = load_dataset(copy.deepcopy(settings), tokenizer)
    else:
        paths = (Path(settings.data) / f"{name}.jsonl" for name in Datasets._fields)
        found = [
            _local_set(path, tokenizer, settings) if is_needed else []
            for path, is_needed in zip(paths, needed, strict=True)
        ]
    sets = []
    for name, rows, is_needed in zip(Datasets._fields, found, needed, strict=True):
        sets.append(own := Examples(name, rows if is_needed else [], settings.max_seq_length))
        if is_needed and len(own) < settings.batch_size and (len(own) or name != "valid"):
            raise ValueError(
                f"the {name} set of {settings.data} has {len(own)} examples, "
                f"and a batch needs {settings.batch_size}"
            )
    return Datasets(*sets)


def _local_set(path: Path, tokenizer: Any, settings: Settings) -> Any:
    if not (rows := _rows_by_line(path) if path.exists() else {}):
        return []
    dataset = create_dataset(list(rows.values()), tokenizer, settings)
    keys = [getattr(dataset, name) for name in KEY_ATTRIBUTES if hasattr(dataset, name)]
    for line, row in rows.items():
        for key in keys:
            kind, is_answer = type(dataset[0][key]), len(keys) > 1
            if not isinstance(row.get(key), kind) or not (row[key] or is_answer):
                raise ValueError(f"{path}, line {line}: {key!r} is missing or empty")
            if isinstance(row[key], list) and not all(map(_is_a_message, row[key])):
                raise ValueError(f"{path}, line {line}: each message needs a role and a content")
    return dataset


def _is_a_message(message: Any) -> bool:
    has_role = isinstance(message, dict) and "role" in message
    return has_role and (message.get("content") is not None or "tool_calls" in message)


def _rows_by_line(path: Path) -> dict[int, dict[str, Any]]:
    """Unlike mlx-lm's reader, this passes over empty lines and a byte order mark."""
    rows = {}
    with path.open(encoding="utf-8-sig") as file:
        try:
            for line, text in enumerate(file, 1):
                if text.strip():
                    rows[line] = json.loads(text)
                    if not isinstance(rows[line], dict):
                        raise ValueError(f"{path}, line {line}: each line must be one JSON object")
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {line} is not JSON: {error.msg}") from None
        except UnicodeDecodeError:
            raise ValueError(f"{path} must be saved as UTF-8") from None
    return rows
