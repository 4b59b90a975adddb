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

from ..._base.errors import argument_error
from .chunk_file import FORMAT

_CHUNK, _DRAFT = ".safetensors", ".draft"
_OUR_NAMES = re.compile(f"[0-9a-f]+({re.escape(_CHUNK)}|{re.escape(_DRAFT)})")


def open_private(path: str | Path, flags: int) -> int:
    """An `opener` that creates a missing file, for its owner alone."""
    return os.open(path, flags | os.O_CREAT, 0o600)


def expect_writable(operation: str, name: str, directory: object) -> None:
    """Raises if a store could not be opened there, and makes nothing."""
    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
        raise argument_error(operation, f"{name} must be a path, but is {directory!r}.")

    def refusal(kind: type[OSError], fault: str) -> Exception:
        detail = f"{name} must be a folder that can be written, but {fault}."
        return argument_error(operation, detail, kind)

    try:
        own = Folder(directory).path
    except RuntimeError as error:  # from an unknown user's home, or a loop of links
        fault = f"{directory} leads nowhere: {str(error).rstrip('.')}"
        raise refusal(FileNotFoundError, fault) from None
    # What is missing will be made, so the nearest parent decides. `make` sets the mode of `own`.
    nearest = next(filter(os.path.lexists, (own, *own.parents)))
    if not nearest.is_dir():
        raise refusal(NotADirectoryError, f"{nearest} is not a folder")
    if nearest != own and not os.access(nearest, os.W_OK | os.X_OK):
        raise refusal(PermissionError, f"you may not write in {nearest}")


class Folder:
    """Lies inside the user's directory, and is named after the format.

    So whatever else is in that directory, chunks of other formats included, is never touched.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.path = Path(directory).expanduser().resolve() / FORMAT
        self.lock = self.path / "lock"
        self.usage = self.path / "usage"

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
