"""The smoother's records, and the traced functions that kernels/smoother/ calls on them."""

import ctypes
import functools
import inspect
from enum import IntEnum
from typing import Any

import numpy as np

from cunls_ros import math
from cunls_ros.backend import codegen
from cunls_ros.backend.cache import disk_cached
from cunls_ros.backend.record_kernels import trace_record
from cunls_ros.backend.records import Record, field, flag, pose_field
from cunls_ros.backend.trace import flatten, reshape_scalars, symbols
from cunls_ros.config import MAX_KEYFRAMES
from cunls_ros.factors.imu import BiasWalk, Imu
from cunls_ros.geometry import SE3, SO2, SO3, Array, Vector, make_homogeneous
from cunls_ros.geometry.linearize import compute_jacobian, convert_to_tangents
from cunls_ros.odometry.landmarks import (
    OBSERVATION_SIZE,
    POINT_SIZE,
    POINTS,
    RAY,
    UNKNOWN_VARIANCE,
    VARIANCE,
    WEIGHTS,
    Calibration,
    compute_reprojection_error,
    transform_landmark,
)
from cunls_ros.odometry.motion import BodyVelocity, MotionFactorData
from cunls_ros.odometry.track_table import SmootherTrack

STATE_TANGENT = 15  # pose, velocity and biases
CALIBRATION_TANGENT = 7  # extrinsic and time offset
MAX_LANDMARKS = 1032  # a multiple of every SIMD width, but not a power of two, whose rows would fraction cache sets
MAX_OBSERVED = 320  # landmarks per keyframe
RESULT_SIZE = SmootherTrack.fields["point"].span.stop
WORKSPACE_BYTES = 2**22
_RETAINED_WEIGHT = 0.5  # fraction of the newest observation that is not marginalized with its landmark


class _Action(IntEnum):
    """What happens to a landmark at the next keyframe."""

    DROP = 0
    KEEP = 1
    RENEW = 2  # it was marginalized, and restarts from the retained weight of its newest observation


class Keyframe(MotionFactorData):
    """Its motion factors connect it to the previous keyframe."""

    pose, velocity, bias = pose_field(), field(3), field(6)
    first_pose, first_velocity, first_bias = pose_field(), field(3), field(6)  # the linearization point
    is_pose_frozen, is_velocity_bias_frozen = flag(), flag()  # the prior depends on it, so its first estimate is fixed
    time_offset_s = field()  # the estimate that determined this state's IMU time
    has_imu = flag()  # otherwise the time offset does not apply
    angular_velocity = field(3)
    zero_motion_weights = field(6)  # inverse sigmas of the zero-motion factor

    def get_estimate(self) -> list[Array]:
        return [self.pose, self.velocity, self.bias]

    def get_first_estimate(self) -> list[Array]:
        return [self.first_pose, self.first_velocity, self.first_bias]


class Landmark(Record):
    point = field(POINT_SIZE)
    chi2, max_chi2 = field(), field()  # of its whole track
    weight = field()  # 0 if it is optimized and tested, but does not constrain the poses
    prior_fraction = field()  # of its newest observation's weight
    is_static = flag()  # its weight after its track has ended
    observation_count, total_dimension, newest_dimension = field(), field(), field()


class Arguments(ctypes.Structure):
    _fields_ = (
        *(
            (name, ctypes.c_void_p)
            for name in ("keyframes", "calibration", "tracks", "marginal", "camera", "workspace")
        ),
        ("first_rotation", ctypes.c_double * 9),
        ("tolerance", ctypes.c_double),
        *((name, ctypes.c_int) for name in ("keyframe_count", "track_count", "max_iterations", "should_marginalize")),
    )


type _Outputs = dict[str, Any]
_SHAPES = {
    "camera": (4, 4),
    "alignment": (4, 4),
    "rotation": (3, 3),
    "observation": (OBSERVATION_SIZE,),
    "step": (STATE_TANGENT,),
}


def _choose_action(landmark: Landmark, track: SmootherTrack, is_marginalized: Any) -> _Outputs:
    is_valid = (landmark.chi2 < landmark.max_chi2) & ~track.is_invalid
    is_kept = track.in_window | (landmark.observation_count > 1)
    is_renewed = track.in_window & (landmark.newest_dimension > 0)
    return {"action": is_valid * math.where(is_marginalized, is_renewed * _Action.RENEW, is_kept * _Action.KEEP)}


def _add_observation(landmark: Landmark, track: SmootherTrack, action: Any, calibration: Calibration) -> _Outputs:
    """A new landmark has the action DROP."""
    is_new, is_present, dimension = action == _Action.DROP, track.dimension > 0, track.dimension * track.is_observed
    totals = [landmark.observation_count, landmark.total_dimension]
    totals = math.where(is_new, 0.0, math.where(action == _Action.RENEW, [1, landmark.newest_dimension], totals))
    landmark.observation_count, landmark.total_dimension = totals + np.array([track.is_observed, dimension])
    landmark.point, landmark.newest_dimension = math.where(is_new, track.point, landmark.point), dimension
    landmark.is_static = math.where(is_present, track.is_static, landmark.is_static)
    landmark.weight = math.where(is_present, track.is_selected, landmark.is_static)
    landmark.prior_fraction = 1 - _RETAINED_WEIGHT * track.is_observed
    # The Wilson-Hilferty approximation of the chi-squared quantile, since `dof` is known only in the kernel.
    dof = math.maximum(landmark.total_dimension - 3, 1)
    cube_root = 1 - 2 / (9 * dof) + calibration.gate_sigmas * math.sqrt(2 / (9 * dof))
    landmark.chi2, landmark.max_chi2 = 0.0, dof * cube_root**3 * calibration.gate_scale
    return {"updated": landmark.values, "observation": math.where(track.is_observed, track.observation, 0.0)}


def _reweight_observation(observation: Array, action: Any) -> _Outputs:
    reweighted = observation.copy()
    reweighted[WEIGHTS] *= math.where(action == _Action.RENEW, np.sqrt(_RETAINED_WEIGHT), 1.0)
    return {"reweighted": reweighted}


def _compute_track_result(landmark: Landmark, column: Any) -> _Outputs:
    dof = landmark.total_dimension - 3
    ratio = landmark.chi2 / (dof + 1.28 * math.sqrt(2 * dof))  # over the 90th percentile, by the normal approximation
    has_ratio = (landmark.newest_dimension > 0) & (landmark.weight > 0) & (dof > 2) & (ratio > 0)
    return {"result": [math.where(has_ratio, ratio, 0.0), ~(landmark.chi2 < landmark.max_chi2), column, landmark.point]}


def _compute_camera_pose(keyframe: Keyframe, calibration: Calibration) -> _Outputs:
    twist = np.concatenate([keyframe.angular_velocity, keyframe.velocity @ keyframe.pose[:3, :3]]) * keyframe.has_imu
    current, first = (
        SE3.advance(pose, twist * (calibration.time_offset_s - keyframe.time_offset_s)) @ calibration.body_T_left
        for pose in (keyframe.pose, keyframe.first_pose)
    )
    # A step moves the camera in the world as it would move its first estimate. The four unobservable directions then
    # equal those of the prior, although the landmarks' Jacobians are evaluated at the current estimate.
    time_offset = np.array([calibration.time_offset_s])
    inputs = (SE3, keyframe.first_pose), (SE3, calibration.body_T_left), (Vector(1), time_offset)
    J = np.einsum("ijn,jk->ikn", compute_jacobian(first, *inputs), SE3.between(first, current))
    return {"camera": current, "camera_jacobian": convert_to_tangents(current, J)}


def _compute_observation_products(
    camera: Array, calibration: Calibration, landmark: Landmark, observation: Array, fraction: Any
) -> _Outputs:
    error = compute_reprojection_error(camera, calibration.right_T_left, landmark.point, observation)
    rows = np.column_stack([error, compute_jacobian(error, (POINTS, landmark.point), (SE3, camera))])
    huber_weight = calibration.huber_sigmas / math.maximum(math.norm(error), calibration.huber_sigmas)
    products = (rows * (huber_weight * fraction)).T @ rows
    return {"products": math.where(products.trace() < 1e20, products[np.tril_indices(len(products))], 0.0)}


def _compute_motion_rows(new: Keyframe, old: Keyframe) -> _Outputs:
    def compute_errors(pose: Array, velocity: Array, bias: Array, *previous: Array) -> Array:
        errors = (
            Imu.residual(previous[0], previous[1], pose, velocity, previous[2], new.motion),
            BiasWalk.residual(previous[2], bias, new.bias_sigmas),
            SE3.local(previous[0], pose) * new.zero_motion_weights,
            BodyVelocity.residual(pose, velocity, new.body_velocity, new.body_velocity_weights),
        )
        return np.concatenate(errors)

    first_estimates = new.get_first_estimate() + old.get_first_estimate()
    J = compute_jacobian(
        compute_errors(*first_estimates), *zip((SE3, Vector(3), Vector(6)) * 2, first_estimates, strict=True)
    )
    return {"rows": np.column_stack([compute_errors(*new.get_estimate(), *old.get_estimate()), J])}


def _compute_landmark_weights(landmark: Landmark) -> _Outputs:
    """The weights in the optimization and in the marginalization."""
    return {"weights": [landmark.weight, math.where(landmark.chi2 < landmark.max_chi2, landmark.weight, 0.0)]}


def _retract_landmark(landmark: Landmark, step: Array, variance: Any) -> _Outputs:
    point = POINTS.retract(landmark.point, step[:3])
    point[RAY], point[VARIANCE] = point[RAY] / math.norm(point[RAY]), variance
    return {"point": point}


def _retract_keyframe(keyframe: Keyframe, step: Array) -> _Outputs:
    pose = SE3.normalize(SE3.advance(keyframe.pose, step[:6]))
    estimate = pose, keyframe.velocity + step[6:9], keyframe.bias + step[9:]
    is_frozen = keyframe.is_pose_frozen, keyframe.is_velocity_bias_frozen, keyframe.is_velocity_bias_frozen
    return {"estimates": [estimate, list(map(math.where, is_frozen, keyframe.get_first_estimate(), estimate))]}


def _retract_calibration(calibration: Calibration, step: Array) -> _Outputs:
    body_T_left = SE3.normalize(SE3.advance(calibration.body_T_left, step[:6]))
    return {"updated": [body_T_left, calibration.time_offset_s + step[6]]}


def _compute_yaw_alignment(oldest: Keyframe, rotation: Array) -> _Outputs:
    """Restores the yaw of the initial `rotation`: large tilt corrections about different axes compose to a yaw."""
    (yaw,) = SO2.log(rotation[:2] @ oldest.pose[:2, :3].T)
    R, pivot = SO3.exp(np.array([0.0, 0.0, yaw])), oldest.pose[:3, 3]
    return {"alignment": make_homogeneous(R, pivot - R @ pivot)}


def _align_keyframe(keyframe: Keyframe, alignment: Array) -> _Outputs:
    return {"estimates": [alignment @ keyframe.pose, alignment[:3, :3] @ keyframe.velocity, keyframe.bias] * 2}


def _align_landmark(landmark: Landmark, alignment: Array) -> _Outputs:
    return {"point": transform_landmark(alignment, landmark.point)}


def _generate_function(function: Any) -> str:
    """A parameter is a record if it is annotated as one, an array if its name is in `_SHAPES`, and else a scalar."""
    inputs = []
    for name, parameter in (parameters := inspect.signature(function).parameters).items():
        annotation, shape = parameter.annotation, _SHAPES.get(name, ())
        if isinstance(annotation, type) and issubclass(annotation, Record):
            inputs.append(trace_record(annotation, f"{name}_in"))
        else:
            inputs.append(reshape_scalars(symbols(f"{name}_in", np.prod(shape, dtype=int)), shape))
    outputs = {name: flatten(values) for name, values in function(*inputs).items()}
    return codegen.generate_function(function.__name__.lstrip("_"), [f"{name}_in" for name in parameters], outputs)


@functools.cache
@disk_cached
def generate_source() -> str:
    """The source is the same for every rig and configuration."""
    constants = codegen.generate_constants(
        CHI2=Landmark.chi2.first,
        PRIOR_FRACTION=Landmark.prior_fraction.first,
        VARIANCE_RATIO=SmootherTrack.variance_ratio.first,
        COLUMN=SmootherTrack.column.first,
        IS_OBSERVED=SmootherTrack.is_observed.first,
        IN_WINDOW=SmootherTrack.in_window.first,
        KEYFRAME_STATE=Keyframe.pose.first,
        IS_POSE_FROZEN=Keyframe.is_pose_frozen.first,
        IS_VELOCITY_BIAS_FROZEN=Keyframe.is_velocity_bias_frozen.first,
        KEYFRAME_SIZE=len(Keyframe.default),
        CALIBRATION_SIZE=len(Calibration.default),
        LANDMARK_SIZE=len(Landmark.default),
        TRACK_SIZE=len(SmootherTrack.default),
        STATE_TANGENT=STATE_TANGENT,
        CALIBRATION_TANGENT=CALIBRATION_TANGENT,
        MAX_KEYFRAMES=MAX_KEYFRAMES,
        MAX_LANDMARKS=MAX_LANDMARKS,
        MAX_OBSERVED=MAX_OBSERVED,
        WORKSPACE_BYTES=WORKSPACE_BYTES,
        OBSERVATION_SIZE=OBSERVATION_SIZE,
        POINT_SIZE=POINT_SIZE,
        RESULT_SIZE=RESULT_SIZE,
        DAMPING=round(1 / UNKNOWN_VARIANCE),
        MOTION_ROWS=24,
        **_Action.__members__,
    )
    functions = (
        *(_choose_action, _add_observation, _reweight_observation, _compute_track_result),
        *(_compute_camera_pose, _compute_observation_products, _compute_motion_rows, _compute_landmark_weights),
        *(_retract_landmark, _retract_keyframe, _retract_calibration),
        *(_compute_yaw_alignment, _align_keyframe, _align_landmark),
    )
    definitions = codegen.generate_structures(Arguments) + constants + "".join(map(_generate_function, functions))
    return definitions + '#include "smoother/smoother.h"\n'
