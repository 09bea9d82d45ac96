// The smoother's memory. Keyframes are indexed by age, the newest first. Landmarks are columns, the oldest first, so
// those that a keyframe can observe form a prefix. The unknowns are the calibration, then each keyframe's state. The
// elimination starts with the oldest keyframe and ends with the newest. Row and column 0 of a system hold the residual.
using Pack = Lanes<double>;  // the landmarks that one worker processes at a time
using Subgroup = Team::Subgroup;

constexpr int POSE = 6, POINT = 3, LANES = LANES_OF<Pack>, PACKS = MAX_LANDMARKS / LANES;
constexpr int MARGINAL_SIZE = CALIBRATION_TANGENT + STATE_TANGENT;  // the unknowns whose covariance the host reads
constexpr int MAX_UNKNOWNS = CALIBRATION_TANGENT + STATE_TANGENT * MAX_KEYFRAMES;
constexpr int MAX_CAMERA_ROWS = 1 + POSE * MAX_KEYFRAMES, MAX_CHAINED = MAX_CAMERA_ROWS + CALIBRATION_TANGENT;
constexpr int CAMERA_COLUMNS = POSE + CALIBRATION_TANGENT, MOTION_COLUMNS = 1 + 2 * STATE_TANGENT;
constexpr int POINT_ENTRIES = triangle(POINT + 1);

// A structure of arrays, with one column per landmark or track.
template <int FIELDS> struct Columns {
  union {
    Pack packs[FIELDS][PACKS];
    double numbers[FIELDS][MAX_LANDMARKS];
  };
  FUNCTION Pack* operator[](int field) { return packs[field]; }
  template <int N> FUNCTION void load_pack(Pack (&values)[N], int pack) const {
    UNROLL for (int k = 0; k < N; ++k) values[k] = packs[k][pack];
  }
  template <int N> FUNCTION void store_pack(const Pack (&values)[N], int pack) {
    UNROLL for (int k = 0; k < N; ++k) packs[k][pack] = values[k];
  }
  template <int N> FUNCTION void load_column(double (&values)[N], int column) const {
    UNROLL for (int k = 0; k < N; ++k) values[k] = numbers[k][column];
  }
  template <int N> FUNCTION void store_column(const double (&values)[N], int column) {
    UNROLL for (int k = 0; k < N; ++k) numbers[k][column] = values[k];
  }
};

// A landmark's column at the previous keyframe, and the index of its track. Track 0 represents every ended track.
struct alignas(8) LandmarkSource {
  short column, track, action, is_observed;
};

struct Scratch {
  union {
    double system[triangle(MAX_UNKNOWNS + 1)];
    struct {
      LandmarkSource previous[MAX_LANDMARKS];
      bool needs_landmark[MAX_LANDMARKS];  // by track
    } update;
  };
  double inverse[MAX_UNKNOWNS + 1], noise[MAX_UNKNOWNS + 1], step[MAX_UNKNOWNS + 1];
  double camera_step[MAX_CAMERA_ROWS], calibration[CALIBRATION_SIZE];
  double cameras[MAX_KEYFRAMES][16], camera_jacobians[MAX_KEYFRAMES][POSE * CAMERA_COLUMNS];
  int landmark_counts[MAX_KEYFRAMES];
};

// Device memory.
struct Workspace {
  // These persist between launches.
  Columns<LANDMARK_SIZE> landmarks;
  Columns<OBSERVATION_SIZE> observations[MAX_KEYFRAMES];
  double prior[triangle(MAX_UNKNOWNS + 1)];  // its gradient is kept at the current estimate
  int landmark_counts[MAX_KEYFRAMES];        // the length of each age's prefix
  int marginalized_count;                    // landmarks, at the previous keyframe

  Columns<TRACK_SIZE> tracks;  // see IS_STAGED
  Columns<LANDMARK_SIZE> next_landmarks;
  Columns<OBSERVATION_SIZE> next_observations;
  LandmarkSource sources[MAX_LANDMARKS];
  Columns<POINT_ENTRIES> point_parts[MAX_KEYFRAMES], point_system;
  Columns<POSE * POINT> coupling[MAX_KEYFRAMES];  // the Hessian blocks between each camera and the landmarks
  Columns<POINT> gradient, weighted_inverse;
  double keyframes[MAX_KEYFRAMES][KEYFRAME_SIZE];
  double motion_rows[MAX_KEYFRAMES][MOTION_ROWS * MOTION_COLUMNS];
  double camera_system[MAX_CAMERA_ROWS][MAX_CAMERA_ROWS];
  double half_chained[MAX_CAMERA_ROWS][MAX_CHAINED];  // camera_system times the cameras' Jacobian
};
static_assert(sizeof(Workspace) <= WORKSPACE_BYTES);

#define FOR_IN_TEAM(index, count) NO_UNROLL for (int index = Team::rank(); index < (count); index += Team::SIZE)
#define FOR_EACH_SUBGROUP(index, count) \
  NO_UNROLL for (int index = Team::subgroup(); index < (count); index += Team::SUBGROUP_COUNT)
#define FOR_IN_SUBGROUP(index, count) for (int index = Subgroup::rank(); index < (count); index += Subgroup::SIZE)

FUNCTION int count_packs(int landmark_count) { return (landmark_count + LANES - 1) / LANES; }

// A GPU waits microseconds for each read of host memory, so it works on a copy of the tracks.
constexpr bool IS_STAGED = Team::SIZE > 1;

// Calls store(k, load(k)) for k < count, with several loads in flight for each worker of a GPU.
template <class Load, class Store> FUNCTION void transfer_values(int count, Load load, Store store) {
  constexpr int BATCH_SIZE = IS_STAGED ? 16 : 1;
  for (int first = Team::rank(); first < count; first += BATCH_SIZE * Team::SIZE) {
    double values[BATCH_SIZE];
    UNROLL for (int k = 0; k < BATCH_SIZE; ++k) if (first + k * Team::SIZE < count) values[k] =
        load(first + k * Team::SIZE);
    UNROLL for (int k = 0; k < BATCH_SIZE; ++k) if (first + k * Team::SIZE < count)
        store(first + k * Team::SIZE, values[k]);
  }
}

OUT_OF_LINE void copy_values(void* __restrict__ target, const void* __restrict__ source, int count) {
  transfer_values(
      count, [&](int k) INLINED { return static_cast<const double*>(source)[k]; },
      [&](int k, double value) INLINED { static_cast<double*>(target)[k] = value; });
}

// Copies the first `count` columns.
OUT_OF_LINE void copy_columns(void* __restrict__ target, const void* __restrict__ source, int fields, int count) {
  constexpr int STRIDE = MAX_LANDMARKS;
  FOR_IN_TEAM(column, count) {
    double values[TRACK_SIZE];
    UNROLL for (int k = 0; k < TRACK_SIZE; ++k) if (k < fields) values[k] =
        static_cast<const double*>(source)[k * STRIDE + column];
    UNROLL for (int k = 0; k < TRACK_SIZE; ++k) if (k < fields) static_cast<double*>(target)[k * STRIDE + column] =
        values[k];
  }
}

// 1 in the lanes of `pack` whose column is below `count`, and 0 in the others.
FUNCTION Pack get_lane_mask(int pack, int count) {
  Pack mask = {};
  for (int lane = 0; lane < LANES; ++lane) set_lane(mask, lane, double(pack * LANES + lane < count));
  return mask;
}
