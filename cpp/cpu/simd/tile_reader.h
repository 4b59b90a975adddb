// Finds tiles in a cache of any layout: in place if the products can read them there, else staged.

#pragma once

#include "cpu/simd/lookahead.h"
#include "cpu/simd/tiles.h"

namespace mlx_paged::cpu::ISA {

// Where a tile's tokens lie. It is worked out once, for K and V of every head.
class TilePlaces {
 public:
  TilePlaces(const Addressing& addressing, Range all_keys)
      : addressing_(addressing), end_(all_keys.end), keys_{all_keys.begin, all_keys.begin} {
    advance();
  }

  [[gnu::noinline]] void advance() {
    keys_ = {keys_.end, keys_.end + std::min(kTileKeys, end_ - keys_.end)};
    num_runs_ = 0;
    addressing_.for_each_run(keys_, [this](Run run) { runs_[num_runs_++] = run; });
  }

  Range keys() const { return keys_; }
  bool is_done() const { return num_runs_ == 0; }

  // Calls visit(index in the tile of the run's first token, run).
  template <class Visit>
  void for_each_run(Visit visit) const {
    for (int i = 0, first = 0; i < num_runs_; first += runs_[i++].count) {
      visit(first, runs_[i]);
    }
  }

  bool has_whole_vectors() const {
    return std::all_of(runs_, runs_ + num_runs_, [](Run run) { return run.count % kLanes == 0; });
  }

 private:
  const Addressing addressing_;
  const int end_;
  Range keys_;
  Run runs_[kTileKeys];
  int num_runs_;
};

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
  int dims;

  bool has_contiguous_dims() const {
    return layout.dim_stride == 1 && (layout.pack == 0 || layout.pack_stride == layout.pack);
  }

  const float* scale_at(Run run, int head) const {
    return scales + slot_offset(scale_layout, run.block, head, run.slot);
  }
};

inline CacheView keys_of(const AttentionParams& params, const AttentionArrays& arrays) {
  return {arrays.k_cache, params.k,          arrays.k_scales,
          params.k_scale, params.block_size, params.head_dim};
}

inline CacheView values_of(const AttentionParams& params, const AttentionArrays& arrays) {
  return {arrays.v_cache, params.v,          arrays.v_scales,
          params.v_scale, params.block_size, params.value_dim};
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
  places.for_each_run([&](int, Run run) {
    const int64_t block = run.block * layout.block_stride;
    const int pack = std::max(layout.pack, 1);
    if (cache.has_contiguous_dims() || cache.block_size <= kTileKeys) {
      // Where a short block interleaves its tokens, each stands for an equal share of its memory.
      const int64_t stride = cache.has_contiguous_dims() ? layout.slot_stride : cache.dims;
      add_rows(block + run.slot * stride, stride, run.count, cache.dims);
    } else if (layout.slot_stride == pack) {
      // In a long one, a run is one stretch of memory for each pack of dims.
      const int64_t stride = layout.pack > 0 ? layout.pack_stride : layout.dim_stride;
      add_rows(block + int64_t{run.slot} * pack, stride, cache.dims / pack, run.count * pack);
    }
  });
}

// Sets scales[key] for a tile's keys, and a vector of zeros after them.
[[gnu::noinline]] inline void read_scales(
    const CacheView& cache, const TilePlaces& places, int head, float unit, float* scales) {
  const int64_t stride = cache.scales ? cache.scale_layout.slot_stride : 0;
  places.for_each_run([&](int first, Run run) {
    const float* source = cache.scales ? cache.scale_at(run, head) : &cache.scale_layout.value;
    float* target = scales + first;
    int i = 0;
    for (; stride == 0 && i < run.count; i += kLanes) {
      store(target + i, splat(*source * unit));
    }
    for (; stride == 1 && i + kLanes <= run.count; i += kLanes) {
      store(target + i, load(source + i) * unit);
    }
    for (; i < run.count; ++i) {
      target[i] = source[i * stride] * unit;
    }
  });
  store(scales + (places.keys().end - places.keys().begin), Floats{});
}

// Every call concerns the tile at which `places` stands. What holds for all heads is done once.
template <class Format>
class TileReader {
  using Stored = typename Format::Stored;

 public:
  TileReader(const CacheView& cache, const TilePlaces& places, ReaderScratch& scratch)
      : cache_(cache), places_(places), scratch_(scratch) {
    tile_.vectors = vectors_for(cache.dims);
  }

  // Comes before `read`. Tiles will be in rows, or in the other order that the caller can take.
  [[gnu::noinline]] void find_keys(Order other) {
    const CacheLayout& layout = cache_.layout;
    const bool is_padded = padded_dims() != cache_.dims;
    tile_.order = !is_padded && lies_in(other) ? other : Order::rows;
    tile_.stride = layout.pack > 0 ? layout.pack_stride : layout.dim_stride;
    is_staged_ = is_padded || !lies_in(tile_.order);
    places_.for_each_run([&](int first, Run run) {
      const int64_t stride = is_staged_ ? padded_dims() : layout.slot_stride;
      const int64_t start =
          is_staged_ ? first * stride : slot_offset(layout, run.block, 0, run.slot);
      for (int i = 0; i < run.count; ++i) {
        tile_.offsets[first + i] = start + i * stride;
      }
    });
    tile_.close(places_.keys().end - places_.keys().begin);
  }

  // The tile is good until the next read.
  const Tile<Format>& read(int head) {
    tile_.origin = is_staged_ ? stage(head) : origin_of(head);
    if constexpr (kIsScaled<Format>) {
      read_scales(cache_, places_, head, Format::kUnit, tile_.scales);
    }
    return tile_;
  }

  // Comes before `look_ahead`. Touches each run at once, so that the page-table walks overlap.
  [[gnu::noinline]] void find_lines(Range heads) {
    list_lines(cache_, sizeof(Stored), places_, scratch_.lines);
    for (int head = heads.begin; head < heads.end; ++head) {
      places_.for_each_run([&](int, Run run) { prefetch<kFirstLevel>(start_of(run, head)); });
    }
  }

  // Paced for that many products of a row with a key.
  Lookahead look_ahead(int head, int products) const {
    if (kIsScaled<Format> && cache_.scales) {
      places_.for_each_run([&](int, Run run) {
        const float* first = cache_.scale_at(run, head);
        prefetch<kFirstLevel>(first);
        prefetch<kFirstLevel>(first + int64_t{run.count - 1} * cache_.scale_layout.slot_stride);
      });
    }
    return {scratch_.lines, origin_of(head), products * tile_.vectors};
  }

  // For a first tile, which has no work before it to set a pace.
  void request_all(Range heads) {
    find_lines(heads);
    look_ahead(heads.begin, 1).advance(tile_.vectors);
  }

 private:
  int padded_dims() const { return tile_.vectors * kLanes; }

  const Stored* origin_of(int head) const {
    return static_cast<const Stored*>(cache_.elements) + head * cache_.layout.head_stride;
  }

  const Stored* start_of(Run run, int head) const {
    return origin_of(head) + slot_offset(cache_.layout, run.block, 0, run.slot);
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
    places_.for_each_run([&](int first, Run run) {
      read_slots(
          cache_.layout, start_of(run, head), run.count, cache_.dims,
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
