"""The totals for PyTorch and JAX, whose CPU arrays stand in for a device's."""

import gc

import numpy as np
import pytest
from holding import run_script, strays_of_app, totals, words
from support import KiB


def test_a_sum_of_losses_is_blamed_for_its_graph(app, torch, report):
    app.model = torch.nn.Sequential(torch.nn.Linear(16, 16, bias=False), torch.nn.Tanh())
    app.loss, app.total = None, 0
    for _ in range(30):
        app.loss = app.model(torch.ones(1024, 16)).sum()
        app.total = app.total + app.loss
    result = report()
    # Each step has saved its input and the output of tanh. The weights stay the model's.
    assert totals(result) == {
        "app.total": (30 * 2 * 64 * KiB + 4, 61),
        "app.model": (KiB, 1),
        "app.loss": (4, 1),
    }
    assert "3.8 MiB of it is in an autograd graph: keep tensor.detach()" in words(result)
    assert strays_of_app()[0].holder.path == "<Tensor> in the autograd graph of app.total"
    app.total.backward()
    assert totals(report())["app.total"] == (4, 1)


def test_a_custom_function_and_hooks_are_read_without_running_them(app, torch, report):
    calls = []

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(torch.ones(KiB))
            ctx.extra = torch.ones(2 * KiB)
            return x.sum()

    app.x = torch.ones(4 * KiB, requires_grad=True)
    app.custom = Scale.apply(app.x)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach()], calls.append):
        app.packed = app.x.exp().sum()
    found = totals(report())
    assert (found["app.custom"], found["app.packed"]) == ((12 * KiB + 4, 3), (16 * KiB + 4, 2))
    assert calls == []


def test_a_checkpoint_is_blamed_for_the_inputs_that_it_keeps(app, torch, report):
    checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
    app.w = torch.ones(1, requires_grad=True)
    options = {"use_reentrant": False, "preserve_rng_state": False}
    app.loss = checkpoint(lambda x, w: (x * w).sum(), torch.ones(KiB), app.w, **options)
    assert totals(report())["app.loss"] == (4 * KiB + 4, 2)


def test_a_graph_is_not_kept_alive(app, torch, report, no_gc):
    x = torch.ones(4, requires_grad=True)
    app.loss = (x * x).sum()
    gone = torch.utils.weak.TensorWeakRef(x)
    del x
    assert totals(report()) == {"app.loss": (20, 2)}
    del app.loss
    assert gone() is None


def test_a_long_graph_can_still_be_freed_after_a_search():
    pytest.importorskip("torch")
    output = run_script("""
        import threading, weakref, torch
        from memotable.diagnostics.holders import HolderQuery, find_holders

        total = torch.ones(1, requires_grad=True)
        leaf = weakref.ref(total)
        for step in range(1, 20_001):
            total = total + 1
            if step % 10_000 == 0:
                assert find_holders(HolderQuery(), 600).complete
        held = [total]
        del total
        threading.stack_size(1 << 20)
        thread = threading.Thread(target=held.clear)
        thread.start(), thread.join()
        print(leaf())
    """)
    assert output == "None\n"


def test_an_optimizer_is_blamed_only_for_its_own_state(app, torch, report):
    def nested(depth):
        return torch.nn.Sequential(nested(depth - 1)) if depth else torch.nn.Linear(16, 16, False)

    model = nested(4)
    app.optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    model(torch.ones(16)).sum().backward()
    app.optimizer.step()
    model[0].outputs = [torch.ones(KiB) for _ in range(10)]
    app.model = model
    del model
    assert totals(report()) == {
        "app.model[0].outputs": (40 * KiB, 10),
        "app.model": (2 * KiB, 2),
        "app.optimizer.state": (KiB, 1),
    }


def test_views_storages_and_sparse_tensors(app, torch, report):
    app.heads = [torch.ones(KiB)[:1] for _ in range(3)]
    app.storage = torch.ones(2 * KiB).untyped_storage()
    app.sparse = torch.ones(KiB).to_sparse()
    app.meta = torch.ones(KiB, device="meta")
    found = {path: nbytes for path, (nbytes, _) in totals(report()).items()}
    assert found == {"app.heads": 12 * KiB, "app.storage": 8 * KiB, "app.sparse": 12 * KiB}


def test_jax_arrays(app, jax, report):
    app.params = {"dense": {"w": jax.numpy.ones(KiB), "b": jax.numpy.ones(KiB)}}
    app.history = [jax.numpy.full(KiB, n).block_until_ready() for n in range(10)]
    app.history[0].delete()
    app.key = jax.random.key(0)
    found = totals(report())
    assert (found["app.history"], found["app.params"]) == ((36 * KiB, 9), (8 * KiB, 2))
    stray = strays_of_app()[0]
    assert (stray.library, stray.nbytes, stray.shape) == ("jax", 4 * KiB, (KiB,))


def test_a_jax_array_that_is_not_ready_is_not_waited_for(app, jax, report, monkeypatch):
    app.history = [jax.device_put(np.full(KiB, n, "f4")) for n in range(3)]
    monkeypatch.setattr(type(app.history[0]), "is_ready", lambda array: False)
    monkeypatch.setattr(type(app.history[0]), "unsafe_buffer_pointer", None)
    assert totals(report()) == {"app.history": (12 * KiB, 3)}
    assert {s.holder.path for s in strays_of_app()} == {f"app.history[{n}]" for n in range(3)}


def test_an_array_on_several_jax_devices_has_all_its_shards_counted():
    pytest.importorskip("jax")
    output = run_script("""
        import jax, memotable, numpy as np
        from memotable.libraries.jax import memory

        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 4)
        memory.ordinal_of = lambda device: device.id
        mesh = jax.sharding.Mesh(jax.devices(), ("x",))
        sharding = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
        split = jax.block_until_ready(jax.device_put(np.ones(1024, "f4"), sharding) + 1)
        print(memotable.MemoTable(backend="emulated").report().to_dict()["holders"][0])
    """)
    assert "'path': '__main__.split', 'nbytes': 4096" in output


def test_memory_that_two_libraries_share_counts_once(app, jax, torch, report):
    app.array = jax.numpy.ones(KiB).block_until_ready()
    app.tensors = [torch.from_dlpack(app.array)]
    gc.collect()
    assert totals(report()) == {"app.array": (4 * KiB, 1)}
