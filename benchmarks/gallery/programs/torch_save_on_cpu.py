"""PyTorch: three training steps of BERT-large's layers, with the activations kept on the host.

The expert passes `pin_memory=True`.
"""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gallery.programs.encoder import embeddings, encoder
from benchmarks.gallery.programs.job import Job, Results, run


def main(job: Job) -> Results:
    model, batch, losses = encoder(job), embeddings(job, 4), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    # The other attention kernels add up their gradients in no fixed order.
    with job.phase(), sdpa_kernel(SDPBackend.MATH):
        for _ in range(3):
            with torch.autograd.graph.save_on_cpu(pin_memory=job.expert):
                loss = (model(batch) - batch).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return {"losses": losses, "weights": next(model.parameters()).detach().cpu()}


if __name__ == "__main__":
    run(main)
