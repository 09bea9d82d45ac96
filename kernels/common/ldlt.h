// Solves normal equations held as the packed lower triangle of [r J]' [r J]: index 0 is the residual and index k is
// unknown k - 1, so the cost and the gradient are reduced with the matrix. Executor is SingleThread (numbers or lanes)
// or Team.

FUNCTION constexpr int triangle(int rows) { return rows * (rows + 1) / 2; }
FUNCTION constexpr int entry(int row, int column) { return triangle(row) + column; }
FUNCTION int symmetric_entry(int i, int j) { return entry(maximum(i, j), minimum(i, j)); }

FUNCTION int row_of_entry(int k) {
  const int row = (math::sqrt(8.0f * k + 1) - 0.99f) / 2;
  return row - (triangle(row) > k);
}

// Register-resident versions of the two functions below, for a team of several subgroups: see cuda/ldlt.h.
template <class Executor> struct RegisterLdlt;
template <class Executor> struct TiledLdlt;
constexpr int MAX_UNTILED_ENTRIES = triangle(65);

// Eliminates the unknowns from index `last` down to retained + 1, which leaves the Schur complement of the first
// `retained` at the front. inverse[k] is set to 1 / pivot, or to 0 if the pivot is not above noise[k], so that a
// singular direction has a zero step.
template <class Executor, class T, int ENTRIES>
FUNCTION void eliminate(T (&A)[ENTRIES], T* inverse, const T* noise, int last, int retained = 0) {
  if constexpr (Executor::SIZE > 1 && ENTRIES > MAX_UNTILED_ENTRIES)
    return TiledLdlt<Executor>::eliminate(A, inverse, noise, last, retained);
  else if constexpr (Executor::SIZE > 1) return RegisterLdlt<Executor>::eliminate(A, inverse, noise, last, retained);
  UNROLL_IF_KNOWN for (int k = last; k > retained; --k) {
    const T* pivot_row = A + triangle(k);
    const T scale = select(pivot_row[k] > noise[k], ScalarOf<T>(1) / pivot_row[k], ScalarOf<T>(0));
    inverse[k] = scale;
    UNROLL_IF_KNOWN for (int i = 0; i < k; ++i) {
      const T factor = pivot_row[i] * scale;
      if constexpr (ENTRIES > MAX_UNTILED_ENTRIES) {
        if (factor == 0) continue;
      }
      T* __restrict__ row = A + triangle(i);
      UNROLL_IF_KNOWN for (int j = 0; j <= i; ++j) row[j] -= factor * pivot_row[j];
    }
  }
}

// Fills step[known + 1 .. last] after `eliminate`, given step[1 .. known].
template <class Executor, class T, int ENTRIES>
FUNCTION void back_substitute(const T (&A)[ENTRIES], const T* inverse, T* step, int last, int known = 0) {
  if constexpr (Executor::SIZE > 1) return RegisterLdlt<Executor>::back_substitute(A, inverse, step, last, known);
  UNROLL_IF_KNOWN for (int i = known + 1; i <= last; ++i) {
    T sum = A[entry(i, 0)];
    UNROLL_IF_KNOWN for (int j = 1; j < i; ++j) sum += A[entry(i, j)] * step[j];
    step[i] = -sum * inverse[i];
  }
}

#ifdef __CUDACC__
#include "cuda/ldlt.h"
#include "cuda/tiles.h"
#endif
