// Parameter structs, shared by the host, the GPU kernels and the CPU kernels.
// Strides count elements and may be zero or negative.

#pragma once

#ifndef __METAL__
#include <cstdint>
#endif

// How a cache stores a number. All but plain ones are multiplied by a scale.
enum CacheFormat {
  kPlain = 0, // the type of q
  kInt8 = 1,
  kUint8 = 2, // offset by 128
  kFp8 = 3,   // e4m3
  kInt4 = 4,  // offset by 7.5. Two dims share a byte, with the even one in its low half
  kK8V4 = 5,  // a pair of caches: keys in kInt8, and values in kInt4
};

constexpr int key_format(int format) {
  return format == kK8V4 ? int(kInt8) : format;
}

constexpr int value_format(int format) {
  return format == kK8V4 ? int(kInt4) : format;
}

// How many dims share a stored element. That element is what a cache's strides count.
constexpr int packing_of(int format) {
  return format == kInt4 ? 2 : 1;
}

// A head of kInt4, and each slice of one, is a multiple of this: a byte for each of eight lanes.
enum { kInt4Dims = 16 };

// What a row goes through before it is stored (hadamard.h).
enum Rotation {
  kNoRotation = 0,
  kHadamard = 1,
  kSignedHadamard = 2,
};

enum { kSimdSize = 32 };

// The most bytes that a GPU thread loads or stores at once. Such an access needs an address that is
// a multiple of this.
enum { kWidestAccess = 16 };

// A simdgroup takes keys a step at a time: two 8 x 8 matrices. lanes.h deals them out in quads.
enum { kKeysPerStep = 16, kKeysPerQuad = 4 };

// An array of shape [tokens, heads, dims].
struct RowStrides {
  int64_t token;
  int64_t head;
  int64_t dim;
};

// A cache of shape [blocks, heads, slots, dims], or [blocks, heads, dims / pack, slots, pack].
struct CacheLayout {
  int64_t block_stride;
  int64_t head_stride;
  int64_t pack_stride;
  int64_t dim_stride;
  int slot_stride; // 32 bits, because kernels multiply by it once per token
  int pack;        // 0 when the dims are one axis
};

// A quantised cache's scales: an array broadcast to [blocks, heads, slots], or else `value`.
struct ScaleLayout {
  int64_t block_stride;
  int64_t head_stride;
  int slot_stride;
  float value;
};

// cache_indirection, of shape [groups, beams, width]: the beam of its group that holds a token.
struct BeamParams {
  int64_t group_stride;
  int64_t beam_stride;
  int token_stride;
  int beams;
  int width;
  int by_cyclic_index; // a token's column is its index in the cyclic window, not its position
  int owns_last;       // a sequence holds its last token itself, whatever the entry says
  int padding;
};

// How a mask stores an element. Bits are only ever made by the GPU, from a bool mask.
enum MaskType {
  kNoMask = 0,
  kBoolMask = 1,
  kFloatMask = 2,
  kHalfMask = 3,
  kBfloatMask = 4,
  kBitMask = 5,
};

// mask, broadcast to [tokens, heads, width]. A column is a position in the query's sequence.
struct MaskParams {
  int64_t token_stride;
  int64_t head_stride;
  int key_stride;
  int width;
  int type; // a MaskType
  int padding;
};

// key_indices, broadcast to [tokens, KV heads, count]. Entry i selects `span` positions from
// i * span on.
struct SelectionParams {
  int64_t token_stride;
  int64_t head_stride;
  int entry_stride;
  int count;
  int span; // 0: there are no key_indices
  int padding;
};

// What fixes the queries and the visible keys of each sequence.
struct BatchParams {
  int num_sequences;
  int num_queries;
  int num_kv_heads;
  int group;    // query heads per KV head
  int capacity; // the longest context that the block table can address
  int causal;
  int window; // 0: none
  int lens_stride;
  int offsets_stride; // of cu_seqlens_q
};

// The numbers that turn q . k into a score.
struct ScoreOptions {
  float scale;
  float softcap; // 0: none
};

struct AttentionParams {
  RowStrides q;
  CacheLayout k;
  CacheLayout v;
  ScaleLayout k_scale;
  ScaleLayout v_scale;
  BeamParams beams;
  MaskParams mask;
  SelectionParams selection;
  int64_t table_row_stride;
  int64_t tree_row_stride;
  BatchParams batch;
  int head_dim;
  int value_dim;
  int num_blocks;
  int block_size;
  int table_stride;
  int tree_stride;
  int tree_width;
  int slopes_stride;
  int sinks_stride;
  ScoreOptions score;
  int format; // a CacheFormat
  // If not 0, position p lives at index p % cyclic_window. Each sequence then has one query, and
  // batch.window is at most this.
  int cyclic_window;
  // The values are the first `value_dim` dims of the keys. `v` and its arrays are those of `k`.
  int is_latent;
  int padding;
};

// A sequence's rows are its queries times the query heads of one KV head. They are cut into tiles,
// and a tile's keys into parts. One threadgroup per KV head attends one item.
struct WorkItem {
  int sequence; // -1: cu_seqlens_q is malformed, and the rows get NaN
  int first_query;
  int num_queries;
  int first_row;
  int part;
  int parts;      // 0: no work
  int first_slot; // in the scratch, of a split tile's part 0
  int padding;
};

// In a merge, a lane takes this many dims, of this many parts at a time.
enum { kDimsPerLane = 4, kPartsPerBatch = 4 };

// Its lanes form `part_groups` groups, each of which covers all of a simdgroup's dims.
inline int merged_dims_per_simdgroup(int part_groups) {
  return kSimdSize / part_groups * kDimsPerLane;
}

// The largest batch that kernels can plan for themselves.
enum { kMaxUnlistedSequences = 128 };

// A plan is `max_items` work items, then `max_merges` more: part 0 of each split tile.
struct WorkParams {
  int tile_rows;    // a power of two, as is keys_per_unit
  int scratch_rows; // the most rows that a tile of this batch can have
  int max_items;
  int max_merges;
  int max_slots;     // in the scratch, one for each item of a split tile
  int keys_per_unit; // keys are counted in these, and no part gets fewer than half of one
  int max_splits;
  float items_at_once;     // that the device runs, for each KV head; 0: split as far as allowed
  float min_tail_fraction; // the smallest of the last parts, relative to an even one
  // A ragged batch may take several launches, each for the sequences with so many rows.
  int min_rows;
  int max_rows;
  int list_start; // where this launch's items begin in a plan that holds several lists
};

struct TiledAttentionParams {
  AttentionParams attention;
  WorkParams work;
  // Of a call that is cut into pieces: this one takes the tiles that begin in these rows of q.
  int first_query;
  int end_query;
};

// For attention masses and the indexer's scores. Of `attention`, all that concerns values or sinks
// is unused. Each takes one more float for each query and head: the lse, or the head's weight.
struct ScoreParams {
  AttentionParams attention;
  int64_t per_row_token_stride;
  int64_t per_row_head_stride;
  int width;             // of the result: the capacity, unless the cache has no blocks
  int first_threadgroup; // of a call that is cut into pieces: where this one's grid begins
};

struct PlanParams {
  BatchParams batch;
  WorkParams work;
  int requests_stride;
};

// Where a length per sequence comes from: an array of lengths, or of their running sums.
struct LengthSource {
  int stride;
  int cumulative;
};

struct SplitCountParams {
  LengthSource q;
  LengthSource k;
  LengthSource k_new;
  LengthSource leftpad;
  int batch_size;
  int group;
  int heads;
  int block_m;
  int block_n;
  int max_splits;
  int num_cores;
};

enum { kMaxHeadSize = 576 };

// One of q, k and v on its way to or from a cache. q has no cache.
struct RowSet {
  RowStrides rows;
  CacheLayout cache;
  ScaleLayout scales;
  int num_heads; // 0: absent
  int head_dim;
  int rotation; // a Rotation
  int padding;
};

// At position p, pair i rotates by p * rate * ratio^i revolutions, or by p * rate / freqs[i].
// `rate` and `ratio` are each the sum of two floats: one would be off by 0.01 radians at position
// 100,000.
struct RopeParams {
  float rate_high;
  float rate_low;
  float ratio_high;
  float ratio_low;
  int dims;        // 0: no rotation
  int traditional; // pair i is dims 2i and 2i + 1, not i and i + dims / 2
  int freqs_stride;
  int padding;
};

// Stores tokens in a cache, or gathers them. A token's slot comes from a slot mapping; in a decode
// step, token s is the last of sequence s instead, and its slot comes from the block table.
struct TokenParams {
  RowSet q;
  RowSet k;
  RowSet v;
  RopeParams rope; // for q and k, in a decode step
  int64_t table_row_stride;
  int table_stride;
  int places_stride; // of the slot mapping, or of context_lens
  int num_tokens;
  int num_blocks;
  int block_size;
  int capacity;      // as in BatchParams
  int cyclic_window; // as in AttentionParams
  int format;        // a CacheFormat
  int is_step;
  int finds_scales; // stores a scale per token and head, where otherwise it reads one
  int unrotates;    // q is the output of attention over rotated values, and is rotated back
  int padding;
};

// Of a row that is rotated in registers.
constexpr int rotated_dims_per_lane(int dims) {
  return dims > 8 * kSimdSize ? dims / kSimdSize : 8;
}

// An array of shape [sequences, heads, tokens, dims].
struct DenseStrides {
  int64_t sequence;
  int64_t head;
  int64_t token;
  int64_t dim;
};

// Paddle's uint8 cache, of shape [2, sequences, heads, max_len, dims].
struct Int8CacheParams {
  DenseStrides k;
  DenseStrides v;
  DenseStrides cache;
  int64_t cache_half_stride;
  int num_sequences;
  int num_heads;
  int num_tokens;
  int head_dim;
  int max_len;
  int padding;
};

enum { kMaxCopyAxes = 8 };

// Copies `count` strided blocks. Here an element is a unit of 1, 2, 4, 8 or 16 bytes.
struct CopyParams {
  int64_t shape[kMaxCopyAxes]; // of one block, outermost axis first
  int64_t source_strides[kMaxCopyAxes];
  int64_t target_strides[kMaxCopyAxes];
  int64_t source_block_stride;
  int64_t target_block_stride;
  int64_t block_units; // the product of `shape`
  int num_axes;        // at least 1
  int count;
  int num_blocks; // a copy from or to any other block id is skipped
  int source_ids_stride;
  int target_ids_stride;
};

// Merges outputs [states, tokens, heads, dims] by their lse [states, tokens, heads].
struct MergeParams {
  RowStrides outs;
  int64_t outs_state_stride;
  int64_t lses_state_stride;
  int64_t lses_token_stride;
  int64_t lses_head_stride;
  int num_states;
  int num_tokens;
  int num_heads;
  int value_dim;
};
