// For each key, a sum over the rows of a query tile: what masses and index scores have in common.

#pragma once

#include "cpu/simd/tile_scores.h"

namespace mlx_paged::cpu::ISA {

// A row adds Term(its logit, its own number) to a key's sum.
using Term = Floats(Floats logits, Floats numbers);

// A float for each query and head.
struct RowNumbers {
  const float* values;
  int64_t token_stride;
  int64_t head_stride;
};

class KeySums {
 public:
  // `head` is a KV head, unless the tile has a smaller group than the batch.
  KeySums(
      FloatType type,
      const AttentionParams& params,
      const AttentionArrays& arrays,
      const QueryTile& tile,
      int head,
      RowNumbers numbers,
      ScoreWorkspace& workspace)
      : type_(type),
        params_(params),
        arrays_(arrays),
        tile_(tile),
        head_(head),
        work_(workspace),
        scores_(type, params, arrays, tile, {head, head + 1}, workspace) {
    for (int index = 0; index < scores_.num_panels; ++index) {
      const Panel panel = scores_.panels[index];
      for (int i = 0; i < panel.step(); ++i) {
        const int row = panel.row_of(0, i);
        numbers_[index][i] = numbers.values
                                 [tile.token(row) * numbers.token_stride +
                                  tile.head(row, head) * numbers.head_stride];
        is_row_[index][i] = i % panel.width < panel.num_rows();
      }
    }
  }

  // `sums` is indexed by position.
  template <Term term>
  void add(Range keys, float* sums) const {
    with_format(type_, [&]<class Plain>(Plain) {
      with_cache_format<Plain>(key_format(params_.format), [&]<class Format>(Format) {
        score_all<Format>(keys, &KeySums::add_panel<term>, sums);
      });
    });
  }

 private:
  // Through a pointer, so that the loop over tiles is compiled once for all terms.
  using AddPanel = void (KeySums::*)(int index, Range keys, float* sums) const;

  template <class Format>
  [[gnu::noinline]] void score_all(Range keys, AddPanel add_panel, float* sums) const {
    const int kv_head = head_ * tile_.group / params_.batch.group;
    TilePlaces places(params_, arrays_, tile_, kv_head, keys);
    TileReader<Format> k(keys_of(params_, arrays_), places, work_.keys);
    while (!places.is_done()) {
      const TileKeys current = places.keys();
      k.find_keys(scores_.order_of_keys());
      const Tile<Format>& stored = k.read(kv_head);
      places.advance();
      k.find_lines({kv_head, kv_head + 1});
      Lookahead ahead = k.look_ahead(kv_head, scores_.score_work(current.count()));
      const auto add = [&](auto width, int index) {
        (this->*add_panel)(index, scores_.score<width>(head_, index, current, stored, ahead), sums);
      };
      if (scores_.is_narrow) {
        scores_.for_each_narrow_panel(add);
      } else {
        scores_.pack(stored);
        for (int index = 0; index < scores_.num_panels; ++index) {
          add(std::integral_constant<int, kWide>(), index);
        }
      }
    }
  }

  template <Term term>
  void add_panel(int index, Range keys, float* sums) const {
    const Panel panel = scores_.panels[index];
    const int lanes_per_key = std::min(panel.width, kLanes);
    const int keys_per_vector = panel.keys_per_vector();
    const float* logits = work_.scores;
    for (int key = keys.begin; key < keys.end; key += keys_per_vector) {
      Floats terms{};
      for (int i = 0; i < panel.step(); i += kLanes, logits += kLanes) {
        const Floats own = term(load(logits), load(numbers_[index] + i));
        terms += load(is_row_[index] + i) != 0 ? own : Floats{};
      }
      terms = sum_neighbours(terms, lanes_per_key);
      for (int i = 0; i < std::min(keys_per_vector, keys.end - key); ++i) {
        sums[key + i] += terms[i * lanes_per_key];
      }
    }
  }

  const FloatType type_;
  const AttentionParams& params_;
  const AttentionArrays& arrays_;
  const QueryTile& tile_;
  const int head_;
  ScoreWorkspace& work_;
  const TileScores scores_;
  // Both lane by lane.
  float numbers_[kMaxPanels][kWidePanelRows];
  float is_row_[kMaxPanels][kWidePanelRows]; // 0 for padding
};

} // namespace mlx_paged::cpu::ISA
