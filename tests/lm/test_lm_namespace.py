"""The name under which a model's caches are kept on disk."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from lm_support import make_model
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from support import memory_baseline

from mlx_paged.lm._namespace import model_namespace


def holding(value):
    module = nn.Module()
    module.value = value
    return module


def with_bit_changed(array, bit):
    data = np.array(array.reshape(-1).view(mx.uint8))
    data[bit // 8] ^= 1 << bit % 8
    return mx.array(data).view(array.dtype).reshape(array.shape)


@pytest.mark.parametrize(
    "family", ["llama", "gemma3n", "gpt_oss", "lfm2", "falcon_h1", "deepseek_v32"]
)
def test_installing_changes_nothing(install, family):
    """In 16 bits, Gemma 3n converts some of its weights in its first pass."""
    model, twin = make_model(family), make_model(family)
    model.set_dtype(mx.bfloat16)
    twin.set_dtype(mx.bfloat16)
    expected = model_namespace(twin)
    handle = install(model)
    assert model_namespace(model) == expected
    model.freeze()
    assert model_namespace(model) == expected
    handle.uninstall()
    assert model_namespace(model) == expected


def test_what_a_model_sets_up_as_it_runs_changes_nothing():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self._scale, self._step = mx.ones(3), None, None

        def scaled(self, tokens):
            return tokens * self._scale

        def __call__(self, tokens, cache=None):
            self._scale = self.weight + 1
            if cache:
                self._step = mx.compile(self.scaled)

    model = Model()
    model(mx.array([[1]]), cache=[object()])
    assert model_namespace(model) == model_namespace(Model())


def test_another_process_agrees():
    code = (
        "from lm_support import make_model\n"
        "from mlx_paged.lm._namespace import model_namespace\n"
        "model = make_model('gemma3n')\n"
        "model.words, model.helper = set('abcdefgh'), object()\n"
        "name = model_namespace(model)\n"
    )
    here = {}
    exec(code, here)
    there = subprocess.check_output(
        [sys.executable, "-c", code + "print(name)"],
        cwd=Path(__file__).parent,
        env={**os.environ, "PYTHONHASHSEED": "1"},
        text=True,
    )
    assert there.strip() == here["name"]


def test_one_bit_of_any_weight_shows():
    model, random = make_model("lfm2"), np.random.default_rng(0)
    original = model_namespace(model)
    for name, weight in tree_flatten(model.parameters()):
        changed = with_bit_changed(weight, int(random.integers(8 * weight.nbytes)))
        model.update(tree_unflatten([(name, changed)]))
        assert model_namespace(model) != original, name
        model.update(tree_unflatten([(name, weight)]))
    assert model_namespace(model) == original


def test_every_byte_counts_and_strides_do_not(monkeypatch):
    array = mx.arange(3 * 5 * 7).reshape(3, 5, 7).astype(mx.bfloat16)
    whole = model_namespace(holding(array))
    for piece_bytes in (4, 30, 150):
        monkeypatch.setattr("mlx_paged.lm._namespace._PIECE_BYTES", piece_bytes)
        assert model_namespace(holding(mx.contiguous(array.T).T)) == whole
    changed = {
        model_namespace(holding(with_bit_changed(array, 8 * n))) for n in range(array.nbytes)
    }
    assert len(changed | {whole}) == array.nbytes + 1


def test_settings_of_every_kind_are_told_apart():
    def times(factor):
        return lambda x: x * factor

    zeros, cycle = mx.zeros((2, 3)), []
    cycle.append(cycle)
    values = [
        *(zeros, zeros.T, zeros.view(mx.int32), mx.zeros((0,)), mx.array(0.0), mx.array(False)),
        mx.arange(8, dtype=mx.uint8)[::2],
        *({"a": zeros}, {"b": zeros}, [zeros], [[zeros]], cycle, np.zeros(2), np.ones(2)),
        *(None, 1, 2, "1", 1.5, np.float32(1), np.float32(2), {1}, {2}, ["a", "b"], ["b", "a"]),
        *(mx.float16, mx.bfloat16, nn.silu, nn.gelu, mx.exp, mx.log, times(2), times(3)),
        *(nn.ReLU(), nn.SiLU(), nn.ReLU, *(functools.partial(max, n) for n in (1, 2))),
    ]
    assert len({model_namespace(holding(value)) for value in values}) == len(values)


def test_configuration_quantisation_and_adapters_show():
    def changed(change, **options):
        model = make_model(**options)
        change(model)
        model.eval()
        return model_namespace(model)

    def adapter(scale):
        return lambda m: linear_to_lora_layers(m, 1, {"rank": 2, "scale": scale, "dropout": 0.0})

    def rope(model):
        return model.layers[0].self_attn.rope

    scaling = {"rope_scaling": {"type": "yarn", "factor": 2.0}}
    names = [
        changed(id),
        changed(id, rope_theta=1e5),
        changed(id, **scaling),
        changed(lambda m: setattr(rope(m), "_freqs", rope(m)._freqs * 2), **scaling),
        changed(lambda m: setattr(m.args, "max_position_embeddings", 99)),
        changed(lambda m: setattr(m.layers[1].self_attn.rope, "traditional", True)),
        changed(lambda m: nn.quantize(m, 32, 4)),
        changed(lambda m: nn.quantize(m, 32, 8)),
        changed(adapter(1.0)),
        changed(adapter(2.0)),
    ]
    assert len(set(names)) == len(names)
    assert changed(adapter(2.0)) == names[-1]


def test_a_large_weight_is_never_copied_whole():
    model = holding(mx.arange(2**24).reshape(4096, 4096).T)
    mx.eval(model.parameters())
    before = memory_baseline()
    model_namespace(model)
    assert mx.get_peak_memory() - before < model.value.nbytes / 2
