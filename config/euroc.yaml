# EuRoC MAV, with the noise that its sensor.yaml gives for the ADIS16448. The estimator keeps its defaults.
# The original bags have no CameraInfo: give calibration:=<a sequence's directory> with them.
/**:
  ros__parameters:
    mode: stereo
    gyro_noise_density: 0.00016968
    gyro_random_walk: 0.000019393
    accel_noise_density: 0.002
    accel_random_walk: 0.003
