# TUM-VI. Not tested on its recordings.
# The bags have no CameraInfo: give calibration:=<its Kalibr camchain-imucam file>.
/**:
  ros__parameters:
    mode: stereo
    left_image_topic: /cam0/image_raw
    right_image_topic: /cam1/image_raw
    imu_topic: /imu0
    gyro_noise_density: 0.00016
    gyro_random_walk: 0.000022
    accel_noise_density: 0.0028
    accel_random_walk: 0.00086
