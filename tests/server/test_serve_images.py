"""Images, through mlx-lm's processor."""

import http.server
import threading

import mlx.core as mx
import mlx_lm
import openai
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.processors import load_processor
from serve_support import MODEL, cached, user
from vision_model import PATCH, data_url, pixels, png

from mlx_paged._server import limits


def ask(client, *urls, text="What?"):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    content = [{"type": "text", "text": "Look"}, *parts, {"type": "text", "text": text}]
    return client.chat([user(content)], max_tokens=3, logprobs=True, ignore_eos=True)


@pytest.fixture
def host(cleanup):
    """Serves an image at any path, but endless bytes at /endless and nothing at /none."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            httpd.paths.append(self.path)
            self.send_response(404 if self.path == "/none" else 200)
            self.end_headers()
            self.wfile.write(png(0))
            while self.path == "/endless":
                self.wfile.write(bytes(2**16))

    httpd = cleanup.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
    httpd.paths, httpd.url = [], f"http://127.0.0.1:{httpd.server_port}"
    httpd.handle_error = lambda *_: None  # the reader of /endless leaves
    threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
    cleanup.callback(httpd.shutdown)
    return httpd


def test_replies_are_mlx_lms_and_each_image_has_its_own_prefix(vision, vision_folder):
    model, tokenizer, config = mlx_lm.load(
        vision_folder, return_config=True, trust_remote_code=True
    )
    hits = []
    for seeds, text in (((0, 1), "What?"), ((0, 2), "What?"), ((0, 2), "Why?")):
        prompt = f"<|user|>Look{PATCH}{PATCH}{text}<|assistant|>"
        prompt, values = load_processor(model, config)(prompt, images=list(map(pixels, seeds)))
        tokens = mx.array(tokenizer.encode(prompt))
        embeddings = model.embed_inputs(tokens, pixel_values=values)
        steps = list(generate_step(tokens, model, max_tokens=3, input_embeddings=embeddings))
        reply = ask(vision, *(data_url(png(seed)) for seed in seeds), text=text)
        entries = reply.choices[0].logprobs.content
        assert [entry.id for entry in entries] == [token for token, _ in steps]
        expected = [logprobs[token].item() for token, logprobs in steps]
        assert [entry.logprob for entry in entries] == pytest.approx(expected, abs=1e-4)
        hits.append(cached(reply))
    # An image has 24 patches, between two markers.
    assert hits == [0, 5 + 26 + 1, 5 + 26 + 26 + 2]


def test_each_protocol_and_kind_of_url_gives_the_same_prompt(vision, host):
    url = data_url(png(0))
    length = ask(vision, url).usage.prompt_tokens
    assert cached(ask(vision, f"{host.url}/a.png")) == length - 1
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    look, what = ({"type": "text", "text": text} for text in ("Look", "What?"))
    messages = [user([look, {"type": "image", "source": source}, what])]
    reply = vision.anthropic.messages.create(model=MODEL, messages=messages, max_tokens=1)
    assert reply.usage.cache_read_input_tokens == length - 1
    items = [user([look, {"type": "input_image", "image_url": url}, what])]
    reply = vision.openai.responses.create(model=MODEL, input=items, max_output_tokens=1)
    assert reply.usage.input_tokens_details.cached_tokens == length - 1


def test_a_text_model_fetches_no_image(client, host):
    with pytest.raises(openai.BadRequestError, match="takes only text"):
        ask(client, f"{host.url}/endless")
    assert host.paths == []


def test_images_that_are_bad_or_too_large(vision, host, vision_folder, monkeypatch):
    monkeypatch.setattr(limits, "IMAGE_PIXELS", 16 * 24)
    good = data_url(png(0))
    for urls, status, message in (
        ([f"{host.url}/endless"], 413, "20,971,520 bytes"),
        ([good] * 2, 413, "384 pixels"),
        ([good] * 101, 413, "100 images"),
        ([f"{host.url}/none"], 400, "404"),
        ([f"file://{vision_folder}/config.json"], 400, "data URL or an http"),
        ([data_url(png(0)[:99])], 400, "Cannot use an image"),
        (["data:;base64,a"], 400, "Cannot read the image"),
    ):
        with pytest.raises(openai.APIStatusError, match=message) as caught:
            ask(vision, *urls)
        assert caught.value.status_code == status
    with pytest.raises(openai.BadRequestError, match="for 1 images"):
        ask(vision, good, text=PATCH)
