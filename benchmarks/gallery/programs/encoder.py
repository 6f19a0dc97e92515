"""A transformer with the layers of BERT-large, which have 0.3 billion weights."""

import torch
from torch import nn

from benchmarks.gallery.programs.job import Job


def encoder(job: Job, seed: int = 0) -> nn.Module:
    width, layers = (32, 2) if job.tiny else (1024, 24)
    torch.manual_seed(seed)
    with torch.device(job.torch_device):
        options = {"dropout": 0, "batch_first": True}
        return nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 16, 4 * width, **options) for _ in range(layers))
        )


def embeddings(job: Job, batch: int) -> torch.Tensor:
    """Sequences of 512 tokens."""
    return torch.randn(batch, *((4, 32) if job.tiny else (512, 1024)), device=job.torch_device)
