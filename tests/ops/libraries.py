"""Compares scikit-learn and SciPy on a worker's tensors with the same calls on NumPy. It needs SCIPY_ARRAY_API=1."""

import contextlib
import warnings

import numpy as np
import sklearn
from scipy import cluster, fft, integrate, signal, special, stats
from scipy.spatial.transform import Rotation
from sklearn import decomposition, linear_model, metrics, model_selection, preprocessing
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.kernel_approximation import Nystroem
from sklearn.mixture import GaussianMixture
from sklearn.naive_bayes import GaussianNB

import eagerly as eg
from eagerly import xp

WORKER = "/job:worker/task:0"

USES = {
    "PCA": lambda x, y: decomposition.PCA(2, svd_solver="full").fit_transform(x),
    "PCA by eigh": lambda x, y: decomposition.PCA(2, svd_solver="covariance_eigh").fit(x).score_samples(x),
    "Ridge": lambda x, y: linear_model.Ridge(solver="svd").fit(x, x[:, 0] * 2 + y).predict(x),
    "LDA": lambda x, y: LinearDiscriminantAnalysis().fit(x, y).predict_proba(x),
    "StandardScaler": lambda x, y: preprocessing.StandardScaler().fit_transform(x),
    "GaussianMixture": lambda x, y: GaussianMixture(2, init_params="random", random_state=0).fit(x).covariances_,
    "RidgeClassifierCV": lambda x, y: linear_model.RidgeClassifierCV().fit(x, y).decision_function(x),
    "LogisticRegression": lambda x, y: linear_model.LogisticRegression(tol=1e-10).fit(x, y).predict_proba(x),
    "GaussianNB": lambda x, y: GaussianNB().fit(x, y).predict_proba(x),
    "MinMaxScaler": lambda x, y: preprocessing.MinMaxScaler().fit_transform(x),
    "Normalizer": lambda x, y: preprocessing.Normalizer().fit_transform(x),
    "PolynomialFeatures": lambda x, y: preprocessing.PolynomialFeatures().fit_transform(x),
    "LabelEncoder": lambda x, y: preprocessing.LabelEncoder().fit_transform(y * 3),
    "Nystroem": lambda x, y: Nystroem(n_components=5, random_state=0).fit_transform(x),
    "train_test_split": lambda x, y: model_selection.train_test_split(x, y, random_state=0, stratify=y)[0],
    "cross_val_predict": lambda x, y: model_selection.cross_val_predict(LinearDiscriminantAnalysis(), x, y),
    "f1_score": lambda x, y: metrics.f1_score(y, y % 2, average="macro"),
    "r2_score": lambda x, y: metrics.r2_score(x[:, 0], x[:, 1]),
    "precision_recall_curve": lambda x, y: metrics.precision_recall_curve(y > 0, x[:, 0])[1],
    "pairwise_distances": lambda x, y: metrics.pairwise_distances(x, x + 1),
    "dct": lambda x, y: fft.dct(x) + fft.irfft(fft.rfft(x)),
    "logsumexp": lambda x, y: special.logsumexp(x, axis=0) + special.erf(x) + special.softmax(x),
    "zscore": lambda x, y: stats.zscore(x) + stats.skew(x) + stats.rankdata(x, axis=0),
    "ttest_ind": lambda x, y: stats.ttest_ind(x[:, 0], x[:, 1]).pvalue + stats.pearsonr(x[:, 0], x[:, 1]).statistic,
    "quantile": lambda x, y: stats.quantile(x, 0.3),
    "simpson": lambda x, y: integrate.simpson(x) + integrate.cumulative_trapezoid(x)[:, -1],
    "fftconvolve": lambda x, y: signal.fftconvolve(x[:, 0], x[:5, 1]),
    "whiten": lambda x, y: cluster.vq.whiten(x),
    "Rotation": lambda x, y: Rotation.from_quat(x).as_matrix(),
}


def main():
    warnings.simplefilter("ignore")
    labels = np.arange(60) % 3
    data = np.random.default_rng(0).normal(size=(60, 4)) + labels[:, None]
    expected = {name: use(data.copy(), labels) for name, use in USES.items()}
    sklearn.set_config(array_api_dispatch=True)
    with eg.LocalCluster({"worker": 1}) as workers, eg.connect(workers) as ctx:
        for scope in (eg.device(WORKER), contextlib.nullcontext()):
            for name, use in USES.items():
                before = ctx.stats()[WORKER].ops
                with scope:
                    found = use(xp.asarray(data, device=WORKER), xp.asarray(labels, device=WORKER))
                np.testing.assert_allclose(np.asarray(found), expected[name], 1e-5, 1e-7, err_msg=name)
                assert ctx.stats()[WORKER].ops > before, name
                print(name, "agrees")


if __name__ == "__main__":
    main()
