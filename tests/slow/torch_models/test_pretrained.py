"""Unmodified pretrained models from the Hugging Face hub give torch's results on two NumPy workers."""

import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from huggingface_hub import hf_hub_download
from torch.export import Dim
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

import eagerly as eg
from tests.support.arrays import W0, W1

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A worker holds tensors.", "The coordinator holds keys, locks and barriers for every process.", "Yes."]


def assert_near(tensor, expected, tolerance=2e-4):
    expected = expected.detach().numpy()
    np.testing.assert_allclose(
        tensor.numpy(), expected, rtol=0, atol=tolerance * max(1, abs(expected).max()), strict=True
    )


def test_a_text_encoder_serves_every_shape_from_workers_that_have_no_torch():
    module, tokenizer = AutoModel.from_pretrained(ENCODER), AutoTokenizer.from_pretrained(ENCODER)
    batches = [tokenizer(texts, padding=True, return_tensors="pt") for texts in (TEXTS[:2], TEXTS, TEXTS[2:])]
    lengths = {name: [Dim.DYNAMIC, Dim.DYNAMIC] for name in batches[0]}
    with eg.LocalCluster({"worker": 2}) as cluster, eg.connect(cluster):
        model = eg.torch.convert(module, example_kwargs=batches[0], devices=[W0, W1], dynamic_shapes=lengths)
        for batch in batches:
            result, expected = model(**batch), module(**batch)
            assert type(result) is type(expected)
            assert_near(result.last_hidden_state, expected.last_hidden_state)
            assert_near(result[1], expected.pooler_output)
        for task, stage in zip((W0, W1), model.explain(**batch).stages, strict=True):
            worker = psutil.Process(cluster.pid(task))
            assert not [region.path for region in worker.memory_maps() if "libtorch" in region.path]
            assert worker.memory_info().rss - stage.weight_bytes < 90e6


def test_a_causal_language_model_on_the_meta_device_loads_its_weights_on_the_workers(ctx):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    # The first layers show everything that all 30 would, and are much quicker to export.
    options = {"num_hidden_layers": 4}
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)
    with torch.device("meta"):
        module = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name, **options), dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(name)(TEXTS[1], return_tensors="pt").input_ids
    devices = {"": W0, "model.layers.2": W1, "model.layers.3": W1, "model.norm": W1, "lm_head": W1}
    checkpoint = hf_hub_download(name, "model.safetensors")
    model = eg.torch.convert(module.eval(), (ids,), devices, dynamic_shapes=[{1: Dim.DYNAMIC}], checkpoint=checkpoint)
    assert ctx.stats()[W0].bytes_received == 0
    assert model.variables["lm_head.weight"] is model.variables["model.embed_tokens.weight"]
    assert sum(transfer.bytes for transfer in model.explain(ids).transfers) < 100_000
    for length in (1, 5, ids.shape[1]):
        assert_near(model(ids[:, :length]).logits, reference(ids[:, :length]).logits)


def test_a_convolutional_net(ctx):
    module = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    images = torch.randn(2, 3, 96, 96, generator=torch.Generator().manual_seed(0))
    model = eg.torch.convert(module, (images,), devices=[W0, W1])
    assert_near(model(pixel_values=images).logits, module(images).logits)


def test_a_checkpoint_whose_weights_transformers_renames(ctx):
    name, images = "facebook/dinov2-small", torch.randn(1, 3, 56, 56, generator=torch.Generator().manual_seed(0))
    reference = AutoModel.from_pretrained(name, num_hidden_layers=1)
    with torch.device("meta"):
        module = AutoModel.from_config(reference.config).eval()
    model = eg.torch.convert(module, (images,), W0, checkpoint=hf_hub_download(name, "model.safetensors"))
    assert_near(model(images).last_hidden_state, reference(images).last_hidden_state)


def test_fine_tuning_gives_torchs_losses(ctx):
    torch.manual_seed(0)
    without_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    module = AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=3, **without_dropout).train()
    batch = {**AutoTokenizer.from_pretrained(ENCODER)(TEXTS, padding=True, return_tensors="np"), "labels": np.arange(3)}
    model = eg.torch.convert(module, example_kwargs=batch, devices=[W0, W1])
    ours, theirs = eg.optimizers.AdamW(model.trainable_variables, 1e-4), torch.optim.AdamW(module.parameters(), 1e-4)

    @eg.function
    def step(batch):
        with eg.GradientTape() as tape:
            loss = model(**batch).loss
        ours.apply(tape.gradient(loss, model.trainable_variables))
        return loss

    losses, expected = [step(batch) for _ in range(6)], []
    for _ in losses:
        loss = module(**{name: torch.tensor(array) for name, array in batch.items()}).loss
        theirs.zero_grad(), loss.backward(), theirs.step()
        expected.append(loss.item())
    assert [float(loss) for loss in losses] == pytest.approx(expected, abs=1e-4)
    assert expected[-1] < expected[0] - 0.1


def test_the_example_serves_a_model(processes):
    process = processes.start(sys.executable, Path(__file__).parents[3] / "examples/serve_model.py")
    assert process.finish() == 0, process.output
    assert "in Berlin? Berlin has" in process.output and "in Egypt? The Nile" in process.output
