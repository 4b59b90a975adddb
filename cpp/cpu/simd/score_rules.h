// Score rules: from scaled dot products to logits, by soft cap, ALiBi and what hides keys by
// position.

#pragma once

#include "cpu/simd/exponential.h"
#include "cpu/simd/panel.h"
#include "cpu/simd/tile_places.h"

namespace mlx_paged::cpu::ISA {

// The rules for one panel, of any KV head.
class ScoreRules {
 public:
  void set_up(
      const AttentionParams& params,
      const AttentionArrays& arrays,
      const QueryTile& tile,
      Panel panel) {
    params_ = &params;
    arrays_ = &arrays;
    tile_ = &tile;
    panel_ = panel;
    const Range queries = tile.queries(panel.rows);
    const Range of_first = keys_of(queries.begin);
    const Range of_last = keys_of(queries.end - 1);
    seen_by_any_ = {of_first.begin, of_last.end};
    seen_by_all_ = {of_last.begin, of_first.end};
    // A draft token may be anywhere among selected keys.
    first_draft_ = !arrays.options.tree_mask ? kAllKeys.end
                   : has_selection(params)   ? 0
                                             : first_query_key();
    seen_by_all_.end = std::min(seen_by_all_.end, first_draft_);
    for (int column = 0; column < panel.columns(); ++column) {
      Column& lanes = columns_[column];
      for (int lane = 0; lane < kLanes; ++lane) {
        lanes.key[lane] = panel.key_of(lane);
      }
      for (int first = 0; first < std::min(panel.width, kLanes); ++first) {
        const int row = panel.row_of(column, first);
        const int query = tile.query(row);
        const int head = tile.head(row, 0);
        for (int lane = first; lane < kLanes; lane += panel.width) {
          lanes.begin[lane] = keys_of(query).begin;
          lanes.end[lane] = keys_of(query).end;
          lanes.position[lane] = query_position(tile.sequence, query);
          lanes.head[lane] = head;
        }
      }
    }
  }

  // `keys`, less those at the end that no row sees. Empty if the panel can skip them all.
  TileKeys trim(TileKeys keys) const {
    keys.end = keys.end > seen_by_any_.begin ? std::min(keys.end, seen_by_any_.end) : 0;
    return keys;
  }

  bool hides_any(Range keys) const {
    return keys.begin < seen_by_all_.begin || keys.end > seen_by_all_.end;
  }

  // `key` counts from the first of `keys`.
  bool sees(int row, TileKeys keys, int key) const {
    const Range own = keys_of(tile_->query(row));
    return keys.begin + key >= own.begin && keys.begin + key < own.end &&
           (!arrays_->options.tree_mask || tree_allows(tree_row(row), keys.position(key)));
  }

  // Hidden keys, and the lanes past the last key, get -inf whatever their score was.
  [[gnu::noinline]] void apply(int kv_head, TileKeys keys, float* scores) const {
    if (const float cap = params_->score.softcap; cap != 0) {
      // An infinite inverse, of a subnormal cap, would turn a score of zero into NaN.
      const float inverse = std::min(1 / cap, std::numeric_limits<float>::max());
      transform(keys, scores, [cap, inverse](Floats score, const Column&, Ints) {
        return cap * tanh(score * inverse);
      });
    }
    if (arrays_->options.alibi_slopes) {
      apply_alibi(kv_head, keys, scores);
    }
    if (hides_any(keys) || (keys.end - keys.begin) % panel_.keys_per_vector() != 0) {
      transform(keys, scores, [keys](Floats score, const Column& lanes, Ints key) {
        const Ints end = (lanes.end < keys.end ? lanes.end : Ints{} + keys.end) - keys.begin;
        const Floats hidden = splat(-kInfinity);
        return key < lanes.begin - keys.begin ? hidden : key < end ? score : hidden;
      });
    }
    if (keys.end > first_draft_) {
      apply_tree_mask(keys, scores);
    }
  }

 private:
  static constexpr Range kAllKeys{0, std::numeric_limits<int>::max()};

  // What each lane's row needs.
  struct Column {
    Ints key; // counted from the vector's first
    Ints begin;
    Ints end;
    Ints position;
    Ints head; // among those of its KV head
  };

  // Replaces each vector by rule(it, its column, its lanes' keys counted from keys.begin).
  template <class Rule>
  void transform_column(int column, Range keys, float* scores, Rule rule) const {
    const int extent = panel_.extent(keys.end - keys.begin);
    const int step = panel_.step();
    const int keys_per_vector = panel_.keys_per_vector();
    const Column lanes = columns_[column];
    Ints key = lanes.key;
    for (int i = column * kLanes; i < extent; i += step, key += keys_per_vector) {
      store(scores + i, rule(load(scores + i), lanes, key));
    }
  }

  template <class Rule>
  void transform(Range keys, float* scores, Rule rule) const {
    for (int column = 0; column < panel_.columns(); ++column) {
      transform_column(column, keys, scores, rule);
    }
  }

  static Ints distances(TileKeys keys, Ints position, Ints key) {
    if (!keys.positions) {
      return position - keys.begin - key;
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      position[lane] -= keys.positions[key[lane]];
    }
    return position;
  }

  void apply_alibi(int kv_head, TileKeys keys, float* scores) const {
    for (int column = 0; column < panel_.columns(); ++column) {
      Floats slopes;
      for (int lane = 0; lane < kLanes; ++lane) {
        const int64_t head = int64_t{kv_head} * tile_->group + columns_[column].head[lane];
        slopes[lane] = arrays_->options.alibi_slopes[head * params_->slopes_stride];
      }
      transform_column(column, keys, scores, [=](Floats score, const Column& lanes, Ints key) {
        return score - slopes * abs(to_floats(distances(keys, lanes.position, key)));
      });
    }
  }

  void apply_tree_mask(TileKeys keys, float* scores) const {
    for (int row = 0; row < panel_.num_rows(); ++row) {
      const bool* mask = tree_row(panel_.rows.begin + row);
      for (int key = std::max(keys.begin, first_draft_) - keys.begin; key < keys.count(); ++key) {
        if (!tree_allows(mask, keys.position(key))) {
          scores[key * panel_.width + row] = -kInfinity;
        }
      }
    }
  }

  // Selected keys that their query cannot see never get into a tile.
  Range keys_of(int query) const {
    const BatchParams& batch = params_->batch;
    return has_selection(*params_)
               ? kAllKeys
               : visible_keys(tile_->sequence, {query, query + 1}, batch.causal, batch.window);
  }

  int first_query_key() const { return query_position(tile_->sequence, 0); }

  const bool* tree_row(int row) const {
    return arrays_->options.tree_mask + tile_->token(row) * params_->tree_row_stride;
  }

  bool tree_allows(const bool* mask, int position) const {
    const int64_t draft = position - first_query_key();
    return draft < 0 || mask[draft * params_->tree_stride];
  }

  Column columns_[kBlockVectors];
  const AttentionParams* params_;
  const AttentionArrays* arrays_;
  const QueryTile* tile_;
  Panel panel_;
  Range seen_by_any_;
  Range seen_by_all_;
  int first_draft_; // the tree mask hides no key before this
};

} // namespace mlx_paged::cpu::ISA
