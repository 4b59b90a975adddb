"""What a block manager needs to know of a layer."""

from dataclasses import KW_ONLY, dataclass

import mlx.core as mx


@dataclass(frozen=True)
class LayerSpec:
    """The shape of one attention layer's cache, as :class:`KVPool` takes it.

    With a ``window``, a query sees itself and the ``window - 1`` tokens before it, and older blocks
    are freed. A ``latent`` layer stores keys only, and its values are their first ``v_head_dim``
    dims.
    """

    num_kv_heads: int
    head_dim: int
    _: KW_ONLY
    dtype: mx.Dtype
    v_head_dim: int | None = None
    window: int | None = None
    latent: bool = False

    @property
    def value_dim(self) -> int:
        """The head size of the values: ``v_head_dim``, which defaults to ``head_dim``."""
        return self.head_dim if self.v_head_dim is None else self.v_head_dim
