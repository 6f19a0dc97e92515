"""What collecting under pressure costs a training loop that nearly fills the card."""

import json
import statistics
import sys
import time
from collections.abc import Iterator

from benchmarks.harness import Row, in_new_process

_STEPS = 150
_SHARE_OF_CARD = 0.95


def pressure() -> Iterator[Row]:
    """A training loop with no garbage whose peak is 95% of the card, from its first step on."""
    for allocator in "backend:native", "backend:cudaMallocAsync":
        sides = ["stock", "hooked", "hooked", "stock"]
        runs = [in_new_process("pressure", s, PYTORCH_CUDA_ALLOC_CONF=allocator) for s in sides]
        stock, hooked = (
            statistics.mean(run["seconds"] for run in runs if run["side"] == side)
            for side in ("stock", "hooked")
        )
        notes = {name: runs[1][name] for name in ("share of the card", "full collections")}
        yield Row(f"training on a full card, {allocator}", hooked, "stock", stock, 0.99, notes)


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

    def step() -> None:
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    # Two steps show how much the loop needs. A ballast then stands for a larger model.
    step(), step(), torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    spare = free - int((1 - _SHARE_OF_CARD) * total)
    torch.cuda.empty_cache()
    if side == "hooked":
        memotable.install()
    collections, start = gc.get_stats()[2]["collections"], time.perf_counter()
    ballast = torch.empty(spare, dtype=torch.uint8, device="cuda")
    for _ in range(_STEPS):
        step()
    share = 1 - torch.cuda.mem_get_info()[0] / total
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    del ballast
    collections = gc.get_stats()[2]["collections"] - collections
    return {
        "side": side,
        "seconds": seconds,
        "share of the card": share,
        "full collections": collections,
    }


if __name__ == "__main__":
    print(json.dumps(_train(sys.argv[1])))
