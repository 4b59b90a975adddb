// The indexer's score of each key for each query: the sum over heads of weight * relu(q . k).

#pragma once

#include "attention/check_sequences.h"
#include "attention/held_keys.h"

// Adds this lane's head in `row_tile` to the sums.
template <int STEPS, typename Own>
METAL_FUNC void add_head(
    thread Own& own, const thread typename Own::Products& products, int row_tile, float weight) {
  UNROLL
  for (int step = 0; step < STEPS; ++step) {
    UNROLL
    for (int i = 0; i < kKeysPerQuad; ++i) {
      const float product = own.product(products, row_tile, step, i);
      // A comparison, since max would swallow a NaN.
      own.sums[step][i] += weight * (product < 0.0f ? 0.0f : product);
    }
  }
}

// A product's rows are 16 heads of one query. Along x are chunks of keys, then sequences. The
// threadgroups along y share a sequence's queries.
template <typename T, int HEAD_SIZE, int STEPS, int FORMAT, int NUM_THREADS>
[[kernel, max_total_threads_per_threadgroup(NUM_THREADS)]] void paged_index_scores(
    const constant ScoreParams& scoring [[buffer(0)]],
    const device T* q [[buffer(1)]],
    const device uchar* k_cache [[buffer(2)]],
    const device float* weights [[buffer(3)]],
    const device Sequence* sequences [[buffer(4)]],
    const device int* block_tables [[buffer(5), function_constant(use_block_table)]],
    const device float* k_scales [[buffer(6), function_constant(use_key_scales)]],
    device float* out [[buffer(7)]],
    uint3 position [[threadgroup_position_in_grid]],
    uint3 grid [[threadgroups_per_grid]],
    uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint lane_index [[thread_index_in_simdgroup]]) {
  constexpr int kKeys = STEPS * kKeysPerStep;
  typedef HeldKeys<T, HEAD_SIZE, STEPS, FORMAT> Own;

  const constant AttentionParams& params = scoring.attention;
  const int heads = params.batch.group;
  const int index = scoring.first_threadgroup + int(position.x);
  const int s = index % params.batch.num_sequences;
  const int chunk = index / params.batch.num_sequences;
  const int first_key = (chunk * (NUM_THREADS / kSimdSize) + int(simdgroup)) * kKeys;
  const Sequence sequence = sequences[s];

  // The first queries may stand before all of these keys.
  int query = int(position.y);
  for (; query < sequence.num_queries && query_position(sequence, query) < first_key;
       query += int(grid.y)) {
    device float* scores = out + int64_t(sequence.first_query + query) * scoring.width;
    for (int key = first_key + int(lane_index); key < min(first_key + kKeys, scoring.width);
         key += kSimdSize) {
      scores[key] = sequence.length == kPoisonedLength ? NAN : -INFINITY;
    }
  }
  if (query >= sequence.num_queries) {
    return;
  }

  const Lane lane = lane_at(int(lane_index));
  Addressing<0> addressing = {
      use_block_table ? block_tables : nullptr, nullptr, s, sequence.length,
      Range{first_key, min(first_key + kKeys, sequence.length)}};
  Own own;
  own.first_key = first_key;
  own.load_keys(
      params, Caches{k_cache, nullptr, use_key_scales ? k_scales : nullptr, nullptr}, addressing, 0,
      lane);

  for (; query < sequence.num_queries; query += int(grid.y)) {
    const int64_t token = sequence.first_query + query;
    const device T* rows = q + token * params.q.token;
    typename Own::Queries next = Own::load_queries(params, rows, params.q.head, 0, heads, lane);
    own.clear();
    for (int first = 0; first < heads; first += kQueriesPerStep) {
      float head_weights[2];
      UNROLL
      for (int t = 0; t < 2; ++t) {
        const int head = min(first + t * kTileSize + lane.row, heads - 1);
        head_weights[t] =
            weights[token * scoring.per_row_token_stride + head * scoring.per_row_head_stride];
      }
      const typename Own::Products products = own.multiply(next);
      // Asked for now, so that they arrive during the sums.
      if (first + kQueriesPerStep < heads) {
        next = Own::load_queries(params, rows, params.q.head, first + kQueriesPerStep, heads, lane);
      }
      UNROLL
      for (int t = 0; t < 2; ++t) {
        if (first + t * kTileSize + lane.row < heads) {
          add_head<STEPS>(own, products, t, head_weights[t]);
        }
      }
    }
    own.store(
        out + token * scoring.width, scoring.width, query_position(sequence, query) + 1, lane);
  }
}
