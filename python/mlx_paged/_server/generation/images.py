"""Decodes the images of a prompt, and gives the engine their embeddings."""

import hashlib
import io
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .. import limits
from ..errors import bad_image, image_too_large
from ..query import Json

# Pillow knows many more, and starts other programs for some.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


def process(processor: Any, text: str, files: list[bytes]) -> tuple[str, list[mx.array]]:
    """The text with a token for each patch of each image, and the images' pixel values."""
    try:
        images = [Image.open(io.BytesIO(data), formats=_FORMATS) for data in files]
        # Opening has read only the headers.
        if sum(image.width * image.height for image in images) > limits.IMAGE_PIXELS:
            raise Image.DecompressionBombError
        arrays = [np.asarray(image.convert("RGB")) for image in images]
        return processor(text, images=arrays)  # type: ignore[no-any-return]
    except Image.DecompressionBombError:
        raise image_too_large(
            f"A request's images may have {limits.IMAGE_PIXELS:,} pixels."
        ) from None
    except Exception as error:  # each decoder fails in its own way
        raise bad_image(f"Cannot use an image: {error}") from None


def engine_options(
    tokens: list[int],
    image_token: int,
    files: list[bytes],
    pixel_values: list[mx.array],
    embed: Callable[..., mx.array],
) -> Json:
    """`embed` is the model's `embed_inputs`."""
    keys: NDArray[np.int64] = np.array(tokens, np.int64)
    edges = np.diff(keys == image_token, prepend=False, append=False)
    spans: list[list[int]] = np.flatnonzero(edges).reshape(-1, 2).tolist()
    # All images of one size have the same tokens, so the prefix cache is given their hashes.
    for (first, end), data in zip(spans, files, strict=True):
        keys[first:end] = -1 - (int.from_bytes(hashlib.sha256(data).digest()[:8]) >> 2)

    def embeddings(start: int) -> mx.array:
        # An image is encoded whole, even if the cache holds its first patches.
        skipped = sum(end <= start for _, end in spans)
        first = min([start, *(first for first, _ in spans[skipped:])])
        rows = embed(mx.array(tokens[first:]), pixel_values=pixel_values[skipped:] or None)
        return rows[start - first :]

    return {"input_embeddings": embeddings, "cache_keys": keys}
