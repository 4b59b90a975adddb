// The attention mass of each key. A task owns some keys of one KV head, so sums have one order.

#pragma once

#include "cpu/simd/tile_scores.h"

namespace mlx_paged::cpu::ISA {

// Enough to repay packing the queries, and few enough to stay cached from head to head.
constexpr int kKeysPerTask = 8 * kTileKeys;

// Adds the weights that one tile of one head's queries gives to keys.
class TileMasses {
 public:
  TileMasses(
      FloatType type,
      const ScoreParams& params,
      const ScoreArrays& arrays,
      const QueryTile& tile,
      int head,
      ScoreWorkspace& workspace)
      : params_(params.attention),
        arrays_(arrays.attention),
        tile_(tile),
        head_(head),
        work_(workspace),
        scores_(type, params_, arrays_, tile, {head, head + 1}, workspace) {
    for (int index = 0; index < scores_.num_panels; ++index) {
      const Panel panel = scores_.panels[index];
      for (int i = 0; i < panel.step(); ++i) {
        const int row = panel.rows.begin + i % panel.width;
        // Padding gets weights of zero.
        lse_[index][i] =
            row < panel.rows.end
                ? arrays.lse
                      [tile.token(row) * params.lse_token_stride + head * params.lse_head_stride]
                : kInfinity;
      }
    }
  }

  template <class Format>
  void add(Range keys, float* masses) const {
    const Addressing addressing(params_, arrays_, tile_.sequence_index, tile_.sequence.length);
    const int kv_head = head_ / params_.batch.group;
    TilePlaces places(addressing, keys);
    TileReader<Format> k(keys_of(params_, arrays_), places, work_.keys);
    while (!places.is_done()) {
      const Range current = places.keys();
      k.find_keys(scores_.order_of_keys());
      const Tile<Format>& stored = k.read(kv_head);
      places.advance();
      k.find_lines({kv_head, kv_head + 1});
      Lookahead ahead = k.look_ahead(kv_head, scores_.count_products(current));
      if (scores_.is_narrow) {
        scores_.for_each_narrow_panel([&](auto width, int index) {
          add_weights(index, scores_.score<width>(head_, index, current, stored, ahead), masses);
        });
      } else {
        scores_.pack(stored);
        for (int index = 0; index < scores_.num_panels; ++index) {
          add_weights(index, scores_.score<kWide>(head_, index, current, stored, ahead), masses);
        }
      }
    }
  }

 private:
  static Floats weights_of(Floats logits, Floats lse) {
    const Floats excess = logits - lse;
    const Floats weights = excess > 88.0f ? splat(kInfinity) : exp(excess);
    return logits == -kInfinity ? Floats{} : weights;
  }

  [[gnu::noinline]] void add_weights(int index, Range keys, float* masses) const {
    const Panel panel = scores_.panels[index];
    const int lanes_per_key = std::min(panel.width, kLanes);
    const float* logits = work_.scores;
    for (int key = keys.begin; key < keys.end; key += panel.keys_per_vector()) {
      Floats weights{};
      for (int i = 0; i < panel.step(); i += kLanes, logits += kLanes) {
        weights += weights_of(load(logits), load(lse_[index] + i));
      }
      weights = sum_neighbours(weights, lanes_per_key);
      for (int i = 0; i < std::min(panel.keys_per_vector(), keys.end - key); ++i) {
        masses[key + i] += weights[i * lanes_per_key];
      }
    }
  }

  const AttentionParams& params_;
  const AttentionArrays& arrays_;
  const QueryTile& tile_;
  const int head_;
  ScoreWorkspace& work_;
  const TileScores scores_;
  float lse_[kMaxPanels][kWidePanelRows]; // lane by lane
};

inline void add_head_masses(
    FloatType type,
    const ScoreParams& params,
    const ScoreArrays& arrays,
    int index,
    Sequence sequence,
    int head,
    Range keys,
    float* masses,
    ScoreWorkspace& workspace) {
  const BatchParams& batch = params.attention.batch;
  const Range queries = queries_that_see(sequence, keys, batch.causal, batch.window);
  for (int first = queries.begin; first < queries.end; first += kTileRows) {
    // As a group of one, the rows are this head's alone.
    const QueryTile tile{index, sequence, first, std::min(kTileRows, queries.end - first), 1};
    const Range seen =
        visible_keys(sequence, tile.queries({0, tile.num_rows}), batch.causal, batch.window);
    const TileMasses tile_masses(type, params, arrays, tile, head, workspace);
    with_format(type, [&]<class Plain>(Plain) {
      with_cache_format<Plain>(params.attention.format, [&]<class Format>(Format) {
        tile_masses.add<Format>(overlap(seen, keys), masses);
      });
    });
  }
}

inline void sum_masses(FloatType type, const ScoreParams& params, const ScoreArrays& arrays) {
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  const BatchParams& batch = params.attention.batch;
  const int64_t heads = int64_t{batch.num_kv_heads} * batch.group;
  try {
    const std::vector<std::optional<Sequence>> sequences =
        read_sequences(params.attention, arrays.attention);
    const int64_t tasks_per_chunk = int64_t{batch.num_sequences} * batch.num_kv_heads;
    const double work = (batch.num_queries / 4.0 + batch.num_sequences) * heads * params.width *
                        params.attention.head_dim;
    // Early keys first: under a causal mask they have the most queries.
    const auto run = [&](int64_t task, ScoreWorkspace& workspace) {
      const int kv_head = task % batch.num_kv_heads;
      const int index = task % tasks_per_chunk / batch.num_kv_heads;
      const int first = task / tasks_per_chunk * kKeysPerTask;
      const Range own{first, std::min(first + kKeysPerTask, params.width)};
      const Sequence sequence = sequences[index].value_or(Sequence{});
      const Range keys = overlap(
          own, visible_keys(sequence, {0, sequence.num_queries}, batch.causal, batch.window));
      for (int head = kv_head * batch.group; head < (kv_head + 1) * batch.group; ++head) {
        float* masses = arrays.masses + (index * heads + head) * params.width;
        std::fill(masses + own.begin, masses + own.end, sequences[index] ? 0 : kNan);
        if (keys.begin < keys.end) {
          add_head_masses(type, params, arrays, index, sequence, head, keys, masses, workspace);
        }
      }
    };
    parallel_with_workspace<ScoreWorkspace>(
        tasks_per_chunk * ceil_div(params.width, kKeysPerTask), work, run);
  } catch (const std::bad_alloc&) {
    std::fill_n(arrays.masses, batch.num_sequences * heads * params.width, kNan);
  }
}

} // namespace mlx_paged::cpu::ISA
