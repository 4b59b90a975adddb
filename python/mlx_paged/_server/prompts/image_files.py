"""Fetches the images of a conversation."""

import base64
import http.client
import time
import urllib.request

from .. import limits
from ..errors import bad_image, image_too_large


def fetch(urls: list[str]) -> list[bytes]:
    if len(urls) > limits.IMAGES:
        raise image_too_large(f"A request may have {limits.IMAGES} images, but has {len(urls)}.")
    deadline = time.monotonic() + limits.IMAGE_FETCH_SECONDS
    return [_fetch(url, deadline) for url in urls]


def _fetch(url: str, deadline: float) -> bytes:
    if not url.startswith(("data:", "http://", "https://")):
        raise bad_image("An image must be a data URL or an http(s) URL.")
    try:
        data = (
            _download(url, deadline) if url[0] == "h" else base64.b64decode(url.partition(",")[2])
        )
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise bad_image(f"Cannot read the image {url[:100]}: {error}") from None
    if len(data) > limits.IMAGE_BYTES:
        raise image_too_large(f"An image may have {limits.IMAGE_BYTES:,} bytes, but one has more.")
    return data


def _download(url: str, deadline: float) -> bytes:
    """Stops as soon as it has more than an image may have."""
    data = bytearray()
    with urllib.request.urlopen(url, timeout=max(deadline - time.monotonic(), 0.001)) as response:
        while len(data) <= limits.IMAGE_BYTES and (chunk := response.read1(2**16)):
            data += chunk
            if time.monotonic() > deadline:
                raise TimeoutError(f"the images took over {limits.IMAGE_FETCH_SECONDS} seconds")
    return bytes(data)
