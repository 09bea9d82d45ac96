// The search strategy for point-to-point matches. A rigid motion preserves distances, so the inliers are a clique of
// the pairwise consistency graph. Each attempt grows cliques greedily in a bounded subset, and runs GNC on the largest
// remaining one.
#include "registration/gnc.h"

constexpr int WORDS = MAX_SUBSET_SIZE / 32;

FUNCTION int count_bits(unsigned bits) {
  bits -= bits >> 1 & 0x55555555u;
  bits = (bits & 0x33333333u) + (bits >> 2 & 0x33333333u);
  return ((bits + (bits >> 4)) & 0x0f0f0f0fu) * 0x01010101u >> 24;
}

FUNCTION int find_lowest_bit(unsigned bits) { return count_bits(~bits & (bits - 1)); }

// Stored in the workspace, since it exceeds a block's shared memory.
struct Graph {
  Real points[6][MAX_SUBSET_SIZE];  // source, then target
  Real pruned[6 * MAX_SUBSET_SIZE];
  unsigned adjacency[MAX_SUBSET_SIZE][WORDS];
};
static_assert(sizeof(Graph) <= PRUNING_BYTES);

struct Strategy {
  static constexpr bool USES_GUESS = true, STOPS_ON_REPEAT = false;
  WeightedProblem weighted;
  unsigned untried[WORDS], members[WORDS], retained[WORDS];
  int size, best_support;

  FUNCTION void solve(WeightedProblem& weighted) {
    if (Team::rank() == 0) Model::solve(weighted.form, weighted.linear);
  }

  // Draws one row of each stratum, a finite one if possible. With a quality ranking, better rows get smaller strata.
  static FUNCTION void draw_subset(const SolverContext& context, Graph& graph, int size) {
    const Rows<BatchType0> rows(context, 0);
    const int* ranking = static_cast<const int*>(context.arguments.ranking);
    const int count = rows.term.count;
    const auto get_stratum_start = [&](int k) INLINED {
      const double fraction = double(k) / size;
      return k + int((count - size) * (ranking ? fraction * fraction * fraction : fraction));
    };
    for (int k = Team::rank(); k < (size + 31) / 32 * 32; k += Team::SIZE) {
      const int begin = get_stratum_start(k), length = k < size ? get_stratum_start(k + 1) - begin : 0;
      const int first = random_index(hash_bits(context.options.seed, k), length);
      Real values[6] = {Real(NOT_A_NUMBER)};
      for (int tried = 0; tried < length && !is_finite(dot<6>(values, values)); ++tried) {
        const int position = begin + (first + tried) % length;
        const int row = ranking ? ranking[1LL * context.problem * count + position] : position;
        UNROLL for (int c = 0; c < 6; ++c) values[c] = rows.at(row, c);
      }
      UNROLL for (int c = 0; c < 6; ++c) graph.points[c][k] = values[c];
    }
    Team::sync();
  }

  // Two matches are consistent if their distances differ by at most about one threshold. Two thresholds would accept
  // every pair of inliers, but far more outliers. Nearly coincident points are excluded, since duplicates would be
  // consistent.
  static FUNCTION void compare_pairs(Graph& graph, int size, Real threshold_sq) {
    using Bits = decltype(lane_indices<Real>());
    constexpr Real ROUNDING = IS_FLOAT32 ? 4e-15 : 1e-32;  // squared, of a coordinate
    for (int first = Team::rank() * LANES; first < size; first += Team::SIZE * LANES) {
      SimdReal values[6];
      UNROLL for (int c = 0; c < 6; ++c) values[c] = *reinterpret_cast<const SimdReal*>(graph.points[c] + first);
      const SimdReal tolerance = 2 * (threshold_sq + ROUNDING * dot<6>(values, values));
      for (int word = 0; word * 32 < size; ++word) {
        Bits bits = {};
        UNROLL_ROWS for (int bit = 0; bit < 32; ++bit) {
          SimdReal difference[6];
          UNROLL for (int c = 0; c < 6; ++c) difference[c] = values[c] - graph.points[c][word * 32 + bit];
          const SimdReal a = dot<3>(difference, difference), b = dot<3>(difference + 3, difference + 3);
          bits |= logical_and((a - b) * (a - b) < tolerance * (a + b), minimum(a, b) > threshold_sq)
                      ? Bits{} + int(1u << bit)
                      : Bits{};
        }
        for (int l = 0; l < LANES; ++l) graph.adjacency[first + l][word] = lane(bits, l);
      }
    }
    Team::sync();
  }

  // Grows clique `number` from its seed by adding matches that are consistent with all members. Returns its size.
  template <class F> FUNCTION int grow_clique(const Graph& graph, int number, unsigned key, F visit) const {
    const int words = (size + 31) / 32;
    unsigned candidates[WORDS];
    int member = number % size, count = 0;
    if (!(untried[member / 32] >> member % 32 & 1)) return 0;
    for (int w = 0; w < words; ++w) candidates[w] = untried[w];
    key = hash_bits(key, number);
    for (int word = random_index(key, words), rotation = key % 32, empty = 0; empty < words;) {
      visit(member), ++count;
      for (int w = 0; w < words; ++w) candidates[w] &= graph.adjacency[member][w];
      for (empty = 0; empty < words && !candidates[word]; ++empty) word = word + 1 < words ? word + 1 : 0;
      member =
          word * 32 +
          (find_lowest_bit(candidates[word] >> rotation | candidates[word] << (32 - rotation) % 32) + rotation) % 32;
    }
    return count;
  }

  // The key is the negated clique size.
  FUNCTION ArgMin find_largest_clique(const Graph& graph, unsigned key) const {
    constexpr int TRIES_PER_SEED = 2;
    ArgMin best = {0, 0};
    for (int number = Team::rank(); number < TRIES_PER_SEED * size && -2 * best.key <= size; number += Team::SIZE)
      best.update(-grow_clique(graph, number, key, [](int) INLINED {}), number);
    return Team::argmin(best);
  }

  // Copies the matches that are consistent with most of the clique. They are centered on its seed, for float32
  // precision.
  FUNCTION int prune(const SolverContext& context, Graph& graph, int clique, int seed) {
    const int words = (size + 31) / 32;
    for (int w = Team::rank(); w < words; w += Team::SIZE) {
      unsigned bits = 0;
      for (int bit = 0; bit < 32 && w * 32 + bit < size; ++bit) {
        int degree = 0;
        for (int v = 0; v < words; ++v) degree += count_bits(graph.adjacency[w * 32 + bit][v] & members[v]);
        bits |= unsigned(3 * degree >= 2 * (clique - 1) || clique < 3) << bit;
      }
      retained[w] = bits, untried[w] &= ~(clique < 3 ? members[w] : bits);
    }
    Team::sync();
    Rows<BatchType0> table(context, 0);
    table.tiles = graph.pruned;
    int count = 0;
    for (int w = 0; w < words; count += count_bits(retained[w++]))
      for (int bit = Team::subgroup() == w % Team::SUBGROUP_COUNT ? Team::Subgroup::rank() : 32; bit < 32;
           bit += Team::Subgroup::SIZE) {
        if (!(retained[w] >> bit & 1)) continue;
        const int position = count + count_bits(retained[w] & ((1u << bit) - 1));
        UNROLL for (int c = 0; c < 6; ++c) table.at(position, c) =
            graph.points[c][w * 32 + bit] - graph.points[c][seed];
      }
    Team::sync();
    return count;
  }

  FUNCTION void propose(const SolverContext& context, int attempt, Proposal& proposal) {
    constexpr int FIRST_SIZE = 128, SUFFICIENT_CLIQUE_SIZE = 32;
    Graph& graph = *reinterpret_cast<Graph*>(context.workspace + context.arguments.slots_offset);
    const int max_size = minimum(context.arguments.sampled_count, MAX_SUBSET_SIZE + 0);
    const unsigned key = hash_bits(~context.options.seed, attempt);
    ArgMin clique;
    // The pairwise comparison dominates the cost, so the subset grows only until it contains a large enough clique.
    for (int target_size = attempt ? size : minimum(FIRST_SIZE, max_size);;
         target_size = minimum(2 * target_size, max_size)) {
      const bool is_new = attempt == 0 || size < target_size;
      Team::sync();
      if (is_new) {
        if (Team::rank() == 0) size = target_size, best_support = 0;
        for (int w = Team::rank(); w < WORDS; w += Team::SIZE) untried[w] = ~0u;
        draw_subset(context, graph, target_size);
        compare_pairs(graph, target_size, context.arguments.terms[0].threshold_sq);
      }
      clique = find_largest_clique(graph, key);
      if (maximum(int(-clique.key), best_support) >= SUFFICIENT_CLIQUE_SIZE || target_size == max_size) break;
    }
    if (Team::rank() == 0) {
      for (int w = 0; w < WORDS; ++w) members[w] = 0;
      grow_clique(graph, clique.index, key, [&](int member) INLINED { members[member / 32] |= 1u << member % 32; });
    }
    Team::sync();
    const int seed = clique.index % size;
    const RowSubset subset = {0, 1, graph.pruned, prune(context, graph, -clique.key, seed)};
    const int steps = run_global_gnc(context, subset, weighted, *this),
              support = compute_residual_stats(context, subset).inliers;
    if (Team::rank() > 0) return;
    double origins[6];
    for (int c = 0; c < 6; ++c) origins[c] = graph.points[c][seed];
    to_world(context.memory.x, origins, proposal.x);
    // The largest clique may be a mirror image, which no pose fits, or a second motion that the subset overrepresents.
    best_support = maximum(best_support, support);
    proposal.steps = steps, proposal.is_exhausted = -clique.key < 0.7 * best_support;
  }
};
