"""Paged caches to and from mlx-lm's own caches, and so its own files."""

import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models import cache as stock

from . import _checksums
from ._cache import PagedCache, paged_leaves
from ._rows import Installation, SequenceRows
from ._stand_ins import rounded
from ._trees import leaves, map_leaves

# An entry of a file's free-form metadata. Files without it load too.
_MODEL = "mlx_paged_model"


def fingerprint(model: Any) -> str:
    """Tells models of one shape apart, by a few values from the middle of each weight."""
    samples = {
        name: weight.reshape(-1)[weight.size // 2 :][:8].astype(mx.float32)
        for name, weight in dict(tree_flatten(model.parameters())).items()
    }
    mx.eval(samples)
    described = sorted((name, values.tolist()) for name, values in samples.items())
    return hashlib.sha256(repr(described).encode()).hexdigest()[:16]


def to_stock(cache: PagedCache) -> Any:
    cache.rows.expect_in_step()
    if len(cache.rows.sequences) != 1:
        raise ValueError(
            f"[save_prompt_cache] A file holds one sequence, but the cache has "
            f"{len(cache.rows.sequences)}. Save one that extract returns."
        )
    (sequence,), window = cache.rows.sequences, cache.spec.window
    if sequence.evicted:
        raise ValueError(
            f"[save_prompt_cache] The cache has evicted {sequence.evicted} of its {len(sequence)} "
            "tokens, and mlx-lm's files cannot hold one with gaps. Save it from a model that is "
            "installed without eviction: one with eviction can load it."
        )
    result = stock.KVCache() if window is None else stock.RotatingKVCache(window)
    if size := cache.size():
        # A window's oldest token may be gone. No later token sees it, but mlx-lm wants its slot.
        layout = cache.rows.installation.layouts[cache.layer]
        result.keys, result.values = (
            mx.pad(rows[-size:], [(max(size - len(rows), 0), 0), (0, 0), (0, 0)]).swapaxes(0, 1)[
                None
            ]
            for rows in layout.to_stock(*sequence.read(cache.layer))
        )
        result.offset = len(sequence)
        if window is not None:
            result._idx = size
    return result


def from_stock(
    installation: Installation, layers: dict[int, int], blank: list[Any], caches: list[Any]
) -> list[Any]:
    """`layers` maps leaves to the manager's layers, and `blank` is a new stock cache."""
    expected, found = list(leaves(blank)), list(leaves(caches))
    if len(caches) != len(blank) or len(found) != len(expected):
        raise ValueError(f"it has {len(caches)} layers, but the model has {len(blank)}")
    for number, (want, have) in enumerate(zip(expected, found, strict=True)):
        if _describe(want) != _describe(have):
            raise ValueError(f"layer {number} is a {_describe(have)}, not a {_describe(want)}")
    lengths = {found[number].offset for number in layers}
    if len(lengths) > 1:
        raise ValueError(f"its layers have different lengths, {sorted(lengths)}")

    if length := max(lengths, default=0):
        manager = installation.manager
        contents = []
        for number, layer in layers.items():
            spec = manager.layers[layer]
            keys, values = (rounded(rows, spec.dtype) for rows in _contents(found[number]))
            contents.append(installation.layouts[layer].to_pool(spec, keys, values))
        sequence = manager.restore(length, contents)
    else:
        sequence = installation.manager.new_sequence()
    rows = SequenceRows(installation, [sequence], is_batch=False)
    return map_leaves(
        caches, lambda n, cache: PagedCache(rows, layers[n]) if n in layers else cache
    )


def _describe(cache: Any) -> str:
    window = f" of {cache.max_size} tokens" if hasattr(cache, "max_size") else ""
    kept = f" that keeps {cache.keep}" if getattr(cache, "keep", 0) else ""
    arrays = f" of {len(cache.cache)} arrays" if isinstance(cache, stock.ArraysCache) else ""
    return f"{type(cache).__name__}{window}{kept}{arrays}"


def _contents(cache: Any) -> tuple[mx.array, mx.array]:
    def in_order(rows: Any) -> mx.array:
        if not isinstance(rows, mx.array) or rows.ndim != 4 or len(rows) != 1:
            raise ValueError("its keys and values are not those of one sequence")
        if isinstance(cache, stock.RotatingKVCache):
            rows = cache._temporal_order(rows)[:, :, -cache.max_size :]
        return mx.swapaxes(rows[0, :, : cache.offset], 0, 1)

    return in_order(cache.keys), in_order(cache.values)


def save(
    write: Callable[..., None],
    file_name: str | os.PathLike[str],
    cache: list[Any],
    metadata: dict[str, str] | None = None,
) -> None:
    """`write` is mlx-lm's `save_prompt_cache`."""
    paged = paged_leaves(cache)
    if not paged:
        write(file_name, cache, metadata)
        return
    dense = map_leaves(cache, lambda _, c: to_stock(c) if isinstance(c, PagedCache) else c)
    marks = {_MODEL: paged[0].rows.installation.fingerprint(), **_checksums.ROOM}
    metadata = {**(metadata or {}), **marks}
    metadata.pop(_checksums.VALUES_ONLY, None)
    path = _with_suffix(file_name).resolve()
    # Written aside first, so that a failure leaves an earlier file whole.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as folder:
        draft = Path(folder, "draft.safetensors")
        write(str(draft), dense, metadata)
        _checksums.add(draft)
        _save_over(draft, path)


def _save_over(draft: Path, path: Path) -> None:
    """Changes only the contents of a file that exists, as writing to it would."""
    if path.exists():
        old, new = path.stat(), draft.stat()
        if (
            not stat.S_ISREG(old.st_mode)
            or not os.access(path, os.W_OK)
            or (old.st_nlink, old.st_uid, old.st_gid) != (1, new.st_uid, new.st_gid)
        ):
            # A rename would part it from its other names or its owner, or defeat its protection.
            shutil.copyfile(draft, path)
            return
        shutil.copystat(path, draft)
        draft.touch()
    draft.replace(path)


def load(
    file_name: str | os.PathLike[str], installation: Installation
) -> tuple[list[Any], dict[str, str]]:
    """Returns mlx-lm's own caches, and the user's metadata."""
    path = Path(file_name) if Path(file_name).is_file() else _with_suffix(file_name)
    if not path.is_file():
        raise FileNotFoundError(f"[load_prompt_cache] There is no file {os.fspath(file_name)}.")
    damaged = f"[load_prompt_cache] {path} is damaged, or is no prompt cache"
    try:
        _checksums.check(path)
        caches, metadata = stock.load_prompt_cache(str(path), return_metadata=True)
        metadata = dict(metadata)
        mx.eval([cache.state for cache in caches])
        _expect_well_formed(caches)
        if _checksums.VALUES_ONLY in metadata:
            _checksums.check_values(caches, metadata.pop(_checksums.VALUES_ONLY))
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # mlx-lm checks nothing, so a bad file can raise anything
        raise ValueError(f"{damaged}: {type(error).__name__}: {error}") from error
    if _MODEL in metadata and metadata.pop(_MODEL) != installation.fingerprint():
        raise ValueError(
            f"[load_prompt_cache] {path} is from another model: the weights or an adapter differ."
        )
    return caches, metadata


def _expect_well_formed(caches: list[Any]) -> None:
    """mlx-lm builds states from the names in the header, and fills any gap in them with a dict."""
    for number, cache in enumerate(leaves(caches)):
        if isinstance(cache, stock.ArraysCache) and not (
            isinstance(cache.cache, list)
            and all(
                part is None or (isinstance(part, mx.array) and part.size)
                for part in (*cache.cache, cache.left_padding, cache.lengths)
            )
        ):
            raise ValueError(f"the state of layer {number} is not a list of arrays")


def _with_suffix(file_name: str | os.PathLike[str]) -> Path:
    """As MLX names the file."""
    return Path(os.fspath(file_name).removesuffix(".safetensors") + ".safetensors")
