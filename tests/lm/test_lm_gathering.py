"""Which chunks leave our kernels for MLX's own attention."""

import pytest
from lm_support import batched, feed, make_model, make_prompt
from mlx_lm.models.cache import make_prompt_cache


@pytest.fixture
def gathers(fast_backend, install, calls):
    """Counts the layers that gather for a prompt."""

    def count(tokens, family="llama"):
        model = make_model(family)
        install(model)
        calls.clear()
        feed(model, make_prompt_cache(model), make_prompt(tokens))
        return calls["gather"]

    return count


@pytest.mark.parametrize(("choice", "tokens", "layers"), [(8, 8, 2), (8, 7, 0), (0, 64, 0)])
def test_only_long_chunks_gather(gathers, gather_from, choice, tokens, layers):
    gather_from(choice)
    assert gathers(tokens) == layers


def test_never_where_mlx_would_build_the_scores(gathers, gather_from):
    """No back end has a fused kernel for this model's small heads in float32."""
    gather_from(8, pretend_fused=False)
    assert gathers(32) == 0


@pytest.mark.parametrize(("tokens", "layers"), [(4, 2), (40, 1)])
def test_never_once_a_window_hides_keys(gathers, gather_from, tokens, layers):
    gather_from(2)
    assert gathers(tokens, "gpt_oss") == layers


def test_a_short_row_keeps_its_batch_on_our_kernels(fast_backend, install, calls, gather_from):
    gather_from(8)
    model = make_model()
    install(model)
    calls.clear()
    batched(model, {0: [make_prompt(20), make_prompt(4)]}, [1, 1], prefill_step_size=32)
    assert calls["gather"] == 0 < calls["attend"]
