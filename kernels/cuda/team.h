// CUDA's team: a block of THREADS threads with one lane each. Its subgroups are warps.
#define FUNCTION __device__ __forceinline__
#define INLINED
#define OUT_OF_LINE __device__ __noinline__
#define UNROLL _Pragma("unroll")
#define UNROLL_IF_KNOWN _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
// For a loop that a whole team shares, which therefore has one or two iterations per thread.
#define SHORT_LOOP NO_UNROLL
#define UNROLL_ROWS _Pragma("unroll 4")
#define NOT_A_NUMBER __longlong_as_double(0x7ff8000000000000LL)
#define INF __longlong_as_double(0x7ff0000000000000LL)

// To hide memory latency, loops load this many tiles before they use the first.
constexpr int TILES_AHEAD = 4;

template <class Number> using Lanes = Number;
template <class T> using ScalarOf = T;
template <class T> FUNCTION T lane(T value, int) { return value; }
template <class T, class V> FUNCTION void set_lane(T& target, int, V value) { target = value; }

namespace math::on_numbers {
using ::atan2, ::cbrt, ::cos, ::exp, ::log, ::sin, ::sqrt;
}

#include "common/math.h"
#include "cuda/math.h"

FUNCTION void store_flags(unsigned char* flags, bool flag) { *flags = flag; }

struct Warp {
  static constexpr int SIZE = 32, SUBGROUP_COUNT = 1;
  using Subgroup = Warp;
  static FUNCTION int rank() { return threadIdx.x % SIZE; }
  static FUNCTION int subgroup() { return 0; }
  static FUNCTION void sync() { __syncwarp(); }

  template <class T> static FUNCTION T reduce_sum(T value) {
    UNROLL for (int step = SIZE / 2; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
    return value;
  }

  // Thread k gets the sum of values[k], in 31 shuffles where separate sums would take 160.
  template <int HALF = SIZE / 2, class T> static FUNCTION T reduce_transposed(T (&values)[SIZE]) {
    const bool upper = rank() & HALF;
    UNROLL for (int k = 0; k < HALF; ++k) {
      const T retained = upper ? values[k + HALF] : values[k], sent = upper ? values[k] : values[k + HALF];
      values[k] = retained + __shfl_xor_sync(~0u, sent, HALF);
    }
    if constexpr (HALF > 1) return reduce_transposed<HALF / 2>(values);
    else return values[0];
  }

  // Calls consume(k, the warp's sum of values[k]) once for each k, on one thread.
  template <int FIRST = 0, class T, int N, class F> static FUNCTION void sum(T (&values)[N], F consume) {
    T local = 0;
    if constexpr (N - FIRST <= 6) {
      UNROLL for (int k = FIRST; k < N; ++k) if (const T total = reduce_sum(values[k]); rank() == k - FIRST) local =
          total;
    } else {
      T chunk[SIZE];
      UNROLL for (int k = 0; k < SIZE; ++k) chunk[k] = FIRST + k < N ? values[FIRST + k] : T(0);
      local = reduce_transposed(chunk);
    }
    if (FIRST + rank() < N) consume(FIRST + rank(), local);
    if constexpr (FIRST + SIZE < N) sum<FIRST + SIZE>(values, consume);
  }

  static FUNCTION ArgMin argmin(ArgMin local) {
    UNROLL for (int step = SIZE / 2; step; step /= 2)
        local.update(__shfl_xor_sync(~0u, local.key, step), __shfl_xor_sync(~0u, local.index, step));
    return local;
  }
};

// Partial results that the warps of a block exchange.
__shared__ double exchange[THREADS / 32][32];

// Every thread of the block must reach these calls. Each ends with a barrier.
struct Team {
  static constexpr int SIZE = THREADS, SUBGROUP_COUNT = THREADS / Warp::SIZE;
  using Subgroup = Warp;
  static FUNCTION int rank() { return threadIdx.x; }
  static FUNCTION int subgroup() { return threadIdx.x / Warp::SIZE; }
  static FUNCTION void sync() { __syncthreads(); }

  template <class T> static FUNCTION T reduce_lanes(T value) { return value; }

  // Calls consume(k, the team's sum of values[k]) once for each k, on one thread.
  template <class T, int N, class F> static FUNCTION void sum(T (&values)[N], F consume) {
    UNROLL for (int first = 0; first < N; first += Warp::SIZE) {
      if constexpr (N <= 6) {
        UNROLL for (int k = 0; k < N; ++k) {
          const T part = Warp::reduce_sum(values[k]);
          if (Warp::rank() == k) exchange[subgroup()][k] = part;
        }
      } else {
        T chunk[Warp::SIZE];
        UNROLL for (int k = 0; k < Warp::SIZE; ++k) chunk[k] = first + k < N ? values[first + k] : T(0);
        exchange[subgroup()][Warp::rank()] = Warp::reduce_transposed(chunk);
      }
      sync();
      if (rank() < minimum(Warp::SIZE + 0, N - first)) {
        double total = 0;
        UNROLL for (int warp = 0; warp < SUBGROUP_COUNT; ++warp) total += exchange[warp][rank()];
        consume(first + rank(), total);
      }
      sync();
    }
  }

  template <class T> static FUNCTION T reduce_sum(T value) {
    value = Warp::reduce_sum(value);
    if (Warp::rank() == 0) exchange[subgroup()][0] = value;
    sync();
    double total = 0;
    UNROLL for (int warp = 0; warp < SUBGROUP_COUNT; ++warp) total += exchange[warp][0];
    sync();
    return total;
  }

  static FUNCTION ArgMin argmin(ArgMin local) {
    local = Warp::argmin(local);
    if (Warp::rank() == 0) *reinterpret_cast<ArgMin*>(exchange[subgroup()]) = local;
    sync();
    UNROLL for (int warp = 0; warp < SUBGROUP_COUNT; ++warp) {
      const ArgMin other = *reinterpret_cast<ArgMin*>(exchange[warp]);
      local.update(other.key, other.index);
    }
    sync();
    return local;
  }

  // Returns this thread's position in a list that holds `count` items, and adds all selected threads to the count.
  static FUNCTION int append(bool is_selected, int& count) {
    const unsigned ballot = __ballot_sync(~0u, is_selected);
    int* counts = reinterpret_cast<int*>(exchange);
    if (Warp::rank() == 0) counts[subgroup()] = __popc(ballot);
    sync();
    int position = count + __popc(ballot & ((1u << Warp::rank()) - 1));
    UNROLL for (int warp = 0; warp < SUBGROUP_COUNT; ++warp) count += counts[warp],
        position += warp < subgroup() ? counts[warp] : 0;
    sync();
    return position;
  }

  // Workers get interleaved items, so that memory accesses coalesce.
  static FUNCTION Span partition(int begin, int end, int worker, int workers) { return {begin + worker, end, workers}; }

  // Calls store(row / 32, row % 32, k, load(row, k)) for this team's part of a table. Loads are issued ahead of their
  // stores to hide their latency.
  template <int WIDTH, class Load, class Store>
  static FUNCTION void copy_cells(int rows, int block, int blocks, Load load, Store store) {
    const long long cells = 1LL * rows * WIDTH, stride = blocks * SIZE;
    long long cell = block * SIZE + rank();
    const auto store_cell = [&](long long position, auto value) {
      store(int(position / WIDTH / 32), int(position / WIDTH % 32), int(position % WIDTH), value);
    };
    if constexpr (WIDTH <= 16) {
      constexpr int LOOKAHEAD = 8;
      NO_UNROLL for (; cell + (LOOKAHEAD - 1) * stride < cells; cell += LOOKAHEAD * stride) {
        decltype(load(0, 0)) values[LOOKAHEAD];
        UNROLL for (int a = 0; a < LOOKAHEAD; ++a) values[a] =
            load(int((cell + a * stride) / WIDTH), int((cell + a * stride) % WIDTH));
        UNROLL for (int a = 0; a < LOOKAHEAD; ++a) store_cell(cell + a * stride, values[a]);
      }
    }
    NO_UNROLL for (; cell < cells; cell += stride) store_cell(cell, load(int(cell / WIDTH), int(cell % WIDTH)));
  }

  static FUNCTION void prefetch(const void* global) { asm volatile("prefetch.L1 [%0];" ::"l"(global)); }

  // Returns the bits that were newly set.
  static FUNCTION unsigned set_bits(unsigned* word, unsigned bits) { return bits & ~atomicOr(word, bits); }

  static FUNCTION unsigned arrive(unsigned* counter, unsigned amount) {
    __threadfence();
    return atomicAdd(counter, amount);
  }
  static FUNCTION unsigned poll(unsigned* counter) { return *static_cast<volatile unsigned*>(counter); }
  static FUNCTION void acquire() { __threadfence(); }
};
