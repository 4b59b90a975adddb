"""The store's own folder, and the names of the files in it."""

import contextlib
import fcntl
import os
import re
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from .chunk_file import FORMAT

_CHUNK, _DRAFT = ".safetensors", ".draft"
_OUR_NAMES = re.compile(f"[0-9a-f]+({re.escape(_CHUNK)}|{re.escape(_DRAFT)})")


def open_private(path: str | Path, flags: int) -> int:
    """An `opener` that creates a missing file, for its owner alone."""
    return os.open(path, flags | os.O_CREAT, 0o600)


def _resolve(directory: str | os.PathLike[str]) -> Path:
    try:
        return Path(directory).expanduser().resolve()
    except RuntimeError as error:  # from an unknown user's home, or a loop of links
        raise FileNotFoundError(f"{directory} leads nowhere: {str(error).rstrip('.')}") from None


class Folder:
    """Lies inside the user's directory, and is named after the format.

    So whatever else is in that directory, chunks of other formats included, is never touched.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.path = _resolve(directory) / FORMAT
        self.lock = self.path / "lock"
        self.usage = self.path / "usage"

    def check_writable(self) -> None:
        """Makes nothing. If the user's directory is missing, its nearest parent decides."""
        nearest = next(filter(os.path.lexists, self.path.parents))
        if not nearest.is_dir():
            raise NotADirectoryError(f"{nearest} is not a folder")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise PermissionError(f"you may not write in {nearest}")

    def make(self) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.mkdir(mode=0o700, exist_ok=True)
        status = self.path.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise PermissionError(
                f"{self.path} is a link or belongs to another user. Name a directory of your own."
            )
        if stat.S_IMODE(status.st_mode) != 0o700:
            self.path.chmod(0o700)

    def chunk(self, key: bytes) -> str:
        """Not a Path, which takes longer to make than a look-up takes."""
        return f"{self.path}/{key.hex()}{_CHUNK}"

    def new_draft(self, size: int) -> BinaryIO:
        """It is locked while it is open, which tells it from one that a killed writer left."""
        path = self.path / f"{secrets.token_hex(8)}{_DRAFT}"
        with contextlib.ExitStack() as on_failure:
            draft = on_failure.enter_context(open(path, "xb", opener=open_private))
            on_failure.callback(path.unlink)
            fcntl.flock(draft, fcntl.LOCK_EX)
            # With its final size from the start, a scan counts it in full.
            draft.truncate(size)
            on_failure.pop_all()
        return draft

    def files(self) -> Iterator[tuple[str, os.stat_result]]:
        """The names of all chunks and drafts, with their status."""
        with os.scandir(self.path) as entries:
            for entry in entries:
                if _OUR_NAMES.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    with contextlib.suppress(FileNotFoundError):
                        yield entry.name, entry.stat()

    @staticmethod
    def is_draft(name: str) -> bool:
        return name.endswith(_DRAFT)

    def remove_if_abandoned(self, draft_name: str) -> bool:
        """Returns whether the draft is gone."""
        path = self.path / draft_name
        try:
            with path.open("rb") as draft:
                fcntl.flock(draft, fcntl.LOCK_SH | fcntl.LOCK_NB)
                path.unlink()
        except BlockingIOError:
            return False
        except FileNotFoundError:
            pass
        return True
