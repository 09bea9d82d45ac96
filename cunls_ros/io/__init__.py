"""File formats: calibration, tables, YAML, images, ROS messages, pose graphs and results."""
