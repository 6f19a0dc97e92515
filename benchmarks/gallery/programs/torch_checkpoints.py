"""PyTorch: save BERT-large's layers with their Adam state, which take 3.6 GB, and resume from that.

The expert saves through pinned memory, and loads with `mmap=True`.
"""

import torch
from torch.utils.serialization import config

from benchmarks.gallery.programs.encoder import encoder
from benchmarks.gallery.programs.job import Job, Results, run


def main(job: Job) -> Results:
    model, path = encoder(job), job.folder / "checkpoint.pt"
    optimizer = torch.optim.Adam(model.parameters())
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    optimizer.step()
    config.save.use_pinned_memory_for_d2h = job.expert
    with job.phase():
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
        saved = torch.load(path, map_location=job.torch_device, mmap=job.expert)
    path.unlink()
    moments = [each for state in saved["optimizer"]["state"].values() for each in state.values()]
    tensors = [*saved["model"].values(), *moments]
    return {"sums": [tensor.sum(dtype=torch.float64).item() for tensor in tensors]}


if __name__ == "__main__":
    run(main)
