"""DistilGPT2 on two eagerly workers, using the model in examples/generate.py."""

import eagerly as eg
from benchmarks.contestants.models import LENGTH, serve_model, weights_path
from examples.generate import Model

with eg.LocalCluster({"worker": 2}) as cluster, eg.connect(cluster):
    serve_model(Model(weights_path(), LENGTH).generate)
