"""The split rule, the work list that follows from it, and the launches."""

import itertools

import mlx.core as mx
import numpy as np
import pytest
from structs import c_type
from support import attend, check, same_bits, strided

import mlx_paged as mp
from mlx_paged import _ext
from mlx_paged._testing import reference as _reference
from mlx_paged._testing.problems import pack_keys, quantised, random_problem


def offsets(lengths):
    return mx.array(np.concatenate([[0], np.cumsum(lengths)]))


@pytest.mark.parametrize("seed", range(30))
def test_split_counts_follow_the_formula(backend, seed):
    rng = np.random.default_rng(seed)
    size = int(rng.choice([1, 2, 31, 128, 129, 1500]))
    lengths, given = {}, {}
    for name, most, forms in [("q", 40, 3), ("k", 60_000, 3), ("k_new", 300, 2)]:
        values = (most * rng.random(size) ** 6).astype(np.int64)
        form = rng.integers(forms)
        given[f"seqlen_{name}"] = fixed = int(values[0])
        if form > 0:
            given[f"cu_seqlens_{name}"] = offsets(values if form == 1 else values + 9)
        if form == 2:
            given[f"seqused_{name}"] = strided(mx.array(values))
        lengths[name] = values if form else np.full(size, fixed)
    leftpad = rng.integers(0, lengths["k"] + 1) * (seed % 2)
    pack_gqa = bool(rng.integers(2))
    sizes = {"block_m": 64, "block_n": int(rng.choice([48, 128])), "max_splits": 40}
    cores = int(rng.choice([7, 132, 50_000]))

    splits = mp.prepare_varlen_num_blocks(
        size,
        num_heads=12,
        num_kv_heads=2,
        num_cores=cores,
        pack_gqa=pack_gqa,
        leftpad_k=mx.array(leftpad) if seed % 2 else None,
        **sizes,
        **given,
    )
    rows, keys = lengths["q"] * (6 if pack_gqa else 1), lengths["k"] - leftpad + lengths["k_new"]
    expected = _reference.split_counts(
        rows, keys, heads=2 if pack_gqa else 12, cores=cores, **sizes
    )
    assert splits.dtype == mx.int32
    assert splits.tolist() == expected.tolist()


def test_split_counts_at_the_edges(backend):
    def count(size, **given):
        sizes = {"num_heads": 1, "num_kv_heads": 1, "block_m": 1, "block_n": 1, "max_splits": 10**6}
        return mp.prepare_varlen_num_blocks(size, **sizes, **given).tolist()

    assert count(0) == []
    assert count(3, seqlen_q=0) == [1, 1, 1]
    # 10 * 1.1 / 11 is exactly 1 in float32.
    assert count(1, seqlen_k=10, num_cores=11) == [10]
    # The sum passes 2^32.
    assert count(2, seqlen_q=2**12, seqlen_k=2**20, num_cores=2**20) == [117, 117]
    assert count(1, seqlen_k=10**5) == count(1, seqlen_k=10**5, num_cores=_ext.core_count())


def plan_for(problem, **hints):
    options = {name: problem.options.get(name) for name in ("cu_seqlens_q", "window")}
    return mp.plan_attention(problem.q, problem.k_cache, *problem.arrays[3:], **options, **hints)


def work_items(plan):
    """The plan's list, with the member names of WorkItem."""
    return np.array(plan.work).view(np.dtype(c_type("WorkItem"))).ravel().view(np.recarray)


def parts_by_sequence(lengths, kv_heads=2, **options):
    """Reads the work list, which needs no cache. A lone sequence would have no list."""
    lengths = [*lengths, 0]
    cache = mx.zeros((len(lengths), kv_heads, max(lengths), 64))
    q = mx.zeros((len(lengths), 2 * kv_heads, 64))
    work = work_items(mp.plan_attention(q, cache, None, mx.array(lengths), **options))
    parts = {item.sequence: int(item.parts) for item in work if item.parts}
    return [parts[sequence] for sequence in range(len(lengths) - 1)], len(work)


@pytest.mark.parametrize("queries", [None, [1, 40, 0, 3]], ids=["decode", "ragged"])
@pytest.mark.parametrize("window", [None, 300])
def test_a_plan_gives_the_unplanned_bits(kernel_backend, queries, window):
    problem = random_problem([900, 60, 7, 400], queries, window=window)
    planned = attend(problem, plan=plan_for(problem))
    problem.compare(*planned)
    assert all(map(same_bits, planned, attend(problem)))


@pytest.mark.parametrize("seed", range(10))
def test_a_small_batch_plans_itself_as_the_planner_would(kernel_backend, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    size = [2, 32, 33, 70, 128][seed // 2]
    if size > 64:
        monkeypatch.setenv("MLX_PAGED_TILES", "nvidia")
    lengths = rng.permutation([700, 1500, *rng.integers(0, 40, size - 2)])
    queries = rng.choice([0, 1, 3, 40], size, p=[0.3, 0.4, 0.2, 0.1]) if seed % 2 else None
    problem = random_problem(lengths, queries, heads=3, kv_heads=1)
    unlisted = attend(problem)
    problem.compare(*unlisted)
    assert all(map(same_bits, unlisted, attend(problem, plan=plan_for(problem))))


@pytest.mark.parametrize("hint", [0, 1, 10**6])
def test_wrong_hints_change_no_result(kernel_backend, hint):
    problem = random_problem([900, 60], [3, 40])
    check(problem, plan=plan_for(problem, max_query_len=hint, max_context_len=hint))


def test_a_plan_from_other_lengths_is_still_right(kernel_backend):
    check(random_problem([3, 900]), plan=plan_for(random_problem([900, 3])))


def test_a_plan_from_other_offsets_gives_nan(kernel_backend):
    stale = plan_for(random_problem([50, 50], [3, 1]))
    assert mx.isnan(attend(random_problem([50, 50], [1, 3]), plan=stale)[0]).all()


@pytest.mark.parametrize("planned_for_8_bits", [False, True])
def test_a_stale_plan_leaves_no_row_unwritten(kernel_backend, planned_for_8_bits):
    sizes = {"dtype": mx.bfloat16, "head_dim": 128}
    other = random_problem([120, 120], [1, 100], **sizes)
    stale = plan_for(quantised(other, "int8") if planned_for_8_bits else other)
    problem = quantised(random_problem([120, 120], [100, 1], **sizes), "int8")
    out = attend(problem, plan=stale)[0]
    if planned_for_8_bits:
        assert mx.isnan(out).all()
    else:  # its tiles do not fit, so the call plans anew
        problem.compare(out)


def test_the_cpu_takes_a_plan_and_needs_none(monkeypatch):
    monkeypatch.setenv("MLX_PAGED_SIMULATE", "0")
    problem = random_problem([3, 900], [1, 2])
    with mx.stream(mx.cpu):
        plan = plan_for(problem)
        check(problem, plan=plan)
    assert plan.work.size == 0


def test_a_plan_from_the_cpu(kernel_backend, monkeypatch):
    problem = random_problem([3, 900], [1, 2])
    with monkeypatch.context() as patch:
        patch.setenv("MLX_PAGED_SIMULATE", "0")
        plan = plan_for(problem, stream=mx.cpu)
    check(problem, plan=plan)


def test_more_sequences_than_planner_threads(kernel_backend):
    lengths = [n % 5 for n in range(300)] + [700]
    check(random_problem(lengths, [n % 2 for n in range(1, 302)], heads=1, kv_heads=1))


def items_at_once(kv_heads):
    """A lone sequence gets a part for each."""
    return parts_by_sequence([10**6], kv_heads)[0][0]


def test_a_long_sequence_fills_the_device_once(kernel_backend):
    threadgroups = 4 * items_at_once(kv_heads=4)
    # At least two fit a core.
    assert 2 * _ext.core_count() - 4 <= threadgroups <= 8 * _ext.core_count()
    assert items_at_once(kv_heads=8) == pytest.approx(threadgroups / 8, abs=1)


def threadgroups_of(sequences, kv_heads, head_dim=128):
    """Those that an even batch of long decodes gives work to."""
    q = mx.zeros((sequences + 1, 4 * kv_heads, head_dim), mx.float16)
    cache = mx.zeros((sequences + 1, kv_heads, 2**18, head_dim), mx.float16)
    work = work_items(mp.plan_attention(q, cache, None, mx.array([2**18] * sequences + [0])))
    parts = {item.sequence: item.parts for item in work if item.parts}
    return kv_heads * sum(parts[sequence] for sequence in range(sequences))


@pytest.mark.parametrize("cores", [7, 8, 10, 14, 16, 19, 20, 30, 32, 38, 40, 60, 76, 80])
def test_an_even_batch_starts_all_at_once(simulator, cores, monkeypatch):
    monkeypatch.setenv("MLX_PAGED_SIMULATE_CORES", str(cores))
    places = threadgroups_of(1, kv_heads=1)
    assert places == 3 * cores
    for sequences, kv_heads in [(1, 8), (1, 4), (2, 8), (2, 2), (3, 2), (5, 1)]:
        at_once = places // kv_heads
        # Several sequences that would leave a fifth of the places idle are staggered instead.
        if at_once % sequences < 0.19 * at_once:
            expected = (at_once - at_once % sequences) * kv_heads
            assert threadgroups_of(sequences, kv_heads) == expected


@pytest.mark.parametrize("head_dim", [256, 512])
def test_no_thread_is_planned_more_than_128_registers(simulator, head_dim):
    # A core then holds three threadgroups.
    assert threadgroups_of(1, 1, head_dim) >= 3 * _ext.core_count()


@pytest.mark.parametrize("seed", range(6))
def test_cores_run_out_of_work_together(kernel_backend, seed):
    cores = items_at_once(kv_heads=4)
    rng = np.random.default_rng(seed)
    count = int(cores * [0.37, 0.6, 1.2][seed % 3])
    lengths = rng.integers(2**12, 2**15, count) if seed < 3 else np.full(count, 2**15)
    ends = np.zeros(cores)
    for length, parts in zip(lengths, parts_by_sequence(lengths.tolist(), 4)[0], strict=True):
        for _ in range(parts):
            ends[ends.argmin()] += length / parts
    # A second wave of whole parts would take up to twice the mean.
    assert ends.max() < 1.25 * ends.mean()


def live_items_by_pass(plan):
    """The passes' lists follow each other, and the kinds of sequences in them grow longer."""
    live = [item for item in work_items(plan) if item.parts]
    return [list(items) for _, items in itertools.groupby(live, lambda item: item.num_queries)]


@pytest.mark.parametrize("seed", range(12))
def test_the_work_list_holds_each_part_once(kernel_backend, seed):
    rng = np.random.default_rng(seed)
    count = int(rng.choice([3, 20, 150, 400]))
    # Lengths that fall off steadily get the most parts.
    falling = 2**20 * rng.uniform(0.7, 0.99) ** np.arange(count)
    lengths = (falling if seed % 2 else 2**18 * rng.random(count) ** 3).astype(np.int32)
    queries = rng.choice([0, 1, 1, 1, 70], count) if seed % 3 == 0 else np.ones(count, int)
    queries[0] = 1
    plan = mp.plan_attention(
        mx.zeros((int(queries.sum()), 2, 64)),
        mx.zeros((count, 2, 2**20, 64)),
        None,
        mx.array(lengths),
        cu_seqlens_q=offsets(queries) if seed % 3 == 0 else None,
    )
    passes = live_items_by_pass(plan)
    sequences = [s for live in passes for s in {item.sequence for item in live}]
    assert sorted(sequences) == np.flatnonzero(queries).tolist()
    for live in passes:
        tiles = list(dict.fromkeys((x.sequence, x.first_row, x.parts, x.first_slot) for x in live))
        split = [tile for tile in tiles if tile[2] > 1]
        items = [(s, row, part) for s, row, parts, _ in tiles for part in range(parts)]
        merges = [(s, row, 0) for s, row, *_ in split]
        assert [(x.sequence, x.first_row, x.part) for x in live] == items + merges
        slots = [slot + part for *_, parts, slot in split for part in range(parts)]
        assert slots == list(range(len(slots)))


@pytest.mark.parametrize("count", [40, 130], ids=["unlisted", "listed"])
def test_parts_that_wait_for_a_core_give_the_right_result(kernel_backend, count):
    lengths = [1] * (count - 7) + [1100] * 7
    problem = random_problem(lengths, heads=8, kv_heads=8)
    unplanned = attend(problem)
    problem.compare(*unplanned)
    assert all(map(same_bits, unplanned, attend(problem, plan=plan_for(problem))))


def test_with_a_fixed_split_equal_sequences_give_equal_bits(kernel_backend):
    q, k_cache, v_cache, tables, lengths = random_problem([600]).arrays
    copies = [mx.repeat(x, 20, axis=0) for x in (q, tables, lengths)]
    out = mp.paged_attention(copies[0], k_cache, v_cache, *copies[1:], num_splits=3)
    assert same_bits(out[1:], out[:-1])


def test_only_long_sequences_are_split(kernel_backend):
    parts, _ = parts_by_sequence([100] * 5 + [30_000])
    assert parts[:5] == [1] * 5
    assert parts[5] >= _ext.core_count() // 2


def test_no_part_is_shorter_than_a_loop_over_keys(kernel_backend):
    for length in (513, 700, 1000):
        assert length / parts_by_sequence([length])[0][0] >= 64
    assert parts_by_sequence([10**5], window=640)[0] == [5]


def test_the_work_list_does_not_grow_with_the_context(kernel_backend):
    assert parts_by_sequence([10**5] * 4)[1] == parts_by_sequence([10**6] * 4)[1]


def functions(launches):
    return [launch.function for launch in launches()]


def test_launches(kernel_backend, launches):
    mx.eval(attend(random_problem([5, 480])))
    assert functions(launches) == ["paged_attention"]

    problem = random_problem([5, 900])
    split = ["paged_attention", "paged_attention_v2_reduce"]
    mx.eval(attend(problem))
    assert functions(launches) == split

    mx.eval(attend(random_problem([900] + [1] * 128)))
    assert functions(launches) == ["plan_attention", *split]

    plan = plan_for(problem)
    for _layer in range(2):
        mx.eval(attend(problem, plan=plan))
    assert functions(launches) == ["plan_attention", *split, *split]


def test_vllm_launches(kernel_backend, launches):
    q, k_cache, v_cache, *batch = random_problem([1100]).arrays
    arrays = (q, pack_keys(k_cache), v_cache.swapaxes(2, 3), *batch)
    mx.eval(mp.paged_attention_v1(*arrays))
    (only,) = launches()
    assert only.host_name.startswith("paged_attention_float_hs64_bs16_nt128_nsl32_ps0")

    mx.eval(mp.paged_attention_v2(*arrays))
    partitions, reduce = launches()
    assert partitions.host_name.startswith("paged_attention_float_hs64_bs16_nt128_nsl32_ps512")
    assert partitions.grid == (3 * 2, 1)
    assert reduce.host_name == "paged_attention_v2_reduce_float_hs64_nt128_nsl32_ps512"


def test_the_environment_overrides_the_split_count(kernel_backend, launches, monkeypatch):
    monkeypatch.setenv("MLX_PAGED_NUM_SPLITS", "3")
    check(random_problem([900]), num_splits=[7])
    assert launches()[0].grid == (3 * 2, 1)


@pytest.mark.usefixtures("simulator")
class TestThreadLimit:
    @pytest.mark.parametrize(("limit", "threads"), [(96, 64), (32, 32)])
    def test_steps_down(self, limit, threads, launches, monkeypatch):
        monkeypatch.setenv("MLX_PAGED_SIMULATE_MAX_THREADS", str(limit))
        problem = random_problem([900, 60], [2, 40])
        check(problem, plan=plan_for(problem))
        assert {launch.threads for launch in launches()} == {threads}

    def test_raises_below_one_simdgroup(self, monkeypatch):
        monkeypatch.setenv("MLX_PAGED_SIMULATE_MAX_THREADS", "16")
        with pytest.raises(RuntimeError, match="needs 32 threads, but this GPU can run only 16"):
            check(random_problem([900, 60], [2, 40]))
