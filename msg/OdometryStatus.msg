# The estimator's status and state. Published for every frame, and ten times a second while frames are missing.
std_msgs/Header header

uint8 INITIALIZING=0  # gravity and velocity have not converged yet
uint8 TRACKING=1
uint8 COASTING=2      # too few inliers: the pose is predicted
uint8 LOST=3          # predicted for too long: do not rely on the pose
uint8 state
string[] faults       # the active faults, each as "name: cause and fix"

bool has_frame        # false for a prediction made while frames are missing
uint32 matches
uint32 inliers
uint32 dropped_frames # since the node started, for any reason
uint32 restarts       # counts resets and time jumps; poses are continuous while it stays the same

string device            # "cuda" or "cpu"
float64 solve_seconds
float64 latency_seconds  # from the arrival of the matches to the publication of the pose

# The IMU frame in the estimator's own z-up world. The base's pose in the odom frame is on the odometry topic.
geometry_msgs/Pose imu_pose
float64[36] imu_pose_covariance  # row-major, in the IMU's axes, rotation first
float64[3] imu_velocity          # m/s, in the world's axes
float64[3] gyro_bias             # rad/s
float64[3] accel_bias            # m/s^2
float64 time_offset_seconds      # t_imu = t_camera + offset
