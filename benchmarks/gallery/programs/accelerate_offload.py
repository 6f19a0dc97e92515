"""Accelerate on PyTorch: a Llama of 1.2 billion weights writes 32 tokens under `cpu_offload`.

The expert has the room to keep it on the device.
"""

import torch
from accelerate import cpu_offload
from transformers import LlamaForCausalLM

from benchmarks.gallery.programs import llama
from benchmarks.gallery.programs.job import Job, Results, run


def main(job: Job) -> Results:
    model = LlamaForCausalLM.from_pretrained(llama.checkpoint(job), dtype=torch.bfloat16)
    prompt = torch.randint(3, 2000, (1, 128), generator=torch.Generator().manual_seed(0))
    prompt = prompt.to(job.torch_device)
    with job.phase():
        if job.expert:
            model.to(job.torch_device)
        else:
            cpu_offload(model, torch.device(job.torch_device))
        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            min_new_tokens=32,
            max_new_tokens=32,
            do_sample=False,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
    return {"tokens": output.sequences.cpu(), "logits": output.logits[-1].float().cpu()}


if __name__ == "__main__":
    run(main)
