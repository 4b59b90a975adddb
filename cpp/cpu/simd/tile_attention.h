// One query tile's attention to a range of keys, for some KV heads, on one thread.

#pragma once

#include "cpu/simd/softmax.h"
#include "cpu/simd/tile_scores.h"

namespace mlx_paged::cpu::ISA {

struct Workspace : ScoreWorkspace {
  alignas(Floats) float rescale[kWidePanelRows];
  alignas(Floats) float outputs[kTileRows * kMaxHeadSize];
  ReaderScratch values;
  TileBuffer packed_values;
  PanelSoftmax softmax[kMaxTaskHeads][kMaxPanels];
  RowState states[kTileRows];
};

// One state for each row of each of a task's KV heads.
struct HeadStates {
  RowState* first;
  int64_t stride;

  RowState* of(int index) const { return first + index * stride; }
};

class TileAttention {
 public:
  TileAttention(
      FloatType type,
      const AttentionParams& params,
      const AttentionArrays& arrays,
      const QueryTile& tile,
      Range kv_heads,
      Workspace& workspace)
      : params_(params),
        arrays_(arrays),
        tile_(tile),
        kv_heads_(kv_heads),
        work_(workspace),
        scores_(type, params, arrays, tile, kv_heads, workspace),
        output_stride_(vectors_for(params.value_dim) * kLanes) {}

  // K and V are the formats of the keys and of the values.
  template <class K, class V>
  void run(Range keys, HeadStates states) {
    sum_without_overflow([&](float factor) {
      weight_factor_ = factor;
      sum_keys<K, V>(keys, states);
      return are_moderate(states);
    });
  }

 private:
  // Keys are summed into tiles, tiles into chunks, and chunks into the state. No sum then has
  // many terms, and float32 stays accurate at any context length.
  static constexpr int kChunkTiles = 64;

  template <class K, class V>
  void sum_keys(Range keys, HeadStates states) {
    TilePlaces places(params_, arrays_, tile_, kv_heads_.begin, keys);
    TileReader<K> k(keys_of(params_, arrays_), places, work_.keys);
    TileReader<V> v(values_of(params_, arrays_), places, work_.values);
    k.request_all(kv_heads_);
    if (!params_.is_latent) {
      v.request_all(kv_heads_);
    }
    clear(states);
    while (!places.is_done()) {
      begin_chunk();
      for (int i = 0; i < kChunkTiles && !places.is_done(); ++i) {
        attend_tile(places, k, v);
      }
      end_chunk(states);
    }
    if (places.met_invalid_id()) {
      poison(states);
    }
  }

  template <class K, class V>
  struct Step {
    int kv_head;
    TileKeys range;
    const Tile<K>& keys;
    const Tile<V>& values;
    Lookahead& next_keys;
    Lookahead& next_values;
  };

  float* output_of(int kv_head, int row) const {
    return work_.outputs + scores_.place_of(kv_head, row) * output_stride_;
  }

  PanelSoftmax& softmax_of(int kv_head, int panel) const {
    return work_.softmax[kv_head - kv_heads_.begin][panel];
  }

  template <class Visit>
  void for_each_state(HeadStates states, Visit visit) const {
    for (int index = 0; index < kv_heads_.end - kv_heads_.begin; ++index) {
      for (int row = 0; row < tile_.num_rows; ++row) {
        visit(states.of(index)[row]);
      }
    }
  }

  [[gnu::noinline]] void clear(HeadStates states) const {
    for_each_state(
        states, [this](RowState& state) { state.clear(params_.value_dim, weight_factor_); });
  }

  [[gnu::noinline]] void poison(HeadStates states) const {
    for_each_state(states, [](RowState& state) { state.poison(); });
  }

  [[gnu::noinline]] bool are_moderate(HeadStates states) const {
    bool all = true;
    for_each_state(states, [&](RowState& state) { all &= state.is_moderate(); });
    return all;
  }

  [[gnu::noinline]] void begin_chunk() const {
    for (int head = kv_heads_.begin; head < kv_heads_.end; ++head) {
      for (int index = 0; index < scores_.num_panels; ++index) {
        const Panel panel = scores_.panels[index];
        softmax_of(head, index).clear(panel);
        std::fill_n(output_of(head, panel.rows.begin), panel.width * output_stride_, 0.0f);
      }
    }
  }

  [[gnu::noinline]] void end_chunk(HeadStates states) const {
    for (int head = kv_heads_.begin; head < kv_heads_.end; ++head) {
      for (int row = 0; row < tile_.num_rows; ++row) {
        softmax_of(head, row / scores_.panel_rows)
            .merge_into(
                states.of(head - kv_heads_.begin)[row], row % scores_.panel_rows,
                output_of(head, row));
      }
    }
  }

  // As TileScores::score_work. Here only narrow panels work on all of their padding.
  int count_value_work(int num_keys) const {
    const Panel last = scores_.panels[scores_.num_panels - 1];
    const int rows = scores_.is_narrow ? last.rows.begin + last.width
                                       : ceil_div(last.rows.end, kBlockRows) * kBlockRows;
    return rows * ceil_div(num_keys, kMostKeysAtOnce) * kMostKeysAtOnce * output_stride_ / kLanes;
  }

  // Attends to a tile for each head in turn, and moves `places` on.
  template <class K, class V>
  void attend_tile(TilePlaces& places, TileReader<K>& k, TileReader<V>& v) {
    const TileKeys range = places.keys();
    const int key_work = scores_.score_work(range.count());
    const int value_work = count_value_work(range.count());
    const bool is_latent = params_.is_latent;
    k.find_keys(is_latent ? Order::rows : scores_.order_of_keys());
    if (!is_latent) {
      // Only in rows can hidden keys be left out.
      v.find_keys(scores_.is_narrow && !scores_.may_hide_any(range) ? Order::columns : Order::rows);
    }
    for (int head = kv_heads_.begin; head < kv_heads_.end; ++head) {
      const Tile<K>& keys = k.read(head);
      const Tile<V>& values = values_beside(keys, v, head);
      int next_head = head + 1;
      if (next_head == kv_heads_.end) {
        next_head = kv_heads_.begin;
        places.advance();
        k.find_lines(kv_heads_);
        if (!is_latent) {
          v.find_lines(kv_heads_);
        }
      }
      // Both products share the prefetching of a latent tile.
      Lookahead next_keys = k.look_ahead(next_head, key_work + (is_latent ? value_work : 0));
      Lookahead next_values = is_latent ? next_keys : v.look_ahead(next_head, value_work);
      const Step<K, V> step{head,   range,     keys,
                            values, next_keys, is_latent ? next_keys : next_values};
      values_are_finite_ = false;
      scores_.is_narrow ? attend_narrow(step) : attend_wide(step);
    }
  }

  template <class K, class V>
  const Tile<V>& values_beside(const Tile<K>& keys, TileReader<V>& v, int head) const {
    if constexpr (std::is_same_v<K, V>) {
      if (params_.is_latent) {
        return v.borrow(keys);
      }
    }
    return v.read(head);
  }

  template <class K, class V>
  void attend_narrow(const Step<K, V>& step) {
    scores_.for_each_narrow_panel([&](auto width, int index) { attend_panel<width>(index, step); });
  }

  template <class K, class V>
  void attend_wide(const Step<K, V>& step) {
    scores_.pack(step.keys);
    packed_values_ = nullptr;
    for (int index = 0; index < scores_.num_panels; ++index) {
      attend_panel<kWide>(index, step);
    }
  }

  template <int Width, class K, class V>
  void attend_panel(int index, const Step<K, V>& step) {
    const Panel panel = scores_.panels[index];
    const ScoreRules& rules = work_.rules[index];
    const TileKeys keys =
        scores_.score<Width>(step.kv_head, index, step.range, step.keys, step.next_keys);
    const int count = keys.count();
    if (count <= 0) {
      return;
    }
    softmax_of(step.kv_head, index).update(count, work_.scores, work_.rescale);
    step.values.template apply_scales<Width>(panel, count, weight_factor_, work_.scores);
    float* outputs = output_of(step.kv_head, panel.rows.begin);
    // All of the tile's keys count here, since a pair may reach past the last that the panel sees.
    const bool hides_any = rules.hides_any(step.range) || work_.mask.hides_any();
    if (hides_any && !is_finite_once(step.values)) [[unlikely]] {
      add_visible_values(panel, rules, keys, step.values, outputs);
    } else if constexpr (Width == kWide) {
      scores_.with_operands<kWide, V>([&]<class Operands>(Operands) {
        add_values_wide<Operands>(
            work_.scores, panel, work_.rescale, pack_once<Operands>(step.values, index),
            step.values.vectors, count, step.next_values, outputs);
      });
    } else {
      add_values_narrow<Width>(
          work_.scores, work_.rescale, step.values, count, scores_.is_paired(panel),
          step.next_values, outputs);
    }
  }

  template <class Format>
  bool is_finite_once(const Tile<Format>& values) {
    return values_are_finite_ = values_are_finite_ || values.is_finite();
  }

  template <class Operands, class Format>
  const TileBuffer& pack_once(const Tile<Format>& values, int panel) {
    if (packed_values_) {
      return *packed_values_;
    }
    TileBuffer& decoded_keys = work_.packed_keys.buffer;
    if (params_.is_latent && !std::is_same_v<Format, typename Operands::OwnFormat>) {
      packed_values_ = &values_among_keys<Operands>(
          decoded_keys, values.count, values.vectors, work_.packed_values);
    } else {
      // The last panel is done with the keys, and their buffer may still be cached.
      TileBuffer& packed = panel + 1 == scores_.num_panels ? decoded_keys : work_.packed_values;
      pack_values<Operands>(values, packed);
      packed_values_ = &packed;
    }
    return *packed_values_;
  }

  // A weight of zero does not hide a NaN or an infinity, so here hidden keys are left out.
  template <class Format>
  [[gnu::noinline]] void add_visible_values(
      Panel panel,
      const ScoreRules& rules,
      TileKeys keys,
      const Tile<Format>& values,
      float* outputs) {
    for (int i = 0; i < panel.num_rows(); ++i) {
      const int row = panel.rows.begin + i;
      for (int vector = 0; vector < values.vectors; ++vector) {
        Floats sum{};
        for (int key = 0; key < keys.count(); ++key) {
          if (rules.sees(row, keys, key) && !work_.mask.hides(i, key)) {
            sum += work_.scores[key * panel.width + i] * values.at(key, vector);
          }
        }
        float* output = outputs + i * output_stride_ + vector * kLanes;
        store(output, load(output) * work_.rescale[i] + sum);
      }
    }
  }

  const AttentionParams& params_;
  const AttentionArrays& arrays_;
  const QueryTile& tile_;
  const Range kv_heads_;
  Workspace& work_;
  const TileScores scores_;
  const int output_stride_;
  const TileBuffer* packed_values_;
  bool values_are_finite_; // false until a panel has had to check them
  float weight_factor_;
};

} // namespace mlx_paged::cpu::ISA
