// The templates with which generated code describes a batch type.

// One input array, packed at OFFSET of each row or of the shared values. ORIGIN indexes SharedMemory::origins, or is
// -1.
template <int index, int offset, int width, bool shared, int origin> struct Column {
  static constexpr int INDEX = index, OFFSET = offset, WIDTH = width, ORIGIN = origin;
  static constexpr bool SHARED = shared;
};

// A free state of a factor: its offsets among the factor's states and Jacobian columns and, if lane hypotheses hold it,
// among the problem's.
template <int index, int offset, int ambient_size, int column, int dimension, int lane_ambient_offset,
          int lane_tangent_offset>
struct StateSlot {
  static constexpr int INDEX = index, OFFSET = offset, AMBIENT_SIZE = ambient_size, COLUMN = column,
                       DIMENSION = dimension;
  static constexpr int LANE_AMBIENT_OFFSET = lane_ambient_offset, LANE_TANGENT_OFFSET = lane_tangent_offset;
};
