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
  float scales[kSteps][2 * KEYS]; // those of K, then those of V

  // `stage` counts the steps that are held at once.
  METAL_FUNC Keys keys(int stage) threadgroup { return Keys{tiles + stage * (kVectors / kSteps)}; }

  METAL_FUNC Values values(int stage) threadgroup {
    return Values{tiles + stage * (kVectors / kSteps) + (BUFFERS > 1 ? kKeyVectors : 0)};
  }

  // Of the keys `2 * pair` and the next.
  METAL_FUNC float2
  key_scale(const constant AttentionParams& params, int stage, int pair) const threadgroup {
    return use_key_scales ? float2(scales[stage][2 * pair], scales[stage][2 * pair + 1])
                          : float2(params.k_scale.value);
  }

  METAL_FUNC float2
  value_scale(const constant AttentionParams& params, int stage, int pair) const threadgroup {
    return use_value_scales
               ? float2(scales[stage][KEYS + 2 * pair], scales[stage][KEYS + 2 * pair + 1])
               : float2(params.v_scale.value);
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
      const thread Task<T, Sizes::kBlockSize>& task,
      Place place,
      int first,
      int stage) threadgroup {
    const int head = task.tile.kv_head;
    // All look-ups come first, so that they wait for memory together.
    // A copy, since to carry its flag through the loop would take a register.
    Addressing<Sizes::kBlockSize> addressing = task.addressing;
    Slot slots[Place::kPasses];
    UNROLL
    for (int pass = 0; pass < Place::kPasses; ++pass) {
      slots[pass] = addressing.template locate<Place::kKeysPerPass>(
          params, first + pass * Place::kKeysPerPass, place.key(0));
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
    }
    if (K && Format::kHasScales) {
      start_scales(params, task, place, first, stage);
    }
  }

  // Once the thread's copies have arrived. Returns whether there was a need.
  METAL_FUNC bool make_values_finite(Place place, int stage) threadgroup {
    bool found = values(stage).make_finite_in_place(place);
    if (use_value_scales) {
      NO_UNROLL
      for (int i = place.thread_index; i < 2 * KEYS; i += Sizes::kThreads) {
        if (i >= KEYS && !is_finite(scales[stage][i])) {
          scales[stage][i] = 0.0f;
          found = true;
        }
      }
    }
    return found;
  }

 private:
  // A thread for each scale, so that most simdgroups have none to look up.
  METAL_FUNC void start_scales(
      const constant AttentionParams& params,
      const thread Task<T, Sizes::kBlockSize>& task,
      Place place,
      int first,
      int stage) threadgroup {
    Addressing<Sizes::kBlockSize> addressing = task.addressing;
    const int head = task.tile.kv_head;
    NO_UNROLL
    for (int i = place.thread_index; i < 2 * KEYS; i += Sizes::kThreads) {
      const Slot slot = addressing.template locate<1>(params, first + i % KEYS, 0);
      if (i < KEYS && use_key_scales) {
        start_copy(
            scales[stage] + i, task.caches.key_scales + row_offset(params.k_scale, slot, head));
      } else if (i >= KEYS && use_value_scales) {
        start_copy(
            scales[stage] + i, task.caches.value_scales + row_offset(params.v_scale, slot, head));
      }
    }
  }
};
