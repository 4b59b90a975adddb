// The steps of K and V that a threadgroup holds in its memory, and the copies that fill them.

#pragma once

#include "attention/task.h"
#include "kv/staged_tiles.h"

template <typename Sizes, int KEYS, int BUFFERS>
struct StagingBuffers {
  typedef typename Sizes::Query T;
  typedef typename Sizes::CacheFormat Format;
  typedef typename Format::Stored Stored;
  typedef CopyPlace<Stored, KEYS, Sizes::kThreads> Place;
  typedef StagedTile<T, Format, Sizes::kHeadSize, Sizes::kSlices, Place> Keys;
  typedef StagedTile<T, Format, Sizes::kValueSize, Sizes::kSlices, Place> Values;

  STATIC_CONST int kSteps = staged_steps(BUFFERS);
  STATIC_CONST int kVectors =
      staged_tile_bytes(KEYS, BUFFERS, Keys::kPitchBytes, Values::kPitchBytes) / 16;
  STATIC_CONST int kKeyVectors = KEYS * Keys::kPitchBytes / 16;

  uint4 tiles[kVectors];
  // In pairs, as a lane holds its keys.
  float2 key_scales[kSteps][KEYS / 2];
  float2 value_scales[kSteps][KEYS / 2];

  // `stage` counts the steps that are held at once.
  METAL_FUNC Keys keys(int stage) threadgroup { return Keys{tiles + stage * (kVectors / kSteps)}; }

  METAL_FUNC Values values(int stage) threadgroup {
    return Values{tiles + stage * (kVectors / kSteps) + (BUFFERS > 1 ? kKeyVectors : 0)};
  }

  // Of the keys `2 * pair` and the next.
  METAL_FUNC float2
  key_scale(const constant AttentionParams& params, int stage, int pair) const threadgroup {
    return use_key_scales ? key_scales[stage][pair] : float2(params.k_scale.value);
  }

  METAL_FUNC float2
  value_scale(const constant AttentionParams& params, int stage, int pair) const threadgroup {
    return use_value_scales ? value_scales[stage][pair] : float2(params.v_scale.value);
  }

  // Products read past the end of a head that does not fill its slices, and must find zeros there.
  // All threads call this before the first copy, and where K and V share a buffer before each.
  METAL_FUNC void clear_padding(Place place) threadgroup {
    if (Keys::kIsPadded || Values::kIsPadded) {
      NO_UNROLL
      for (int i = place.thread_index; i < kVectors; i += Sizes::kThreads) {
        tiles[i] = uint4{0u, 0u, 0u, 0u};
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
  }

  // Starts to copy the step that begins at key `first`. Both kinds of scales come with K.
  template <bool K, bool V>
  METAL_FUNC void start(
      const constant AttentionParams& params,
      thread Task<T, Sizes::kBlockSize>& task,
      Place place,
      int first,
      int stage) threadgroup {
    const int head = task.tile.kv_head;
    // All look-ups come first, so that they wait for memory together.
    Slot slots[Place::kPasses];
    UNROLL
    for (int pass = 0; pass < Place::kPasses; ++pass) {
      const int key = task.addressing.nearest(first + place.key(pass));
      slots[pass] = task.addressing.slot_of(params, key, key);
    }
    UNROLL
    for (int pass = 0; pass < Place::kPasses; ++pass) {
      const Slot slot = slots[pass];
      if (K) {
        const device Stored* row = reinterpret_cast<const device Stored*>(task.caches.keys) +
                                   row_offset(params.k, slot, head);
        keys(stage).start_row(row, key_dims(params), key_load_bytes, place, pass);
      }
      if (V) {
        const device Stored* row = reinterpret_cast<const device Stored*>(task.caches.values) +
                                   row_offset(params.v, slot, head);
        values(stage).start_row(row, value_dims(params), value_load_bytes, place, pass);
      }
      if (K && use_key_scales && place.first_piece() == 0) {
        start_copy(
            reinterpret_cast<threadgroup float*>(key_scales[stage]) + place.key(pass),
            task.caches.key_scales + row_offset(params.k_scale, slot, head));
      }
      if (K && use_value_scales && place.first_piece() == 0) {
        start_copy(
            reinterpret_cast<threadgroup float*>(value_scales[stage]) + place.key(pass),
            task.caches.value_scales + row_offset(params.v_scale, slot, head));
      }
    }
  }
};
