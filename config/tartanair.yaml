# TartanAir, with the noise of the IMU that is synthesized from its poses. The estimator keeps its defaults.
/**:
  ros__parameters:
    gyro_noise_density: 0.002
    accel_noise_density: 0.02
