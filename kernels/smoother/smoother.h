// One team runs Gauss-Newton over all states in the window, then computes the prior for the next keyframe.
#include "common/ldlt.h"
#include "smoother/layout.h"
#include "smoother/landmark_update.h"
#include "smoother/landmarks.h"

// These traced functions are long, so each is compiled only once.
OUT_OF_LINE void update_camera(const Workspace& workspace, Scratch& scratch, int age) {
  compute_camera_pose(workspace.keyframes[age], scratch.calibration, scratch.cameras[age],
                      scratch.camera_jacobians[age]);
}

OUT_OF_LINE void linearize_motion(const double* __restrict__ newer, double* __restrict__ rows) {
  compute_motion_rows(newer, newer + KEYFRAME_SIZE, rows);
}

struct Smoother {
  const Arguments& arguments;
  Workspace& workspace;
  Scratch& scratch;

  FUNCTION int count_unknowns() const { return CALIBRATION_TANGENT + STATE_TANGENT * arguments.keyframe_count; }

  // The camera terms involve only the residual, the calibration and the poses. Maps such a column to the full system.
  static FUNCTION int get_unknown_index(int column) {
    const int pose_index = column - 1 - CALIBRATION_TANGENT;
    return pose_index < 0 ? column : 1 + CALIBRATION_TANGENT + pose_index / POSE * STATE_TANGENT + pose_index % POSE;
  }

  // Multiplies a vector over the cameras' rows by that column of the cameras' Jacobian.
  FUNCTION double apply_chain_rule(int column, const double* cameras, int stride) const {
    if (column == 0) return cameras[0];
    const int pose_index = column - 1 - CALIBRATION_TANGENT, k = pose_index < 0 ? POSE + column - 1 : pose_index % POSE;
    const int first = pose_index < 0 ? 0 : pose_index / POSE,
              end = pose_index < 0 ? arguments.keyframe_count : first + 1;
    double sum = 0;
    UNROLL_ROWS for (int age = first; age < end; ++age) UNROLL for (int i = 0; i < POSE; ++i) sum +=
        scratch.camera_jacobians[age][i * CAMERA_COLUMNS + k] * cameras[(1 + POSE * age + i) * stride];
    return sum;
  }

  FUNCTION void add_cameras() const {
    const int rows = 1 + POSE * arguments.keyframe_count, columns = rows + CALIBRATION_TANGENT;
    FOR_EACH_SUBGROUP(column, columns)
    FOR_IN_SUBGROUP(row, rows)
    workspace.half_chained[row][column] = apply_chain_rule(column, workspace.camera_system[0] + row, MAX_CAMERA_ROWS);
    Team::sync();
    FOR_EACH_SUBGROUP(i, columns)
    FOR_IN_SUBGROUP(j, i + (i > 0))
    scratch.system[entry(get_unknown_index(i), get_unknown_index(j))] +=
        apply_chain_rule(i, workspace.half_chained[0] + j, MAX_CHAINED);
    Team::sync();
  }

  // Runs in one subgroup.
  FUNCTION void add_motion_factors(int age) const {
    const int offset = CALIBRATION_TANGENT + STATE_TANGENT * age;
    NO_UNROLL FOR_IN_SUBGROUP(i, MOTION_COLUMNS) {
      double sums[MOTION_COLUMNS] = {};
      UNROLL_ROWS for (int row = 0; row < MOTION_ROWS; ++row) {
        const double* values = workspace.motion_rows[age] + row * MOTION_COLUMNS;
        UNROLL_IF_KNOWN for (int j = 0; j < MOTION_COLUMNS; ++j) sums[j] += values[i] * values[j];
      }
      UNROLL_IF_KNOWN for (int j = 0; j < MOTION_COLUMNS; ++j) if (i > 0 && j <= i)
          scratch.system[entry(offset + i, j ? offset + j : 0)] += sums[j];
    }
  }

  // Builds the system from the prior and all factors, or only the oldest keyframe's factors if `is_marginalizing`.
  FUNCTION void linearize_factors(bool is_marginalizing) const {
    const int segment_count = arguments.keyframe_count - 1, first_segment = is_marginalizing ? segment_count - 1 : 0;
    const LandmarkElimination landmarks{arguments, workspace, scratch, is_marginalizing};
    // The last subgroup takes the motion factors. The others take the cameras in zigzag order, to balance the load.
    constexpr int CAMERA_SUBGROUPS = Team::SUBGROUP_COUNT > 1 ? Team::SUBGROUP_COUNT - 1 : 1;
    if (Team::subgroup() == Team::SUBGROUP_COUNT - 1)
      NO_UNROLL FOR_IN_SUBGROUP(age, segment_count) if (age >= first_segment)
          linearize_motion(workspace.keyframes[age], workspace.motion_rows[age]);
    const auto is_assigned = [](int age) INLINED {
      return (age / CAMERA_SUBGROUPS % 2 ? CAMERA_SUBGROUPS - 1 - age % CAMERA_SUBGROUPS : age % CAMERA_SUBGROUPS) ==
             Team::subgroup();
    };
    NO_UNROLL FOR_IN_SUBGROUP(age, arguments.keyframe_count) if (is_assigned(age))
        update_camera(workspace, scratch, age);
    Subgroup::sync();
    NO_UNROLL for (int age = 0; age < arguments.keyframe_count; ++age) if (is_assigned(age))
        landmarks.add_observations(age);
    copy_values(scratch.system, workspace.prior, triangle(count_unknowns() + 1));
    Team::sync();
    landmarks.eliminate_landmarks();
    add_cameras();
    NO_UNROLL for (int parity = 0; parity < 2; ++parity) {  // adjacent segments share a state, so they alternate
      FOR_EACH_SUBGROUP(age, segment_count) if (age >= first_segment && age % 2 == parity) add_motion_factors(age);
      Team::sync();
    }
    FOR_IN_TEAM(k, count_unknowns() + 1) scratch.noise[k] = 1e-15 * scratch.system[entry(k, k)];
    Team::sync();
  }

  // Requires a complete elimination. Returns the squared norm of the cameras' step.
  FUNCTION double apply_step() const {
    back_substitute<Team>(scratch.system, scratch.inverse, scratch.step, count_unknowns());
    double step_sq = 0;
    FOR_IN_TEAM(row, POSE * arguments.keyframe_count) {
      const double* jacobian = scratch.camera_jacobians[row / POSE] + row % POSE * CAMERA_COLUMNS;
      double sum = 0;
      for (int k = 0; k < POSE; ++k)
        sum += jacobian[k] * scratch.step[1 + CALIBRATION_TANGENT + row / POSE * STATE_TANGENT + k];
      for (int k = 0; k < CALIBRATION_TANGENT; ++k) sum += jacobian[POSE + k] * scratch.step[1 + k];
      scratch.camera_step[row] = sum;
      step_sq += sum * sum;
    }
    FOR_IN_TEAM(i, count_unknowns()) {
      double sum = 0;
      _Pragma("unroll 16") for (int j = 1; j <= count_unknowns(); ++j) sum +=
          workspace.prior[symmetric_entry(1 + i, j)] * scratch.step[j];
      workspace.prior[entry(1 + i, 0)] += sum;
    }
    Team::sync();
    LandmarkElimination{arguments, workspace, scratch, false}.update_points();
    FOR_IN_TEAM(age, arguments.keyframe_count)
    retract_keyframe(workspace.keyframes[age], scratch.step + 1 + CALIBRATION_TANGENT + STATE_TANGENT * age,
                     workspace.keyframes[age] + KEYFRAME_STATE);
    if (Team::rank() == Team::SIZE - 1) retract_calibration(scratch.calibration, scratch.step + 1, scratch.calibration);
    Team::sync();
    return Team::reduce_sum(step_sq);
  }

  // Solves with the last elimination's factors, one column per worker. Writes NaN if the system was singular.
  FUNCTION void write_covariance() const {
    FOR_IN_TEAM(column, MARGINAL_SIZE) {
      double x[MARGINAL_SIZE + 1];
      UNROLL for (int i = 1; i <= MARGINAL_SIZE; ++i) x[i] = i == column + 1;
      UNROLL_IF_KNOWN for (int i = MARGINAL_SIZE; i > 1; --i) UNROLL_IF_KNOWN for (int j = 1; j < i; ++j) x[j] -=
          scratch.system[entry(i, j)] * (scratch.inverse[i] * x[i]);
      UNROLL_IF_KNOWN for (int i = 1; i <= MARGINAL_SIZE; ++i) {
        UNROLL_IF_KNOWN for (int j = 1; j < i; ++j) x[i] -= scratch.system[entry(i, j)] * x[j];
        x[i] *= scratch.inverse[i] > 0 ? scratch.inverse[i] : NOT_A_NUMBER;
        static_cast<double*>(arguments.marginal)[(i - 1) * MARGINAL_SIZE + column] = x[i];
      }
    }
  }

  FUNCTION void restore_yaw() const {
    double alignment[16];
    compute_yaw_alignment(workspace.keyframes[arguments.keyframe_count - 1], arguments.first_rotation, alignment);
    Team::sync();
    FOR_IN_TEAM(age, arguments.keyframe_count)
    align_keyframe(workspace.keyframes[age], alignment, workspace.keyframes[age] + KEYFRAME_STATE);
    FOR_IN_TEAM(pack, count_packs(scratch.landmark_counts[0])) {
      Pack point[POINT_SIZE];
      workspace.landmarks.load_pack(point, pack);
      align_landmark(point, alignment, point);
      workspace.landmarks.store_pack(point, pack);
    }
    Team::sync();
    if (Team::rank() == 0) update_camera(workspace, scratch, 0);
    copy_values(scratch.system, workspace.prior, triangle(count_unknowns() + 1));
  }

  // Fixes the linearization point of every state that the new prior depends on.
  FUNCTION void freeze_first_estimates() const {
    FOR_IN_TEAM(age, arguments.keyframe_count) {
      double* keyframe = workspace.keyframes[age];
      if (age == arguments.keyframe_count - 2) keyframe[IS_POSE_FROZEN] = keyframe[IS_VELOCITY_BIAS_FROZEN] = 1;
      if (workspace.camera_system[1 + POSE * age][1 + POSE * age] != 0) keyframe[IS_POSE_FROZEN] = 1;
    }
  }

  // Stores the system's first `prior_size` unknowns as the prior, and inserts zero rows for the next keyframe.
  FUNCTION void store_prior(int prior_size) const {
    const auto get_old_index = [](int k) INLINED {
      return k <= CALIBRATION_TANGENT ? k : k > MARGINAL_SIZE ? k - STATE_TANGENT : -1;
    };
    FOR_EACH_SUBGROUP(i, prior_size + STATE_TANGENT + 1)
    FOR_IN_SUBGROUP(j, i + 1)
    workspace.prior[entry(i, j)] = i == 0 || get_old_index(i) < 0 || get_old_index(j) < 0
                                       ? 0
                                       : scratch.system[entry(get_old_index(i), get_old_index(j))];
  }

  // The iterations and the marginalization share one loop, so that the kernel contains their code once.
  FUNCTION void optimize_window() const {
    const int prior_size = count_unknowns() - (arguments.should_marginalize ? STATE_TANGENT : 0);
    bool is_marginalizing = false;
    NO_UNROLL for (int iteration = 1; !is_marginalizing || arguments.should_marginalize; ++iteration) {
      linearize_factors(is_marginalizing);
      eliminate<Team>(scratch.system, scratch.inverse, scratch.noise, count_unknowns(),
                      is_marginalizing ? prior_size : 0);
      if (is_marginalizing) break;
      is_marginalizing = !(apply_step() >= arguments.tolerance) || iteration == arguments.max_iterations;
      if (is_marginalizing) write_covariance();
      Team::sync();
    }
    if (arguments.should_marginalize) freeze_first_estimates();
    else restore_yaw();
    Team::sync();
    store_prior(prior_size);
  }
};

FUNCTION void run(const Arguments& arguments, Scratch& scratch, int, int) {
  Workspace& workspace = *static_cast<Workspace*>(arguments.workspace);
  const LandmarkUpdate landmark_update{arguments, workspace, scratch};
  if constexpr (IS_STAGED) copy_columns(&workspace.tracks, arguments.tracks, TRACK_SIZE, arguments.track_count);
  copy_values(workspace.keyframes, arguments.keyframes, arguments.keyframe_count * KEYFRAME_SIZE);
  copy_values(scratch.calibration, arguments.calibration, CALIBRATION_SIZE);
  if (arguments.keyframe_count == 1)  // the host passes the first prior's information in the covariance buffer
    FOR_IN_TEAM(k, triangle(MARGINAL_SIZE + 1)) {
      const int i = row_of_entry(k), j = k - triangle(i);
      workspace.prior[k] = j ? static_cast<const double*>(arguments.marginal)[(i - 1) * MARGINAL_SIZE + j - 1] : 0;
    }
  Team::sync();
  landmark_update.update_landmarks();
  Smoother{arguments, workspace, scratch}.optimize_window();
  landmark_update.write_results();
  copy_values(arguments.camera, scratch.cameras[0], 16);
  copy_values(arguments.keyframes, workspace.keyframes, arguments.keyframe_count * KEYFRAME_SIZE);
  copy_values(arguments.calibration, scratch.calibration, CALIBRATION_SIZE);
}
