import pytest
import tensorflow as tf

import eagerly as eg


@pytest.fixture(scope="session")
def data_root(tmp_path_factory):
    """Return the only folder in which our task may read and write."""
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="session", autouse=True)
def connected(data_root):
    """Connect this process's TensorFlow to one of our tasks."""
    with eg.LocalCluster({"worker": 1}, tensorflow=True, data_roots=[data_root]) as cluster:
        tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(cluster.spec.as_dict()))
        yield
