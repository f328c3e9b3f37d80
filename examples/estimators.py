"""Fit scikit-learn's estimators to data that is stored on a worker. Their array operations run on that worker."""

import os

os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads this as it is imported.

import sklearn
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import eagerly as eg
from eagerly import xp

WORKER = "/job:worker/task:0"


def main():
    sklearn.set_config(array_api_dispatch=True)
    with eg.LocalCluster({"worker": 1}) as cluster, eg.connect(cluster) as ctx, eg.device(WORKER):
        pixels, labels = eg.call(load_digits, return_X_y=True)  # Loaded on the worker.
        held_out = xp.arange(len(labels)) % 5 == 0

        model = make_pipeline(StandardScaler(), PCA(40, svd_solver="full"), LinearDiscriminantAnalysis())
        model.fit(pixels[~held_out], labels[~held_out])

        print(f"Accuracy on held-out digits: {model.score(pixels[held_out], labels[held_out]):.1%}")
        print(f"The components are on {model[1].components_.device}")
        stats = ctx.stats()[WORKER]
        print(f"The worker ran {stats.ops:,} ops and sent {stats.bytes_sent:,} bytes")


if __name__ == "__main__":
    main()
