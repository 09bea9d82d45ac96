// Translational Lucas-Kanade, invariant to gain and offset. It gives the template alignment its initial guess.

struct Pyramid {
  const CameraBuffers& camera;
  void* pixels;
  FUNCTION Level operator[](int level) const { return get_level(camera, pixels, level); }
};

// The smallest translation that moves a flow patch and its gradient stencil inside the level.
FUNCTION Vec2 compute_border_offset(Level level, Vec2 center) {
  constexpr float MARGIN = FlowPatch::RADIUS + 1.1f;
  const Vec2 last = {level.width - 1 - MARGIN, level.height - 1 - MARGIN};
  return Vec2{clamp(center.x, MARGIN, last.x), clamp(center.y, MARGIN, last.y)} - center;
}

// The correction to `target_pixel` that matches the patch at `source_pixel` under `warp`, or NaN if none does.
FUNCTION Vec2 solve_level_flow(Level source, Level target, Vec2 source_pixel, Vec2 target_pixel, Mat2 warp) {
  // At a border both patches move inward by the same offset, since the flow there is nearly the same.
  Vec2 offset = compute_border_offset(target, target_pixel);
  offset = offset + compute_border_offset(source, source_pixel + offset);
  FlowPatch reference, grad_x, grad_y, observed;
  reference.read_intensity(source, source_pixel + offset, 0);
  grad_x.read_gradient(source, source_pixel + offset, {1, 0});
  grad_y.read_gradient(source, source_pixel + offset, {0, 1});
  const float mean = reference.subtract_mean();
  grad_x.subtract_mean(), grad_y.subtract_mean();
  const float xx = grad_x.dot(grad_x), xy = grad_x.dot(grad_y), yy = grad_y.dot(grad_y);
  const float energy = reference.dot(reference), damping = FLOW_DAMPING * (xx + yy) + FLOW_MIN_DAMPING;
  const Mat2 inverse_hessian = inverse({xx + damping, xy, xy, yy + damping});
  const Vec2 reference_rhs = {reference.dot(grad_x), reference.dot(grad_y)};

  Vec2 translation = {0, 0};
  float correlation = 0;
  for (int iteration = 0; iteration < FLOW_MAX_ITERATIONS; ++iteration) {
    UNROLL_LARGE_BODY for (int k = 0; k < FlowPatch::VECTOR_COUNT; ++k) {
      observed[k] = FlowPatch::sample_warped(target, target_pixel + warp * (offset + translation), warp, k) - mean;
    }
    const float gain = square_root(energy / observed.compute_energy());
    const Vec2 observed_rhs = {observed.dot(grad_x), observed.dot(grad_y)};
    const Vec2 step = inverse_hessian * (reference_rhs - observed_rhs * gain - translation * damping);
    correlation = observed.dot(reference) * gain / energy;
    translation = translation + step;
    if (!(squared_norm(step) > square(FLOW_TOLERANCE_PX))) break;
  }
  return correlation > FLOW_MIN_CORRELATION ? warp * translation : invalid_point();
}

// Refines `target_pixel` from coarse to fine. Returns NaN if `finest_level` has no match.
OUT_OF_LINE Vec2 solve_flow(Pyramid source, Pyramid target, Vec2 source_pixel, Vec2 target_pixel, Mat2 warp,
                            int coarsest_level, int finest_level) {
  const int level_count = minimum(source.camera.level_count, target.camera.level_count);
  for (int level = minimum(coarsest_level, level_count - 1); level >= finest_level; --level) {
    const Vec2 correction = solve_level_flow(source[level], target[level], to_level(source_pixel, level),
                                             to_level(target_pixel, level), warp);
    if (is_finite(correction.x) || level == finest_level) target_pixel = target_pixel + correction * float(1 << level);
  }
  return target_pixel;
}

// Whether the flow from `target_pixel` leads back to `source_pixel`.
FUNCTION bool passes_backward_check(Pyramid source, Pyramid target, Vec2 source_pixel, Vec2 target_pixel, Mat2 warp) {
  const Vec2 backward_pixel = solve_flow(target, source, target_pixel, source_pixel, inverse(warp), 0, 0);
  return squared_norm(backward_pixel - source_pixel) < square(MAX_BACKWARD_ERROR_PX);
}
