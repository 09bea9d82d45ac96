// Eliminates the landmarks into a system over the camera poses (Schur complement), and back-substitutes their steps.
struct LandmarkElimination {
  const Arguments& arguments;
  Workspace& workspace;
  Scratch& scratch;
  bool is_marginalizing;  // only the landmarks of the oldest keyframe

  FUNCTION int get_count(int age = 0) const {
    return scratch.landmark_counts[is_marginalizing ? arguments.keyframe_count - 1 : age];
  }

  FUNCTION Pack get_weight(const Pack* landmark, int pack) const {
    Pack weights[2];
    compute_landmark_weights(landmark, weights);
    return select(get_lane_mask(pack, get_count()) > 0.0, is_marginalizing ? weights[1] : weights[0], 0.0);
  }

  // One subgroup computes a camera's diagonal block, and its contribution to each landmark's block.
  FUNCTION void add_observations(int age) const {
    Pack sums[POSE * (POSE + 3) / 2] = {};  // each row holds the gradient's entry, then the lower triangle's
    NO_UNROLL FOR_IN_SUBGROUP(pack, count_packs(get_count(age))) {
      Pack landmark[LANDMARK_SIZE], observation[OBSERVATION_SIZE], products[triangle(1 + POINT + POSE)];
      workspace.landmarks.load_pack(landmark, pack), workspace.observations[age].load_pack(observation, pack);
      const Pack fraction = is_marginalizing && age == 0 ? landmark[PRIOR_FRACTION] : broadcast<Pack>(1.0),
                 weight = get_weight(landmark, pack);
      compute_observation_products(scratch.cameras[age], scratch.calibration, landmark, observation, &fraction,
                                   products);
      UNROLL for (int k = 0; k < POINT_ENTRIES; ++k) workspace.point_parts[age][k][pack] = products[k];
      UNROLL for (int i = 0; i < POSE; ++i) {
        const Pack* row = products + triangle(1 + POINT + i);
        UNROLL for (int k = 0; k < POINT; ++k) workspace.coupling[age][i * POINT + k][pack] = row[1 + k];
        UNROLL for (int j = 0; j <= i + 1; ++j) sums[entry(i + 1, j) - 1] += weight * row[j ? POINT + j : 0];
      }
    }
    Subgroup::sum(sums, [&](int k, double total) INLINED {
      const int i = row_of_entry(k + 1), j = k + 1 - triangle(i);
      workspace.camera_system[POSE * age + i][j ? POSE * age + j : 0] = total;
    });
  }

  FUNCTION int count_observing_keyframes(int pack) const {
    int age_count = 0;
    while (age_count < arguments.keyframe_count && pack < count_packs(get_count(age_count))) ++age_count;
    return age_count;
  }

  FUNCTION void eliminate_pack(int pack) const {
    Pack landmark[LANDMARK_SIZE], system[POINT_ENTRIES] = {}, inverse[POINT + 1], noise[POINT + 1];
    const int age_count = count_observing_keyframes(pack);
    workspace.landmarks.load_pack(landmark, pack);
    UNROLL_ROWS for (int age = 0; age < age_count; ++age) UNROLL for (int k = 0; k < POINT_ENTRIES; ++k) system[k] +=
        workspace.point_parts[age][k][pack];
    UNROLL for (int k = 0; k <= POINT; ++k) noise[k] = 1e-9 * system[entry(k, k)] + 1e-9;
    eliminate<SingleThread>(system, inverse, noise, POINT);
    workspace.point_system.store_pack(system, pack);
    UNROLL for (int k = 0; k < POINT; ++k) {
      workspace.gradient[k][pack] = system[entry(1 + k, 0)];
      workspace.weighted_inverse[k][pack] = get_weight(landmark, pack) * inverse[1 + k];
    }
    NO_UNROLL for (int age = 0; age < age_count; ++age) {
      Pack rows[POSE * POINT];
      workspace.coupling[age].load_pack(rows, pack);
      UNROLL for (int i = 0; i < POSE * POINT; i += POINT) UNROLL for (int k = POINT - 1; k > 0; --k)
          UNROLL for (int j = 0; j < k; ++j) rows[i + j] -=
          rows[i + k] * (inverse[1 + k] * system[entry(1 + k, 1 + j)]);
      workspace.coupling[age].store_pack(rows, pack);
    }
    if (!is_marginalizing) workspace.landmarks[CHI2][pack] = system[0];
  }

  // One subgroup updates a camera's rows in WIDTH columns, of the gradient or of a camera that is no older.
  template <int WIDTH> FUNCTION void subtract_tile(int age, int first_column, const Pack (*columns)[PACKS]) const {
    Pack sums[POSE * WIDTH] = {};
    NO_UNROLL FOR_IN_SUBGROUP(pack, count_packs(get_count(age))) UNROLL for (int k = 0; k < POINT; ++k) {
      Pack scaled[WIDTH];
      UNROLL for (int j = 0; j < WIDTH; ++j) scaled[j] =
          columns[j * POINT + k][pack] * workspace.weighted_inverse[k][pack];
      UNROLL for (int i = 0; i < POSE; ++i) UNROLL for (int j = 0; j < WIDTH; ++j) sums[i * WIDTH + j] +=
          scaled[j] * workspace.coupling[age][i * POINT + k][pack];
    }
    Subgroup::sum(sums, [&](int k, double total) INLINED {
      const int row = 1 + POSE * age + k / WIDTH, column = first_column + k % WIDTH;
      const bool has_direct_term = column == 0 || column > POSE * age;
      if (column <= row)
        workspace.camera_system[column][row] = workspace.camera_system[row][column] =
            (has_direct_term ? workspace.camera_system[row][column] : 0) - total;
    });
  }

  // Requires `add_observations` for every age.
  FUNCTION void eliminate_landmarks() const {
    FOR_IN_TEAM(pack, count_packs(get_count())) eliminate_pack(pack);
    Team::sync();
    constexpr int WIDTH = IS_STAGED ? POSE : POSE / 2, TILES_PER_BLOCK = POSE / WIDTH;  // limited by the register count
    FOR_EACH_SUBGROUP(tile, triangle(arguments.keyframe_count) * TILES_PER_BLOCK) {
      const int age = row_of_entry(tile / TILES_PER_BLOCK), other = tile / TILES_PER_BLOCK - triangle(age),
                first = tile % TILES_PER_BLOCK * WIDTH;
      subtract_tile<WIDTH>(age, 1 + POSE * other + first, workspace.coupling[other].packs + first * POINT);
    }
    FOR_EACH_SUBGROUP(age, arguments.keyframe_count) subtract_tile<1>(age, 0, workspace.gradient.packs);
    Team::sync();
  }

  FUNCTION void update_points() const {
    FOR_IN_TEAM(pack, count_packs(get_count())) {
      Pack system[POINT_ENTRIES], inverse[POINT + 1] = {}, step[POINT + 1] = {}, landmark[LANDMARK_SIZE];
      workspace.point_system.load_pack(system, pack), workspace.landmarks.load_pack(landmark, pack);
      const int age_count = count_observing_keyframes(pack);
      UNROLL_ROWS for (int age = 0; age < age_count; ++age) UNROLL for (int k = 0; k < POSE * POINT; ++k)
          system[entry(1 + k % POINT, 0)] +=
          workspace.coupling[age][k][pack] * scratch.camera_step[POSE * age + k / POINT];
      // Damping constrains a range without parallax. It is excluded from the cameras' system, and so from the prior.
      UNROLL for (int k = 1; k <= POINT; ++k) inverse[k] = 1.0 / (system[entry(k, k)] + double(DAMPING));
      back_substitute<SingleThread>(system, inverse, step, POINT);
      Pack point[POINT_SIZE];
      retract_landmark(landmark, step + 1, inverse + 1, point);
      workspace.landmarks.store_pack(point, pack);
    }
  }
};
