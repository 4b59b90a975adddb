import contextlib
import functools
import gc

import huggingface_hub.constants
import mlx_lm
import pytest
from lm_support import make_model, save_model, uncompiled_fixture  # noqa: F401
from scripted import Script, save_byte_model
from serve_support import Brake, paged_server, shared_server
from vision_model import save_vision_model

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
def byte_model(tmp_path_factory):
    return save_byte_model(tmp_path_factory.mktemp("bytes"))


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


@pytest.fixture(autouse=True)
def offline(request, monkeypatch):
    """A name that is no folder is looked up on Hugging Face."""
    if not request.node.get_closest_marker("download"):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(saved, cleanup):
    """Starts a server with these flags, and returns its client."""

    def serve(*flags, family="llama", **options):
        return cleanup.enter_context(paged_server("--model", saved(family), *flags, **options))

    return serve


@pytest.fixture(scope="module")
def client(saved):
    """Of a server that a module's tests share."""
    with shared_server("--model", saved()) as client:
        yield client


@pytest.fixture(scope="module")
def scripted_server(byte_model):
    with shared_server("--model", byte_model, processor=(script := Script())) as client:
        client.script, client.say = script, script.say
        yield client


@pytest.fixture
def scripted(scripted_server):
    """The client of a server whose model says what `say` tells it to."""
    scripted_server.say(None)
    return scripted_server


@pytest.fixture(scope="session")
def vision_folder(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def vision(vision_folder):
    with shared_server("--model", vision_folder, "--trust-remote-code") as client:
        yield client


@pytest.fixture
def brake(cleanup):
    def brake(client):
        cleanup.callback((brake := Brake(client)).release)
        return brake

    return brake
