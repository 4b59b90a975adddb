import contextlib
import functools
import gc

import mlx_lm
import pytest
from lm_support import make_model, save_model, uncompiled_fixture  # noqa: F401
from serve_support import Stepper, paged_server

TEMPLATE = (
    "{% for m in messages %}{{ {'system': 'w0', 'user': 'w1', 'assistant': 'w2'}[m.role] }} "
    "{{ m.content }} w4 {% endfor %}{% if add_generation_prompt %}w2{% endif %}"
)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a family's tiny model."""

    @functools.cache
    def save(family, seed):
        return save_model(tmp_path_factory.mktemp(family), make_model(family, seed), TEMPLATE)

    return lambda family="llama", seed=0: save(family, seed)


@pytest.fixture(scope="session")
def alone(saved):
    """The words that stock mlx-lm replies with, to a request that is `ENDLESS`."""
    load = functools.cache(lambda family: mlx_lm.load(saved(family)))
    endless = mlx_lm.sample_utils.make_logits_processors({96: -1000})

    @functools.cache
    def alone(prompt, count, family="llama"):
        return mlx_lm.generate(
            *load(family), prompt, max_tokens=count, logits_processors=endless
        ).split()

    return alone


@pytest.fixture(autouse=True)
def frozen_heap():
    """Servers collect garbage often, and would walk through all that the suite has imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(saved, cleanup):
    """Starts a server with these flags, and returns its client."""

    def serve(*arguments, family="llama"):
        return cleanup.enter_context(paged_server("--model", saved(family), *arguments))

    return serve


@pytest.fixture
def hold(cleanup):
    def hold(client):
        stepper = Stepper(client)
        cleanup.callback(stepper.release)
        return stepper

    return hold
