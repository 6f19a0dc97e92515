"""PyTorch: three epochs of a convolutional network on 50,000 images from a shuffled DataLoader."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.gallery.programs.data import labelled
from benchmarks.gallery.programs.job import Job, Results, run


def stage(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()
    )


def main(job: Job) -> Results:
    x, y = labelled(64 if job.tiny else 50_000, 3 * 32 * 32, 10)
    torch.manual_seed(0)
    torch.backends.cudnn.deterministic = True
    images = TensorDataset(torch.from_numpy(x).view(-1, 3, 32, 32), torch.from_numpy(y))
    loader = DataLoader(images, batch_size=256, shuffle=True)
    stages = stage(3, 64), stage(64, 128), stage(128, 256)
    model = nn.Sequential(*stages, nn.Flatten(), nn.Linear(256 * 4 * 4, 10)).to(job.torch_device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    losses = []
    with job.phase():
        for _ in range(3):
            for batch, labels in loader:
                scores = model(batch.to(job.torch_device))
                loss = nn.functional.cross_entropy(scores, labels.to(job.torch_device))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
    weights = nn.utils.parameters_to_vector(model.parameters())
    return {"losses": losses, "weights": weights.detach().cpu()}


if __name__ == "__main__":
    run(main)
