"""The stored format, which docs/checkpoints.md gives. Every later release must read version 1."""

import contextlib
import json
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from mpnb.status import Curve

VERSION_FOLDER = "mpnb-checkpoint-1"

_MAGIC = b"mpnb checkpoint 1\n"
_CHECKSUM_END = len(_MAGIC) + 33
_DESCRIPTION = "call.json"
_CALL_NAME = re.compile(r"[0-9a-f]{32}")
_FILE_NAME = re.compile(r"[0-9a-f]{32}(-\d+\.result|\.partial)|call\.json")


class Entry(NamedTuple):
    pickled: bytes
    seconds: float
    curves: tuple[Curve, ...]


class Checkpoint:
    """The results that maps have stored with `checkpoint=folder`.

    `len()` counts them, `nbytes` is their size, and `clear()` deletes them.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not isinstance(folder, str | os.PathLike) or not isinstance(os.fspath(folder), str):
            raise TypeError(f"checkpoint must be the path of a folder, not {folder!r}")
        if not os.fspath(folder):
            raise ValueError("checkpoint must be the path of a folder, but it is empty")
        self.folder = Path(folder).expanduser().absolute()

    @property
    def nbytes(self) -> int:
        total = 0
        for file in self._files():
            with contextlib.suppress(FileNotFoundError):  # A map may be running.
                total += file.stat().st_size
        return total

    def clear(self) -> None:
        """Delete every stored result. Any other file stays."""
        for file in self._files():
            Path(file).unlink(missing_ok=True)
        root = self.folder / VERSION_FOLDER
        for folder in *_calls_in(root), root:
            with contextlib.suppress(OSError):  # It is not empty.
                folder.rmdir()

    def _files(self) -> Iterator[os.DirEntry[str]]:
        for call in _calls_in(self.folder / VERSION_FOLDER):
            for file in _listing(call):
                if _FILE_NAME.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                    yield file

    def __len__(self) -> int:
        return sum(file.name.endswith(".result") for file in self._files())

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        count, megabytes = len(self), self.nbytes / 1e6
        results = f"{count:,} result{'s' * (count != 1)}"
        return f"<mpnb.Checkpoint {str(self.folder)!r}: {results}, {megabytes:,.1f} MB>"


class CallFolder:
    """The entries of one call, whose key is the folder's name."""

    def __init__(self, checkpoint: Checkpoint, key: str) -> None:
        self._key = key
        self._folder, self._root = checkpoint.folder, checkpoint.folder / VERSION_FOLDER
        self._path = str(self._root / key)
        self._check_owner()

    def _check_owner(self) -> None:
        """Whoever can put a pickle there can run code here."""
        for folder in self._folder, self._root, Path(self._path):
            try:
                status = folder.stat()
            except FileNotFoundError:
                return
            if not stat.S_ISDIR(status.st_mode):
                raise NotADirectoryError(f"the checkpoint {str(folder)!r} is not a folder")
            others = stat.S_IWGRP | stat.S_IWOTH
            if folder is self._folder:  # The user may have made it, for other things too.
                others = 0 if status.st_mode & stat.S_ISVTX else stat.S_IWOTH
            if status.st_uid not in (0, os.geteuid()) or status.st_mode & others:
                raise PermissionError(
                    f"another user can write to {str(folder)!r}, and so could run code here; "
                    "choose a folder of your own, or use `chmod -R go-w`"
                )

    def read(self, name: str) -> Entry | None:
        """None if it is missing or damaged."""
        try:
            with open(f"{self._path}/{name}.result", "rb", buffering=0) as file:
                content = file.readall()
        except FileNotFoundError:
            return None
        body = memoryview(content)[_CHECKSUM_END:]
        if content[:_CHECKSUM_END] != self._head(name, body):
            return None
        end = content.index(b"\n", _CHECKSUM_END)
        facts = json.loads(content[_CHECKSUM_END:end].decode())
        reported = facts["reported"].items()
        curves = tuple(Curve(name, tuple(map(tuple, points))) for name, points in reported)
        return Entry(content[end + 1 :], facts["seconds"], curves)

    def write(self, name: str, entry: Entry) -> None:
        reported = {curve.name: curve.points for curve in entry.curves}
        facts = json.dumps({"seconds": entry.seconds, "reported": reported}).encode() + b"\n"
        self._write(f"{name}.result", self._head(name, facts, entry.pickled), facts, entry.pickled)

    def _head(self, name: str, *body: bytes | memoryview) -> bytes:
        """The checksum covers the names, so that a file in another's place is no entry."""
        hasher = xxhash.xxh3_128(f"{self._key}/{name}\n".encode())
        for part in body:
            hasher.update(part)
        return _MAGIC + hasher.hexdigest().encode() + b"\n"

    def describe(self, description: dict[str, Any]) -> None:
        self._write(_DESCRIPTION, json.dumps(description, indent=1).encode())

    def other_descriptions(self) -> list[dict[str, Any]]:
        """Of other calls that have results, the latest first; none if this one has run before."""
        found = []
        for call in () if os.path.isdir(self._path) else _calls_in(self._root):
            with contextlib.suppress(OSError, ValueError):
                file = call / _DESCRIPTION
                if any(call.glob("*.result")):
                    found.append((file.stat().st_mtime, json.loads(file.read_bytes())))
        found.sort(key=lambda pair: -pair[0])
        return [each for _, each in found if isinstance(each, dict)]

    def _write(self, name: str, *chunks: bytes) -> None:
        """Readers see all of a file or none. One torn by a power cut fails its checksum."""
        partial = f"{self._path}/{os.urandom(16).hex()}.partial"
        try:
            with self._create(partial) as file:
                file.writelines(chunks)
            os.replace(partial, f"{self._path}/{name}")
        except OSError as error:
            with contextlib.suppress(OSError):
                os.unlink(partial)
            text = f"the checkpoint can't be written ({error.strerror})"
            raise OSError(error.errno, text, str(self._folder)) from None

    def _create(self, path: str) -> Any:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        try:
            return open(os.open(path, flags, 0o600), "wb")
        except FileNotFoundError:  # It is new, or has been cleared.
            for folder in self._folder, self._root, Path(self._path):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            self._check_owner()
            return open(os.open(path, flags, 0o600), "wb")


def _listing(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except FileNotFoundError:
        return []


def _calls_in(root: Path) -> list[Path]:
    folders = [each for each in _listing(root) if each.is_dir(follow_symlinks=False)]
    return [Path(each) for each in folders if _CALL_NAME.fullmatch(each.name)]
