// Cuts a task's keys into tiles, and finds the slots that hold them.

#pragma once

#include "cpu/simd/vector.h"

namespace mlx_paged::cpu::ISA {

// A tile's keys: a range of positions, or if they are selected, a range from 0 in a list of them.
struct TileKeys : Range {
  const int* positions = nullptr; // padded so that a vector can be loaded at any key

  int count() const { return end - begin; }
  int position(int key) const { return positions ? positions[key] : begin + key; }
};

// Where a tile's tokens lie. It is worked out once, for K and V of every head.
class TilePlaces {
 public:
  // With key_indices, `keys` are numbered as in Selection, and those of `kv_head`.
  [[gnu::noinline]] TilePlaces(
      const AttentionParams& params,
      const AttentionArrays& arrays,
      const QueryTile& tile,
      int kv_head,
      Range keys)
      : addressing_(params, arrays, tile.sequence_index, tile.sequence.length),
        end_(keys.end),
        keys_{{keys.begin, keys.begin}} {
    if (has_selection(params)) {
      selection_.emplace(params, arrays, tile, kv_head, keys);
      std::memset(positions_, 0, sizeof positions_);
    }
    advance();
  }

  [[gnu::noinline]] void advance() {
    num_spans_ = 0;
    if (selection_) {
      return select();
    }
    keys_ = {{keys_.end, keys_.end + std::min(kTileKeys, end_ - keys_.end)}};
    addressing_.for_each_span(keys_, [this](SlotSpan span) { spans_[num_spans_++] = span; });
  }

  // They outlast one `advance`, since the next tile is prefetched while this one is in use.
  TileKeys keys() const { return keys_; }
  bool is_done() const { return num_spans_ == 0; }

  // Whether a selected key was left out because its block or beam id is invalid.
  bool met_invalid_id() const { return met_invalid_id_; }

  // Calls visit(index in the tile of the span's first token, span).
  template <class Visit>
  void for_each_span(Visit visit) const {
    for (int i = 0, first = 0; i < num_spans_; first += spans_[i++].count) {
      visit(first, spans_[i]);
    }
  }

  bool has_whole_vectors() const {
    return std::all_of(
        spans_, spans_ + num_spans_, [](SlotSpan span) { return span.count % kLanes == 0; });
  }

 private:
  // Fills the tile with keys that the query can see, so skipped entries cost next to nothing.
  void select() {
    int* const positions = positions_[keys_.positions == positions_[0]];
    int count = 0;
    while (count < kTileKeys && !selection_->is_done()) {
      const Range taken = selection_->take(kTileKeys - count);
      int position = taken.begin;
      addressing_.for_each_span(taken, [&](SlotSpan span) {
        if (addressing_.is_in_cache(span)) {
          spans_[num_spans_++] = span;
          for (int i = 0; i < span.count; ++i) {
            positions[count++] = position + i;
          }
        } else {
          met_invalid_id_ = true;
        }
        position += span.count;
      });
    }
    keys_ = {{0, count}, positions};
  }

  const Addressing addressing_;
  const int end_;
  std::optional<Selection> selection_;
  TileKeys keys_;
  SlotSpan spans_[kTileKeys];
  int num_spans_;
  int positions_[2][kTileKeys + kLanes];
  bool met_invalid_id_ = false;
};

} // namespace mlx_paged::cpu::ISA
