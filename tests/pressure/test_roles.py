"""Telling PyTorch's weights, gradients, optimizer state and activations apart, on the CPU."""

import gc
import math

import pytest
from support import MiB

from memotable.libraries.memory import HOST
from memotable.libraries.torch.memory import MEMORY
from memotable.pressure.causes import Situation, find_causes
from memotable.remote.answers import report_in_existing_contexts

torch = pytest.importorskip("torch")
WIDTH = 512  # Each layer's weight has 1 MiB, as have 512 rows of its output.


class Failing(torch.nn.Module):
    is_full = False

    def forward(self, x):
        if self.is_full:
            raise RuntimeError("CUDA out of memory")
        return x


def make_model(layers=4):
    pairs = [(torch.nn.Linear(WIDTH, WIDTH, bias=False), torch.nn.ReLU()) for _ in range(layers)]
    return torch.nn.Sequential(*(layer for pair in pairs for layer in pair), Failing())


def fail(model, rows):
    model[-1].is_full = True
    with pytest.raises(RuntimeError) as caught:
        model(torch.ones(rows, WIDTH))
    return caught.value


def roles_at(error):
    return MEMORY.roles(HOST, error, math.inf)


def causes_of(error, asked=MiB, other_bytes=0):
    roles = roles_at(error)
    sizes = {"cached_bytes": 0, "split_bytes": 0, "limit_bytes": None}
    pool = {"library": "torch", "live_bytes": sum(roles.values()) + other_bytes, **sizes}
    device = {"pools": [pool], "free_bytes": 0, "split": {}, "outside": [], "used_bytes": 0}
    report = report_in_existing_contexts().to_dict()
    return find_causes(Situation(report, device, MEMORY, asked, roles, "", False))


def test_each_tensor_counts_once_under_its_role():
    model = make_model()
    model.register_buffer("table", torch.ones(MiB // 4))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(1, WIDTH)).sum().backward()
    optimizer.step()
    roles = {role: nbytes // MiB for role, nbytes in roles_at(fail(model, 4096)).items()}
    # Each of the four ReLUs has saved its output, and the first layer its input.
    expected = {"weights": 5, "gradients": 4, "optimizer state": 8, "activations": 40}
    assert roles == expected | {"graphs of earlier losses": 0}


def test_a_large_batch_and_a_large_model_are_told_apart():
    assert causes_of(fail(make_model(), 4096))[0].text.startswith("the batch is too large")
    gc.collect()
    assert causes_of(fail(make_model(16), 8))[0].text.startswith("the model is too large")


def test_a_sum_of_losses_is_no_activation():
    model, total = make_model(), 0
    for _ in range(20):
        total = total + model(torch.ones(512, WIDTH)).sum()
    roles = roles_at(fail(model, 512))
    assert (roles["graphs of earlier losses"] // MiB, roles["activations"] // MiB) == (100, 5)


def test_two_losses_of_one_step_hold_activations():
    model = make_model()
    losses = [model(torch.ones(512, WIDTH)).mean() for _ in range(2)]
    assert roles_at(fail(model, 512))["activations"] // MiB == 5 * (len(losses) + 1)


class Skipping(torch.nn.Sequential):
    def forward(self, x):
        skips = []
        for layer in self:
            skips.append(x := layer(x))


@pytest.fixture
def host_as_device(monkeypatch):
    """The search then counts CPU tensors."""
    monkeypatch.setattr("memotable.libraries.torch.memory.ordinal_of", lambda device: 0)
    monkeypatch.setitem(globals(), "HOST", 0)


@pytest.mark.usefixtures("host_as_device")
def test_a_steps_own_containers_are_no_growing_holders():
    model = Skipping(*make_model(8))
    optimizer = torch.optim.AdamW(model.parameters())
    torch.nn.Sequential(*model)(torch.ones(1, WIDTH)).sum().backward()
    optimizer.step()
    error = fail(model, 4096)
    assert [cause.text.partition(".")[0] for cause in causes_of(error)] == [
        "the batch is too large"
    ]


@pytest.mark.usefixtures("host_as_device")
def test_a_data_set_on_the_device_is_not_taken_for_the_batch():
    data, error = torch.empty(64 * MiB, dtype=torch.uint8), fail(make_model(16), 8)
    assert causes_of(error, other_bytes=data.nbytes)[0].text.startswith("the model is too large")


@pytest.mark.usefixtures("host_as_device")
def test_a_list_of_outputs_with_their_graphs_is_one():
    model = make_model()
    outputs = [model(torch.ones(512, WIDTH)) for _ in range(20)]
    error = fail(model, 512)
    cause = causes_of(error)[0]
    assert "a growing holder. outputs in a local of" in cause.text
    assert f"has {len(outputs)} items" in cause.text
    assert "detach" in cause.remedy


def test_the_loss_of_a_backward_pass_that_fails_holds_activations():
    def refuse(gradient):
        raise RuntimeError("CUDA out of memory")

    loss = make_model()(torch.ones(512, WIDTH)).sum()
    loss.register_hook(refuse)
    with pytest.raises(RuntimeError) as caught:
        loss.backward()
    assert roles_at(caught.value)["activations"] // MiB == 5


def test_it_stops_at_its_deadline():
    assert not any(MEMORY.roles(HOST, fail(make_model(), 8), 0).values())
