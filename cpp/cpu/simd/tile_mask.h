// The caller's mask, as biases for the logits of one panel and one tile of keys at a time.

#pragma once

#include "cpu/simd/formats.h"
#include "cpu/simd/lookahead.h"
#include "cpu/simd/panel.h"
#include "cpu/simd/tile_places.h"

namespace mlx_paged::cpu::ISA {

// Many callers hide a key with the lowest float, which must stay finite when a score is added.
constexpr float kLowestBias = std::numeric_limits<float>::lowest() / 2;

class TileMask {
 public:
  void set_up(const AttentionParams& params, const AttentionArrays& arrays, const QueryTile& tile) {
    params_ = params.mask;
    elements_ = arrays.options.mask;
    kv_head_stride_ = tile.group * params_.head_stride;
    hides_any_ = changes_any_ = false;
    for (int row = 0; is_present() && row < tile.num_rows; ++row) {
      offsets_[row] =
          tile.token(row) * params_.token_stride + tile.head(row, 0) * params_.head_stride;
    }
  }

  bool is_present() const { return params_.type != kNoMask; }

  // Returns whether any row may see any of the keys. The members below concern the latest read.
  [[gnu::noinline]] bool read(int kv_head, Panel panel, TileKeys keys) {
    switch (params_.type) {
      case kBoolMask:
        return read_as<Bool>(kv_head, panel, keys);
      case kHalfMask:
        return read_as<Float16>(kv_head, panel, keys);
      case kBfloatMask:
        return read_as<BFloat16>(kv_head, panel, keys);
      default:
        return read_as<Float32>(kv_head, panel, keys);
    }
  }

  bool hides_any() const { return hides_any_; }

  // `row` counts from the panel's first, and `key` from the tile's.
  bool hides(int row, int key) const { return hides_any_ && rows_[row][key] == -kInfinity; }

  // A key that the mask or an earlier rule hides gets -inf, whatever the other term is.
  void apply(Panel panel, int num_keys, float* scores) const {
    if (changes_any_) {
      panel.width == 1            ? add<1>(panel, num_keys, scores)
      : panel.width == 2          ? add<2>(panel, num_keys, scores)
      : panel.width == kBlockRows ? add<kBlockRows>(panel, num_keys, scores)
                                  : add<kLanes>(panel, num_keys, scores);
    }
  }

 private:
  struct Bool {
    using Stored = uint8_t;
    static Floats decode(const Stored* source) {
      return Ints(load_uint8(source)) == 0 ? splat(-kInfinity) : Floats{};
    }
  };

  template <class Format>
  bool read_as(int kv_head, Panel panel, TileKeys keys) {
    using Stored = typename Format::Stored;
    const bool is_in_place =
        !keys.positions && params_.key_stride == 1 && keys.count() == kTileKeys;
    // As unsigned integers, these tell whether all biases or any are -inf, and whether any is not
    // 0.
    Bits largest_difference{}, smallest_difference = ~Bits{}, all_bits{};
    for (int i = 0; i < panel.width; ++i) {
      const int row = panel.rows.begin + i;
      if (i > 0 && (row >= panel.rows.end || offsets_[row] == offsets_[row - 1])) {
        rows_[i] = rows_[i - 1]; // padding, or another head that shares the row
        continue;
      }
      const Stored* source =
          static_cast<const Stored*>(elements_) + offsets_[row] + kv_head * kv_head_stride_;
      Stored gathered[kTileKeys];
      if (is_in_place) {
        source += keys.begin;
        for (size_t byte = 0; byte < sizeof gathered; byte += kLineBytes) {
          prefetch<kSecondLevel>(source, 2 * sizeof gathered + byte);
        }
      } else {
        gather(source, keys, gathered);
        source = gathered;
      }
      for (int key = 0; key < kTileKeys; key += kLanes) {
        const Floats bias = Format::decode(source + key);
        const Bits difference = Bits(bias) ^ Bits(splat(-kInfinity));
        largest_difference = max(difference, largest_difference);
        smallest_difference = difference < smallest_difference ? difference : smallest_difference;
        all_bits |= Bits(bias);
        store(biases_[i] + key, bias);
      }
      rows_[i] = biases_[i];
    }
    hides_any_ = periodic_max(~smallest_difference, 1)[0] == ~0u;
    changes_any_ = periodic_max(all_bits, 1)[0] != 0;
    return periodic_max(largest_difference, 1)[0] != 0;
  }

  // Past the last key, its element repeats.
  template <class Stored>
  [[gnu::noinline]] void gather(const Stored* row, TileKeys keys, Stored* target) const {
    for (int key = 0; key < kTileKeys; ++key) {
      const int64_t position = keys.position(std::min(key, keys.count() - 1));
      target[key] = row[position * params_.key_stride];
    }
  }

  // Rows is the number of rows in one vector of scores.
  template <int Rows>
  [[gnu::noinline]] void add(Panel panel, int num_keys, float* scores) const {
    const int step = panel.step();
    for (int column = 0; column < panel.columns(); ++column) {
      for (int key = 0; key < num_keys; key += kLanes) {
        Floats biases[Rows];
        UNROLL
        for (int i = 0; i < Rows; ++i) {
          biases[i] = load(rows_[column * kLanes + i] + key);
        }
        interleave(biases);
        float* target = scores + key * panel.width + column * kLanes;
        UNROLL
        for (int i = 0; i < Rows; ++i, target += step) {
          const Floats score = load(target), bias = biases[i], hidden = splat(-kInfinity);
          const Floats sum = score + (kLowestBias > bias ? splat(kLowestBias) : bias);
          store(target, (bias == hidden ? bias : score) == hidden ? hidden : sum);
        }
      }
    }
  }

  alignas(Floats) float biases_[kWidePanelRows][kTileKeys];
  const float* rows_[kWidePanelRows]; // in biases_
  int64_t offsets_[kTileRows];        // of each row in the mask, for KV head 0
  int64_t kv_head_stride_;
  MaskParams params_;
  const void* elements_;
  bool hides_any_;
  bool changes_any_;
};

} // namespace mlx_paged::cpu::ISA
