"""The table of options agrees with their types, with the extension and with the docs."""

import inspect
import re
import typing

import mlx.core as mx
import pytest
from support import ROOT, same_bits

import mlx_paged as mp
from mlx_paged._base import options
from mlx_paged._base.options import OPTIONS, supported_by
from mlx_paged._testing.problems import random_problem

FORMAT = set(options.CacheFormat.__annotations__)


def declared(function):
    """Its `**options`, and the options that are parameters of their own."""
    hints = typing.get_type_hints(function)
    (declaration,) = typing.get_args(hints["options"])
    return set(declaration.__annotations__) | (hints.keys() & OPTIONS.keys())


def test_every_option_has_a_row():
    declarations = filter(typing.is_typeddict, vars(options).values())
    names = {name for declaration in declarations for name in declaration.__annotations__}
    assert names | {"return_lse"} == set(OPTIONS)


@pytest.mark.parametrize(
    ("caller", "function", "method"),
    [
        ("attention", mp.paged_attention, mp.KVPool.attend),
        ("scores", mp.paged_attention_scores, mp.KVPool.scores),
        ("step", mp.masked_multihead_attention, mp.KVPool.step),
        ("prefix", mp.shared_prefix_attention, mp.KVPool.attend_shared_prefix),
        ("batch", mp.BatchStep.attend, mp.BatchStep.attend),
        ("ranks", mp.context_parallel_attention, None),
    ],
)
def test_a_caller_s_types_are_its_column(caller, function, method):
    assert declared(function) == set(supported_by(caller))
    assert method is None or declared(method) == set(supported_by(caller)) - FORMAT


def call(caller, **given):
    q, k_cache, v_cache, *batch = random_problem([20, 9]).arrays
    if caller == "attention":
        return mp.paged_attention(q, k_cache, v_cache, *batch, **given)
    if caller == "scores":
        return mp.paged_attention_scores(q, k_cache, *batch, mx.zeros(q.shape[:2]), **given)
    if caller == "step":
        k, v = q[:, :2], q[:, 2:]
        return mp.masked_multihead_attention(q, k, v, k_cache, v_cache, *batch, **given)[0]
    if caller == "prefix":
        prefix = batch[0][:1], mx.array([16])
        return mp.shared_prefix_attention(q, k_cache, v_cache, *prefix, *batch, **given)
    shard = mp.ContextShard()
    return mp.context_parallel_attention(q, (k_cache, v_cache), *batch, shard=shard, **given)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize(
    ("caller", "error"),
    [
        ("attention", TypeError),
        ("scores", TypeError),
        ("step", TypeError),
        ("prefix", ValueError),
        ("ranks", ValueError),
    ],
)
def test_a_caller_takes_its_column_and_refuses_the_rest(caller, error, name):
    if name in supported_by(caller):
        # Without dims to rotate, the defaults of the other rope options would not show.
        base = {"rope_dims": 8} if name.startswith("rope_") and name != "rope_dims" else {}
        assert same_bits(
            call(caller, **base, **{name: OPTIONS[name].default}), call(caller, **base)
        )
    else:
        with pytest.raises(error, match=name):
            call(caller, **{name: 1})


@pytest.mark.parametrize(
    ("caller", "function"),
    [("attention", mp.paged_attention), ("scores", mp.paged_attention_scores)],
)
def test_signatures_list_the_options_without_a_wrapper(caller, function):
    parameters = inspect.signature(function).parameters.values()
    assert tuple(x.name for x in parameters if x.kind is x.KEYWORD_ONLY) == supported_by(caller)
    assert function.__code__.co_name == function.__name__


def test_the_docs_give_the_table():
    text = (ROOT / "docs/attention.md").read_text().partition("## Which call takes which")[2]
    found = {}
    for names, cells in re.findall(r"^\| (`.*?) \|(.*)\|$", text.partition("\n## ")[0], re.M):
        marks = [bool(cell.strip()) for cell in cells.split("|")]
        found |= dict.fromkeys(re.findall(r"`(\w+)`", names), marks)
    callers = typing.get_args(options.Caller)
    assert found == {name: [name in supported_by(x) for x in callers] for name in OPTIONS}
