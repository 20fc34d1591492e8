"""The files of a run folder: who may write them, and in what order.

A checkpoint is an arrays file named by its checksum, then `run.json`, which points to it. Replacing
`run.json` is the one moment at which the folder passes from one whole checkpoint to the next.
"""

import hashlib
import re
import shutil
import warnings
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, Self

import filelock
import safetensors.numpy

from modelgrad import storage
from modelgrad.data.journal import Journal
from modelgrad.errors import InputError
from modelgrad.results import ControlResult, Result, evidence_of, parts
from modelgrad.runs.contents import FORMAT, begins, decode, encode
from modelgrad.storage import PathLike

# What a run writes: first under a scratch name, then under its own. No other file is ever removed.
OWNED = re.compile(
    r"(?P<scratch>\.partial-\d+-)?"
    r"(run\.json|(?P<arrays>arrays-[0-9a-f]{16}\.safetensors)|steps\.bin|metrics\.jsonl|report\.html)"
)


class RunFolder:
    """Anyone may `read`. Writing takes the lock, which is held until the `with` block ends."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.description, self.journal = self.path / "run.json", self.path / "steps.bin"
        self._lock_file = self.path / ".lock"
        self._lock = filelock.FileLock(self._lock_file, blocking=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release(force=True)

    @property
    def holds_run(self) -> bool:
        with storage.reading(self.path):
            return self.description.is_file()

    def read(self) -> Result:
        """The last checkpoint, with every step that has been taken since."""
        if not self.holds_run:
            problem = "holds no run.json" if self.path.is_dir() else "is not a folder"
            problem = problem if self.path.exists() else "does not exist"
            raise InputError(f"Cannot open the run {self.path}: it {problem}.")
        while True:
            seen = storage.read_bytes(self.description)
            try:
                return self._with_journal(self._checkpoint(storage.read_json(self.description)))
            except InputError:
                # A process that is training here may have moved on to its next checkpoint.
                if storage.read_bytes(self.description) == seen:
                    raise

    def open(self) -> Result:
        """Read the run in order to change it."""
        if self.holds_run:
            self.lock()
        return self.read()

    def check_free(self, overwrite: bool) -> None:
        with storage.writing(self.path):
            if self.path.exists() and not self.path.is_dir():
                raise InputError(f"{self.path} is a file. A run needs a folder.")
            if not overwrite and self.path.exists() and any(map(self._counts, self.path.iterdir())):
                raise InputError(
                    f"{self.path} already exists. Choose another folder, or ask to overwrite it."
                )

    def create(self, result: Result, overwrite: bool) -> None:
        """Begin a run with this checkpoint, in the place of any other."""
        self.check_free(overwrite)
        if not self.path.exists() and self._appear(result):
            return self.lock()
        self.lock()
        self.check_free(overwrite)
        return self.commit(result, anew=True)

    def lock(self) -> None:
        with storage.writing(self.path):
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise InputError(
                    f"{self.path} is in use: another run is writing to it. "
                    "Wait for that to end, or choose another folder."
                ) from None

    def commit(self, result: Result, anew: bool = False) -> None:
        """Write a checkpoint. If `anew`, the steps and report here are an old run's, and go."""
        description, arrays = encode(result)
        content = storage.to_safetensors(arrays)
        description["sha256"] = hashlib.sha256(content).hexdigest()
        storage.write_bytes(current := self._arrays_file(description), content)
        with storage.replacing(self.description) as scratch:
            scratch.write_text(storage.to_json(description, indent=1), encoding="utf-8")
            for stale in (self.journal, self.path / "report.html") if anew else ():
                stale.unlink(missing_ok=True)
        in_use = current, storage.scratch_for(self.journal)
        for path, owned in self._owned().items():
            if (owned["arrays"] or owned["scratch"]) and path not in in_use:
                with suppress(OSError):
                    path.unlink()
        # For people and their tools. Loading takes the metrics from the checkpoint.
        records = [record for each in parts(result)[::-1] if each for record in each.metrics]
        lines = "".join(storage.to_json(record) + "\n" for record in records)
        with suppress(storage.InUse):
            storage.write_text(self.path / "metrics.jsonl", lines)

    def report(self, result: Result) -> None:
        try:
            from modelgrad.report import write_report

            write_report(self.path / "report.html", evidence_of(result))
        except Exception as error:  # whatever it is, it must not cost the caller the result
            warnings.warn(f"{self.path} is saved, but its report failed: {error!r}", stacklevel=5)

    def set_aside(self, result: Result) -> Path:
        """Keep what the folder now holds as a run of its own, in a subfolder."""
        path = next(p for n in count(1) if not (p := self.path / f"earlier-{n}").exists())
        with RunFolder(path) as kept:
            kept.create(result, overwrite=False)
            if (report := self.path / "report.html").exists():
                storage.write_bytes(path / report.name, storage.read_bytes(report))
        return path

    def discard(self, folder_too: bool) -> None:
        with suppress(OSError):
            for path in sorted(self._owned(), key=lambda path: path != self.description):
                path.unlink()
            if folder_too:
                self._lock_file.unlink(missing_ok=True)
                self.path.rmdir()

    def _appear(self, result: Result) -> bool:
        """Fill the folder under another name, so that it is never seen half made."""
        staged = RunFolder(storage.scratch_for(self.path))
        try:
            staged.commit(result)
            with suppress(OSError):  # as when another process was quicker
                staged.path.rename(self.path)
                storage.flush_folder(self.path.parent)
                return True
            return False
        except InputError as error:
            raise InputError(str(error).replace(staged.path.name, self.path.name)) from error
        finally:
            shutil.rmtree(staged.path, ignore_errors=True)

    def _owned(self) -> dict[Path, re.Match[str]]:
        return {p: owned for p in self.path.iterdir() if (owned := OWNED.fullmatch(p.name))}

    def _counts(self, path: Path) -> bool:
        """Whether this file makes the folder worth keeping."""
        owned = OWNED.fullmatch(path.name)
        return path != self._lock_file and not (owned and owned["scratch"])

    def _arrays_file(self, description: dict[str, Any]) -> Path:
        return self.path / f"arrays-{bytes.fromhex(description['sha256']).hex()[:16]}.safetensors"

    def _checkpoint(self, description: Any) -> Result:
        version = description.get("format") if isinstance(description, dict) else None
        if type(version) is not int or version < 1:
            raise InputError(
                f"{self.description} is damaged, or no run's: it has no format version."
            )
        if version > FORMAT:
            raise InputError(
                f"{self.path} was saved in format {version}, by a newer modelgrad. This one reads "
                f"up to format {FORMAT}: upgrade it."
            )
        try:
            path = self._arrays_file(description)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{self.description} is damaged: it has no checksum.") from error
        content = storage.read_bytes(path)
        if hashlib.sha256(content).hexdigest() != description["sha256"]:
            raise InputError(f"{path} is damaged or cut off: its checksum is wrong.")
        try:
            return decode(description, safetensors.numpy.load(content))
        except Exception as error:  # a wrong value can fail in any way that a constructor can
            detail = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
            raise InputError(
                f"{self.description} is damaged: it does not fit the saved arrays "
                f"({' '.join(detail.split())[:200]})."
            ) from error

    def _with_journal(self, result: Result) -> Result:
        if not (isinstance(result, ControlResult) and self.journal.exists()):
            return result
        try:
            journal = Journal(result.data.signals, self.journal)
            if journal.steps <= result.steps:
                return result
            if begins(data := journal.data(), result.data):
                return replace(result, data=data)
        except (ValueError, IndexError, MemoryError) as error:
            if isinstance(error.__cause__, OSError):
                raise
        raise InputError(
            f"{self.journal} is damaged. Move it away to open the run at its last checkpoint, "
            f"which has {result.steps:,} steps."
        )
