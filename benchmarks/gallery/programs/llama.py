"""A checkpoint with the shapes of Llama 3.2 1B, which takes 2.5 GB, and random weights."""

from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.gallery.programs.job import Job


def checkpoint(job: Job) -> Path:
    if (path := job.folder / "llama").exists():
        return path
    width, layers, words = (128, 2, 2000) if job.tiny else (2048, 16, 128256)
    config = LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with torch.device(job.torch_device):
        model = LlamaForCausalLM(config)
    model.to("cpu", torch.bfloat16).save_pretrained(path)
    return path
