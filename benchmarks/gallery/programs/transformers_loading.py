"""Transformers: load a Llama of 1.2 billion weights to the device, from a warm file."""

import torch
from transformers import LlamaForCausalLM

from benchmarks.gallery.programs import llama
from benchmarks.gallery.programs.job import Job, Results, run


def main(job: Job) -> Results:
    path = llama.checkpoint(job)
    with job.phase():
        model = LlamaForCausalLM.from_pretrained(path, device_map=job.torch_device)
    return {"sums": [weight.sum(dtype=torch.float64).item() for weight in model.parameters()]}


if __name__ == "__main__":
    run(main)
