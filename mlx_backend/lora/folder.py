"""The files of a run. A kill at any moment leaves each of them whole."""

import contextlib
import fcntl
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx

from mlx_backend.lora.settings import Given, Settings
from refopt.records.files import replacing, write_atomically

ADAPTERS, CHECKPOINT, CONFIG = "adapters.safetensors", "checkpoint.cbor", "adapter_config.json"
GIVEN = "refopt_given"  # the key in mlx-lm's CONFIG that lets `--resume` do without other flags


class Folder:
    """The folder that `adapter_path` names."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)

    def file(self, name: str, iteration: int | None = None) -> Path:
        """A file's path. mlx-lm's way to number adapters serves for checkpoints too."""
        return self.path / (name if iteration is None else f"{iteration:07d}_{name}")

    def iterations(self, name: str) -> list[int]:
        """The numbers of the files of this name, in rising order."""
        found = (re.fullmatch(rf"(\d{{7,}})_{name}", own.name) for own in self.path.glob("*"))
        return sorted(int(match[1]) for match in found if match)

    def results(self) -> list[Path]:
        """All that an earlier run has trained. Its checkpoints come first."""
        numbered = [self.file(n, i) for n in (CHECKPOINT, ADAPTERS) for i in self.iterations(n)]
        return numbered + [path for path in [self.file(ADAPTERS)] if path.exists()]

    def refuse_to_lose_results(self, settings: Settings) -> None:
        """Raise unless the folder has none, or the settings say what to do with them."""
        has_checkpoint = bool(self.iterations(CHECKPOINT))
        source = Path(settings.resume_adapter_file or "")
        if not settings.resume and source.is_file() and any(map(source.samefile, self.results())):
            raise ValueError(
                f"this run would replace {source}, which it starts from. Pass another "
                "--adapter-path, or --resume in place of resume_adapter_file"
            )
        if settings.overwrite or not self.results() or (settings.resume and has_checkpoint):
            return
        way_on = (
            "Pass --resume to go on with it, --overwrite to replace it, or another --adapter-path"
            if has_checkpoint
            else "It has no checkpoint to resume. Pass --overwrite to replace it, or another "
            "--adapter-path; with --resume-adapter-file, the new run starts from its weights"
        )
        raise ValueError(f"{self.path} holds an earlier run. {way_on}")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """A block in which no other run can use the folder. A kill ends it too."""
        self.path.mkdir(parents=True, exist_ok=True)
        if not os.access(self.path, os.W_OK):
            raise ValueError(f"{self.path} is write-protected")
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another run is using {self.path} now") from None
            for name in (ADAPTERS, CHECKPOINT, CONFIG):
                for left_by_a_kill in self.path.glob(f".*{name}.*.partial"):
                    left_by_a_kill.unlink()
            yield
        finally:
            os.close(descriptor)

    def given_earlier(self) -> Given:
        """What the run in the folder was started with, as far as that is known."""
        if not self.iterations(CHECKPOINT) or not (path := self.file(CONFIG)).exists():
            return Given({}, None)
        try:
            return Given(**json.loads(path.read_bytes())[GIVEN])
        except (ValueError, LookupError, TypeError):
            raise ValueError(
                f"{path} is not the one that this run wrote. Delete it, and pass the run's settings"
            ) from None

    def write_config(self, settings: Settings, given: Given) -> None:
        """Write the settings, from which mlx-lm builds the layers that the adapters belong to."""
        config = vars(settings) | {GIVEN: given._asdict()}
        write_atomically(self.file(CONFIG), [json.dumps(config, indent=4, default=str).encode()])

    def write_adapters(self, weights: dict[str, mx.array], iteration: int | None = None) -> None:
        """Write them in the form that mlx-lm loads."""
        with replacing(self.file(ADAPTERS, iteration)) as file:
            mx.save_safetensors(file, weights)

    def keep_only_checkpoints(self, *iterations: int) -> None:
        """Delete the other checkpoints."""
        for iteration in set(self.iterations(CHECKPOINT)).difference(iterations):
            self.file(CHECKPOINT, iteration).unlink()

    def delete_results_after(self, iteration: int) -> None:
        """Delete what was saved later. With 0, that is everything."""
        self.keep_only_checkpoints(iteration)
        for later in (own for own in self.iterations(ADAPTERS) if own > iteration):
            self.file(ADAPTERS, later).unlink()
        if not iteration:
            self.file(ADAPTERS).unlink(missing_ok=True)
