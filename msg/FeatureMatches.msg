# The features of one camera frame, with the stamp of its left image.
std_msgs/Header header

uint32[] ids            # identifies a track across frames
float32[] pixels        # u, v per match, in the left image as CameraInfo describes it (not undistorted)

# Each of these is empty, or has an entry for every match, with NaN where there is no measurement.
float32[] right_pixels  # u, v per match, in the right image
float32[] depths        # meters along the left camera's optical axis
uint8[] levels          # pyramid level of the match: 0 is full resolution
