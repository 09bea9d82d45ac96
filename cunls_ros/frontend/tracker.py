"""Converts images to feature matches."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cunls_ros.backend import Target, build_on_device, compile_in_parallel
from cunls_ros.config import Config
from cunls_ros.frontend import layout
from cunls_ros.frontend.feature_selection import FeatureSelector
from cunls_ros.frontend.layout import ImageStage
from cunls_ros.frontend.memory import TrackerMemory
from cunls_ros.frontend.motion_prediction import MotionPredictor
from cunls_ros.frontend.output import MatchBuilder
from cunls_ros.frontend.tracks import TrackEvent, TrackState, TrackStructure, get_next_state
from cunls_ros.geometry.camera import Camera
from cunls_ros.sensors.measurements import Matches
from cunls_ros.sensors.rig import Rig

type Image = NDArray[np.uint8]

_STATE_AFTER_DROP = int(get_next_state(TrackState.PENDING, TrackEvent.DROP))


def _convert_image(name: str, image: ArrayLike, camera: Camera, is_depth: bool = False) -> NDArray[Any]:
    """Validates an image, and returns it as a C-contiguous uint8 array, or float32 for depth."""
    array, expected_shape = np.asarray(image), (camera.height, camera.width)
    if array.shape != expected_shape:
        raise ValueError(f"the {name} image has shape {array.shape}, but its calibration has {expected_shape}")
    if array.dtype.char not in ("efd" if is_depth else "B"):
        expected_values = "meters as floats" if is_depth else "uint8 gray levels"
        raise ValueError(f"the {name} image must hold {expected_values}, got dtype {array.dtype}")
    return np.ascontiguousarray(array, np.float32 if is_depth else np.uint8)


class Tracker:
    """Tracks corners through the left images, and matches each to the right or depth image.

    The constructor compiles and loads all kernels.
    """

    def __init__(self, rig: Rig, config: Config | None = None, device: str = "auto") -> None:
        self.rig, self.config = rig, config or Config()
        self.device_reason = build_on_device(device, self._build_kernels)  # why "auto" uses the CPU, if it does
        self.reset()

    def _build_kernels(self, target: Target) -> None:
        self._target, self.device = target, target.name
        self._memory = memory = TrackerMemory(self.rig, self.config.max_features, target)
        self._arguments = arguments = memory.arguments
        self._arguments_address = ctypes.addressof(arguments)
        self._tracks = memory.tracks.array.view(TrackStructure)
        self._kernel_prediction = np.frombuffer(arguments.prediction, np.float32)
        with compile_in_parallel():
            self._image_kernel = target.load_kernel(layout.generate_image_source(self.device))
            self._predictor = MotionPredictor(self.rig, memory.tracks)
            self._selector = FeatureSelector(
                memory.tracks,
                memory.corners,
                arguments.tile_columns,
                arguments.tile_rows,
                self.config.feature_spacing_px,
            )
            self._match_builder = MatchBuilder(memory.tracks, arguments.slot_count, self.rig.left.width)
        # One multiprocessor is reserved for the odometry's smoother, which may run concurrently.
        self._block_count = max(self._image_kernel.resident_blocks - 1, 1) if self.device == "cuda" else 1
        self._left_matched = target.create_event()

    def reset(self) -> None:
        """Removes all tracks and IMU samples. Later tracks get new ids."""
        self._tracks["state"] = get_next_state(self._tracks["state"], TrackEvent.DROP)
        self._predictor.reset()
        self._selector.reset()

    def drop(self, ids: ArrayLike) -> None:
        """Ends these tracks, and masks their positions for new tracks. Unknown ids are ignored."""
        ids = np.asarray(ids)
        if not ids.size:
            return
        if ids.dtype.kind not in "iu":
            raise ValueError(f"ids must be integers, got dtype {ids.dtype}")
        dropped_ids, states, pixels = set(ids.ravel().tolist()), self._tracks["state"], self._tracks["pixel"]
        for slot, track_id in enumerate(self._tracks["id"].tolist()):
            if track_id in dropped_ids and states.item(slot) == TrackState.PENDING:
                states[slot] = _STATE_AFTER_DROP
                self._selector.mask_point(pixels.item(slot))

    def add_imu(self, stamp_ns: ArrayLike, gyro: ArrayLike, accel: ArrayLike) -> None:
        """Adds one sample, or arrays of samples."""
        if self.config.use_imu:
            self._predictor.imu.add(stamp_ns, gyro, accel)

    def track(
        self, stamp_ns: int, left: Image, right: Image | None = None, depth: NDArray[np.floating[Any]] | None = None
    ) -> Matches:
        """Processes grayscale images, and depth in meters registered to `left`. Keeps no reference to any of them."""
        stamp_ns, left = int(stamp_ns), _convert_image("left", left, self.rig.left)
        right = None if right is None or self.rig.right is None else _convert_image("right", right, self.rig.right)
        depth = None if depth is None else _convert_image("depth", depth, self.rig.left, is_depth=True)
        predictor, stream = self._predictor, self._target.get_current_stream()

        # On a GPU, launches are asynchronous: the host predicts and fits the motion while the images are preprocessed.
        self._preprocess_left(left, stream)
        predictor.predict_motion(stamp_ns)
        self._match_left(stream)
        self._left_matched.record(stream)
        self._preprocess_right(right, stream)
        self._left_matched.wait()
        predictor.fit_motion()
        if predictor.correct_prediction():
            self._match_left(stream)
            self._target.wait(stream)
            predictor.fit_motion()
        predictor.end_frame()
        self._selector.select_features()
        self._launch_stage(ImageStage.UPDATE_TEMPLATES_AND_MATCH_RIGHT, stream)
        self._target.wait(stream)
        return self._match_builder.build_matches(stamp_ns, right is not None, depth)

    def _preprocess_left(self, image: Image, stream: int) -> None:
        arguments, camera = self._arguments, self._arguments.left
        camera.image = self._memory.map_image("left", image)
        camera.pyramid, arguments.previous_pyramid = arguments.previous_pyramid, camera.pyramid
        self._launch_stage(ImageStage.PREPROCESS_LEFT, stream, is_cooperative=True)

    def _preprocess_right(self, image: Image | None, stream: int) -> None:
        self._arguments.right.image = None if image is None else self._memory.map_image("right", image)
        if image is not None:
            self._launch_stage(ImageStage.PREPROCESS_RIGHT, stream, is_cooperative=True)

    def _match_left(self, stream: int) -> None:
        """Starts the search for all pending tracks, from the current prediction."""
        self._kernel_prediction[:] = self._predictor.prediction.values
        self._launch_stage(ImageStage.MATCH_LEFT, stream)

    def _launch_stage(self, stage: ImageStage, stream: int, is_cooperative: bool = False) -> None:
        self._arguments.stage = stage
        self._image_kernel.launch(self._arguments_address, self._block_count, is_cooperative, stream)
