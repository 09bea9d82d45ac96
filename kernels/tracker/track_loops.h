// Host loops that apply a traced function to the tracks. `states` selects tracks: it has one bit per TrackState.
// Traced functions see a track as an array of doubles, and write their outputs through their last argument.
struct Scratch {};

constexpr int TRACK_FIELD_COUNT = sizeof(Track) / 4;

struct TrackReader {
  const Track& track;
  FUNCTION double operator[](int index) const {
    if (index < TRACK_INTEGER_COUNT) return reinterpret_cast<const unsigned*>(&track)[index];
    return reinterpret_cast<const float*>(&track)[index];
  }
};

// One track per SIMD lane.
struct SimdTrackReader {
  const Track* const* tracks;
  FUNCTION Lanes<double> operator[](int index) const {
    return generate_lanes<Lanes<double>>([&](int l) INLINED { return TrackReader{*tracks[l]}[index]; });
  }
};

template <class F> FUNCTION void for_each_track(const Arguments& arguments, unsigned states, F visit) {
  Track* tracks = static_cast<Track*>(arguments.tracks);
  for (Track *track = tracks, *end = tracks + arguments.slot_count; track < end; ++track)
    if (states >> track->state & 1) visit(*track);
}

// Replaces `track` by function(track, inputs...).
template <class F, class... Inputs> FUNCTION void update_track(Track& track, F function, Inputs... inputs) {
  double result[TRACK_FIELD_COUNT];
  function(TrackReader{track}, inputs..., result);
  UNROLL for (int index = 0; index < TRACK_FIELD_COUNT; ++index) {
    if (index < TRACK_INTEGER_COUNT) reinterpret_cast<unsigned*>(&track)[index] = result[index];
    else reinterpret_cast<float*>(&track)[index] = result[index];
  }
}

// The result of a traced function that returns one number.
template <class F, class... Inputs> FUNCTION double evaluate_scalar(F function, Inputs... inputs) {
  double result;
  function(inputs..., &result);
  return result;
}

template <class F> FUNCTION void update_tracks(const Arguments& arguments, unsigned states, F function) {
  for_each_track(arguments, states, [&](Track& track) INLINED { update_track(track, function); });
}

// Sums the SIZE outputs of `function` over every n-th selected track, with n = their count / sample_size + 1.
template <int SIZE, class F>
FUNCTION void sum_over_tracks(const Arguments& arguments, unsigned states, int sample_size, F function, double* sums) {
  constexpr int LANE_COUNT = LANES_OF<Lanes<double>>;
  const Track* sample[arguments.slot_count + LANE_COUNT];
  int count = 0;
  for_each_track(arguments, states, [&](const Track& track) INLINED { sample[count++] = &track; });
  if (const int stride = count / sample_size + 1; stride > 1) {
    count = (count + stride - 1) / stride;
    for (int k = 0; k < count; ++k) sample[k] = sample[k * stride];
  }
  for (int l = 0; l < LANE_COUNT; ++l) sample[count + l] = static_cast<const Track*>(arguments.tracks);  // padding
  Lanes<double> partial_sums[SIZE] = {}, terms[SIZE];
  for (int first = 0; first < count; first += LANE_COUNT) {
    function(SimdTrackReader{sample + first}, terms);
    const auto is_in_sample = lane_indices<double>() < count - first;
    UNROLL for (int k = 0; k < SIZE; ++k) partial_sums[k] += select(is_in_sample, terms[k], 0.0);
  }
  Team::sum(partial_sums, [&](int k, double sum) INLINED { sums[k] = sum; });
}

struct TrackMinimum {
  double key = INF;
  Track* track = nullptr;
};

// The first selected track with the lowest get_key(track) below infinity.
template <class F> FUNCTION TrackMinimum find_min_track(const Arguments& arguments, unsigned states, F get_key) {
  TrackMinimum result;
  for_each_track(arguments, states, [&](Track& track) INLINED {
    if (const double key = get_key(track); key < result.key) result = {key, &track};
  });
  return result;
}

template <class F>
FUNCTION void min_over_tracks(const Arguments& arguments, unsigned states, F function, double* result) {
  const auto get_key = [&](const Track& track) INLINED { return evaluate_scalar(function, TrackReader{track}); };
  *result = find_min_track(arguments, states, get_key).key;
}
