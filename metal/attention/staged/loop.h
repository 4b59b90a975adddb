// Attention for many rows. The threadgroup copies each step of K and V into its memory once, and
// its simdgroups take different rows, and different slices of a wide head.

#pragma once

#include "attention/head_slices.h"
#include "attention/staged/accumulator.h"

template <typename Sizes, int KEYS, int BUFFERS>
struct StagedLoop {
  typedef StagingBuffers<Sizes, KEYS, BUFFERS> Buffers;
  typedef StagedAccumulator<Sizes, KEYS, Buffers> Own;
  typedef typename Own::Work Work;
  typedef typename Own::Words Words;
  typedef typename Buffers::Place Place;

  STATIC_CONST int kStepKeys = KEYS;
  STATIC_CONST int kSlices = Sizes::kSlices;
  STATIC_CONST int kSteps = Buffers::kSteps;

  // What a simdgroup has found out, and the others must know.
  enum { kPoisoned = 1, kHasNonFiniteOutput = 2 };

  struct Memory {
    typename Buffers::Memory staged;
    PartialScores<kSlices, Sizes::kRowTiles, Own::kKeyTiles> scores[Sizes::kSimdgroups / kSlices];
    uint mask[Words::kCount];
    ParkedTask parked[Sizes::kSimdgroups];
    int findings[Sizes::kSimdgroups];
    Range made_finite[Sizes::kSimdgroups]; // the steps in which it met an infinity or a NaN
  };

  static_assert(
      sizeof(Memory) <=
          16 * Buffers::kVectors +
              staged_extra_bytes(KEYS, BUFFERS, kSlices, Sizes::kSimdgroups, Sizes::kRowTiles),
      "The host counts on this size.");

  // An array may hide a key in any step, and to make every step's values finite would slow a
  // prompt. So the first run takes the values as they are. Only if an output is then not finite
  // does a second, careful run make them finite. The two are written out, since a loop over them
  // would spill registers on Apple GPUs.
  static METAL_FUNC void run(
      const constant TiledAttentionParams& tiled, thread Work& task, threadgroup Memory& memory) {
    const constant AttentionParams& params = tiled.attention;
    Own own;
    int findings = attend(params, task, memory, own, false);
    const bool is_careful = may_hide_any_key() && (findings & kHasNonFiniteOutput) != 0;
    if (is_careful) {
      threadgroup_barrier(mem_flags::mem_threadgroup);
      findings = attend(params, task, memory, own, true);
    }
    const Range suspects = overlap(task.addressing.keys, made_finite(memory));
    NO_UNROLL
    for (int key = suspects.begin; key < suspects.end; ++key) {
      if (is_careful || task.is_masked(key / KEYS * KEYS, KEYS)) {
        own.add_non_finite(params, task, key);
      }
    }
    own.store(tiled, task, (findings & kPoisoned) != 0);
  }

 private:
  // A thread's part in the copies.
  struct Copier {
    Place place;
    int first_mask_word; // of the row whose packed mask it copies
    bool is_careful;
  };

  // What a thread loads for a step ahead of its copies.
  struct Sources {
    typename Buffers::Sources slots;
    typename Words::Row mask;
  };

  // Takes in all the item's keys. Returns the findings of all simdgroups.
  static METAL_FUNC int attend(
      const constant AttentionParams& params,
      thread Work& task,
      threadgroup Memory& memory,
      thread Own& own,
      bool is_careful) {
    const Place place = Place::of(task.simdgroup * kSimdSize + copy_order(task.lane_index));
    const Copier copier = {
        place, int(task.rules(params, place.thread_index).mask.offset), is_careful};
    const Range keys = task.addressing.keys;
    const int first_step = keys.begin / KEYS * KEYS;
    const int end = keys.begin < keys.end ? keys.end : first_step;

    if (BUFFERS > 1) {
      buffers(memory).clear_padding(place);
    }
    UNROLL
    for (int stage = 0; stage < kSteps - 1; ++stage) {
      const int step = first_step + stage * KEYS;
      if (step < end) {
        start<true, true>(params, task, memory, look_up(params, task, copier, step), place, stage);
      }
      // Also when empty, so that the count of pending groups is the same in every step.
      close_copy_group();
    }
    own.start(params, task);
    const bool has_rows = Own::first_row(task) < task.tile.count;
    if (task.lane_index == 0) {
      memory.findings[task.simdgroup] = 0;
      memory.made_finite[task.simdgroup] = Range{end, 0};
    }
    task.park(memory.parked);
    int stage = 0;
    for (int step = first_step; step < end; step += KEYS) {
      if (Sizes::KeyFormat::kHasScales && !has_spare_registers) {
        task.reread_head(memory.parked);
      }
      const int copied_step = step + (kSteps - 1) * KEYS;
      const Sources sources = look_up(params, task, copier, copied_step);
      if (kSteps > 1) {
        wait_for_copies<(kSteps > 1 ? kSteps - 2 : 0)>();
        finish<true, true>(task, memory, copier, step, stage);
        // After that barrier no simdgroup still reads the last step, so its buffers are free.
        if (!copies_late(task)) {
          start_ahead(params, task, memory, sources, place, copied_step < end, stage);
        }
      } else {
        copy_now<true, (BUFFERS > 1)>(params, task, memory, sources, copier, step);
      }

      typename Own::Scores scores = {};
      const bool has_work =
          has_rows &&
          !(mask_type == kBitMask && Own::is_uniform(false, task, Words{memory.mask}, stage, step));
      if (has_work) {
        scores = own.multiply_keys(buffers(memory).keys(stage));
      }
      if (kSlices > 1) {
        memory.scores[task.simdgroup / kSlices].put(scores, own.slice, task.lane_index);
      }
      if (kSteps > 1 && copies_late(task)) {
        start_ahead(params, task, memory, sources, place, copied_step < end, stage);
      }
      if (BUFFERS == 1) {
        copy_now<false, true>(
            params, task, memory, look_up(params, task, copier, step), copier, step);
      } else if (kSlices > 1) {
        threadgroup_barrier(mem_flags::mem_threadgroup);
      }
      if (has_work) {
        if (kSlices > 1) {
          scores = memory.scores[task.simdgroup / kSlices].sum(task.lane_index);
        }
        const Words words = {memory.mask};
        own.add_values(
            buffers(memory).values(stage),
            own.weigh(params, task, memory.parked, words, buffers(memory), stage, scores, step));
      }
      stage = stage == kSteps - 1 ? 0 : stage + 1;
    }

    task.unpark(memory.parked);
    report(task.template is_poisoned<Sizes::kThreads>(params, false), kPoisoned, task, memory);
    if (may_hide_any_key() && !is_careful) {
      report(simd_any(!own.has_finite_outputs()), kHasNonFiniteOutput, task, memory);
    }
    // Device memory too, since the output may lie where the queries did.
    threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);
    int findings = 0;
    UNROLL
    for (int i = 0; i < Sizes::kSimdgroups; ++i) {
      findings |= memory.findings[i];
    }
    return findings;
  }

  static METAL_FUNC Buffers buffers(threadgroup Memory& memory) { return Buffers{&memory.staged}; }

  static METAL_FUNC Sources look_up(
      const constant AttentionParams& params, const thread Work& task, Copier copier, int step) {
    Sources sources = {Buffers::look_up(params, task.addressing, copier.place, step), {}};
    if (mask_type == kBitMask && step < task.addressing.keys.end) {
      const device uint* words = reinterpret_cast<const device uint*>(task.rule_arrays.mask);
      sources.mask = Words::load(words + copier.first_mask_word, step);
    }
    return sources;
  }

  template <bool K, bool V>
  static METAL_FUNC void start(
      const constant AttentionParams& params,
      const thread Work& task,
      threadgroup Memory& memory,
      const thread Sources& sources,
      Place place,
      int stage) {
    buffers(memory).template start<K, V>(params, task, sources.slots, place, stage);
    if (K && mask_type == kBitMask) {
      Words{memory.mask}.store(sources.mask, place.thread_index, stage);
    }
  }

  // Into the buffers of the step before the one in `stage`.
  static METAL_FUNC void start_ahead(
      const constant AttentionParams& params,
      const thread Work& task,
      threadgroup Memory& memory,
      const thread Sources& sources,
      Place place,
      bool has_keys,
      int stage) {
    if (has_keys) {
      start<true, true>(params, task, memory, sources, place, (stage == 0 ? kSteps : stage) - 1);
    }
    close_copy_group();
  }

  // Eight simdgroups have a core to themselves, and nothing multiplies while all of them work out
  // addresses. So half of them do that after their first product. Slices must keep in step.
  static METAL_FUNC bool copies_late(const thread Work& task) {
    return Sizes::kSimdgroups == 8 && kSlices == 1 && task.simdgroup >= Sizes::kSimdgroups / 2;
  }

  // Makes copies that have arrived ready for all threads.
  template <bool K, bool V>
  static METAL_FUNC void finish(
      const thread Work& task, threadgroup Memory& memory, Copier copier, int step, int stage) {
    const Place place = copier.place;
    if (V && (copier.is_careful || task.is_masked(step, KEYS))) {
      if (simd_any(buffers(memory).make_values_finite(place, stage)) && task.lane_index == 0) {
        threadgroup Range& steps = memory.made_finite[task.simdgroup];
        steps.begin = min(steps.begin, step);
        steps.end = step + KEYS;
      }
    }
    if (K) {
      buffers(memory).keys(stage).decode_in_place(place);
    }
    if (V && Buffers::kCopiesValues) {
      buffers(memory).values(stage).decode_in_place(place);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  // Without room for a second step, a copy must wait until all simdgroups are done with the buffer.
  template <bool K, bool V>
  static METAL_FUNC void copy_now(
      const constant AttentionParams& params,
      const thread Work& task,
      threadgroup Memory& memory,
      const thread Sources& sources,
      Copier copier,
      int step) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (BUFFERS == 1) {
      buffers(memory).clear_padding(copier.place);
    }
    start<K, V>(params, task, memory, sources, copier.place, 0);
    close_copy_group();
    wait_for_copies<0>();
    finish<K, V>(task, memory, copier, step, 0);
  }

  static METAL_FUNC Range made_finite(const threadgroup Memory& memory) {
    Range all = Range{memory.made_finite[0].begin, memory.made_finite[0].end};
    UNROLL
    for (int i = 1; i < Sizes::kSimdgroups; ++i) {
      all = Range{
          min(all.begin, memory.made_finite[i].begin), max(all.end, memory.made_finite[i].end)};
    }
    return all;
  }

  static METAL_FUNC void report(
      bool is_found, int finding, const thread Work& task, threadgroup Memory& memory) {
    if (is_found && task.lane_index == 0) {
      memory.findings[task.simdgroup] |= finding;
    }
  }
};
