// Addressing: from a sequence's token to a slot of the cache, and from a slot to memory.

#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/kernels.h"
#include "metal/shared/sequence.h"

namespace mlx_paged::cpu {

// Consecutive tokens in consecutive slots of one block.
struct SlotSpan {
  int block;
  int slot;
  int count;
};

// For a CacheLayout or a ScaleLayout.
template <class Layout>
int64_t slot_offset(const Layout& layout, int block, int head, int slot) {
  return block * layout.block_stride + head * layout.head_stride +
         int64_t{slot} * layout.slot_stride;
}

// Where one sequence's tokens lie. Kernels see only spans, whatever rule produced them.
class Addressing {
 public:
  Addressing(const AttentionParams& params, const AttentionArrays& arrays, int sequence, int length)
      : params_(params), tables_(arrays.block_tables), sequence_(sequence), length_(length) {
    if (arrays.options.cache_indirection) {
      const BeamParams& beams = params.beams;
      first_beam_ = sequence - sequence % beams.beams;
      beam_entries_ = arrays.options.cache_indirection +
                      sequence / beams.beams * beams.group_stride +
                      sequence % beams.beams * beams.beam_stride;
    }
  }

  template <class Visit>
  void for_each_span(Range tokens, Visit visit) const {
    for (int token = tokens.begin; token < tokens.end;) {
      const SlotSpan span = span_at(token, tokens.end - token);
      visit(span);
      token += span.count;
    }
  }

  // Nothing else may be asked of a sequence that fails this, or is longer than the batch's
  // capacity.
  bool has_entry_for_each_token() const {
    return !beam_entries_ || params_.beams.by_cyclic_index || length_ <= params_.beams.width;
  }

  bool is_in_cache(SlotSpan span) const {
    return span.block >= 0 && span.block < params_.num_blocks;
  }

  bool stays_in_cache(Range tokens) const {
    bool inside = true;
    for_each_span(tokens, [&](SlotSpan span) { inside &= is_in_cache(span); });
    return inside;
  }

 private:
  static constexpr int kNowhere = -1;

  // A span ends with its block, where the window wraps, and where another beam takes over.
  SlotSpan span_at(int token, int max_count) const {
    int index = token;
    if (params_.cyclic_window > 0) {
      index %= params_.cyclic_window;
      max_count = std::min(max_count, params_.cyclic_window - index);
    }
    const int slot = index % params_.block_size;
    max_count = std::min(max_count, params_.block_size - slot);
    if (!beam_entries_) {
      return {block_of(sequence_, index), slot, max_count};
    }
    const int holder = holder_of(token, index);
    int count = 1;
    while (count < max_count && holder_of(token + count, index + count) == holder) {
      ++count;
    }
    return {holder == kNowhere ? kNowhere : block_of(holder, index), slot, count};
  }

  int block_of(int sequence, int index) const {
    const int64_t entry = index / params_.block_size;
    return tables_ ? tables_[sequence * params_.table_row_stride + entry * params_.table_stride]
                   : sequence;
  }

  // The sequence whose blocks hold a token.
  int holder_of(int token, int index) const {
    const BeamParams& beams = params_.beams;
    if (beams.owns_last && token == length_ - 1) {
      return sequence_;
    }
    const int64_t column = beams.by_cyclic_index ? index : token;
    const int beam = beam_entries_[column * beams.token_stride];
    return beam >= 0 && beam < beams.beams ? first_beam_ + beam : kNowhere;
  }

  const AttentionParams& params_;
  const int32_t* tables_;
  const int32_t* beam_entries_ = nullptr; // this sequence's row of cache_indirection
  int first_beam_ = 0;
  int sequence_;
  int length_;
};

} // namespace mlx_paged::cpu
