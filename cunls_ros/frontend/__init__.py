"""The feature tracker."""
