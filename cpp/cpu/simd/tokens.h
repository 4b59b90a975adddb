// Stores tokens in a cache and gathers them, one row at a time: a row is one head of one token.

#pragma once

#include "cpu/simd/quantise.h"
#include "cpu/simd/rotations.h"

namespace mlx_paged::cpu::ISA {

// One of q, k and v, with its arrays. Type is the format of its rows.
template <class Type>
class TokenRows {
  using Element = typename Type::Stored;

 public:
  TokenRows(const TokenParams& params, const RowSet& set, int format, void* cache, float* scales)
      : params_(params), set_(set), format_(format), cache_(cache), scales_(scales) {}

  void prepare_queries(const void* rows, int64_t token, const Rope* rope, void* out) const {
    for (int head = 0; head < set_.num_heads; ++head) {
      Row row;
      read(static_cast<const Element*>(rows) + row_offset(token, head), rope, row);
      const int64_t first = (token * set_.num_heads + head) * set_.head_dim;
      encode_row<Type>(row, set_.head_dim, 1, static_cast<Element*>(out) + first);
    }
  }

  void store(const void* rows, int64_t token, const Rope* rope, Slot slot) const {
    const int dims = set_.head_dim;
    for (int head = 0; head < set_.num_heads; ++head) {
      const Element* source = static_cast<const Element*>(rows) + row_offset(token, head);
      if (format_ == kPlain && !rope) {
        write_slot(set_.cache, in_cache<Element>(slot, head), dims, source, set_.rows.dim);
        continue;
      }
      Row row;
      read(source, rope, row);
      if (format_ == kPlain) {
        Element rounded[kMaxHeadSize];
        encode_row<Type>(row, dims, 1, rounded);
        write_slot(set_.cache, in_cache<Element>(slot, head), dims, rounded, 1);
      } else if (format_ == kInt4) {
        scales_[slot_offset(set_.scales, slot.block, head, slot.index)] =
            quantise_to_int4(row, dims, in_cache<uint8_t>(slot, head));
      } else {
        store_bytes(row, slot, head);
      }
    }
  }

  void gather(Slot slot, void* rows, int64_t token) const {
    const int dims = set_.head_dim;
    for (int head = 0; head < set_.num_heads; ++head) {
      Element* target = static_cast<Element*>(rows) + row_offset(token, head);
      if (slot.block < 0) {
        std::fill_n(target, dims, 0);
      } else if (format_ == kPlain) {
        read_slot(set_.cache, in_cache<Element>(slot, head), dims, target);
      } else {
        Row row;
        with_cache_format<Type>(format_, [&]<class Format>(Format) {
          typename Format::Stored stored[kMaxHeadSize];
          read_slot(
              set_.cache, in_cache<typename Format::Stored>(slot, head), dims / kPacking<Format>,
              stored);
          decode_row<Format>(stored, 1, dims, kIsScaled<Format> ? scale_at(slot, head) : 1, row);
        });
        apply_rotation(set_.rotation, +row, dims, true, OneThread{});
        encode_row<Type>(row, dims, 1, target);
      }
    }
  }

 private:
  int64_t row_offset(int64_t token, int head) const {
    return token * set_.rows.token + head * set_.rows.head;
  }

  template <class Stored>
  Stored* in_cache(Slot slot, int head) const {
    return static_cast<Stored*>(cache_) + slot_offset(set_.cache, slot.block, head, slot.index);
  }

  float scale_at(Slot slot, int head) const {
    return scales_ ? scales_[slot_offset(set_.scales, slot.block, head, slot.index)]
                   : set_.scales.value;
  }

  void read(const Element* source, const Rope* rope, float* row) const {
    decode_row<Type>(source, set_.rows.dim, set_.head_dim, 1, row);
    if (rope) {
      rope->rotate(row);
      round_row<Type>(row, params_.rope.dims); // as if the rotation had been a call of its own
    }
    apply_rotation(set_.rotation, row, set_.head_dim, params_.unrotates, OneThread{});
  }

  void store_bytes(float* row, Slot slot, int head) const {
    const int dims = set_.head_dim;
    float scale;
    if (params_.finds_scales) {
      scale = row_scale(format_, largest_magnitude(row, dims));
      scales_[slot_offset(set_.scales, slot.block, head, slot.index)] = scale;
    } else {
      scale = scale_at(slot, head);
    }
    uint8_t bytes[kMaxHeadSize];
    quantise_row(format_, row, dims, [scale](Floats x) { return x / scale; }, bytes);
    write_slot(set_.cache, in_cache<uint8_t>(slot, head), dims, bytes, 1);
  }

  const TokenParams& params_;
  const RowSet& set_;
  const int format_; // of this cache alone
  void* const cache_;
  float* const scales_;
};

// Calls visit(token, its place, its slot, the rows of q, of k, of v).
template <class Visit>
void for_each_token(
    FloatType type, const TokenParams& params, const TokenArrays& arrays, Visit visit) {
  with_format(type, [&]<class Type>(Type) {
    const TokenRows<Type> q(params, params.q, kPlain, nullptr, nullptr);
    const TokenRows<Type> k(
        params, params.k, key_format(params.format), arrays.k_cache, arrays.k_scales);
    const TokenRows<Type> v(
        params, params.v, value_format(params.format), arrays.v_cache, arrays.v_scales);
    const auto elements = [](const RowSet& set) { return int64_t{set.num_heads} * set.head_dim; };
    const bool only_copies =
        params.format == kPlain && params.rope.dims == 0 && params.q.rotation == kNoRotation;
    const int64_t token_work = (elements(params.q) + elements(params.k) + elements(params.v)) *
                               (only_copies ? sizeof(typename Type::Stored) : kQuantiseWork);
    parallel_steps(params.num_tokens, token_work, [&](int64_t token) {
      const int place = arrays.places ? arrays.places[token * params.places_stride] : -1;
      visit(token, place, slot_of_token(&params, token, place, arrays.block_tables), q, k, v);
    });
  });
}

inline void store_tokens(FloatType type, const TokenParams& params, const TokenArrays& arrays) {
  const auto store = [&](int64_t token, int place, Slot slot, auto& q, auto& k, auto& v) {
    Rope angles;
    const Rope* rope = nullptr;
    if (params.is_step && params.rope.dims > 0) {
      angles.set_position(params.rope, arrays.rope_freqs, std::max(place, 1) - 1);
      rope = &angles;
    }
    q.prepare_queries(arrays.q, token, rope, arrays.q_out);
    if (slot.block >= 0) {
      k.store(arrays.k, token, rope, slot);
      v.store(arrays.v, token, nullptr, slot);
    }
  };
  for_each_token(type, params, arrays, store);
}

inline void gather_tokens(FloatType type, const TokenParams& params, const TokenArrays& arrays) {
  for_each_token(type, params, arrays, [&](int64_t token, int, Slot slot, auto&, auto& k, auto& v) {
    k.gather(slot, arrays.k, token);
    v.gather(slot, arrays.v, token);
  });
}

} // namespace mlx_paged::cpu::ISA
