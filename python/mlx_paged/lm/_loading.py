"""From a user's names to the folders of models and adapters, and which of them failed to load."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TypeAlias

import huggingface_hub
from mlx_lm import utils

Role: TypeAlias = Literal["model", "draft model", "adapter"]


class LoadError(ValueError):
    role: Role


@contextlib.contextmanager
def loading(role: Role, name: object) -> Iterator[None]:
    try:
        yield
    except Exception as cause:  # the hub, the file readers and the tokenizers each have their own
        error = LoadError(f"Cannot load the {role} {name}: {cause}")
        error.role = role
        raise error from cause


def local_folder(name: str) -> Path | None:
    path = os.path.expanduser(name)
    return Path(path).resolve() if Path(path).exists() else None


def download(name: str) -> Path:
    """The name may as well be a mistyped folder, of which the hub's errors say nothing."""
    try:
        found = utils.snapshot_download(name, allow_patterns=utils.DEFAULT_ALLOW_PATTERNS)
    except huggingface_hub.errors.HFValidationError:
        raise FileNotFoundError("there is no such folder.") from None
    except Exception as error:
        detail = f"there is no such folder, and no download from Hugging Face: {error}"
        raise FileNotFoundError(detail) from None
    return Path(found).resolve()


def adapter_folder(name: str | None) -> Path | None:
    if not name:
        return None
    with loading("adapter", name):
        if (folder := local_folder(name)) is None:
            raise FileNotFoundError("there is no such folder.")
        if not (folder / "adapter_config.json").is_file():
            raise FileNotFoundError("it has no adapter_config.json.")
    return folder


def apply_adapter(model: Any, folder: Path | None) -> None:
    """``mlx_lm.load`` would do this too, but its errors would not say whose files are at fault."""
    if folder:
        with loading("adapter", folder):
            utils.load_adapters(model, str(folder)).eval()
