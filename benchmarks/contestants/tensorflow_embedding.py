"""The model of `embedding_model.py`, written with TensorFlow."""

import tensorflow as tf

from benchmarks.contestants import embedding_model as model


def training_function(table, hidden, output):
    """Return a function that makes one step for each of its batches, and returns the last loss."""

    @tf.function
    def train(all_ids, all_labels):
        for ids, labels in zip(tf.unstack(all_ids), tf.unstack(all_labels), strict=True):
            with tf.GradientTape() as tape:
                embedded = tf.nn.embedding_lookup(table, ids)
                tape.watch(embedded)
                scores = tf.nn.relu(embedded @ hidden) @ output
                loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, scores))
            row_gradients, hidden_gradient, output_gradient = tape.gradient(loss, [embedded, hidden, output])
            table.scatter_add(tf.IndexedSlices(-model.RATE * row_gradients, ids))
            hidden.assign_sub(model.RATE * hidden_gradient, read_value=False)
            output.assign_sub(model.RATE * output_gradient, read_value=False)
        return loss

    return train


def read_rows(table, ids):
    with tf.device(table.device):
        return tf.nn.embedding_lookup(table, ids).numpy()
