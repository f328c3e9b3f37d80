"""Serve a Hugging Face model from two workers. Each loads its own half of the weights, and neither imports torch."""

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

import eagerly as eg

NAME = "cross-encoder/ms-marco-MiniLM-L6-v2"  # It scores how well a passage answers a question.
PASSAGES = ["Berlin has 3.7 million inhabitants.", "Paris is the capital of France.", "The Nile flows through Egypt."]

tokenizer = AutoTokenizer.from_pretrained(NAME)
with torch.device("meta"):  # The client holds no weights.
    module = AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(NAME)).eval()
example = tokenizer(PASSAGES, PASSAGES, padding=True, return_tensors="pt")
lengths = {name: [torch.export.Dim.DYNAMIC] * 2 for name in example}

with eg.LocalCluster({"worker": 2}) as cluster, eg.connect(cluster):
    workers, weights = ["/job:worker/task:0", "/job:worker/task:1"], f"hf://{NAME}/model.safetensors"
    model = eg.torch.convert(
        module, example_kwargs=example, devices=workers, dynamic_shapes=lengths, checkpoint=weights
    )
    print(model.explain(**example))
    questions = ["How many people live in Berlin?", "Which river is in Egypt?"]
    batches = [
        tokenizer([question] * len(PASSAGES), PASSAGES, padding=True, return_tensors="pt") for question in questions
    ]
    results = [model(**batch) for batch in batches]  # Calls return at once, so the batches overlap on the workers.
    for question, result in zip(questions, results, strict=True):
        print(question, PASSAGES[int(result.logits.argmax())])
