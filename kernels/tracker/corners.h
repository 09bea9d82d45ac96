// Shi-Tomasi corners, one per tile. They are detected on level 1, where slanted lines show no aliasing.

constexpr int LEVEL_1_TILE_SIDE = TILE_SIDE_PX / 2;
constexpr int CORNER_MARGIN = 5;  // pixels of level 1 at the image border that have no score

// The smaller eigenvalue of the structure tensor, or 0 for an edge or a textureless patch.
FUNCTION float compute_corner_score(float xx, float xy, float yy) {
  const float min_eigenvalue = (xx + yy - square_root(square(xx - yy) + 4 * xy * xy)) / 2;
  return min_eigenvalue > MIN_CORNER_SCORE + MIN_CORNER_ISOTROPY * (xx + yy) ? min_eigenvalue : 0;
}

// Planes 0 to 2 hold the gradient products, filtered along rows. Plane 3 holds the scores.
FUNCTION float* get_corner_plane(const Arguments& arguments, int plane) {
  const int plane_size = arguments.left.strides[1] * arguments.tile_rows * LEVEL_1_TILE_SIDE;
  return static_cast<float*>(arguments.corner_planes) + plane * plane_size;
}

FUNCTION void sum_gradient_products(const Arguments& arguments, const Grid& grid) {
  const Level level = get_level(arguments.left, arguments.left.pyramid, 1);
  float *xx = get_corner_plane(arguments, 0), *xy = get_corner_plane(arguments, 1),
        *yy = get_corner_plane(arguments, 2);
  for_each_pixel(3, 1, level.width - 3, level.height - 1, grid, [=](int x, int y) INLINED {
    const int index = y * level.stride + x;
    float sum_xx = 0, sum_xy = 0, sum_yy = 0;
    UNROLL for (int k = -2; k <= 2; ++k) {
      const float* p = level.pixels + index + k;
      const float grad_x = p[1] - p[-1], grad_y = p[level.stride] - p[-level.stride], weight = 3 - (k < 0 ? -k : k);
      sum_xx += weight * grad_x * grad_x, sum_xy += weight * grad_x * grad_y, sum_yy += weight * grad_y * grad_y;
    }
    xx[index] = sum_xx, xy[index] = sum_xy, yy[index] = sum_yy;
  });
}

FUNCTION void score_corners(const Arguments& arguments, const Grid& grid) {
  const Level level = get_level(arguments.left, arguments.left.pyramid, 1);
  const float *xx = get_corner_plane(arguments, 0), *xy = get_corner_plane(arguments, 1);
  const float* yy = get_corner_plane(arguments, 2);
  float* scores = get_corner_plane(arguments, 3);
  const int stride = level.stride, right = level.width - CORNER_MARGIN, bottom = level.height - CORNER_MARGIN;
  for_each_pixel(CORNER_MARGIN, CORNER_MARGIN, right, bottom, grid, [=](int x, int y) INLINED {
    const auto filter_column = [=](const float* plane) INLINED {
      const float* p = plane + y * stride + x;
      return (p[-2 * stride] + p[2 * stride] + 2 * (p[-stride] + p[stride]) + 3 * p[0]) * (1.f / (4 * 81));
    };
    scores[y * stride + x] = compute_corner_score(filter_column(xx), filter_column(xy), filter_column(yy));
  });
}

// Moves a peak to the intersection of its edges (Foerstner), the only point that a scale error does not displace.
// The score is that of the whole flow patch, since a weak corner next to a strong edge would drift along the edge.
FUNCTION Corner refine_corner(Level level, Vec2 peak) {
  constexpr float MAX_DISPLACEMENT = LEVEL_1_TILE_SIDE / 2;
  Vec2 center = peak;
  for (int iteration = 0; iteration < CORNER_MAX_ITERATIONS; ++iteration) {
    const int left = center.x - FlowPatch::RADIUS + 0.5f, top = center.y - FlowPatch::RADIUS + 0.5f;
    if (left < 1 || top < 1 || left > level.width - 10 || top > level.height - 10) break;
    SimdFloat xx = {}, xy = {}, yy = {}, rhs_x = {}, rhs_y = {}, sum_x = {}, sum_y = {};
    UNROLL for (int k = 0; k < FlowPatch::VECTOR_COUNT; ++k) {
      const float* p = level.pixels + top * level.stride + left + FlowPatch::get_offset(k, level.stride);
      const SimdFloat grad_x = load_simd(p + 1) - load_simd(p - 1);
      const SimdFloat grad_y = load_simd(p + level.stride) - load_simd(p - level.stride);
      const SimdFloat grad_radial = grad_x * FlowPatch::get_x(k) + grad_y * FlowPatch::get_y(k);
      xx += grad_x * grad_x, xy += grad_x * grad_y, yy += grad_y * grad_y;
      rhs_x += grad_x * grad_radial, rhs_y += grad_y * grad_radial, sum_x += grad_x, sum_y += grad_y;
    }
    const float a = reduce_sum(xx), b = reduce_sum(xy), c = reduce_sum(yy);
    const Vec2 step = inverse({a, b, b, c}) * Vec2{reduce_sum(rhs_x), reduce_sum(rhs_y)};
    center = Vec2{left + FlowPatch::RADIUS, top + FlowPatch::RADIUS} + step;
    if (!(squared_norm(center - peak) < square(MAX_DISPLACEMENT))) break;
    if (maximum(square(step.x), square(step.y)) > square(CORNER_TOLERANCE_PX)) continue;
    // The mean gradient is removed: matching is invariant to a brightness offset, so a ramp constrains nothing.
    const float u = reduce_sum(sum_x) / 8, v = reduce_sum(sum_y) / 8;
    const float score = compute_corner_score((a - u * u) / 256, (b - u * v) / 256, (c - v * v) / 256);
    return {score, center * 2 + Vec2{0.5f, 0.5f}};
  }
  return {};
}

// The highest local maximum of a tile's scores. A tie goes to the last one.
FUNCTION Corner find_best_corner(const Arguments& arguments, int tile) {
  using TilePatch = Patch<LEVEL_1_TILE_SIDE>;
  const int stride = arguments.left.strides[1];
  const int left = tile % arguments.tile_columns * LEVEL_1_TILE_SIDE;
  const int top = tile / arguments.tile_columns * LEVEL_1_TILE_SIDE;
  const float* scores = get_corner_plane(arguments, 3) + top * stride + left;
  const auto get_row_max = [](const float* p)
                               INLINED { return maximum(maximum(load_simd(p - 1), load_simd(p)), load_simd(p + 1)); };
  TilePatch peaks;
  SimdFloat max_scores = splat(0), max_indices = splat(0);
  UNROLL for (int k = 0; k < TilePatch::VECTOR_COUNT; ++k) {
    const float* p = scores + TilePatch::get_offset(k, stride);
    const SimdFloat local_max = maximum(maximum(get_row_max(p - stride), get_row_max(p)), get_row_max(p + stride));
    peaks[k] = load_simd(p) >= local_max ? load_simd(p) : splat(0);
    max_scores = maximum(max_scores, peaks[k]);
  }
  const float score = reduce_max(max_scores);
  UNROLL for (int k = 0; k < TilePatch::VECTOR_COUNT; ++k) {
    max_indices = peaks[k] == score ? get_lane_offsets() + float(TilePatch::get_index(k)) : max_indices;
  }
  const int index = reduce_max(max_indices), x = left + index % LEVEL_1_TILE_SIDE, y = top + index / LEVEL_1_TILE_SIDE;
  if (!(score > 0)) return {};
  const Corner corner = refine_corner(get_level(arguments.left, arguments.left.pyramid, 1), {float(x), float(y)});
  return is_inside(arguments.left, corner.pixel, TEMPLATE_MARGIN_PX) ? corner : Corner{};
}

// Each team processes consecutive tiles and writes their corners in one coalesced store to host memory.
FUNCTION void detect_corners(const Arguments& arguments, Corner (&staging)[Team::SUBGROUP_COUNT], const Grid& grid) {
  const int tile_count = arguments.tile_columns * arguments.tile_rows;
  for (int first_tile = grid.block * Team::SUBGROUP_COUNT; first_tile < tile_count;
       first_tile += grid.blocks * Team::SUBGROUP_COUNT) {
    const Corner corner = find_best_corner(arguments, minimum(first_tile + Team::subgroup(), tile_count - 1));
    if (Subgroup::rank() == 0) staging[Team::subgroup()] = corner;
    Team::sync();
    if (Team::rank() < minimum(Team::SUBGROUP_COUNT + 0, tile_count - first_tile))
      static_cast<Corner*>(arguments.corners)[first_tile + Team::rank()] = staging[Team::rank()];
    Team::sync();
  }
}
