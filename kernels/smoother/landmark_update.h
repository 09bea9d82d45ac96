// Carries the landmark tables from one keyframe to the next, and writes each track's result after the optimization.
struct LandmarkUpdate {
  const Arguments& arguments;
  Workspace& workspace;
  Scratch& scratch;

  FUNCTION Columns<TRACK_SIZE>& get_tracks() const {
    return IS_STAGED ? workspace.tracks : *static_cast<Columns<TRACK_SIZE>*>(arguments.tracks);
  }

  FUNCTION void update_landmarks() const {
    const int previous_count = arguments.keyframe_count > 1 ? workspace.landmark_counts[0] : 0;
    choose_actions(previous_count);
    if (Team::rank() == 0) assign_columns(previous_count);
    Team::sync();
    const int count = scratch.landmark_counts[0];
    FOR_IN_TEAM(column, count_packs(count) * LANES) {
      const LandmarkSource source = column < count ? workspace.sources[column] : LandmarkSource{};
      double landmark[LANDMARK_SIZE], track[TRACK_SIZE], observation[OBSERVATION_SIZE], action = source.action;
      workspace.landmarks.load_column(landmark, source.column), get_tracks().load_column(track, source.track);
      add_observation(landmark, track, &action, scratch.calibration, landmark, observation);
      workspace.next_landmarks.store_column(landmark, column);
      workspace.next_observations.store_column(observation, column);
    }
    for (int age = arguments.keyframe_count - 1; age > 0; --age) {
      FOR_IN_TEAM(column, count_packs(scratch.landmark_counts[age]) * LANES) {
        double observation[OBSERVATION_SIZE] = {};
        if (column < scratch.landmark_counts[age]) {
          const double action = workspace.sources[column].action;
          workspace.observations[age - 1].load_column(observation, workspace.sources[column].column);
          reweight_observation(observation, &action, observation);
        }
        workspace.observations[age].store_column(observation, column);
      }
      Team::sync();
    }
    Team::sync();
    copy_columns(&workspace.landmarks, &workspace.next_landmarks, LANDMARK_SIZE, count_packs(count) * LANES);
    copy_columns(&workspace.observations[0], &workspace.next_observations, OBSERVATION_SIZE,
                 count_packs(count) * LANES);
    Team::sync();
  }

  FUNCTION void choose_actions(int previous_count) const {
    auto& lists = scratch.update;
    FOR_IN_TEAM(column, previous_count) lists.previous[column] = {short(column), 0, DROP};
    Team::sync();
    FOR_IN_TEAM(track, arguments.track_count) {
      const int column = get_tracks().numbers[COLUMN][track];
      if (column >= 0 && column < previous_count) lists.previous[column].track = track;
      lists.needs_landmark[track] = get_tracks().numbers[IS_OBSERVED][track];
    }
    Team::sync();
    FOR_IN_TEAM(column, previous_count) {
      LandmarkSource& source = lists.previous[column];
      double landmark[LANDMARK_SIZE], track[TRACK_SIZE], action;
      const double is_marginalized = column < workspace.marginalized_count;
      workspace.landmarks.load_column(landmark, column), get_tracks().load_column(track, source.track);
      choose_action(landmark, track, &is_marginalized, &action);
      source.action = action;
      if (source.action == DROP || !track[IN_WINDOW]) source.track = 0;
      else source.is_observed = track[IS_OBSERVED], lists.needs_landmark[source.track] = false;
    }
    Team::sync();
  }

  // The order is: kept landmarks, renewed landmarks, then new landmarks up to the capacity.
  FUNCTION void assign_columns(int previous_count) const {
    auto& lists = scratch.update;
    int count = 0, observed_count = 0, column = 0;
    const auto append_source = [&](LandmarkSource source, bool is_included) INLINED {
      if (is_included) workspace.sources[count] = source;
      count += is_included, observed_count += is_included & source.is_observed;
    };
    for (int age = arguments.keyframe_count - 1; age > 0; --age) {
      UNROLL_ROWS for (const int end = workspace.landmark_counts[age - 1]; column < end; ++column)
          append_source(lists.previous[column], lists.previous[column].action == KEEP);
      scratch.landmark_counts[age] = count;
    }
    const int marginalized_count = minimum(workspace.marginalized_count, previous_count);
    UNROLL_ROWS for (column = 0; column < marginalized_count; ++column)
        append_source(lists.previous[column], lists.previous[column].action == RENEW);
    scratch.landmark_counts[1] = count;
    UNROLL_ROWS for (int track = 1; track < arguments.track_count; ++track)
        append_source({0, short(track), DROP, true},
                      lists.needs_landmark[track] & (count < MAX_LANDMARKS - 1) & (observed_count < MAX_OBSERVED));
    scratch.landmark_counts[0] = count;
    for (int age = 0; age < arguments.keyframe_count; ++age)
      workspace.landmark_counts[age] = scratch.landmark_counts[age];
    workspace.marginalized_count =
        arguments.should_marginalize ? scratch.landmark_counts[arguments.keyframe_count - 1] : 0;
  }

  FUNCTION void write_results() const {
    FOR_IN_TEAM(track, arguments.track_count) {
      get_tracks().numbers[VARIANCE_RATIO][track] = 0;
      get_tracks().numbers[COLUMN][track] = -1;
    }
    Team::sync();
    FOR_IN_TEAM(column, scratch.landmark_counts[0]) {
      double landmark[LANDMARK_SIZE], result[RESULT_SIZE], column_value = column;
      workspace.landmarks.load_column(landmark, column);
      compute_track_result(landmark, &column_value, result);
      if (const int track = workspace.sources[column].track) get_tracks().store_column(result, track);
    }
    Team::sync();
    if constexpr (IS_STAGED) copy_columns(arguments.tracks, &workspace.tracks, RESULT_SIZE, arguments.track_count);
  }
};
