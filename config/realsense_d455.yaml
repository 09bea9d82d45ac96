# RealSense D455: the infrared pair and the IMU. Not tested on hardware.
#   ros2 launch realsense2_camera rs_launch.py enable_infra1:=true enable_infra2:=true \
#     enable_gyro:=true enable_accel:=true unite_imu_method:=2
# The projector's dots move with the camera, so turn it off:
#   ros2 param set /camera/camera depth_module.emitter_enabled 0
/**:
  ros__parameters:
    mode: stereo
    left_image_topic: /camera/camera/infra1/image_rect_raw
    left_camera_info_topic: /camera/camera/infra1/camera_info
    right_image_topic: /camera/camera/infra2/image_rect_raw
    right_camera_info_topic: /camera/camera/infra2/camera_info
    imu_topic: /camera/camera/imu
    # The noise parameters that Isaac ROS Visual SLAM uses for RealSense cameras.
    gyro_noise_density: 0.000244
    gyro_random_walk: 0.000019393
    accel_noise_density: 0.001862
    accel_random_walk: 0.003
