// Finds tiles in a cache of any layout: in place if the products can read them there, else staged.

#pragma once

#include "cpu/simd/lookahead.h"
#include "cpu/simd/tile_places.h"
#include "cpu/simd/tiles.h"

namespace mlx_paged::cpu::ISA {

struct ReaderScratch {
  TileBuffer staged;
  LineList lines;
};

// The K or the V cache.
struct CacheView {
  const void* elements;
  const CacheLayout& layout;
  const float* scales; // null: scale_layout.value
  const ScaleLayout& scale_layout;
  int block_size;
  int dims; // in stored elements

  bool has_contiguous_dims() const {
    return layout.dim_stride == 1 && (layout.pack == 0 || layout.pack_stride == layout.pack);
  }

  const float* scale_at(SlotSpan span, int head) const {
    return scales + slot_offset(scale_layout, span.block, head, span.slot);
  }
};

inline CacheView keys_of(const AttentionParams& params, const AttentionArrays& arrays) {
  return {arrays.k_cache,    params.k,
          arrays.k_scales,   params.k_scale,
          params.block_size, params.head_dim / packing_of(key_format(params.format))};
}

inline CacheView values_of(const AttentionParams& params, const AttentionArrays& arrays) {
  return {arrays.v_cache,    params.v,
          arrays.v_scales,   params.v_scale,
          params.block_size, params.value_dim / packing_of(value_format(params.format))};
}

[[gnu::noinline]] inline void list_lines(
    const CacheView& cache, int element_bytes, const TilePlaces& places, LineList& lines) {
  const CacheLayout& layout = cache.layout;
  const auto add_rows = [&](int64_t first, int64_t stride, int count, int length) {
    if (stride == length) {
      length *= std::exchange(count, 1);
    }
    lines.add_rows(first * element_bytes, stride * element_bytes, count, length * element_bytes);
  };
  lines.clear();
  places.for_each_span([&](int, SlotSpan span) {
    const int64_t block = span.block * layout.block_stride;
    const int pack = std::max(layout.pack, 1);
    if (cache.has_contiguous_dims() || cache.block_size <= kTileKeys) {
      // Where a short block interleaves its tokens, each stands for an equal share of its memory.
      const int64_t stride = cache.has_contiguous_dims() ? layout.slot_stride : cache.dims;
      add_rows(block + span.slot * stride, stride, span.count, cache.dims);
    } else if (layout.slot_stride == pack) {
      // In a long one, a span is one stretch of memory for each pack of dims.
      const int64_t stride = layout.pack > 0 ? layout.pack_stride : layout.dim_stride;
      add_rows(block + int64_t{span.slot} * pack, stride, cache.dims / pack, span.count * pack);
    }
  });
}

// Sets scales[key] for a tile's keys, and a vector of zeros after them.
[[gnu::noinline]] inline void read_scales(
    const CacheView& cache, const TilePlaces& places, int head, float* scales) {
  const int64_t stride = cache.scales ? cache.scale_layout.slot_stride : 0;
  places.for_each_span([&](int first, SlotSpan span) {
    const float* source = cache.scales ? cache.scale_at(span, head) : &cache.scale_layout.value;
    float* target = scales + first;
    int i = 0;
    for (; stride == 0 && i < span.count; i += kLanes) {
      store(target + i, splat(*source));
    }
    for (; stride == 1 && i + kLanes <= span.count; i += kLanes) {
      store(target + i, load(source + i));
    }
    for (; i < span.count; ++i) {
      target[i] = source[i * stride];
    }
  });
  store(scales + places.keys().count(), Floats{});
}

// Every call concerns the tile at which `places` stands. What holds for all heads is done once.
template <class Format>
class TileReader {
  using Stored = typename Format::Stored;

 public:
  TileReader(const CacheView& cache, const TilePlaces& places, ReaderScratch& scratch)
      : cache_(cache), places_(places), scratch_(scratch) {
    tile_.vectors = vectors_for(cache.dims * kPacking<Format>);
  }

  // Comes before `read`. Tiles will be in rows, or in the other order that the caller can take.
  [[gnu::noinline]] void find_keys(Order other) {
    const CacheLayout& layout = cache_.layout;
    const bool is_padded = padded_dims() != cache_.dims;
    tile_.order = !is_padded && lies_in(other) ? other : Order::rows;
    tile_.stride = layout.pack > 0 ? layout.pack_stride : layout.dim_stride;
    is_staged_ = is_padded || !lies_in(tile_.order);
    places_.for_each_span([&](int first, SlotSpan span) {
      const int64_t stride = is_staged_ ? padded_dims() : layout.slot_stride;
      const int64_t start =
          is_staged_ ? first * stride : slot_offset(layout, span.block, 0, span.slot);
      for (int i = 0; i < span.count; ++i) {
        tile_.offsets[first + i] = start + i * stride;
      }
    });
    tile_.close(places_.keys().count());
  }

  // The tile is good until the next read.
  const Tile<Format>& read(int head) {
    tile_.origin = is_staged_ ? stage(head) : origin_of(head);
    if constexpr (kIsScaled<Format>) {
      read_scales(cache_, places_, head, tile_.scales);
    }
    return tile_;
  }

  // A latent cache's values: the first dims of a tile of keys in rows. A reader that borrows needs
  // none of the other calls.
  const Tile<Format>& borrow(const Tile<Format>& keys) {
    const int vectors = tile_.vectors;
    tile_ = keys;
    tile_.vectors = vectors;
    return tile_;
  }

  // Comes before `look_ahead`. Touches each span at once, so that the page-table walks overlap.
  [[gnu::noinline]] void find_lines(Range heads) {
    list_lines(cache_, sizeof(Stored), places_, scratch_.lines);
    for (int head = heads.begin; head < heads.end; ++head) {
      places_.for_each_span(
          [&](int, SlotSpan span) { prefetch<kFirstLevel>(start_of(span, head)); });
    }
  }

  // Paced for that many multiply-adds of vectors.
  Lookahead look_ahead(int head, int work) const {
    if (kIsScaled<Format> && cache_.scales) {
      places_.for_each_span([&](int, SlotSpan span) {
        const float* first = cache_.scale_at(span, head);
        prefetch<kFirstLevel>(first);
        prefetch<kFirstLevel>(first + int64_t{span.count - 1} * cache_.scale_layout.slot_stride);
      });
    }
    return {scratch_.lines, origin_of(head), work};
  }

  // For a first tile, which has no work before it to set a pace.
  void request_all(Range heads) {
    find_lines(heads);
    look_ahead(heads.begin, 1).advance(1);
  }

 private:
  int padded_dims() const { return tile_.vectors * kVectorElements<Format>; }

  const Stored* origin_of(int head) const {
    return static_cast<const Stored*>(cache_.elements) + head * cache_.layout.head_stride;
  }

  const Stored* start_of(SlotSpan span, int head) const {
    return origin_of(head) + slot_offset(cache_.layout, span.block, 0, span.slot);
  }

  bool lies_in(Order order) const {
    const CacheLayout& layout = cache_.layout;
    switch (order) {
      case Order::chunks:
        return layout.dim_stride == 1 && layout.pack == kChunkElements<Stored>;
      case Order::columns:
        return layout.pack == 0 && layout.slot_stride == 1 && places_.has_whole_vectors();
      default:
        return cache_.has_contiguous_dims();
    }
  }

  [[gnu::noinline]] const Stored* stage(int head) const {
    Stored* const staged = reinterpret_cast<Stored*>(&scratch_.staged);
    if (padded_dims() != cache_.dims) {
      std::fill_n(staged, tile_.count * padded_dims(), 0);
    }
    places_.for_each_span([&](int first, SlotSpan span) {
      read_slots(
          cache_.layout, start_of(span, head), span.count, cache_.dims,
          staged + first * padded_dims(), padded_dims());
    });
    return staged;
  }

  const CacheView cache_;
  const TilePlaces& places_;
  ReaderScratch& scratch_;
  Tile<Format> tile_;
  bool is_staged_;
};

} // namespace mlx_paged::cpu::ISA
