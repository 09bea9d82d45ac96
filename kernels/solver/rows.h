// A batch's packed rows, and the loops over them. Rows are stored in tiles of 32 as a structure of arrays, so that a
// warp or a SIMD register loads one value of consecutive rows at once.
#include "common/random.h"
#include "solver/context.h"

// The ambient and tangent offsets of a row's states in the problem. Both are -1 for a constant state.
template <class BatchType> struct Links {
  int offsets[BatchType::SLOTS], tangent_offsets[BatchType::SLOTS];

  template <class To, class From> FUNCTION void gather(const From* x, To* local) const {
    for_each(typename BatchType::StateSlots{}, [&](auto slot) INLINED {
      UNROLL for (int k = 0; k < slot.AMBIENT_SIZE; ++k) local[slot.OFFSET + k] =
          x[maximum(offsets[slot.INDEX], 0) + k];
    });
  }

  // The problem's index for a column of the factor's [r J].
  FUNCTION int get_index(int column) const {
    int result = 0;
    for_each(typename BatchType::StateSlots{}, [&](auto slot) INLINED {
      if (column >= slot.COLUMN)
        result = tangent_offsets[slot.INDEX] < 0 ? -1 : tangent_offsets[slot.INDEX] + column - slot.COLUMN;
    });
    return result;
  }
};

// The tiles that a subgroup visits. Tiles form strata of `step` tiles, which `stride` workers share; this is worker
// `first`. It visits one tile per stratum, at an offset drawn from `key`.
struct Tiles {
  int first, stride, step = 1;
  unsigned key = 0;

  static FUNCTION Tiles from_grid(const Grid& grid) {
    return {grid.block * Team::SUBGROUP_COUNT + Team::subgroup(), grid.blocks * Team::SUBGROUP_COUNT};
  }
};

template <class BatchType> struct Rows {
  using Number = typename BatchType::Number;
  const Term& term;
  Number *shared, *tiles;

  FUNCTION Rows(const SolverContext& context, int index) : term(context.arguments.terms[index]) {
    shared = reinterpret_cast<Number*>(context.workspace + term.packed_offset);
    tiles = shared + (BatchType::SHARED + TILE - 1) / TILE * TILE;
  }

  FUNCTION Number& at(unsigned row, int k) const {
    return tiles[(1LL * (row / TILE) * BatchType::WIDTH + k) * TILE + row % TILE];
  }

  template <class To> FUNCTION void load_shared(To* values) const {
    UNROLL for (int k = 0; k < BatchType::SHARED; ++k) values[k] = shared[k];
  }

  // A linked row ends with the remaining length of its segment, then its states' ambient and tangent offsets.
  static constexpr int LINKS = BatchType::WIDTH - 1 - 2 * BatchType::SLOTS;

  FUNCTION Links<BatchType> get_links(int row) const {
    Links<BatchType> result;
    for_each(typename BatchType::StateSlots{}, [&](auto slot) INLINED {
      constexpr int s = decltype(slot)::INDEX;
      if constexpr (BatchType::IS_LINKED)
        result.offsets[s] = at(row, LINKS + 1 + s),
        result.tangent_offsets[s] = at(row, LINKS + 1 + BatchType::SLOTS + s);
      else if constexpr (BatchType::IS_IN_LANES)
        result.offsets[s] = slot.LANE_AMBIENT_OFFSET, result.tangent_offsets[s] = slot.LANE_TANGENT_OFFSET;
      else result.offsets[s] = term.offsets[s], result.tangent_offsets[s] = term.tangent_offsets[s];
    });
    return result;
  }

  // Calls visit(begin, end, links) for each segment of rows on the same states, short enough for float32 sums.
  template <class F> FUNCTION void for_each_segment(const Tiles& tiles, F visit) const {
    const long long max_length = 4096LL * Team::Subgroup::SIZE * tiles.stride * tiles.step;
    for (int begin = 0, end; begin < term.count; begin = end) {
      end = begin + minimum<long long>(max_length, BatchType::IS_LINKED ? int(at(begin, LINKS)) : term.count - begin);
      visit(begin, end, get_links(begin));
    }
  }

  // Calls visit(first row, values, mask of the lanes in the segment) for the subgroup's part of a segment. A visit that
  // IS_MEMORY_BOUND gets more loads in flight.
  template <bool IS_MEMORY_BOUND = false, class F>
  FUNCTION void for_each_row(int begin, int end, const Tiles& tiles, F visit) const {
    using Subgroup = Team::Subgroup;
    constexpr int PARTS = TILE / (Subgroup::SIZE * LANES),
                  LOOKAHEAD = IS_MEMORY_BOUND && BatchType::WIDTH <= 8 ? TILES_AHEAD : 1;
    const int last = (end - 1) / TILE, step = tiles.step, phase = random_index(tiles.key, step);
    const Span strata = step == 1 ? Team::partition(begin / TILE, last + 1, tiles.first, tiles.stride)
                                  : Team::partition(begin / TILE / step, last / step + 1, tiles.first, tiles.stride);
    const int first = strata.begin * step + phase, end_tile = strata.end * step, stride = strata.stride * step;
    const auto load = [&](int tile, int tile_offset, SimdReal* row) INLINED {
      const Number* values = this->tiles + tile_offset + 1LL * minimum(tile, last) * (BatchType::WIDTH * TILE);
      UNROLL for (int k = 0; k < BatchType::WIDTH; ++k) row[k] = *reinterpret_cast<const SimdReal*>(values + k * TILE);
    };
    const auto process = [&](int tile, int tile_offset, const SimdReal* row) INLINED {
      const int first_row = minimum(tile, last + 1) * TILE + tile_offset;  // a tile past the segment has an empty mask
      const auto index = lane_indices<Real>() + first_row;
      if constexpr (BatchType::IS_LINKED) visit(first_row, row, logical_and(index >= begin, index < end));
      else visit(first_row, row, index < end);
    };
    SimdReal rows[LOOKAHEAD + 1][BatchType::WIDTH + 1];
    if constexpr (TILES_AHEAD == 1) {
      for (int tile = first; tile < end_tile; tile += stride)
        for (int part = 0; part < PARTS; ++part)
          load(tile, part * LANES, rows[0]), process(tile, part * LANES, rows[0]);
    } else if constexpr (LOOKAHEAD > 1) {
      NO_UNROLL for (int tile = first; tile < end_tile; tile += LOOKAHEAD * stride) {
        UNROLL for (int a = 0; a < LOOKAHEAD; ++a) load(tile + a * stride, Subgroup::rank(), rows[a]);
        UNROLL for (int a = 0; a < LOOKAHEAD; ++a) process(tile + a * stride, Subgroup::rank(), rows[a]);
      }
    } else if (first < end_tile) {
      load(first, Subgroup::rank(), rows[1]);
      NO_UNROLL for (int tile = first; tile < end_tile; tile += stride) {
        UNROLL for (int k = 0; k < BatchType::WIDTH; ++k) rows[0][k] = rows[1][k];
        load(tile + stride, Subgroup::rank(), rows[1]), process(tile, Subgroup::rank(), rows[0]);
      }
    }
  }
};

enum Role { SAMPLED = 1, ALWAYS_ON = 2, ANY_ROLE = 3 };

// Calls visit(batch_type, rows) for each batch with this role.
template <int ROLE, class F> FUNCTION void for_each_term(const SolverContext& context, F visit) {
  for_each(BatchTypes{}, [&](auto batch_type) INLINED {
    using BatchType = decltype(batch_type);
    if constexpr (ROLE & (BatchType::IS_SAMPLED ? SAMPLED : ALWAYS_ON))
      for (int index = BatchType::FIRST_TERM; index < BatchType::END_TERM; ++index)
        visit(batch_type, Rows<BatchType>(context, index));
  });
}

template <int N, class T> FUNCTION T dot(const T* a, const T* b) {
  T sum = a[0] * b[0];
  UNROLL for (int k = 1; k < N; ++k) sum += a[k] * b[k];
  return sum;
}

// The loss of a squared residual, and its derivative, which is the row's weight.
template <class BatchType, class T> FUNCTION void apply_loss(T square, double scale, T& loss, T& weight) {
  const ScalarOf<T> parameter = scale;
  T values[2];
  BatchType::compute_loss(&square, &parameter, values);
  loss = values[0], weight = values[1];
}
