// Copies one step of keys or values into threadgroup memory, as numbers of the queries' type.
//
// A row is cut into pieces, and each piece has one thread. That copies the stored bytes to the
// start of the piece's place, and once they have arrived decodes them there. So a quantised cache
// needs no second buffer, and decoding needs no barrier of its own.

#pragma once

#include "kv/rows.h"
#include "shared/staging.h"

// Which rows and pieces a thread takes. K and V use the same, so a key is looked up once for both.
template <typename Stored, int KEYS, int THREADS>
struct CopyPlace {
  // This many neighbouring threads fill 128 bytes of a staged row, and so have no bank conflicts.
  STATIC_CONST int kUsualThreads = sizeof(Stored) == 1 ? 4 : 8;
  STATIC_CONST int kThreadsPerKey = THREADS / KEYS > kUsualThreads ? THREADS / KEYS : kUsualThreads;
  STATIC_CONST int kKeysPerPass = THREADS / kThreadsPerKey;
  STATIC_CONST int kPasses = KEYS / kKeysPerPass;

  int thread_index;

  // Eight neighbouring threads access threadgroup memory at once, and would wait for each other in
  // the same bank. Quantised pieces usually lie 32 bytes apart, so only four of one key avoid that.
  // The other four therefore take the next key, which the padding shifts by 16 bytes.
  static METAL_FUNC CopyPlace of(int thread_in_group) {
    if (sizeof(Stored) > 1 || kThreadsPerKey == kUsualThreads) {
      return CopyPlace{thread_in_group};
    }
    const uint index = uint(thread_in_group);
    const uint in_pair = index % uint(2 * kThreadsPerKey);
    const uint piece = in_pair / 8 * 4 + index % 4;
    return CopyPlace{int(index - in_pair + index / 4 % 2 * uint(kThreadsPerKey) + piece)};
  }

  METAL_FUNC int key(int pass) const thread {
    return pass * kKeysPerPass + int(uint(thread_index) / uint(kThreadsPerKey));
  }

  METAL_FUNC int first_piece() const thread {
    return int(uint(thread_index) % uint(kThreadsPerKey));
  }
};

// The tile is the first DIMS of rows that have ROW_DIMS.
template <typename T, typename Format, int DIMS, int ROW_DIMS, int SLICES, typename Place>
struct StagedTile {
  typedef typename Format::Stored Stored;

  STATIC_CONST int kPitchBytes = staged_pitch(ROW_DIMS, SLICES, sizeof(T));
  STATIC_CONST int kPitch = kPitchBytes / sizeof(T);
  STATIC_CONST int kSliceDims = staged_slice_dims(DIMS, SLICES);
  STATIC_CONST bool kIsPadded = kSliceDims * SLICES > DIMS;

  // A piece of a four-bit cache has as many dims as one of an 8-bit cache. With twice as many, the
  // stores would have bank conflicts.
  STATIC_CONST int kPieceDims = DIMS * sizeof(Stored) % 16 == 0 ? 16 / sizeof(Stored) : 8;
  STATIC_CONST int kPieces = DIMS / kPieceDims;
  STATIC_CONST int kVectorsPerPiece = kPieceDims * sizeof(T) / 16;

  typedef RawVector<Format, kPieceDims> Piece;
  typedef typename Bits<16 / Format::kPacking>::type Load; // of a whole piece, where it can be
  STATIC_CONST int kLoadBytes = sizeof(Load);

  threadgroup uint4* memory;

  // The 16 x 16 block that begins at a key, and at a dim of a slice.
  template <bool TRANSPOSED>
  METAL_FUNC RightOperands<T> block(int slice, int key, int dim, Lane lane) const thread {
    const threadgroup T* first =
        reinterpret_cast<const threadgroup T*>(memory) + slice * kSliceDims;
    return load_right_operands<T, TRANSPOSED>(first, key * kPitch + dim, kPitch, lane);
  }

  // `widest` is as in dims_at.
  METAL_FUNC void start_row(
      const device Stored* row, DimLayout layout, int widest, Place place, int pass) const thread {
    const bool is_one_load = widest >= kLoadBytes && Piece::kBytes == kLoadBytes;
    const int lane_dim = place.first_piece() * kPieceDims;
    // Without this, a compiler keeps a 64-bit sum of the cache's address and the lane's dims in
    // registers.
    row = as_base(row);
    threadgroup uint4* targets = first_of(place, pass);
    UNROLL
    for (int i = 0; i < kPieces; i += Place::kThreadsPerKey) {
      if (has_piece(place, i)) {
        if (is_one_load) {
          const device Stored* source = dims_at<kPieceDims / Format::kPacking>(
              row, layout, widest, element_of<Format>(lane_dim),
              element_of<Format>(i * kPieceDims));
          start_copy(
              reinterpret_cast<threadgroup Load*>(targets + i * kVectorsPerPiece),
              reinterpret_cast<const device Load*>(source));
        } else {
          Piece loaded = {};
          load_dims<kPieceDims>(loaded, 0, row, layout, widest, lane_dim, i * kPieceDims);
          targets[i * kVectorsPerPiece] = as_vector(loaded);
        }
      }
    }
  }

  // Call this once the thread's copies have arrived. Returns whether it found an infinity or a NaN.
  METAL_FUNC bool make_finite_in_place(Place place) const thread {
    uint found = 0;
    if (Format::kNonFiniteBits != 0) {
      NO_UNROLL
      for (int pass = 0; pass < Place::kPasses; ++pass) {
        NO_UNROLL
        for (int i = 0; i + place.first_piece() < kPieces; i += Place::kThreadsPerKey) {
          threadgroup uint4* target = first_of(place, pass) + i * kVectorsPerPiece;
          Piece stored = as_piece(*reinterpret_cast<threadgroup Load*>(target));
          found |= make_finite(stored);
          *target = as_vector(stored);
        }
      }
    }
    return found != 0;
  }

  // Call this once the thread's copies have arrived.
  METAL_FUNC void decode_in_place(Place place) const thread {
    if (Format::kHasScales) {
      UNROLL
      for (int pass = 0; pass < Place::kPasses; ++pass) {
        UNROLL_DECODING
        for (int i = 0; i < kPieces; i += Place::kThreadsPerKey) {
          if (has_piece(place, i)) {
            decode(first_of(place, pass) + i * kVectorsPerPiece);
          }
        }
      }
    }
  }

 private:
  // Where the thread's first piece of a row goes. Its others lie at constant distances.
  METAL_FUNC threadgroup uint4* first_of(Place place, int pass) const thread {
    return memory + (place.key(0) * (kPitchBytes / 16) + place.first_piece() * kVectorsPerPiece) +
           pass * Place::kKeysPerPass * (kPitchBytes / 16);
  }

  // Whether the row has a piece that far after the thread's first.
  static METAL_FUNC bool has_piece(Place place, int distance) {
    return distance + Place::kThreadsPerKey <= kPieces || distance + place.first_piece() < kPieces;
  }

  static METAL_FUNC uint4 as_vector(Piece piece) {
    return uint4{
        piece.words[0], piece.words[1], piece.words[2 % Piece::kWords],
        piece.words[3 % Piece::kWords]};
  }

  static METAL_FUNC Piece as_piece(uint2 vector) {
    return as_piece(uint4{vector.x, vector.y, 0u, 0u});
  }

  static METAL_FUNC Piece as_piece(uint4 vector) {
    const uint words[4] = {vector.x, vector.y, vector.z, vector.w};
    Piece piece;
    UNROLL
    for (int i = 0; i < Piece::kWords; ++i) {
      piece.words[i] = words[i];
    }
    return piece;
  }

  static METAL_FUNC void decode(threadgroup uint4* target) {
    constexpr int kPairs = 8 / sizeof(T);
    const Piece stored = as_piece(*reinterpret_cast<threadgroup Load*>(target));
    UNROLL
    for (int i = 0; i < kVectorsPerPiece; ++i) {
      vec<T, 2> pairs[kPairs];
      UNROLL
      for (int j = 0; j < kPairs; ++j) {
        const int dim = 2 * (i * kPairs + j);
        pairs[j] = Format::decode_as_query_type(stored.at(dim), stored.at(dim + 1));
      }
      target[i] = Pair<T>::as_vector(pairs);
    }
  }
};
