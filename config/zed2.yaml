# ZED 2: the rectified gray pair and the IMU. Not tested on hardware.
#   ros2 launch zed_wrapper zed_camera.launch.py camera_model:=zed2 publish_tf:=false publish_imu_tf:=true
# Set video.publish_left_right and video.publish_gray in the wrapper's parameters. Its older releases name the images
# left/image_rect_gray and right/image_rect_gray, beside left/camera_info and right/camera_info.
/**:
  ros__parameters:
    mode: stereo
    left_image_topic: /zed/zed_node/left/gray/rect/image
    left_camera_info_topic: /zed/zed_node/left/gray/rect/camera_info
    right_image_topic: /zed/zed_node/right/gray/rect/image
    right_camera_info_topic: /zed/zed_node/right/gray/rect/camera_info
    imu_topic: /zed/zed_node/imu/data
