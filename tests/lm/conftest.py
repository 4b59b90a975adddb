import contextlib

import pytest
from lm_support import make_model, save_model, uncompiled_fixture  # noqa: F401

from mlx_paged import lm

TEMPLATE = "w1 {{ messages[0].content }}{% if add_generation_prompt %} w2{% endif %}"


@pytest.fixture
def install():
    """`lm.install`, undone when the test ends."""
    handles = []

    def install(model, **options):
        handles.append(lm.install(model, **options))
        return handles[-1]

    yield install
    for handle in handles:
        handle.uninstall()


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), make_model(), TEMPLATE)


@pytest.fixture
def gather_from(monkeypatch):
    """Sets that choice. Unless told otherwise, MLX's attention then counts as fused everywhere."""

    def choose(queries, pretend_fused=True):
        monkeypatch.setattr("mlx_paged._base.tuning._gather_from", queries)
        if pretend_fused:
            monkeypatch.setattr("mlx_paged._base.dense.is_fused", lambda *_: True)

    return choose


@pytest.fixture
def make_engine():
    """`lm.Engine`, closed when the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda model, tokenizer=None, **options: stack.enter_context(
            lm.Engine(model, tokenizer, **{"warm_up": False, **options})
        )


@pytest.fixture
def free_drafts(monkeypatch):
    """The depth of speculation then does not depend on how long steps take."""
    monkeypatch.setattr("mlx_paged.lm._engine.depth.Depth.record", lambda *_: None)
    monkeypatch.setattr("mlx_paged.lm._engine.depth._cost_ratio", lambda *_: 0.5)
