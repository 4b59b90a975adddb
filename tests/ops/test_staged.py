"""Many rows, which stage K and V in threadgroup memory, and heads that are cut into slices."""

import mlx.core as mx
import numpy as np
import pytest
from support import attend, attention_launches, check, draw_options, ids, in_any_layout, same_bits

from mlx_paged._testing.problems import (
    WILD_BLOCK,
    compare,
    quantised,
    random_problem,
)
from mlx_paged._testing.reference import EVERY_SCORE_RULE

pytestmark = pytest.mark.usefixtures("kernel_backend")

# Among them are heads that do not fill their slices, and K and V that take turns in one buffer.
SHAPES = [
    (mx.bfloat16, 128, 128, 16, None),
    (mx.float16, 72, 40, 5, None),
    (mx.bfloat16, 256, 256, 32, "int8"),
    (mx.float16, 104, 104, 8, "fp8"),
    (mx.float32, 200, 136, None, "uint8"),
    (mx.bfloat16, 576, 512, 16, None),
]


def shape_id(shape):
    return "-".join(str(ids(size) or size) for size in shape)


@pytest.mark.parametrize("queries", [[45], [2]], ids=["prompt", "draft"])
@pytest.mark.parametrize("shape", SHAPES, ids=shape_id)
def test_any_options_and_layout(tiles, shape, queries, launches):
    dtype, head_dim, value_dim, block_size, stored = shape
    sizes = {"dtype": dtype, "head_dim": head_dim, "value_dim": value_dim, "block_size": block_size}
    rng = np.random.default_rng([head_dim, *queries])
    for seed in range(4):
        lengths = [int(rng.integers(1, 200))]
        options = draw_options(rng)
        problem = random_problem(
            lengths, queries, heads=3, kv_heads=1, seed=seed, **sizes, **options
        )
        problem = quantised(problem, stored) if stored else problem
        problem.compare(*attend(in_any_layout(problem, rng), num_splits=1 + seed % 2))
    assert {launch.is_staged for launch in attention_launches(launches)} == {queries == [45]}


@pytest.mark.parametrize(("head_dim", "slices"), [(128, 1), (256, 2), (512, 4)])
def test_a_wide_decode_is_cut_into_slices(head_dim, slices, launches, monkeypatch):
    monkeypatch.setenv("MLX_PAGED_TILES", "apple")
    check(random_problem([1, 45, 600], dtype=mx.bfloat16, heads=8, head_dim=head_dim))
    assert [launch.size("ds") for launch in attention_launches(launches)] == [slices]


def test_a_head_too_wide_to_stage_is_streamed(launches, monkeypatch):
    monkeypatch.setenv("MLX_PAGED_TILES", "apple")
    check(random_problem([50], [20], heads=2, kv_heads=1, head_dim=576, value_dim=512))
    assert not attention_launches(launches)[0].is_staged


def test_a_decode_with_many_heads_is_staged(launches):
    check(random_problem([0, 45, 600], dtype=mx.bfloat16, heads=40, kv_heads=1, head_dim=128))
    assert attention_launches(launches)[0].is_staged


@pytest.mark.parametrize("rule", EVERY_SCORE_RULE)
def test_each_rule_alone(rule):
    """Scores without rules take a shorter way, which one rule must be enough to leave."""
    check(random_problem([90], [40], dtype=mx.float16, **{rule: EVERY_SCORE_RULE[rule]}))


def test_beams():
    problem = random_problem([70, 70], [20, 20], dtype=mx.bfloat16, head_dim=128)
    holders = np.random.default_rng(0).integers(0, 2, (1, 2, 70))
    problem.options["cache_indirection"] = mx.array(holders)
    check(problem)


@pytest.mark.parametrize("block", [0, 8])
def test_a_wild_block_spoils_all_rows_of_its_sequence_alone(block):
    problem = random_problem([140, 140], [100, 100], dtype=mx.bfloat16, head_dim=128)
    expected = problem.expected()[0]
    problem.block_tables[0, block] = WILD_BLOCK
    out = attend(problem)[0]
    assert mx.isnan(out[:100]).all()
    compare(out[100:], expected[100:])


def test_rising_scores_rescale_in_every_step():
    problem = random_problem([300], [40], dtype=mx.float16, block_size=None)
    problem.q = mx.abs(problem.q)
    problem.k_cache = mx.abs(problem.k_cache) * (mx.arange(303) / 20).astype(mx.float16)[:, None]
    check(problem)


class TestPasses:
    """A mixed batch gets a launch for each kind of sequence, with tiles of that kind's size."""

    def test_a_prompt_and_decodes_each_get_their_kernel(self, tiles, launches):
        sizes = {"dtype": mx.bfloat16, "head_dim": 128}
        check(random_problem([200], [150], **sizes))
        (prompt,) = attention_launches(launches)
        check(random_problem([90, 200, 5, 60], [1, 150, 1, 1], **sizes))
        decodes, *_, mixed_prompt = attention_launches(launches)
        assert not decodes.is_staged
        assert mixed_prompt.host_name == prompt.host_name

    def test_equal_drafts_take_one_launch(self, launches):
        check(random_problem([90, 200, 5], [4, 4, 4], dtype=mx.bfloat16, head_dim=128))
        assert len(attention_launches(launches)) == 1

    def test_a_chunk_is_staged_though_the_queries_divide_evenly(self, launches):
        check(random_problem([3] * 63 + [200], [1] * 63 + [193], dtype=mx.bfloat16, head_dim=128))
        assert attention_launches(launches)[-1].is_staged

    def test_queries_that_only_seem_equal(self):
        check(random_problem([90, 200, 30], [0, 11, 1], dtype=mx.bfloat16, head_dim=128))

    def test_each_row_is_in_one_pass(self, tiles):
        queries = [1, 7, 8, 9, 15, 16, 17, 31, 32, 33, 0, 64, 65]
        problem = random_problem([n + 9 for n in queries], queries, dtype=mx.bfloat16, head_dim=128)
        first = attend(problem)
        problem.compare(*first)
        assert all(map(same_bits, first, attend(problem)))
