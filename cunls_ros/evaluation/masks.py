"""Scores inlier masks against labeled matches."""

from pathlib import Path

import numpy as np

from cunls_ros.io.csv_reader import read_blocks
from cunls_ros.io.errors import add_error_context
from cunls_ros.io.numpy_files import read_array


def score_masks(inliers_path: Path, labels_path: Path) -> dict[str, float]:
    """Precision, recall, and for each outlier label the fraction that is classified as inlier.

    There is one label for each match of the tracks file: 0 for a true match, and otherwise its outlier type.
    A track's first observation cannot be classified, so it is not scored.
    """
    blocks = read_blocks(inliers_path, ("id", "inlier"), needs_header=True)
    ids, flags = np.concatenate([(each.parse_integers("id"), each.parse_integers("inlier")) for each in blocks], axis=1)
    with add_error_context(labels_path):
        if (labels := read_array(labels_path)).shape != ids.shape:
            raise ValueError(f"the file has {labels.size} labels, but the run has {len(ids)} matches")
    first_indices = np.unique(ids, return_index=True)[1]
    is_inlier, labels = np.delete(flags, first_indices).astype(bool), np.delete(labels, first_indices)
    outcomes = {"precision": labels[is_inlier] == 0, "recall": is_inlier[labels == 0]}
    outcomes |= {f"kept_of_label_{label}": is_inlier[labels == label] for label in np.unique(labels[labels != 0])}
    return {name: float(values.mean()) for name, values in outcomes.items() if len(values)}
