// A track's template is its patch in an earlier frame. Later frames are aligned to it, so errors do not accumulate.

// The alignment's parameters, in the order of predict_intensity in warps.py.
constexpr int TRANSLATION = 0, WARP = 2, GAIN = 6, OFFSET = 7, PARAMETER_COUNT = 8;
constexpr int TEMPLATE_PIXEL_COUNT = TEMPLATE_SIDE_PX * TEMPLATE_SIDE_PX;

struct Template {
  float intensity[TEMPLATE_PIXEL_COUNT], grad_x[TEMPLATE_PIXEL_COUNT], grad_y[TEMPLATE_PIXEL_COUNT];
  float inverse_hessian[PARAMETER_COUNT][PARAMETER_COUNT];
  float mean, prior_weight, weight_sum, padding[13];
};
static_assert(sizeof(Template) == TEMPLATE_BYTES);

struct Alignment {
  Vec2 pixel;
  Mat2 warp;
  float residual_fraction;  // of the patch's variance that the template does not explain
};

// The weight decreases toward the border, which is the first part of a patch to cover another surface.
FUNCTION SimdFloat compute_pixel_weight(int k) {
  constexpr float SCALE = 1 / ((TemplatePatch::RADIUS + 1.5f) * (TemplatePatch::RADIUS + 1.5f));
  const SimdFloat x = TemplatePatch::get_x(k);
  const float y = TemplatePatch::get_y(k);
  return (1 - x * x * SCALE) * (1 - y * y * SCALE);
}

FUNCTION void compute_jacobian_row(const Template& patch, int k, SimdFloat (&row)[PARAMETER_COUNT]) {
  const int index = TemplatePatch::get_index(k);
  const SimdFloat photometric_basis[] = {load_simd(patch.intensity + index), splat(1)};
  const SimdFloat gradient[] = {load_simd(patch.grad_x + index), load_simd(patch.grad_y + index)};
  const SimdFloat position[] = {TemplatePatch::get_x(k), splat(TemplatePatch::get_y(k))};
  traced::compute_template_jacobian(photometric_basis, gradient, position, row);
}

// In-place Gauss-Jordan elimination of a positive definite matrix.
FUNCTION void invert_matrix(float (&A)[PARAMETER_COUNT][PARAMETER_COUNT]) {
  UNROLL for (int k = 0; k < PARAMETER_COUNT; ++k) {
    const float scale = 1 / A[k][k];
    A[k][k] = 1;
    UNROLL for (int j = 0; j < PARAMETER_COUNT; ++j) A[k][j] *= scale;
    UNROLL for (int i = 0; i < PARAMETER_COUNT; ++i) {
      if (i == k) continue;
      const float factor = A[i][k];
      A[i][k] = 0;
      UNROLL for (int j = 0; j < PARAMETER_COUNT; ++j) A[i][j] -= factor * A[k][j];
    }
  }
}

OUT_OF_LINE void extract_template(Template& patch, Level image, Vec2 center) {
  TemplatePatch intensity, grad_x, grad_y;
  intensity.read_intensity(image, center, 0);
  grad_x.read_gradient(image, center, {1, 0});
  grad_y.read_gradient(image, center, {0, 1});
  const float mean = intensity.subtract_mean();
  SimdFloat partial_sums[PARAMETER_COUNT][PARAMETER_COUNT] = {}, row[PARAMETER_COUNT];
  UNROLL_LARGE_BODY for (int k = 0; k < TemplatePatch::VECTOR_COUNT; ++k) {
    const auto store_simd = [&](float* plane, SimdFloat value)
                                INLINED { *reinterpret_cast<SimdFloat*>(plane + TemplatePatch::get_index(k)) = value; };
    store_simd(patch.intensity, intensity[k]), store_simd(patch.grad_x, grad_x[k]), store_simd(patch.grad_y, grad_y[k]);
    compute_jacobian_row(patch, k, row);
    UNROLL for (int i = 0; i < PARAMETER_COUNT; ++i) {
      UNROLL for (int j = 0; j <= i; ++j) partial_sums[i][j] += compute_pixel_weight(k) * row[i] * row[j];
    }
  }
  float hessian[PARAMETER_COUNT][PARAMETER_COUNT];
  UNROLL for (int i = 0; i < PARAMETER_COUNT; ++i) {
    UNROLL for (int j = 0; j <= i; ++j) hessian[i][j] = hessian[j][i] = reduce_sum(partial_sums[i][j]);
  }
  const float prior_weight = WARP_PRIOR_WEIGHT_PX2 * (hessian[0][0] + hessian[1][1]);
  const float weight_sum = hessian[OFFSET][OFFSET];
  UNROLL for (int i = WARP; i < GAIN; ++i) hessian[i][i] += prior_weight;
  invert_matrix(hessian);
  if (Subgroup::rank() == 0) {
    UNROLL for (int i = 0; i < PARAMETER_COUNT; ++i) {
      UNROLL for (int j = 0; j < PARAMETER_COUNT; ++j) patch.inverse_hessian[i][j] = hessian[i][j];
    }
    patch.mean = mean, patch.prior_weight = prior_weight, patch.weight_sum = weight_sum;
  }
  Subgroup::sync();
}

// Inverse compositional Gauss-Newton. The scale of an ideal corner is unobservable, so `warp` is also a prior.
OUT_OF_LINE Alignment align_template(const Template& patch, Level image, Vec2 pixel, Mat2 warp) {
  float warp_deviation[4] = {}, gain = 0, residual_fraction = 1;
  for (int iteration = 0; iteration < ALIGNMENT_MAX_ITERATIONS; ++iteration) {
    SimdFloat partial_rhs[PARAMETER_COUNT] = {}, partial_squares = {}, row[PARAMETER_COUNT];
    UNROLL_LARGE_BODY for (int k = 0; k < TemplatePatch::VECTOR_COUNT; ++k) {
      const SimdFloat observed = TemplatePatch::sample_warped(image, pixel, warp, k) - patch.mean;
      const SimdFloat weighted = observed * compute_pixel_weight(k);
      compute_jacobian_row(patch, k, row);
      UNROLL for (int i = 0; i < PARAMETER_COUNT; ++i) partial_rhs[i] += weighted * row[i];
      partial_squares += weighted * observed;
    }
    float rhs[PARAMETER_COUNT], solution[PARAMETER_COUNT] = {}, cost = reduce_sum(partial_squares);
    UNROLL for (int i = 0; i < PARAMETER_COUNT; ++i) rhs[i] = reduce_sum(partial_rhs[i]);
    const float energy = cost - square(rhs[OFFSET]) / patch.weight_sum;
    UNROLL for (int j = 0; j < PARAMETER_COUNT; ++j) {
      const float prior_rhs = j >= WARP && j < GAIN ? patch.prior_weight * gain * warp_deviation[(j - WARP) & 3] : 0;
      UNROLL for (int i = 0; i < PARAMETER_COUNT; ++i) solution[i] +=
          patch.inverse_hessian[j][i] * (rhs[j] - prior_rhs);
    }
    UNROLL for (int i = 0; i < PARAMETER_COUNT; ++i) cost -= solution[i] * rhs[i];
    gain = solution[GAIN], residual_fraction = cost / energy;
    if (!(gain > ALIGNMENT_MIN_GAIN && energy > 0)) break;

    // The geometric parameters of the linear solution are multiplied by the gain.
    const float scale = 1 / gain, *w = solution + WARP;
    UNROLL for (int i = 0; i < 4; ++i) warp_deviation[i] += w[i] * scale;
    warp = warp * inverse({1 + w[0] * scale, w[1] * scale, w[2] * scale, 1 + w[3] * scale});
    const Vec2 step = warp * Vec2{solution[TRANSLATION], solution[TRANSLATION + 1]} * scale;
    pixel = pixel - step;
    const float warp_step_sq = (square(w[0]) + square(w[1]) + square(w[2]) + square(w[3])) * square(2 * scale);
    if (squared_norm(step) + warp_step_sq < square(ALIGNMENT_TOLERANCE_PX)) return {pixel, warp, residual_fraction};
  }
  return {invalid_point(), warp, 1};
}

FUNCTION bool is_valid_match(const CameraBuffers& camera, const Alignment& match) {
  return match.residual_fraction < MAX_RESIDUAL_FRACTION && is_inside(camera, match.pixel, BORDER_PX);
}
