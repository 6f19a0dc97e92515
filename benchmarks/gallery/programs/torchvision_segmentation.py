"""torchvision on PyTorch: DeepLabV3 gives class probabilities for 160 images, as NumPy arrays.

The expert downloads each batch's into one pinned buffer.
"""

import torch
from torchvision.models.segmentation import deeplabv3_resnet50

from benchmarks.gallery.programs.job import Job, Results, run


@torch.no_grad()
def main(job: Job) -> Results:
    count, size = (8, 32) if job.tiny else (160, 520)
    torch.manual_seed(0)
    with torch.device(job.torch_device):
        model = deeplabv3_resnet50(weights_backbone=None).eval()
    images, samples = torch.randint(256, (count, 3, size, size), dtype=torch.uint8), []
    with job.phase():
        pinned = torch.empty(8, 21, size, size, pin_memory=not job.cpu) if job.expert else None
        for batch in images.split(8):
            scores = model(batch.to(job.torch_device) / 255)["out"].softmax(1)
            probabilities = (scores.cpu() if pinned is None else pinned.copy_(scores)).numpy()
            samples.append(probabilities[..., ::64, ::64].copy())
    return {"probabilities": samples}


if __name__ == "__main__":
    run(main)
