// A team's state while it solves one problem. The generated code before this file describes the problem: its
// BatchTypes, its StateGroups (consecutive free states on one manifold), and the sizes used below.
#include "common/grid.h"
#include "common/ldlt.h"

using SimdReal = Lanes<Real>;
constexpr int LANES = LANES_OF<SimdReal>;
constexpr bool IS_FLOAT32 = sizeof(Real) == 4;

// A pivot below this fraction of its diagonal entry is rounding noise.
template <class Number> constexpr double PIVOT_NOISE = sizeof(Number) == 4 ? 4e-6 : 1e-13;

struct CostTotals {
  double inliers, inlier_cost, always_on_cost, skipped;  // costs are sums of losses; skipped counts unusable rows
  double inlier_squares;                                 // before any loss
  double saved_squares, saved_cost;                      // what the inliers would cost as outliers
  double always_on_residuals;

  // The first two omit a constant: the cost of all sampled rows as outliers.
  FUNCTION double get_objective() const { return inlier_cost - saved_cost + always_on_cost; }
  FUNCTION double get_msac() const { return inlier_squares - saved_squares; }
  FUNCTION double get_cost() const { return inlier_cost + always_on_cost; }
};

struct System {
  CostTotals totals;
  double noise[MAX_D + 1];
  double A[triangle(MAX_D + 1)];

  FUNCTION double* begin() { return reinterpret_cast<double*>(this); }
  static FUNCTION int get_length(int dimension) { return sizeof(CostTotals) / 8 + MAX_D + 1 + triangle(dimension + 1); }

  // A negative index belongs to a constant state.
  FUNCTION void add(int i, int j, double value, double relative_noise) {
    if (i < 0 || j < 0) return;
    A[symmetric_entry(i, j)] += value;
    if (i == j) noise[i] += relative_noise * value;
  }
};

// A row that has been differentiated column-parallel, but not yet added to the system.
struct QueuedRow {
  CostTotals row_totals;
  double weight;
  int table, product, residual_count, tangent_size;
  short indices[MAX_FACTOR_TANGENT_SIZE + 1];     // the system's index for each column of [J r]
  bool is_gated, requires_jacobian, passes_gate;  // passes_gate depends only on the residual
};
constexpr int MAX_QUEUED_ROWS = 48;

// Shared memory on CUDA. A barrier must separate a write of a field from reads by other threads.
struct SharedMemory {
  System system;
  double inverse[MAX_D + 1], step[MAX_D + 1];
  double start[MAX_AMBIENT_SIZE], x[MAX_AMBIENT_SIZE], previous[MAX_AMBIENT_SIZE];
  double origins[6];
  double anchor[MAX_AMBIENT_SIZE], mu;  // the state and the parameter that define the GNC weights
  alignas(sizeof(Lanes<double>)) double buffer[BUFFER_SIZE];
  QueuedRow queued[MAX_QUEUED_ROWS];
  unsigned row_flags[MAX_QUEUED_ROWS];
  double costs[MAX_RECORDED_COSTS];
  int sample_indices[MAX_SAMPLE];
  int inlier_sample[SMALL_SAMPLE_SIZE], inlier_sample_size;  // random inliers at the solution
};

struct SolverContext {
  const Arguments& arguments;
  const Options& options;
  SharedMemory& memory;
  Grid grid;
  int problem;
  char* workspace;
  bool is_classifier = false;  // this team only classifies; another checks and reports the state

  // A launch solves one problem on all blocks, or one problem per block.
  FUNCTION SolverContext(const Arguments& arguments, SharedMemory& memory, int block, int blocks)
      : arguments(arguments),
        options(arguments.options),
        memory(memory),
        problem(arguments.problem_count > 1 ? block : 0) {
    workspace = static_cast<char*>(arguments.workspace) + problem * arguments.workspace_stride;
    const bool is_single_team = arguments.problem_count > 1;
    grid = {is_single_team ? 0 : block, is_single_team ? 1 : blocks, reinterpret_cast<unsigned*>(workspace),
            reinterpret_cast<double*>(workspace + arguments.partial_offset), sizeof(System) / 8};
  }

  FUNCTION int get_dimension() const { return FIXED_LAYOUT ? MAX_D : arguments.dimension; }
  FUNCTION int get_ambient_size() const { return FIXED_LAYOUT ? MAX_AMBIENT_SIZE : arguments.ambient_size; }
  FUNCTION double* get_result() const {
    return static_cast<double*>(arguments.result) + problem * arguments.result_stride;
  }

  // Calls visit(group, ambient offset, tangent offset) for each free state, one state per thread.
  template <class F> FUNCTION void for_each_state(F visit) const {
    int offset = 0, tangent_offset = 1;
    for_each(StateGroups{}, [&](auto group) INLINED {
      using Group = decltype(group);
      const int count = arguments.free_counts[Group::INDEX];
      if (Team::subgroup() == Group::INDEX % Team::SUBGROUP_COUNT)
        NO_UNROLL for (int k = Team::Subgroup::rank(); k < count; k += Team::Subgroup::SIZE)
            visit(group, offset + k * Group::AMBIENT_SIZE, tangent_offset + k * Group::DIMENSION);
      offset += count * Group::AMBIENT_SIZE, tangent_offset += count * Group::DIMENSION;
    });
    Team::sync();
  }
};

template <class To, class From> FUNCTION void copy(To* to, const From* from, int count) {
  SHORT_LOOP for (int k = Team::rank(); k < count; k += Team::SIZE) to[k] = from[k];
  Team::sync();
}
