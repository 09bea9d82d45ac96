"""The image kernel's arguments and source."""

from ctypes import Structure, c_int, c_void_p
from enum import IntEnum, auto

from cunls_ros.backend import codegen, disk_cached
from cunls_ros.frontend import warps
from cunls_ros.frontend.matching_config import MatchingConfig
from cunls_ros.frontend.motion_prediction import MotionPrediction
from cunls_ros.frontend.structures import Vec3, declare_fields, make_structure
from cunls_ros.frontend.tracing import generate_traced_function
from cunls_ros.frontend.tracks import generate_track_declarations

MAX_LEVELS = 5
TEMPLATE_SIDE_PX = 16
TEMPLATE_BYTES = 4 * (3 * TEMPLATE_SIDE_PX**2 + 80)  # the size of `Template` in kernels/tracker/template.h

_PredictionStructure = make_structure(MotionPrediction)


class ImageStage(IntEnum):
    PREPROCESS_LEFT = auto()  # the pyramid and the corners
    MATCH_LEFT = auto()
    PREPROCESS_RIGHT = auto()  # the pyramid
    UPDATE_TEMPLATES_AND_MATCH_RIGHT = auto()


class CameraBuffers(Structure):
    _fields_ = (
        *declare_fields(c_void_p, "image device_image pyramid rays"),  # device_image is null on the CPU
        *declare_fields(c_int, "width height level_count ray_columns ray_rows"),
        *declare_fields(c_int * MAX_LEVELS, "offsets strides"),  # of the pyramid's levels, in floats
    )


class Arguments(Structure):
    _fields_ = (
        *declare_fields(CameraBuffers, "left right"),
        *declare_fields(c_void_p, "previous_pyramid corner_planes corners tracks templates barrier"),
        *declare_fields(c_int, "stage slot_count tile_columns tile_rows"),
        ("baseline", Vec3),  # the translation of right_T_left
        ("right_R_left", Vec3 * 3),
        ("prediction", _PredictionStructure),
    )


@disk_cached
def generate_image_source(target: str) -> str:
    """The image kernel for the target "cpu" or "cuda". It is the same for every rig and `Config`."""
    return (
        generate_track_declarations()
        + codegen.generate_structures(make_structure(warps.RayJacobian), _PredictionStructure, CameraBuffers, Arguments)
        + codegen.generate_constants(
            MAX_LEVELS=MAX_LEVELS,
            RAY_TABLE_STEP_PX=warps.RAY_TABLE_STEP_PX,
            TEMPLATE_SIDE_PX=TEMPLATE_SIDE_PX,
            TEMPLATE_BYTES=TEMPLATE_BYTES,
            **ImageStage.__members__,
        )
        + MatchingConfig().generate_constants()
        + "".join(map(generate_traced_function, warps.KERNEL_FUNCTIONS))
        + f'#include "common/grid.h"\n#include "tracker/{target}.h"\n#include "tracker/images.h"\n'
    )
