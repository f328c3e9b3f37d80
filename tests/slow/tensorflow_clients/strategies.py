"""Clusters for ParameterServerStrategy, and the strategy of a client's process."""

import contextlib
import types

import tensorflow as tf

from tests.slow.tensorflow_clients.clusters import Cluster

SERVERS = {"eagerly": ({"ps": 2}, {"worker": 2}), "tensorflow": ({}, {"ps": 2, "worker": 2})}

current = types.SimpleNamespace()
"""What a client keeps between calls. `create_strategy` sets `strategy` and `coordinator`."""


@contextlib.contextmanager
def connected_cluster(servers, **options):
    """Yield a cluster with this kind of parameter servers, whose client has created its strategy."""
    with Cluster(*SERVERS[servers], **options) as cluster:
        cluster.client.run(create_strategy, cluster.jobs)
        yield cluster


def create_strategy(jobs):
    """Create a strategy that divides each variable of 1 KiB or more into two shards."""
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(tf.train.ClusterSpec(jobs), rpc_layer="grpc")
    partitioner = tf.distribute.experimental.partitioners.MinSizePartitioner(min_shard_bytes=512, max_shards=2)
    current.strategy = tf.distribute.ParameterServerStrategy(resolver, partitioner)
    current.coordinator = tf.distribute.coordinator.ClusterCoordinator(current.strategy)
