// The logits of one query tile against tiles of keys, for some KV heads, on one thread.

#pragma once

#include "cpu/simd/narrow_products.h"
#include "cpu/simd/score_rules.h"
#include "cpu/simd/tile_mask.h"
#include "cpu/simd/tile_reader.h"
#include "cpu/simd/wide_products.h"

namespace mlx_paged::cpu::ISA {

// A thread's scratch memory is sized for the largest heads; smaller ones never touch the rest.
// Returns null if there is no memory for it.
template <class Workspace>
Workspace* thread_workspace() {
  thread_local std::unique_ptr<Workspace> workspace;
  if (!workspace) {
    workspace.reset(new (std::nothrow) Workspace);
  }
  return workspace.get();
}

// Calls task(index, workspace). Throws std::bad_alloc, on this thread, if any lacks a workspace.
template <class Workspace, class Task>
void parallel_with_workspace(int64_t count, double total_work, const Task& task) {
  std::atomic<bool> lacks_memory = false;
  parallel_for(count, total_work, [&](int64_t index) {
    if (Workspace* workspace = thread_workspace<Workspace>()) {
      task(index, *workspace);
    } else {
      lacks_memory = true;
    }
  });
  if (lacks_memory) {
    throw std::bad_alloc();
  }
}

struct ScoreWorkspace {
  alignas(Floats) float scores[kTileKeys * kWidePanelRows];
  alignas(Floats) float queries[kTileRows * kMaxHeadSize];
  ReaderScratch keys;
  PackedKeys packed_keys;
  ScoreRules rules[kMaxPanels];
  TileMask mask;
};

// A 16-bit cache and one panel wait for memory, and pairs would only make the reads less even.
inline bool suits_pairs(FloatType type, const AttentionParams& params, const QueryTile& tile) {
  return type == FloatType::bfloat16 && (params.format != kPlain || tile.num_rows > kBlockRows) &&
         vectors_for(params.head_dim) % 2 == 0 && vectors_for(params.value_dim) % 2 == 0 &&
         value_format(params.format) != kInt4 && pairs_are_fast();
}

// 1, if `value` is not a normal number.
inline float power_of_two_in(float value) {
  return std::isnormal(value) ? std::ldexp(1.0f, std::ilogb(value)) : 1;
}

class TileScores {
 public:
  TileScores(
      FloatType type,
      const AttentionParams& params,
      const AttentionArrays& arrays,
      const QueryTile& tile,
      Range kv_heads,
      ScoreWorkspace& workspace)
      : may_pair(suits_pairs(type, params, tile)),
        is_narrow(tile.num_rows <= (may_pair ? kFewPairedRows : kFewRows)),
        panel_rows(is_narrow ? kBlockRows : kWidePanelRows),
        num_panels(ceil_div(tile.num_rows, panel_rows)),
        work_(workspace),
        scale_(params.score.scale),
        exact_scale_(power_of_two_in(params.score.scale)),
        first_head_(kv_heads.begin),
        head_dim_(params.head_dim),
        query_stride_(vectors_for(params.head_dim) * kLanes) {
    for (int index = 0; index < num_panels; ++index) {
      const int first = index * panel_rows;
      const int rows = std::min(panel_rows, tile.num_rows - first);
      panels[index] = {
          {first, first + rows},
          is_narrow ? int(std::bit_ceil<unsigned>(rows)) : vectors_for(rows) * kLanes};
      rows_per_head_ += panels[index].width;
      work_.rules[index].set_up(params, arrays, tile, panels[index]);
    }
    work_.mask.set_up(params, arrays, tile);
    for (int kv_head = kv_heads.begin; kv_head < kv_heads.end; ++kv_head) {
      for (int index = 0; index < num_panels; ++index) {
        pack_queries(type, params, arrays.q, tile, kv_head, panels[index]);
      }
    }
  }

  // Of a row among those of all the heads, padding included.
  int place_of(int kv_head, int row) const {
    return (kv_head - first_head_) * rows_per_head_ + row;
  }

  // Multiply-adds of vectors in the product with a tile of keys, padding included.
  int score_work(int num_keys) const {
    return rows_per_head_ * ceil_div(num_keys, kMostKeysAtOnce) * kMostKeysAtOnce * query_stride_ /
           kLanes;
  }

  Order order_of_keys() const { return is_narrow ? Order::chunks : Order::rows; }

  bool may_hide_any(Range keys) const {
    return work_.mask.is_present() ||
           std::any_of(work_.rules, work_.rules + num_panels, [keys](const ScoreRules& rules) {
             return rules.hides_any(keys);
           });
  }

  // Calls visit(width, index) for each panel of a narrow tile, with the width as a type.
  template <class Visit>
  INLINE void for_each_narrow_panel(Visit visit) const {
    for (int index = 0; index < num_panels; ++index) {
      switch (panels[index].width) {
        case 1:
          visit(std::integral_constant<int, 1>(), index);
          break;
        case 2:
          visit(std::integral_constant<int, 2>(), index);
          break;
        default:
          visit(std::integral_constant<int, kBlockRows>(), index);
      }
    }
  }

  bool is_paired(Panel panel) const { return may_pair && panel.width >= kBlockRows; }

  // Calls visit(operands), with those that a panel of that width multiplies.
  template <int Width, class Format, class Visit>
  INLINE void with_operands(Visit visit) const {
    if constexpr (PairsFor<Width, Format>::kPerLane == 2) {
      if (may_pair) {
        return visit(Pairs());
      }
    }
    visit(Singles());
  }

  // Wide panels need this before `score`.
  template <class Format>
  void pack(const Tile<Format>& tile) const {
    with_operands<kWide, Format>(
        [&]<class Operands>(Operands) { pack_keys<Operands>(tile, work_.packed_keys); });
  }

  // Leaves a panel's logits in the workspace, and returns their keys: none, if it sees none.
  template <int Width, class Format>
  [[gnu::noinline]] TileKeys score(
      int kv_head, int index, TileKeys range, const Tile<Format>& tile, Lookahead& ahead) const {
    const Panel panel = panels[index];
    const TileKeys keys = visible_part(kv_head, index, range);
    if (const int count = keys.count(); count > 0) {
      const float* queries = queries_of(kv_head, panel);
      with_operands<Width, Format>([&]<class Operands>(Operands) {
        if constexpr (Width == kWide) {
          score_wide<Operands>(
              queries, panel.width, head_dim_, work_.packed_keys, count, ahead, work_.scores);
        } else {
          score_narrow<Width, Operands>(queries, tile, count, ahead, work_.scores);
        }
        const float rest_of_scale = Operands::kPerLane == 2 ? scale_ / exact_scale_ : 1;
        tile.template apply_scales<Width>(panel, count, rest_of_scale, work_.scores);
      });
      apply_rules(kv_head, index, keys);
    }
    return keys;
  }

  const bool may_pair;

  // Few rows are bound by memory: they decode in registers, straight from the cache. Many are bound
  // by arithmetic: they share one decoded copy of each tile.
  const bool is_narrow;
  const int panel_rows;
  const int num_panels;
  Panel panels[kMaxPanels];

 private:
  [[gnu::noinline]] TileKeys visible_part(int kv_head, int index, TileKeys range) const {
    const TileKeys keys = work_.rules[index].trim(range);
    const bool is_masked = keys.count() > 0 && work_.mask.is_present() &&
                           !work_.mask.read(kv_head, panels[index], keys);
    return is_masked ? TileKeys{} : keys;
  }

  [[gnu::noinline]] void apply_rules(int kv_head, int index, TileKeys keys) const {
    work_.rules[index].apply(kv_head, keys, work_.scores);
    work_.mask.apply(panels[index], keys.count(), work_.scores);
  }

  float* queries_of(int kv_head, Panel panel) const {
    return work_.queries + place_of(kv_head, panel.rows.begin) * query_stride_;
  }

  // Lays the queries out as the panel's product wants them.
  void pack_queries(
      FloatType type,
      const AttentionParams& params,
      const void* q,
      const QueryTile& tile,
      int kv_head,
      Panel panel) {
    float* packed = queries_of(kv_head, panel);
    if (panel.num_rows() < panel.width) {
      std::fill_n(packed, panel.width * query_stride_, 0.0f);
    }
    for (int i = 0; i < panel.num_rows(); ++i) {
      const int row = panel.rows.begin + i;
      const int64_t first =
          tile.token(row) * params.q.token + tile.head(row, kv_head) * params.q.head;
      alignas(Floats) float query[kMaxHeadSize];
      decode_row(
          type, q, first, params.q.dim, head_dim_, is_paired(panel) ? exact_scale_ : scale_, query);
      int length = query_stride_;
      if (is_paired(panel)) {
        uint16_t pairs[kMaxHeadSize];
        encode_row<BFloat16>(query, length, 1, pairs);
        std::memcpy(query, pairs, length * sizeof(uint16_t));
        length /= 2;
      }
      if (is_narrow) {
        for (int k = 0; k < length; k += kLanes) {
          store(packed + k * panel.width + i * kLanes, load(query + k));
        }
      } else {
        copy_elements(query, 1, packed + i, panel.width, length);
      }
    }
  }

  ScoreWorkspace& work_;
  const float scale_;
  const float exact_scale_; // the part that paired queries can hold. It keeps their sums in range
  const int first_head_;
  int rows_per_head_ = 0; // padding included
  const int head_dim_;
  const int query_stride_;
};

} // namespace mlx_paged::cpu::ISA
