"""From the names in a request to folders. Nothing here loads a model, or unloads one."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import huggingface_hub

from ...lm._loading import LoadError, Role, adapter_folder, download, loading, local_folder
from ..errors import model_not_found
from ..query import DEFAULT_MODEL, ModelNames
from ..settings import Settings

# The files of a download that mlx-lm has converted.
_CONVERTED = {"config.json", "model.safetensors.index.json", "tokenizer_config.json"}


class Source(NamedTuple):
    """Two names for the same files give equal sources."""

    model: Path
    adapter: Path | None
    draft_model: Path | None


class Catalog:
    """Raises LoadError if the command line names something that cannot be found."""

    def __init__(self, settings: Settings, is_sharded: bool = False) -> None:
        self._settings, self._is_sharded = settings, is_sharded
        self._downloads: dict[str, Path] = {}
        self.takes_any_name = "*" in settings.served_model_names
        self.default: Source | None = None
        self._adapter = adapter_folder(settings.adapter_path)
        draft_model = settings.draft_model
        self._draft_model = self._folder("draft model", draft_model) if draft_model else None
        # The ids under which the default model is listed.
        self._ids = [name for name in settings.served_model_names if name != "*"]
        if settings.model is not None:
            folder = self._folder("model", settings.model)
            self.default = Source(folder, self._adapter, self._draft_model)
            self._ids.append(settings.model if settings.model in self._downloads else str(folder))

    def is_default(self, names: ModelNames) -> bool:
        """Whether the names mean the default model. If so, `resolve` takes no time."""
        has_defaults = names.adapter is None and names.draft_model in (None, DEFAULT_MODEL)
        return has_defaults and self._is_alias(names.model)

    def resolve(self, names: ModelNames) -> Source:
        """Downloads what is not here yet."""
        try:
            return self._resolve(names)
        except LoadError as error:
            raise model_not_found(str(error), error.role) from None

    def _resolve(self, names: ModelNames) -> Source:
        if not self._is_alias(names.model):
            folder = self._folder("model", names.model, may_download=not self._is_sharded)
        elif self.default:
            folder = self.default.model
        else:
            raise model_not_found("The request must name a model: the server has no --model.")
        # The command line's adapter and draft model belong to its model, by whatever name.
        is_own = self.default is None or folder == self.default.model
        adapter, draft_model = (self._adapter, self._draft_model) if is_own else (None, None)
        if names.adapter is not None:
            adapter = adapter_folder(names.adapter)
        if names.draft_model == "":
            draft_model = None
        elif names.draft_model not in (None, DEFAULT_MODEL):
            draft_model = self._folder(
                "draft model", names.draft_model, may_download=not self._is_sharded
            )
        source = Source(folder, adapter, draft_model)
        if self._is_sharded and source != self.default:
            raise model_not_found("A sharded server has only the model that it was started with.")
        return source

    def ids(self) -> list[str]:
        """The default model's, and then those of the downloads that a request can name."""
        repositories = []
        if not self.takes_any_name and not self._is_sharded:
            with contextlib.suppress(huggingface_hub.errors.CacheNotFound):
                cache = huggingface_hub.scan_cache_dir(huggingface_hub.constants.HF_HUB_CACHE)
                repositories = list(cache.repos)
        downloads = [
            repository.repo_id
            for repository in repositories
            if repository.repo_type == "model"
            and "main" in repository.refs
            and {file.file_name for file in repository.refs["main"].files} >= _CONVERTED
        ]
        return list(dict.fromkeys([*self._ids, *sorted(downloads)]))

    def _is_alias(self, name: str) -> bool:
        return self.takes_any_name or name in (DEFAULT_MODEL, self._settings.model, *self._ids)

    def _folder(self, role: Role, name: str, may_download: bool = True) -> Path:
        if name in self._downloads:
            return self._downloads[name]
        # Agents send the names of their vendors' models, which the user may want to serve.
        is_bare = role == "model" and self.default and "/" not in name
        hint = " (--served-model-name can give that name to --model)" if is_bare else ""
        with loading(role, name + hint):
            local = local_folder(name)
            folder = local or (download(name) if may_download else Path(name))
            if not (folder / "config.json").is_file() or not any(folder.glob("model*.safetensors")):
                raise FileNotFoundError("it has no config.json, or no model*.safetensors")
        if not local:
            self._downloads[name] = folder
        return folder
