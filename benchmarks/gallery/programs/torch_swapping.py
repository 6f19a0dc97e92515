"""PyTorch: two models of 1.2 GB take turns on the device, to answer eight requests.

The expert keeps a pinned copy of each, and so never downloads.
"""

import torch

from benchmarks.gallery.programs.encoder import embeddings, encoder
from benchmarks.gallery.programs.job import Job, Results, run


@torch.no_grad()
def main(job: Job) -> Results:
    models, request, answers = [encoder(job, seed) for seed in (0, 1)], embeddings(job, 1), []
    with job.phase():
        if job.expert:
            hosts = [
                {k: w.to("cpu", non_blocking=True) for k, w in m.named_parameters()} for m in models
            ]
            models = [model.to("meta") for model in models]
            for model, host in [*zip(models, hosts, strict=True)] * 4:
                weights = {k: w.to(job.torch_device, non_blocking=True) for k, w in host.items()}
                answers.append(torch.func.functional_call(model, weights, request)[0, 0].cpu())
        else:
            for model in [model.cpu() for model in models] * 4:
                answers.append(model.to(job.torch_device)(request)[0, 0].cpu())
                model.cpu()
    return {"answers": torch.stack(answers)}


if __name__ == "__main__":
    run(main)
