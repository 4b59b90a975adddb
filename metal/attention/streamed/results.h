// Merges the accumulators of a threadgroup, and stores the results.

#pragma once

#include "attention/head_slices.h"
#include "attention/streamed/accumulator.h"

// How a threadgroup's simdgroups divide a tile. They take different slices of the head, then
// different rows while there are any. Those that are left over form a team with another, whose
// members take different keys.
struct Team {
  int slice;
  int first_row;
  int first_simdgroup;
  int size;
  int member;
};

template <int SIMDGROUPS, int SLICES, int ROWS>
METAL_FUNC Team team_of(int simdgroup, int tile_rows) {
  constexpr int kPerSlice = SIMDGROUPS / SLICES;
  int teams = 1;
  int size = kPerSlice;
  UNROLL
  for (int halved = kPerSlice; halved > 1; halved /= 2) {
    if (teams * ROWS < tile_rows) {
      teams *= 2;
      size = halved / 2;
    }
  }
  const int slice = SLICES > 1 ? simdgroup / kPerSlice : 0;
  const int member = simdgroup & (size - 1);
  const int first_row = (simdgroup - slice * kPerSlice - member) * teams / kPerSlice * ROWS;
  return Team{slice, first_row, simdgroup - member, size, member};
}

// Outputs pass through the exchange this many dim tiles at a time.
STATIC_CONST int kExchangedTiles = 8;
STATIC_CONST int kExchangedDims = kExchangedTiles * kTileSize;

// Its size depends on neither the head size nor the context.
template <int SIMDGROUPS, int SLICES, int ROW_TILES>
struct Exchange {
  union Buffer {
    // During the loop. Steps alternate between two, so that each needs only one barrier.
    PartialScores<SLICES, ROW_TILES, 2> scores[2][SIMDGROUPS / SLICES];
    // After it. The rows are padded against bank conflicts.
    float outputs[SIMDGROUPS][kTileSize][kExchangedDims + 1];
  };

  Buffer buffer;
  ParkedTask parked[SIMDGROUPS];
  int poisoned[SIMDGROUPS];
  float references[SIMDGROUPS][ROW_TILES * kTileSize];
  float sums[SIMDGROUPS][ROW_TILES * kTileSize];
};

// `Own` is an Accumulator. All threads of the threadgroup call `store`.
template <typename T, typename Own, int SIMDGROUPS, int SLICES, int ROW_TILES>
struct ResultWriter {
  // A row's outputs are brought to units of 2 to `reference`, and then multiplied by `factor`.
  struct Finish {
    float reference;
    float factor;
  };

  STATIC_CONST int kSliceDims = Own::Values::kTiles * kTileSize;

  RowTile tile;
  Team team;
  Destination<T> to;
  int lane_index;

  METAL_FUNC void store(
      const constant TiledAttentionParams& params,
      const thread Own& own,
      bool poisoned,
      threadgroup Exchange<SIMDGROUPS, SLICES, ROW_TILES>& exchange) const thread {
    poisoned = share_states(own, poisoned, exchange);
    UNROLL
    for (int t = 0; t < ROW_TILES; ++t) {
      const Lane lane = lane_at(lane_index);
      const Finish finish = finish_row(params, t * kTileSize + lane.row, poisoned, exchange);
      const float2 references = by_column(finish.reference, lane);
      const float2 factors = by_column(finish.factor, lane) *
                             float2(
                                 precise::exp2(own.rows[t][0].output_reference() - references.x),
                                 precise::exp2(own.rows[t][1].output_reference() - references.y));
      UNROLL
      for (int first = 0; first < Own::Values::kTiles; first += kExchangedTiles) {
        if (t > 0 || first > 0) {
          threadgroup_barrier(mem_flags::mem_threadgroup);
        }
        share_outputs(own, t, first, factors, exchange);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        store_outputs(params, team.first_row + t * kTileSize, first, exchange);
      }
    }
  }

  METAL_FUNC int simdgroup() const thread { return team.first_simdgroup + team.member; }

  // Returns whether any simdgroup is poisoned.
  METAL_FUNC bool share_states(
      const thread Own& own,
      bool poisoned,
      threadgroup Exchange<SIMDGROUPS, SLICES, ROW_TILES>& exchange) const thread {
    const Lane lane = lane_at(lane_index);
    UNROLL
    for (int t = 0; t < ROW_TILES; ++t) {
      UNROLL
      for (int c = 0; c < 2; ++c) {
        const Softmax state = own.rows[t][c].final_state(to.is_split(tile));
        const float sum = column_sum(state.sum);
        if (lane.row == 0) {
          const int row = t * kTileSize + 2 * lane.pair + c;
          exchange.references[simdgroup()][row] = state.reference;
          exchange.sums[simdgroup()][row] = sum;
        }
      }
    }
    if (lane_index == 0) {
      exchange.poisoned[simdgroup()] = poisoned ? 1 : 0;
    }
    // Device memory too, since the output may lie where the queries did.
    threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);
    UNROLL
    for (int i = 0; i < SIMDGROUPS; ++i) {
      poisoned = exchange.poisoned[i] != 0 || poisoned;
    }
    return poisoned;
  }

  // Merges and stores the state of one of the team's rows.
  METAL_FUNC Finish finish_row(
      const constant TiledAttentionParams& params,
      int team_row,
      bool poisoned,
      const threadgroup Exchange<SIMDGROUPS, SLICES, ROW_TILES>& exchange) const thread {
    const int row = team.first_row + team_row;
    Softmax states[SIMDGROUPS];
    Softmax all = Softmax{kNoScore, poisoned ? NAN : 0.0f};
    UNROLL
    for (int member = 0; member < SIMDGROUPS; ++member) {
      const int i = team.first_simdgroup + min(member, team.size - 1);
      states[member] = Softmax{exchange.references[i][team_row], exchange.sums[i][team_row]};
      all.reference = precise::max(all.reference, states[member].reference);
    }
    UNROLL
    for (int member = 0; member < SIMDGROUPS; ++member) {
      const float sum = states[member].sum * weight_of(states[member].reference, all);
      all.sum += member < team.size ? sum : 0.0f;
    }

    const bool stores =
        team.slice == 0 && team.member == 0 && lane_at(lane_index).pair == 0 && row < tile.count;
    return Finish{all.reference, to.finish_row(params, tile, row, all, stores)};
  }

  METAL_FUNC void share_outputs(
      const thread Own& own,
      int row_tile,
      int first_tile,
      float2 factors,
      threadgroup Exchange<SIMDGROUPS, SLICES, ROW_TILES>& exchange) const thread {
    const Lane lane = lane_at(lane_index);
    UNROLL
    for (int i = 0; i < kExchangedTiles; ++i) {
      if (first_tile + i < Own::Values::kTiles) {
        const int place = lane.row * kExchangedTiles + i;
        const float2 output = own.products.output(row_tile, first_tile + i) * factors;
        exchange.buffer.outputs[simdgroup()][2 * lane.pair][place] = output.x;
        exchange.buffer.outputs[simdgroup()][2 * lane.pair + 1][place] = output.y;
      }
    }
  }

  // The members divide the eight rows from `first_row`, and sum the team's outputs.
  METAL_FUNC void store_outputs(
      const constant TiledAttentionParams& params,
      int first_row,
      int first_tile,
      const threadgroup Exchange<SIMDGROUPS, SLICES, ROW_TILES>& exchange) const thread {
    const int dim_tile = first_tile + lane_index % kExchangedTiles;
    const int rows =
        dim_tile < Own::Values::kTiles ? min(tile.count - first_row, int(kTileSize)) : 0;
    NO_UNROLL
    for (int r = team.member; r < rows; r += team.size) {
      const int64_t row = to.row_index(params, tile, first_row + r);
      UNROLL
      for (int first_place = 0; first_place < kExchangedDims; first_place += kSimdSize) {
        const int place = first_place + lane_index;
        float total = 0.0f;
        UNROLL
        for (int member = 0; member < SIMDGROUPS; ++member) {
          total += member < team.size
                       ? exchange.buffer.outputs[team.first_simdgroup + member][r][place]
                       : 0.0f;
        }
        const int dim = Own::Values::dim(dim_tile, place / kExchangedTiles);
        const int64_t element = (row * SLICES + team.slice) * kSliceDims + dim;
        if (to.is_split(tile)) {
          to.partial_outputs(params)[element] = total;
        } else {
          to.out[element] = T(total);
        }
      }
    }
  }
};
