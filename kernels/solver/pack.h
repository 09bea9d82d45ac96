// Packs a problem's arrays, from any memory and precision, into tiles, relative to a local origin.
#include "solver/rows.h"

FUNCTION double read_value(const SolverContext& context, const Source& source, long long row, int k) {
  const long long index = context.problem * source.problem_stride + row * source.stride + k;
  return source.is_double ? static_cast<const double*>(source.data)[index]
                          : static_cast<const float*>(source.data)[index];
}

// The median of a few evenly spaced points. NaN and zero points, which missing depth produces, are skipped.
FUNCTION void find_origin(const SolverContext& context, const Source& source, int count, int origin_row,
                          double* origin) {
  constexpr int POINTS = 7;
  double* points = context.memory.buffer;
  SHORT_LOOP for (int p = Team::rank(); p < POINTS; p += Team::SIZE) {
    const int begin = origin_row < 0 ? 1LL * p * count / POINTS : origin_row,
              end = origin_row < 0 ? (p + 1LL) * count / POINTS : origin_row + 1;
    double point[3], size = 0;
    for (int row = begin; row < end && !(size > 0 && is_finite(size)); ++row) {
      UNROLL for (int k = 0; k < 3; ++k) point[k] = read_value(context, source, row, k);
      size = dot<3>(point, point);
    }
    UNROLL for (int k = 0; k < 3; ++k) points[k * POINTS + p] = size > 0 && is_finite(size) ? point[k] : INF;
  }
  SHORT_LOOP for (int k = Team::rank(); k < 3; k += Team::SIZE) origin[k] = 0;
  Team::sync();
  SHORT_LOOP for (int cell = Team::rank(); cell < 3 * POINTS; cell += Team::SIZE) {
    const double* axis = points + cell / POINTS * POINTS;
    int usable_count = 0, rank = 0;
    UNROLL for (int p = 0; p < POINTS; ++p) {
      usable_count += axis[p] < INF;
      rank += axis[p] < points[cell] || (axis[p] == points[cell] && p < cell % POINTS);
    }
    if (usable_count && rank == usable_count / 2) origin[cell / POINTS] = points[cell];
  }
  Team::sync();
}

// All batches share the origins. They come from the sampled row `origin_row`, or else from the longest batch.
FUNCTION void find_origins(const SolverContext& context) {
  const int origin_row = context.arguments.origin_row;
  const Term* owner = context.arguments.terms;
  for_each_term<ANY_ROLE>(context, [&](auto batch_type, auto rows) INLINED {
    const Term& term = rows.term;
    if (origin_row < 0 ? term.count > owner->count : batch_type.IS_SAMPLED && term.first <= origin_row) owner = &term;
  });
  for_each_term<ANY_ROLE>(context, [&](auto batch_type, auto rows) INLINED {
    if (&rows.term != owner) return;
    for_each(typename decltype(batch_type)::Columns{}, [&](auto column) INLINED {
      using Column = decltype(column);
      if constexpr (Column::ORIGIN >= 0) {
        const Source source = context.arguments.sources[owner->first_source + Column::INDEX];
        find_origin(context, source, owner->count, origin_row - owner->first, context.memory.origins + Column::ORIGIN);
      }
    });
  });
}

template <class Input, class Column, class BatchType>
FUNCTION void pack_column(const SolverContext& context, const Rows<BatchType>& rows, const Source& source, int block,
                          int blocks) {
  using Number = typename BatchType::Number;
  const Input* data = static_cast<const Input*>(source.data) + context.problem * source.problem_stride;
  const int *order = static_cast<const int*>(rows.term.order), *index = static_cast<const int*>(source.index);
  const int stride = BatchType::HAS_GATHER ? source.stride : Column::WIDTH;
  const double* origin = context.memory.origins + maximum(Column::ORIGIN + 0, 0);
  const double x = origin[0], y = origin[1], z = origin[2];
  Number* packed = rows.tiles + Column::OFFSET * TILE;
  const auto load = [&](long long row, int k) INLINED {
    if constexpr (BatchType::IS_LINKED) row = order[row];
    if constexpr (BatchType::HAS_GATHER) row = index ? index[row] : row;
    return data[row * stride + k];
  };
  const auto store = [&](long long tile, int row, int k, Input value) INLINED {
    Number& cell = packed[(tile * BatchType::WIDTH + k) * TILE + row];
    if constexpr (Column::ORIGIN >= 0) cell = value - (k == 0 ? x : k == 1 ? y : z);
    else cell = value;
  };
  Team::copy_cells<Column::WIDTH>(rows.term.count, block, blocks, load, store);
}

// Small columns are assigned to different blocks, so that their slow reads of host memory overlap.
FUNCTION void pack_columns(const SolverContext& context, int packer_count) {
  int next_block = 0;
  for_each_term<ANY_ROLE>(context, [&](auto batch_type, auto rows) INLINED {
    for_each(typename decltype(batch_type)::Columns{}, [&](auto column) INLINED {
      using Column = decltype(column);
      if constexpr (!Column::SHARED) {
        const Source& source = context.arguments.sources[rows.term.first_source + Column::INDEX];
        const int block = context.grid.block - next_block + (context.grid.block < next_block ? packer_count : 0);
        const long long block_count = (1LL * rows.term.count * Column::WIDTH + Team::SIZE - 1) / Team::SIZE;
        if (block_count < packer_count)
          next_block += block_count - (next_block + block_count >= packer_count ? packer_count : 0);
        if (block >= block_count && Team::SIZE > 1) return;
        if (source.is_double) pack_column<double, Column>(context, rows, source, block, packer_count);
        else pack_column<float, Column>(context, rows, source, block, packer_count);
      }
    });
  });
}

// Calls visit(source, packed values, width) for each array that is shared by a batch's rows.
template <class F> FUNCTION void for_each_shared(const SolverContext& context, F visit) {
  for_each_term<ANY_ROLE>(context, [&](auto batch_type, auto rows) INLINED {
    for_each(typename decltype(batch_type)::Columns{}, [&](auto column) INLINED {
      if constexpr (column.SHARED)
        visit(context.arguments.sources[rows.term.first_source + column.INDEX], rows.shared + column.OFFSET,
              column.WIDTH);
    });
  });
}

// On a GPU each thread locates its value before it loads, so that all loads from host memory overlap.
FUNCTION void pack_shared(const SolverContext& context, int block, int blocks) {
  if constexpr (Team::SIZE == 1) {
    if (block > 0) return;
    for_each_shared(context, [&](const Source& source, auto* packed, int width) INLINED {
      NO_UNROLL for (int k = 0; k < width; ++k) packed[k] = read_value(context, source, 0, k);
    });
  } else {
    SHORT_LOOP for (int cell = block * Team::SIZE + Team::rank(); cell < SHARED_CELLS; cell += blocks * Team::SIZE) {
      const Source* from;
      void* to;
      int k, size, first = 0;
      for_each_shared(context, [&](const Source& source, auto* packed, int width) INLINED {
        if (cell >= first) from = &source, to = packed, size = sizeof(*packed), k = cell - first;
        first += width;
      });
      const double value = read_value(context, *from, 0, k);
      if (size == 8) static_cast<double*>(to)[k] = value;
      else static_cast<float*>(to)[k] = value;
    }
  }
}

// Packs the tiles for the whole grid, and writes the initial state to `start` and `x`. Host memory is slow with many
// readers, so the first blocks pack, the last prepares the initial state, and the rest wait.
FUNCTION void pack(SolverContext& context) {
  SharedMemory& memory = context.memory;
  const Grid& grid = context.grid;
  const int packer_count = minimum(context.arguments.packer_count, grid.blocks);
  const bool has_start = grid.block == grid.blocks - 1;
  double* published_start = reinterpret_cast<double*>(context.workspace + context.arguments.start_offset);
  const double* start =
      static_cast<const double*>(context.arguments.start) + context.problem * context.get_ambient_size();
  SHORT_LOOP for (int k = Team::SIZE - 1 - Team::rank(); has_start && k < context.get_ambient_size(); k += Team::SIZE)
      memory.start[k] = start[k];
  if constexpr (IS_CENTERED) {
    if (has_start || grid.block < packer_count) find_origins(context);
  }
  if (grid.block < packer_count)
    pack_columns(context, packer_count), pack_shared(context, packer_count - 1 - grid.block, packer_count);
  if (has_start) {
    Team::sync();
    context.for_each_state([&](auto group, int offset, int) INLINED {
      // Twice, for poses that were given with few decimals.
      NO_UNROLL for (int pass = 0; pass < 2; ++pass) group.normalize(memory.start + offset, memory.start + offset);
      if constexpr (IS_CENTERED) to_local(memory.start, memory.origins, memory.start);
    });
    SHORT_LOOP for (int k = Team::rank(); k < context.get_ambient_size(); k += Team::SIZE) published_start[k] =
        memory.start[k];
  }
  grid.sync();
  SHORT_LOOP for (int k = Team::rank(); k < context.get_ambient_size(); k += Team::SIZE) memory.x[k] = memory.start[k] =
      published_start[k];
  Team::sync();
}
