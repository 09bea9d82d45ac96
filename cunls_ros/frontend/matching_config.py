"""The image kernel's thresholds."""

from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class MatchingConfig:
    """Each field becomes a compile-time constant with the same name in upper case.

    A residual fraction is the part of a patch's variance that its template does not explain. A strain is a warp's
    relative deformation, apart from its rotation.
    """

    # Corner detection, on pyramid level 1
    min_corner_score: float = 0.05  # (gray levels per pixel)^2: the structure tensor's smaller eigenvalue
    min_corner_isotropy: float = 0.08  # that eigenvalue as a fraction of the trace; an edge has less
    corner_max_iterations: int = 3  # of the subpixel refinement
    corner_tolerance_px: float = 1.0  # the refinement ends at a smaller step

    # Lucas-Kanade, in pixels of each level
    flow_max_iterations: int = 8
    flow_tolerance_px: float = 0.1  # the iteration ends at a smaller step
    flow_damping: float = 0.01  # a fraction of the Hessian's trace; prevents drift along an edge
    flow_min_damping: float = 0.1  # (gray levels per pixel)^2, added to that
    flow_min_correlation: float = 0.7  # a level with a lower normalized cross-correlation has no match
    fine_search_level: int = 2  # the coarsest level of the first search from a valid prediction
    min_guess_distance_px: float = 4.0  # on level 0; an initial guess closer to the previous one is skipped

    # Template alignment
    alignment_max_iterations: int = 8
    alignment_tolerance_px: float = 0.05  # the iteration ends at a smaller step
    alignment_min_gain: float = 0.1  # the patch's contrast relative to the template's
    warp_prior_weight_px2: float = 0.15  # relative to the information on the translation
    template_max_residual_fraction: float = 0.05  # above it, the template is extracted again
    template_max_strain: float = 0.35  # likewise

    # Validation of a match
    border_px: float = 6.0  # the minimum distance from the image border; the depth lookup needs at least 3
    max_residual_fraction: float = 0.15
    max_strain_change: float = 0.35  # relative to the initial guess
    max_backward_error_px: float = 0.5

    # Stereo
    max_epipolar_error_px: float = 1.5  # also the largest disparity beyond infinity
    max_stereo_strain: float = 0.6  # between the left and the right patch
    scan_min_correlation: float = 0.7  # of the best peak along the epipolar curve
    scan_max_correlation: float = 0.995  # peaks are clipped to it, so that two near-perfect ones are ambiguous
    scan_max_ratio: float = 0.6  # of 1 - correlation at the best peak to that at the second best
    stereo_retry_frames: int = 3  # between scans for a track without a right match
    stereo_rescan_frames: int = 8  # between scans for a track with one, to correct a match on a repetitive texture

    def generate_constants(self) -> str:
        return "".join(
            f"static constexpr {type(value).__name__} {name.upper()} = {value!r};\n"
            for name, value in asdict(self).items()
        )
