"""The rig, its measurements, the timestamp policy, the synchronizer and the sensor monitors."""
