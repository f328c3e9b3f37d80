"""Asynchronous training through an executor, with one parameter server. The client sends each call's batch."""

import functools
import time

import eagerly as eg
from benchmarks.contestants import embedding_model as model
from benchmarks.contestants.measuring import serve


@functools.cache
def variables(rows):
    with eg.device("/job:ps/task:0"):
        return [eg.Variable(value) for value in model.initial_values(rows)]


@eg.function
def train(table, hidden, output, all_ids, all_labels):
    for ids, labels in zip(all_ids, all_labels, strict=True):
        with eg.GradientTape() as tape:
            rows = table[ids]
            tape.watch(rows)
            loss = eg.nn.cross_entropy(eg.nn.relu(rows @ hidden) @ output, labels)
        row_gradients, hidden_gradient, output_gradient = tape.gradient(loss, [rows, hidden, output])
        table.scatter_add(ids, -model.RATE * row_gradients)
        hidden.assign_sub(model.RATE * hidden_gradient)
        output.assign_sub(model.RATE * output_gradient)
    return loss


def seconds_per_step(rows, steps, steps_per_call):
    (ids, labels), state = model.batches(rows, steps_per_call), variables(rows)
    calls = [(list(ids[index % len(ids)]), list(labels[index % len(ids)])) for index in range(steps // steps_per_call)]
    row_before = state[0][ids[0, 0, :1]].numpy()
    start = time.perf_counter()
    futures = [executor.submit(train, *state, *batch) for batch in calls]
    losses = [future.result() for future in futures]
    seconds = time.perf_counter() - start
    model.check_progress(float(losses[-1]), row_before, state[0][ids[0, 0, :1]].numpy())
    return seconds / steps


with eg.LocalCluster({"ps": 1, "worker": model.WORKERS}) as cluster, eg.connect(cluster) as ctx:
    executor = ctx.executor("worker")
    serve(seconds_per_step)
