# Which matches are inliers of the estimated pose. The header is that of the matches.
std_msgs/Header header

uint32[] ids     # in the matches' order
uint8[] inliers  # 1 or 0 for each id
