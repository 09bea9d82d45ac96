// Calls the rules of solver/step_control.py, on scalars or SIMD lanes.

constexpr double MIN_STEP_SCALE = 1.0 / (1 << StepControl::MAX_STEP_HALVINGS);

template <class T> FUNCTION T compute_gain_ratio(T decrease, T predicted, T cost, T lost_row_count) {
  const T step[] = {decrease, predicted, cost, lost_row_count};
  T gain_ratio;
  StepControl::compute_gain_ratio(step, &gain_ratio);
  return gain_ratio;
}

template <class T> FUNCTION T compute_next_damping(const Options& options, T damping, T gain_ratio) {
  using Number = ScalarOf<T>;
  const Number parameters[] = {Number(options.lambda_upscale),
                               Number(options.lambda_downscale),
                               Number(options.lambda_min),
                               Number(options.lambda_max),
                               Number(options.step_accept_threshold),
                               Number(options.lambda_downscale_threshold)};
  const T state[] = {damping, gain_ratio};
  StepControl::compute_next_damping(parameters, state, &damping);
  return damping;
}
