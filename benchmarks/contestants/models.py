"""The measurements of a language model, shared by all systems."""

from huggingface_hub import hf_hub_download

from benchmarks.contestants.measuring import seconds_each, serve

LENGTH = 44


def weights_path():
    return hf_hub_download("distilbert/distilgpt2", "model.safetensors")


def serve_model(generate):
    def tokens(prompt, count):
        return list(generate(prompt, count))

    def seconds(prompt, count):
        return seconds_each(lambda: tokens(prompt, count), 1)

    serve(tokens, seconds)
