// CUDA's counterpart of cpu.h: one pixel per thread, so that a warp holds a patch in its registers.
constexpr int SIMD_WIDTH = 1;
using SimdFloat = float;

#define UNROLL_PATCH UNROLL
#define UNROLL_LARGE_BODY UNROLL

FUNCTION SimdFloat get_lane_offsets() { return 0; }
FUNCTION SimdFloat load_simd(const float* pixels) { return *pixels; }

// All threads get a bit-identical sum, so a branch on it never diverges within a warp.
template <class Group = Warp> FUNCTION float reduce_sum(SimdFloat value) {
  return Group::SIZE > 1 ? Warp::reduce_sum(value) : value;
}

FUNCTION float reduce_max(SimdFloat value) {
  UNROLL for (int step = Warp::SIZE / 2; step; step /= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, step));
  return value;
}

FUNCTION float read_from_thread(float value, int rank) { return __shfl_sync(~0u, value, rank); }

FUNCTION void gather_neighbors(const float* pixels, int stride, SimdFloat& x, SimdFloat& y, SimdFloat (&neighbors)[4]) {
  const int column = x, row = y;
  x -= column;
  y -= row;
  pixels += row * stride + column;
  neighbors[0] = pixels[0], neighbors[1] = pixels[1], neighbors[2] = pixels[stride], neighbors[3] = pixels[stride + 1];
}

template <class F> FUNCTION void for_each_pixel(int left, int top, int right, int bottom, const Grid& grid, F visit) {
  const unsigned width = maximum(right - left, 0), count = width * maximum(bottom - top, 0);
  UNROLL_ROWS for (unsigned k = grid.block * Team::SIZE + Team::rank(); k < count; k += grid.blocks * Team::SIZE)
      visit(left + int(k % width), top + int(k / width));
}
