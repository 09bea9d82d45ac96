// Matches a track to the right image, along the epipolar curve of the calibration.

constexpr int SEGMENT_STEPS = 8;  // scan steps over which the curve is approximated by a line

// The two highest local maxima in a sequence of correlations.
struct PeakDetector {
  float best_score = 0, second_score = 0, last_score = 1, second_last_score = 1;
  Vec2 best_pixel = invalid_point();

  FUNCTION void add_score(float score, Vec2 pixel, Vec2 step) {
    if (last_score > second_last_score && last_score >= score) {
      // Parabolic interpolation, so that a peak between two steps scores as high as a peak on a step.
      const float difference = (score - second_last_score) / 2, curvature = 2 * last_score - second_last_score - score;
      const float peak = minimum(last_score + difference * difference / (2 * curvature), SCAN_MAX_CORRELATION);
      second_score = maximum(second_score, minimum(best_score, peak));
      if (peak > best_score) best_score = peak, best_pixel = pixel + step * (difference / curvature - 1);
    }
    second_last_score = last_score, last_score = score;
  }

  FUNCTION Vec2 get_unique_peak() const {
    const bool is_unique = best_score > SCAN_MIN_CORRELATION && 1 - best_score < SCAN_MAX_RATIO * (1 - second_score);
    return is_unique ? best_pixel : invalid_point();
  }
};

FUNCTION Vec2 read_from_thread(Vec2 point, int rank) {
  return {read_from_thread(point.x, rank), read_from_thread(point.y, rank)};
}

// Returns the unique correlation peak on level 1, from infinity to a disparity of a quarter of the width, or NaN.
// `rotated_ray` is the left ray in the right camera's frame. A CPU scores one segment at a time, and a warp four.
OUT_OF_LINE Vec2 scan_epipolar_curve(const Arguments& arguments, Vec2 left_pixel, Vec3 rotated_ray) {
  constexpr int SEGMENT_COUNT = (Subgroup::SIZE + SEGMENT_STEPS - 1) / SEGMENT_STEPS;
  constexpr int STEPS_PER_THREAD = SEGMENT_COUNT * SEGMENT_STEPS / Subgroup::SIZE;
  const CameraBuffers& camera = arguments.right;
  const Level left = get_level(arguments.left, arguments.left.pyramid, 1), right = get_level(camera, camera.pyramid, 1);
  const Vec2 offset = compute_border_offset(left, to_level(left_pixel, 1));
  Patch<8, SingleThread> reference, observed;
  reference.read_intensity(left, to_level(left_pixel, 1) + offset, 0);
  const float mean = reference.subtract_mean(), energy = reference.dot(reference);

  Vec2 begin = project(camera, rotated_ray, left_pixel, 6);
  const float inverse_range_step =
      2 / square_root(squared_norm(solve_pixel_step(unproject(camera, begin), arguments.baseline)));
  begin = project(camera, rotated_ray - arguments.baseline * (2 * inverse_range_step), begin);
  const int rank = Subgroup::rank(), thread_segment = rank / SEGMENT_STEPS;
  PeakDetector peaks;
  for (int first_step = -2;;) {
    const float end_inverse_range = (first_step + (thread_segment + 1) * SEGMENT_STEPS) * inverse_range_step;
    const Vec2 thread_end = project(camera, rotated_ray + arguments.baseline * end_inverse_range, begin);
    const Vec2 previous_end = read_from_thread(thread_end, rank - SEGMENT_STEPS);
    const Vec2 thread_begin = thread_segment ? previous_end : begin;
    float thread_scores[STEPS_PER_THREAD];
    UNROLL_LARGE_BODY for (int k = 0; k < STEPS_PER_THREAD; ++k) {
      const Vec2 pixel =
          thread_begin + (thread_end - thread_begin) * (1.f / SEGMENT_STEPS) * (rank % SEGMENT_STEPS + k);
      observed.read_intensity(right, to_level(pixel, 1) + offset, mean);
      const float score = observed.dot(reference) / square_root(energy * observed.compute_energy());
      thread_scores[k] = is_inside(camera, pixel, BORDER_PX) && score > 0 ? score : 0;
    }
    NO_UNROLL for (int segment = 0; segment < SEGMENT_COUNT; ++segment) {
      const Vec2 end = read_from_thread(thread_end, segment * SEGMENT_STEPS);
      const Vec2 step = (end - begin) * (1.f / SEGMENT_STEPS);
      float scores[SEGMENT_STEPS];
      UNROLL for (int k = 0; k < SEGMENT_STEPS; ++k) {
        scores[k] = read_from_thread(thread_scores[k % STEPS_PER_THREAD], segment * SEGMENT_STEPS + k);
      }
      UNROLL for (int k = 0; k < SEGMENT_STEPS; ++k) peaks.add_score(scores[k], begin + step * k, step);
      first_step += SEGMENT_STEPS;
      if (first_step >= camera.width / 8 || (is_inside(camera, begin, 0) && !is_inside(camera, end, 0)))
        return peaks.get_unique_peak();
      begin = end;
    }
  }
}

// Refines `initial_pixel`. If the match passes all checks, stores it in `track` and returns true.
FUNCTION bool refine_right_match(const Arguments& arguments, Track& track, const Template& patch, Vec3 rotated_ray,
                                 Vec2 initial_pixel) {
  const Pyramid left = {arguments.left, arguments.left.pyramid}, right = {arguments.right, arguments.right.pyramid};
  if (!is_inside(right.camera, initial_pixel, BORDER_PX - 2)) return false;
  Alignment match = align_template(patch, right[0], initial_pixel, track.stereo_warp * track.warp);
  // The surface's slant is unknown at a first match, so the alignment is repeated with its result as the prior.
  if (!track.has_range && match.residual_fraction < 1) match = align_template(patch, right[0], match.pixel, match.warp);
  if (!is_valid_match(right.camera, match)) return false;

  const RayJacobian observed = unproject(right.camera, match.pixel);
  struct {
    float epipolar_error_sq, inverse_range;
  } point;
  traced::triangulate_match(as_floats(observed), as_floats(rotated_ray), as_floats(arguments.baseline),
                            as_floats(point));
  if (!(point.epipolar_error_sq < square(MAX_EPIPOLAR_ERROR_PX))) return false;
  if (point.inverse_range < 0) {
    const Vec2 disparity = solve_pixel_step(observed, arguments.baseline * point.inverse_range);
    if (squared_norm(disparity) > square(MAX_EPIPOLAR_ERROR_PX)) return false;
  }
  const Mat2 stereo_warp = match.warp * inverse(track.warp);
  if (!(compute_strain(stereo_warp) < MAX_STEREO_STRAIN)) return false;
  if (!passes_backward_check(left, right, track.pixel, match.pixel, stereo_warp)) return false;

  track.right_pixel = match.pixel, track.stereo_warp = stereo_warp;
  track.inverse_range = maximum(point.inverse_range, 0.f);
  return true;
}

FUNCTION void match_right(const Arguments& arguments, Track& track, const Template& patch) {
  const Pyramid left = {arguments.left, arguments.left.pyramid}, right = {arguments.right, arguments.right.pyramid};
  const Vec3* rows = arguments.right_R_left;
  const Vec3 rotated_ray = {dot(rows[0], track.ray), dot(rows[1], track.ray), dot(rows[2], track.ray)};
  const unsigned phase = track.age + track.id;  // distributes the periodic scans over the frames
  if (!track.has_range && track.age > 1 && phase % STEREO_RETRY_FRAMES) return;
  const bool is_scan_first = !track.has_range || phase % STEREO_RESCAN_FRAMES == 0;
  bool is_matched = false;
  for (int attempt = 0; attempt < 1 + int(track.has_range) && !is_matched; ++attempt) {
    Vec2 initial_pixel;
    if (is_scan_first == (attempt == 0)) {
      initial_pixel = scan_epipolar_curve(arguments, track.pixel, rotated_ray);
    } else {
      initial_pixel = project(right.camera, rotated_ray + arguments.baseline * track.inverse_range, track.pixel, 6);
      initial_pixel = solve_flow(left, right, track.pixel, initial_pixel, track.stereo_warp, 1, 1);
    }
    is_matched = refine_right_match(arguments, track, patch, rotated_ray, initial_pixel);
  }
  track.has_range = is_matched;
  if (!is_matched) track.stereo_warp = identity_warp();
}
