// The steps of K and V that a threadgroup holds in its memory, and the copies that fill them.

#pragma once

#include "attention/task.h"
#include "kv/staged_tiles.h"

template <typename Sizes, int KEYS, int BUFFERS>
struct StagingBuffers {
  typedef typename Sizes::Query T;
  typedef typename Sizes::KeyFormat KeyFormat;
  typedef typename Sizes::ValueFormat ValueFormat;
  typedef typename KeyFormat::Stored Stored;
  typedef CopyPlace<Stored, KEYS, Sizes::kThreads> Place;
  // The values of a latent cache are a view of its staged keys, and are never copied themselves.
  STATIC_CONST bool kCopiesValues = !Sizes::kIsLatent;
  STATIC_CONST int kValueRowDims = kCopiesValues ? Sizes::kValueSize : Sizes::kHeadSize;
  typedef StagedTile<T, KeyFormat, Sizes::kHeadSize, Sizes::kHeadSize, Sizes::kSlices, Place> Keys;
  typedef StagedTile<T, ValueFormat, Sizes::kValueSize, kValueRowDims, Sizes::kSlices, Place>
      Values;

  STATIC_CONST int kSteps = staged_steps(BUFFERS);
  STATIC_CONST int kVectors =
      staged_tile_bytes(KEYS, BUFFERS, Keys::kPitchBytes, kCopiesValues ? Values::kPitchBytes : 0) /
      16;
  STATIC_CONST int kKeyVectors = KEYS * Keys::kPitchBytes / 16;

  struct Memory {
    uint4 tiles[kVectors];
    float scales[kSteps][2 * KEYS]; // those of K, then those of V
  };

  threadgroup Memory* memory;

  // `stage` counts the steps that are held at once.
  METAL_FUNC Keys keys(int stage) const thread {
    return Keys{memory->tiles + stage * (kVectors / kSteps)};
  }

  METAL_FUNC Values values(int stage) const thread {
    return Values{
        memory->tiles + stage * (kVectors / kSteps) +
        (BUFFERS > 1 && kCopiesValues ? kKeyVectors : 0)};
  }

  // Of the keys `2 * pair` and the next.
  METAL_FUNC float2
  key_scale(const constant AttentionParams& params, int stage, int pair) const thread {
    return use_key_scales
               ? float2(memory->scales[stage][2 * pair], memory->scales[stage][2 * pair + 1])
               : float2(params.k_scale.value);
  }

  METAL_FUNC float2
  value_scale(const constant AttentionParams& params, int stage, int pair) const thread {
    return use_value_scales ? float2(
                                  memory->scales[stage][KEYS + 2 * pair],
                                  memory->scales[stage][KEYS + 2 * pair + 1])
                            : float2(params.v_scale.value);
  }

  // Products read past the end of a head that does not fill its slices, and must find zeros there.
  // All threads call this before the first copy, and where K and V share a buffer before each.
  METAL_FUNC void clear_padding(Place place) const thread {
    if (Keys::kIsPadded || Values::kIsPadded) {
      NO_UNROLL
      for (int i = place.thread_index; i < kVectors; i += Sizes::kThreads) {
        memory->tiles[i] = uint4{0u, 0u, 0u, 0u};
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
  }

  // A thread for each scale, so that most simdgroups have none to copy.
  STATIC_CONST int kScalePasses = (2 * KEYS + Sizes::kThreads - 1) / Sizes::kThreads;

  // Where a thread's rows and scales of one step lie. Their block ids are not yet checked.
  struct Sources {
    Slot rows[Place::kPasses];
    Slot scales[kScalePasses];
  };

  // `addressing` is a copy, since to carry its flag through the loop would take a register.
  static METAL_FUNC Sources look_up(
      const constant AttentionParams& params,
      Addressing<Sizes::kBlockSize> addressing,
      Place place,
      int first_key) {
    Sources sources = {};
    UNROLL
    for (int pass = 0; pass < Place::kPasses; ++pass) {
      sources.rows[pass] = addressing.template look_up<Place::kKeysPerPass>(
          params, first_key + pass * Place::kKeysPerPass, place.key(0));
    }
    if (use_key_scales || use_value_scales) {
      UNROLL
      for (int pass = 0; pass < kScalePasses; ++pass) {
        sources.scales[pass] = addressing.template look_up<1>(
            params, first_key + (scale_index(place, pass) & (KEYS - 1)), 0);
      }
    }
    return sources;
  }

  // Both kinds of scales come with K.
  template <bool K, bool V>
  METAL_FUNC void start(
      const constant AttentionParams& params,
      const thread Task<T, Sizes::kBlockSize>& task,
      const thread Sources& sources,
      Place place,
      int stage) const thread {
    const int head = task.tile.kv_head;
    Addressing<Sizes::kBlockSize> addressing = task.addressing;
    UNROLL
    for (int pass = 0; pass < Place::kPasses; ++pass) {
      const Slot slot = addressing.checked(params, sources.rows[pass]);
      if (K) {
        keys(stage).start_row(
            reinterpret_cast<const device Stored*>(task.caches.keys) +
                row_offset(params.k, slot, head),
            key_dims(params), key_load_bytes, place, pass);
      }
      if (V && kCopiesValues) {
        values(stage).start_row(
            reinterpret_cast<const device Stored*>(task.caches.values) +
                row_offset(params.v, slot, head),
            value_dims(params), value_load_bytes, place, pass);
      }
    }
    UNROLL
    for (int pass = 0; pass < kScalePasses; ++pass) {
      const int i = scale_index(place, pass);
      const Slot slot = addressing.checked(params, sources.scales[pass]);
      if (K && use_key_scales && i < KEYS) {
        start_copy(
            memory->scales[stage] + i,
            task.caches.key_scales + row_offset(params.k_scale, slot, head));
      } else if (K && use_value_scales && i >= KEYS && i < 2 * KEYS) {
        start_copy(
            memory->scales[stage] + i,
            task.caches.value_scales + row_offset(params.v_scale, slot, head));
      }
    }
  }

  // Call this once the thread's copies have arrived. Returns whether it found an infinity or a NaN.
  METAL_FUNC bool make_values_finite(Place place, int stage) const thread {
    bool found = kCopiesValues ? values(stage).make_finite_in_place(place)
                               : keys(stage).make_finite_in_place(place);
    if (use_value_scales) {
      NO_UNROLL
      for (int i = place.thread_index; i < 2 * KEYS; i += Sizes::kThreads) {
        if (i >= KEYS && !is_finite(memory->scales[stage][i])) {
          memory->scales[stage][i] = 0.0f;
          found = true;
        }
      }
    }
    return found;
  }

 private:
  static METAL_FUNC int scale_index(Place place, int pass) {
    return pass * Sizes::kThreads + place.thread_index;
  }
};
