"""The options of attention: the type of each, and which callers take it.

An option is a member of one TypedDict and a row of `OPTIONS`. It travels to the extension by name,
in the caller's `**options`, so no function in between needs to know it.
"""

import enum
import inspect
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias, TypedDict, TypeVar, get_type_hints

import mlx.core as mx

from .types import AttentionPlan, Scale, Stream

KVCacheDtype: TypeAlias = Literal["auto", "int8", "uint8", "fp8"]
# The formats for which a pool finds the scales itself.
PoolDtype: TypeAlias = Literal["auto", "int8", "fp8", "k8v4", "int4"]
FOUR_BITS = ("k8v4", "int4")


# The options, in the groups in which callers take them.


class _Common(TypedDict, total=False):
    """Every caller takes these. None of them depends on a token's position."""

    scale: float | None
    softcap: float | None
    sinks: mx.array | None
    stream: Stream


class _Masks(TypedDict, total=False):
    causal: bool
    tree_mask: mx.array | None


class _Ragged(_Masks, total=False):
    cu_seqlens_q: mx.array | None


class _Alibi(TypedDict, total=False):
    alibi_slopes: mx.array | None


class _Beams(TypedDict, total=False):
    cache_indirection: mx.array | None


class _Positional(_Alibi, _Beams, total=False):
    """These need a key's position in its whole sequence."""

    window: int | None


class _Selection(TypedDict, total=False):
    """These say, for each query, which positions of its sequence it sees."""

    mask: mx.array | None
    key_indices: mx.array | None
    key_span: int


class _Splits(TypedDict, total=False):
    num_splits: int | Sequence[int] | mx.array | None


class _Planning(_Splits, total=False):
    plan: AttentionPlan | None


class _KeyFormat(TypedDict, total=False):
    kv_cache_dtype: KVCacheDtype
    k_scale: Scale


class _Scales(_KeyFormat, total=False):
    v_scale: Scale


class CacheFormat(_Scales, total=False):
    v_head_dim: int | None


class _FusedStep(TypedDict, total=False):
    rope_dims: int
    rope_base: float | None
    rope_traditional: bool
    rope_scale: float
    rope_freqs: mx.array | None
    cyclic_window: int | None


# What each caller takes as `**options`. A pool knows its own format, so its methods take none.
# `return_lse` is a parameter of its own, since overloads pick the return type by it.


class PoolAttentionOptions(_Common, _Ragged, _Positional, _Selection, _Planning): ...


class AttentionOptions(PoolAttentionOptions, CacheFormat): ...


class PoolScoresOptions(_Common, _Ragged, _Positional): ...


class ScoresOptions(PoolScoresOptions, _KeyFormat): ...


class PoolStepOptions(_Common, _Positional, _Planning, _FusedStep): ...


class StepOptions(PoolStepOptions, _Scales): ...


class PoolPrefixOptions(_Common, _Ragged): ...


class PrefixOptions(PoolPrefixOptions, CacheFormat): ...


class BatchOptions(_Common, _Masks, _Alibi, _Beams, _Selection, _Splits): ...


class RanksOptions(_Common, _Ragged, _Positional, _Splits, CacheFormat): ...


class Support(enum.Enum):
    NO = enum.auto()
    YES = enum.auto()
    # Supported, and passed on to each further call of attention that the caller makes.
    PASS = enum.auto()


class Option(NamedTuple):
    default: object  # for `help`; the extension applies it
    attention: Support  # `paged_attention`
    scores: Support  # `paged_attention_scores`
    step: Support  # `masked_multihead_attention`
    prefix: Support  # `shared_prefix_attention`. PASS: to the call on the prefix too
    batch: Support  # `BatchStep.attend`
    eviction: Support  # the same in a layer that evicts. PASS: to the calls that score its tokens
    ranks: Support  # `context_parallel_attention`. PASS: to each of a rank's local calls


Caller: TypeAlias = Literal["attention", "scores", "step", "prefix", "batch", "eviction", "ranks"]

NO, YES, PASS = Support.NO, Support.YES, Support.PASS

# Signatures list the options in this order.
# fmt: off
OPTIONS = {
    #                           default  attention scores step prefix batch eviction ranks
    "scale":             Option(None,    YES,      YES,   YES, PASS,  YES,  PASS,    PASS),
    "cu_seqlens_q":      Option(None,    YES,      YES,   NO,  YES,   NO,   NO,      YES),
    "causal":            Option(True,    YES,      YES,   NO,  YES,   YES,  YES,     YES),
    "window":            Option(None,    YES,      YES,   YES, NO,    YES,  NO,      YES),
    "softcap":           Option(None,    YES,      YES,   YES, PASS,  YES,  PASS,    PASS),
    "alibi_slopes":      Option(None,    YES,      YES,   YES, NO,    YES,  NO,      PASS),
    "sinks":             Option(None,    YES,      YES,   YES, YES,   YES,  PASS,    YES),
    "tree_mask":         Option(None,    YES,      YES,   NO,  YES,   YES,  YES,     YES),
    "mask":              Option(None,    YES,      NO,    NO,  NO,    YES,  NO,      NO),
    "key_indices":       Option(None,    YES,      NO,    NO,  NO,    YES,  NO,      NO),
    "key_span":          Option(1,       YES,      NO,    NO,  NO,    YES,  NO,      NO),
    "v_head_dim":        Option(None,    YES,      NO,    NO,  PASS,  NO,   NO,      PASS),
    "kv_cache_dtype":    Option("auto",  YES,      YES,   YES, PASS,  NO,   NO,      PASS),
    "k_scale":           Option(None,    YES,      YES,   YES, PASS,  NO,   NO,      PASS),
    "v_scale":           Option(None,    YES,      NO,    YES, PASS,  NO,   NO,      PASS),
    "cache_indirection": Option(None,    YES,      YES,   YES, NO,    YES,  NO,      YES),
    "num_splits":        Option(None,    YES,      NO,    YES, NO,    YES,  YES,     YES),
    "plan":              Option(None,    YES,      NO,    YES, NO,    NO,   NO,      NO),
    "return_lse":        Option(False,   YES,      NO,    NO,  YES,   YES,  YES,     YES),
    "rope_dims":         Option(0,       NO,       NO,    YES, NO,    NO,   NO,      NO),
    "rope_base":         Option(10000.0, NO,       NO,    YES, NO,    NO,   NO,      NO),
    "rope_traditional":  Option(False,   NO,       NO,    YES, NO,    NO,   NO,      NO),
    "rope_scale":        Option(1.0,     NO,       NO,    YES, NO,    NO,   NO,      NO),
    "rope_freqs":        Option(None,    NO,       NO,    YES, NO,    NO,   NO,      NO),
    "cyclic_window":     Option(None,    NO,       NO,    YES, NO,    NO,   NO,      NO),
    "stream":            Option(None,    YES,      YES,   YES, YES,   YES,  YES,     YES),
}
# fmt: on


def supported_by(caller: Caller) -> tuple[str, ...]:
    return tuple(name for name, row in OPTIONS.items() if getattr(row, caller) is not NO)


def passed_on_by(caller: Caller) -> tuple[str, ...]:
    return tuple(name for name, row in OPTIONS.items() if getattr(row, caller) is PASS)


Function = TypeVar("Function", bound=Callable[..., object])


def lists_options(caller: Caller) -> Callable[[Function], Function]:
    """Makes `help` and `inspect.signature` list a function's options in place of `**options`.

    The function is not wrapped, so a call costs no more.
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        own = dict(signature.parameters)
        (declaration,) = own.pop("options").annotation.__args__
        types = get_type_hints(declaration)
        for name in supported_by(caller):
            if name in own:
                own[name] = own.pop(name)  # to its place in the table's order
            else:
                own[name] = inspect.Parameter(
                    name,
                    inspect.Parameter.KEYWORD_ONLY,
                    default=OPTIONS[name].default,
                    annotation=types[name],
                )
        vars(function)["__signature__"] = signature.replace(parameters=list(own.values()))
        return function

    return decorate
