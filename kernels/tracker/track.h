// Matches a track from the previous left image to the current one.

// The initial guesses, in the order in which they are tried. Coarse levels confuse the periods of a repetitive
// texture, so they come second. The last two guesses do not depend on the gyro, which may be faulty.
enum InitialGuess { PREDICTED_FINE, PREDICTED_COARSE, CONSTANT_FLOW, ZERO_FLOW };

FUNCTION Alignment predict_alignment(const Arguments& arguments, const Track& track) {
  const RayJacobian previous = unproject(arguments.left, track.pixel);
  RayJacobian predicted;
  traced::predict_ray(as_floats(arguments.prediction), as_floats(previous), &track.inverse_range,
                      as_floats(track.residual_flow), as_floats(predicted));
  const Vec2 pixel = project(arguments.left, predicted.ray, track.pixel);
  const RayJacobian current = unproject(arguments.left, pixel);
  const Vec2 x_axis = solve_pixel_step(current, predicted.grad_x), y_axis = solve_pixel_step(current, predicted.grad_y);
  return {pixel, Mat2{x_axis.x, y_axis.x, x_axis.y, y_axis.y} * track.warp, 0};
}

FUNCTION void match_left(const Arguments& arguments, Track& track, const Template& patch) {
  const CameraBuffers& camera = arguments.left;
  const Pyramid previous = {camera, arguments.previous_pyramid}, current = {camera, camera.pyramid};
  const Alignment predicted = predict_alignment(arguments, track);
  // A wider search would match a track that is leaving the image to the next period of a repetitive texture.
  const bool is_predicted = arguments.prediction.is_valid;
  const bool is_leaving = !is_inside(camera, predicted.pixel, BORDER_PX + 2);
  const int last_guess = is_predicted ? (is_leaving ? PREDICTED_FINE : CONSTANT_FLOW) : ZERO_FLOW;
  for (int guess = is_predicted ? PREDICTED_FINE : PREDICTED_COARSE; guess <= last_guess; ++guess) {
    const bool uses_prediction = guess <= PREDICTED_COARSE;
    const float flow_scale = guess == CONSTANT_FLOW ? arguments.prediction.interval_ratio : 0;
    const Vec2 initial_pixel = uses_prediction ? predicted.pixel : track.pixel + track.flow * flow_scale;
    const Vec2 guess_change = guess == CONSTANT_FLOW ? initial_pixel - predicted.pixel : track.flow;
    const bool is_redundant = !uses_prediction && squared_norm(guess_change) < square(MIN_GUESS_DISTANCE_PX);
    if (is_redundant || !is_inside(camera, initial_pixel, 0)) continue;
    const Mat2 warp = uses_prediction ? predicted.warp : track.warp;
    const int coarsest_level = guess == PREDICTED_FINE ? FINE_SEARCH_LEVEL : MAX_LEVELS;
    const Vec2 flow_pixel =
        solve_flow(previous, current, track.pixel, initial_pixel, warp * inverse(track.warp), coarsest_level, 1);
    if (!is_inside(camera, flow_pixel, BORDER_PX - 2)) continue;
    const Alignment match = align_template(patch, current[0], flow_pixel, warp);
    if (!is_valid_match(camera, match)) continue;
    if (!(compute_strain(match.warp * inverse(warp)) < MAX_STRAIN_CHANGE)) continue;
    if (!passes_backward_check(previous, current, track.pixel, match.pixel, match.warp * inverse(track.warp))) continue;

    track.flow = match.pixel - track.pixel, track.pixel = match.pixel, track.warp = match.warp;
    track.previous_ray = track.ray, track.ray = unproject(camera, match.pixel).ray;
    track.needs_template =
        match.residual_fraction > TEMPLATE_MAX_RESIDUAL_FRACTION || compute_strain(match.warp) > TEMPLATE_MAX_STRAIN;
    track.state = STATE_AFTER_MATCH;
    return;
  }
}

// Extracts a template for a track that needs one, unless the track is too close to the image border.
FUNCTION void update_template(const CameraBuffers& camera, Track& track, Template& patch) {
  if (!track.needs_template || !is_inside(camera, track.pixel, TEMPLATE_MARGIN_PX)) return;
  extract_template(patch, get_level(camera, camera.pyramid, 0), track.pixel);
  track.warp = identity_warp(), track.ray = unproject(camera, track.pixel).ray, track.needs_template = false;
}
