"""GTSAM's GncLMOptimizer as a command: python pose_graphs_peer.py IN.g2o OUT.g2o 2|3 THRESHOLD (inf: plain LM)."""

import sys

import gtsam


def main(input_path, output_path, dimensions, threshold):
    is_3d = dimensions == "3"
    graph, values = gtsam.readG2o(input_path, is_3d)
    keys = [graph.at(index).keys() for index in range(graph.size())]
    odometry_indices = [index for index, (first, second) in enumerate(keys) if abs(first - second) == 1]
    noise = gtsam.noiseModel.Isotropic.Sigma(6 if is_3d else 3, 1e-4)
    prior, pose = (gtsam.PriorFactorPose3, values.atPose3) if is_3d else (gtsam.PriorFactorPose2, values.atPose2)
    graph.add(prior(0, pose(0), noise))
    if threshold == "inf":
        result = gtsam.LevenbergMarquardtOptimizer(graph, values).optimize()
    else:
        parameters = gtsam.GncLMParams()
        parameters.setKnownInliers([*odometry_indices, len(keys)])
        optimizer = gtsam.GncLMOptimizer(graph, values, parameters)
        optimizer.setInlierCostThresholds(float(threshold) ** 2 / 2)
        result = optimizer.optimize()
    gtsam.writeG2o(graph, result, output_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
