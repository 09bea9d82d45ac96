"""The table of tracks, and the index from track ids to its rows.

Each field has one writer. In a frame, the writers run in this order:

1. `ObservationBuilder` assigns rows and writes the observations.
2. `TrackManager` resets the new rows, applies the smoother's last result, and selects tracks for pose estimation.
3. `InertialRansac` gates and classifies the matches.
4. `TrackManager` applies that classification.
5. `DynamicObjectTracker` scores the tracks, and `TrackManager` applies the scores.
6. `TrackManager` initializes landmarks and writes the output. At a keyframe it selects tracks again for the smoother.

The smoother only reads the table.
"""

import ctypes
import functools
from dataclasses import dataclass

import numpy as np

from cunls_ros.backend import CPU, Kernel, codegen
from cunls_ros.backend.arrays import get_address
from cunls_ros.backend.records import Table, field, flag
from cunls_ros.geometry import Array
from cunls_ros.odometry.landmarks import OBSERVATION_SIZE, POINT_SIZE
from cunls_ros.odometry.track_state import TrackState

_ALTERNATE_CAPACITY = 5
ABSENT_MATCH = [np.nan] * 5 + [1.0]


@dataclass(frozen=True)
class TrackIndexConfig:
    id_timeout_s: float = 0.5  # an id that is absent for longer starts a new track
    retention_s: float = 5.0  # after an absent track reappears, the rows of absent tracks are not reused for this long
    initial_row_count: int = 320
    max_retention_row_count: int = 40_000  # a larger table always reuses the rows of absent tracks


_INDEX = TrackIndexConfig()


class SmootherTrack(Table):
    """The fields that the smoother reads at a keyframe. Its result has the layout of the fields up to `point`."""

    # Written by TrackManager.
    variance_ratio = field()  # the track's chi-squared over its 90th percentile; 0 with too few observations
    has_failed_test = flag()  # the smoother's chi-squared test of the whole track
    column = field(default=-1)  # of its landmark in the smoother at the last keyframe
    point = field(POINT_SIZE, default=np.nan)  # its landmark

    # Written by ObservationBuilder.
    observation = field(OBSERVATION_SIZE)
    dimension = field()  # number of measured values, of five; 0 if the track is absent

    # Written by TrackManager.
    is_observed = flag()  # this frame's observation belongs to the landmark
    in_window = flag()  # the landmark in `column` is still this track's
    is_invalid = flag()  # that landmark is dynamic, so the smoother drops all its observations
    is_selected = flag()  # for pose estimation in this frame
    is_static = flag()  # in this frame


class Track(SmootherTrack):
    # Written by ObservationBuilder.
    match = field(6, default=ABSENT_MATCH)  # left pixel, right pixel, depth, and a scale of the pixel noise
    pixel = field(2)  # the last left pixel
    camera_point = field(POINT_SIZE)  # the landmark from this frame alone, in the left camera frame
    last_seen_s = field(default=-np.inf)
    is_new = flag()

    # Written by TrackManager: the lifecycle, which persists between frames.
    landmark_time_s = field()  # when the landmark was initialized
    miss_score = field()  # negative log-probability of its consecutive outliers, for a correct track
    alternate_count = field()  # of valid alternate_points
    maybe_dynamic = flag()  # it left a confirmed landmark quickly, or moves with the dynamic object
    state = field(default=TrackState.TENTATIVE)

    # Written by InertialRansac: results of one solve.
    is_candidate = flag()
    ransac_inlier = flag()  # the gate's result before the solve, and RANSAC's mask after it
    passes_test = flag()  # the chi-squared test at the solved pose
    factor_data = field(2, OBSERVATION_SIZE)

    # Written by DynamicObjectTracker: results of one fit.
    log_likelihood_ratio = field()  # of the object's motion over the background's, since reference_time_s
    motion_chi2 = field()  # under the better of the two motions

    # Written by TrackManager: the reported inlier flag and landmark position.
    output = field(4)

    # Written by TrackManager: the history, which persists between frames.
    reference_point = field(POINT_SIZE)  # an earlier, unsmoothed observation, for motion segmentation
    reference_time_s = field()
    has_verified_reference = flag()  # a later observation matched reference_point
    fits_motion = flag()  # the latest observation fits the motion of the background or of the dynamic object
    log_odds = field()  # of being on the dynamic object
    prior_log_odds = field()  # log_odds at reference_time_s
    alternate_points = field(_ALTERNATE_CAPACITY, POINT_SIZE)  # landmarks from its last outliers, newest first

    # Written by TrackManager: results of one frame.
    probation_age_s = field()  # the landmark's age during probation, otherwise -1
    is_eligible = flag()  # for pose estimation, if too few tracks are selected
    is_inlier = flag()
    is_smoother_input = flag()


class Arguments(ctypes.Structure):
    """The arguments of kernels/cpu/join.h."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("table", "row_keys", "keys", "values", "rows", "outcome")),
        ("min_key_time", ctypes.c_double),
        ("released", ctypes.c_double),
        ("count", ctypes.c_int),
        ("stride", ctypes.c_int),
    )


@functools.cache
def build_join_kernel() -> Kernel:
    offsets = {"TIME": Track.last_seen_s.first, "HELD": Track.is_smoother_input.first, "FIRST": Track.match.first}
    constants = codegen.generate_constants(**offsets, WIDTH=len(ABSENT_MATCH))
    return CPU.load_kernel(codegen.generate_structures(Arguments) + constants + '#include "cpu/join.h"\n')


class TrackIndex:
    """A track that skips frames keeps its row until a new track needs it, or longer if tracks have been reappearing."""

    def __init__(self) -> None:
        self._kernel, self._outcome = build_join_kernel(), (ctypes.c_int * 2)()
        self._arguments = Arguments(outcome=ctypes.addressof(self._outcome))
        self.table, self._ids = Track(), np.empty(0, np.int64)
        self._resize_table(_INDEX.initial_row_count)
        self.release_time_s = 0.0  # the row of a track that was last seen earlier may be reused
        self._last_frame_s, self._retention_end_s, self._last_row_count = 0.0, -np.inf, 0

    def _resize_table(self, row_count: int) -> None:
        table, arguments = self.table, self._arguments
        table.resize(row_count)
        self._ids = np.resize(self._ids, table.rows)
        arguments.table, arguments.stride, arguments.row_keys = table.address, table.rows, get_address(self._ids)

    def extend_retention(self, now_s: float) -> None:
        """Records that an absent track has reappeared."""
        self._retention_end_s = now_s + _INDEX.retention_s

    def assign_rows(self, ids: Array, matches: Array, now_s: float) -> Array:
        """Writes each id's `match` into its row, and returns the rows. A new track gets `last_seen_s` = -inf."""
        arguments, rows, outcome = self._arguments, np.empty(len(ids), np.int64), self._outcome
        arguments.min_key_time = expiry_s = min(now_s - _INDEX.id_timeout_s, self._last_frame_s)
        is_retaining = now_s < self._retention_end_s and self.table.rows < _INDEX.max_retention_row_count
        arguments.released = self.release_time_s = expiry_s if is_retaining else self._last_frame_s
        arguments.keys, arguments.values, arguments.rows = get_address(ids), get_address(matches), get_address(rows)
        arguments.count, self._last_frame_s = len(ids), now_s
        self._kernel.launch(ctypes.addressof(arguments))
        if missing_row_count := outcome[0]:
            self._resize_table(self.table.rows * 5 // 4 + missing_row_count)
            self._kernel.launch(ctypes.addressof(arguments))
        # The previous frame's rows stay in use for one more frame, so that their tracks are marked absent.
        self.table.used, self._last_row_count = max(outcome[1], self._last_row_count), outcome[1]
        return rows
