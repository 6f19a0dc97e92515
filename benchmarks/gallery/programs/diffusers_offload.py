"""Diffusers on PyTorch: two images of 1024 by 1024, in 20 steps, under `enable_model_cpu_offload`.

The pipeline has SDXL's shapes, which take 6.9 GB, and random weights. The expert has the room to
keep it on the device.
"""

import string
from pathlib import Path

import torch
from diffusers import (
    AutoencoderKL,
    EulerDiscreteScheduler,
    StableDiffusionXLPipeline,
    UNet2DConditionModel,
)
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

from benchmarks.gallery.programs.job import Job, Results, run


def text_config(width: int, layers: int) -> CLIPTextConfig:
    sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 4 * width}
    return CLIPTextConfig(num_hidden_layers=layers, num_attention_heads=width // 64, **sizes)


def write_checkpoint(job: Job, path: Path) -> None:
    widths, depths = ((32, 64, 64), (1, 1, 1)) if job.tiny else ((320, 640, 1280), (1, 2, 10))
    texts = ((64, 2), (64, 2)) if job.tiny else ((768, 12), (1280, 32))
    words = ["<|startoftext|>", "<|endoftext|>", *(f"{c}</w>" for c in string.ascii_lowercase)]
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)
    torch.manual_seed(0)
    with torch.device(job.torch_device):
        unet = UNet2DConditionModel(
            block_out_channels=widths,
            down_block_types=("DownBlock2D", *["CrossAttnDownBlock2D"] * 2),
            up_block_types=(*["CrossAttnUpBlock2D"] * 2, "UpBlock2D"),
            transformer_layers_per_block=depths,
            attention_head_dim=[max(width // 64, 1) for width in widths],
            cross_attention_dim=texts[0][0] + texts[1][0],
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=256,
            projection_class_embeddings_input_dim=6 * 256 + texts[1][0],
            sample_size=8 if job.tiny else 128,
        )
        vae = AutoencoderKL(
            block_out_channels=(32,) * 4 if job.tiny else (128, 256, 512, 512),
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            layers_per_block=2,
        )
        first = CLIPTextModel(text_config(*texts[0]))
        second = CLIPTextModelWithProjection(text_config(*texts[1]))
    parts = vae, first, second, tokenizer, tokenizer, unet, EulerDiscreteScheduler()
    StableDiffusionXLPipeline(*parts).to(dtype=torch.bfloat16).save_pretrained(path)


def main(job: Job) -> Results:
    if not (path := job.folder / "sdxl").exists():
        write_checkpoint(job, path)
    pipeline = StableDiffusionXLPipeline.from_pretrained(path, dtype=torch.bfloat16)
    pipeline.set_progress_bar_config(disable=True)
    if job.expert or job.cpu:
        pipeline.to(job.torch_device)
    else:
        pipeline.enable_model_cpu_offload()

    def image(seed: int, steps: int) -> object:
        options = {"generator": torch.Generator().manual_seed(seed), "output_type": "np"}
        return pipeline("a b c", num_inference_steps=steps, **options).images[0, ::4, ::4]

    with job.phase():
        return {"images": [image(seed, 2 if job.tiny else 20) for seed in range(2)]}


if __name__ == "__main__":
    run(main)
