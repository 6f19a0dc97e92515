"""What collecting under pressure costs a training loop that nearly fills the card."""

import json
import sys
import time
from collections.abc import Iterator

from benchmarks.harness import Row, in_new_process

_STEPS, _FIRST_STEPS = 300, 5  # The card fills during the first ones.
_SHARE_OF_CARD = 0.95


def pressure() -> Iterator[Row]:
    """A training loop with no garbage whose peak is 95% of the card, from its first step on."""
    for allocator in "backend:native", "backend:cudaMallocAsync":
        stock, hooked = (
            in_new_process("pressure", side, PYTORCH_CUDA_ALLOC_CONF=allocator)
            for side in ("stock", "hooked")
        )
        notes = {
            "seconds added to the first steps": hooked["first"] - stock["first"],
            "ratio after them": stock["rest"] / hooked["rest"],
            **{name: hooked[name] for name in ("share of the card", "full collections")},
        }
        ours, theirs = (run["first"] + run["rest"] for run in (hooked, stock))
        yield Row(f"training on a full card, {allocator}", ours, "stock", theirs, 0.99, notes)


def _train(side: str) -> dict[str, object]:
    import gc

    import torch

    import memotable

    torch.manual_seed(0)
    with torch.device("cuda"):
        layer = torch.nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True)
        model = torch.nn.TransformerEncoder(layer, 24).bfloat16()
        batch = torch.randn(32, 512, 1024, dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters())

    def train(steps: int) -> float:
        for _ in range(steps):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
        return time.perf_counter()

    train(2)  # This shows how much the loop needs. A ballast then stands for a larger model.
    free, total = torch.cuda.mem_get_info()
    spare = free - int((1 - _SHARE_OF_CARD) * total)
    torch.cuda.empty_cache()
    if side == "hooked":
        memotable.install()
    collections, start = gc.get_stats()[2]["collections"], time.perf_counter()
    ballast = torch.empty(spare, dtype=torch.uint8, device="cuda")
    middle, end = train(_FIRST_STEPS), train(_STEPS - _FIRST_STEPS)
    share = 1 - torch.cuda.mem_get_info()[0] / total
    del ballast
    return {
        "first": middle - start,
        "rest": end - middle,
        "share of the card": share,
        "full collections": gc.get_stats()[2]["collections"] - collections,
    }


if __name__ == "__main__":
    print(json.dumps(_train(sys.argv[1])))
