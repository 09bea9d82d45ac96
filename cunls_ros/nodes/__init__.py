"""The ROS 2 nodes. The modules named *_pipeline, rig_resolver and pose_estimator hold their logic, without rclpy."""
