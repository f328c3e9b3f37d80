"""`eg.torch.convert` on small modules: devices, weights, arguments, training and errors."""

import gc
import itertools
import pydoc
import re
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.export import Dim

import eagerly as eg
from eagerly import xp
from eagerly.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    UnimplementedError,
)
from tests.slow.torch_models.operators import assert_same
from tests.support.arrays import W0, W1, W2, cluster_of, cpu

PAGE = (Path(__file__).parents[3] / "docs/torch.md").read_text()
IDS = torch.tensor([[1, 5, 7], [2, 2, 9]])

pytestmark = pytest.mark.usefixtures("ctx")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 32), nn.Linear(32, 8)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Language(nn.Module):
    """A language model whose output layer is tied to its embedding."""

    def __init__(self, blocks=4):
        super().__init__()
        self.embedding, self.head = nn.Embedding(10, 8), nn.Linear(8, 10, bias=False)
        self.blocks = nn.Sequential(*[Block() for _ in range(blocks)])
        self.head.weight = self.embedding.weight
        self.register_buffer("positions", torch.linspace(0, 1, 8), persistent=False)

    def forward(self, ids, scale=1.0, *, offset=None):
        logits = self.head(self.blocks(self.embedding(ids) + self.positions)) * scale
        return {"logits": logits if offset is None else logits + offset, "length": ids.shape[1]}


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.tensor([1.0, -2.0, 3.0]))

    def forward(self, *args):
        return self.function(self, *args)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def devices_of(model):
    return {name: variable.device for name, variable in model.variables.items()}


def test_a_list_of_devices_divides_between_blocks_and_no_weight_travels():
    module = Language()
    model = eg.torch.convert(module, (IDS,), devices=[W0, W1])
    assert isinstance(model, eg.Function)
    assert_same(model(IDS)["logits"], module(IDS)["logits"])
    explanation = model.explain(IDS)
    assert [stage[:2] for stage in explanation.stages] == [
        (cpu(W0), ["embedding", "blocks.0", "blocks.1"]),
        (cpu(W1), ["blocks.2", "blocks.3"]),
    ]
    assert sum(stage.weight_bytes for stage in explanation.stages) == sum(each.nbytes for each in module.parameters())
    assert sorted(explanation.transfers) == [(W0, W1, 192), (W1, W0, 192)]
    assert "384 bytes cross" in str(explanation)


def test_stages_have_about_equal_weights_for_any_sizes_of_layers():
    random = np.random.default_rng(0)
    for _ in range(3):
        widths = random.integers(4, 30, 13).tolist()
        module = nn.Sequential(*[nn.Linear(*pair) for pair in itertools.pairwise(widths)])
        x = torch.ones(widths[0])
        model = eg.torch.convert(module, (x,), devices=[W0, W1, W2])
        sizes = [stage.weight_bytes for stage in model.explain(x).stages]
        largest = max(layer.weight.nbytes + layer.bias.nbytes for layer in module)
        assert len(sizes) == 3 and max(abs(size - sum(sizes) / 3) for size in sizes) <= largest
        assert list(devices_of(model).values()) == sorted(devices_of(model).values())
        assert_same(model(x), module(x))


def test_in_a_dict_the_innermost_name_applies():
    module = Language(blocks=2)
    model = eg.torch.convert(module, (IDS,), devices={"": W0, "blocks": W1, "blocks.1.down": W2})
    names = "head.weight", "blocks.0.up.bias", "blocks.1.up.weight", "blocks.1.down.weight"
    assert [devices_of(model)[name] for name in names] == [cpu(W0), cpu(W1), cpu(W1), cpu(W2)]
    with eg.device(W2):
        assert_same(model(IDS)["logits"], module(IDS)["logits"])


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        ({"block": W0}, "not a submodule or a weight.*blocks"),
        ({"blocks": W0}, "no device for embedding.weight"),
        ([], "devices is empty"),
        ([W0] * 9, "lists 9 devices.*only 4"),
        ("/job:wroker", "Unknown device"),
    ],
)
def test_bad_devices_are_refused(devices, message):
    with pytest.raises(InvalidArgumentError, match=message):
        eg.torch.convert(Language(blocks=1), (IDS,), devices=devices)


def test_a_model_on_a_parallel_device_has_a_replica_on_each_component():
    module, parallel = nn.Linear(3, 2), eg.ParallelDevice([W0, W1])
    batches = torch.randn(2, 4, 3)
    model = eg.torch.convert(module, (batches[0],), devices=parallel)
    for result, batch in zip(parallel.unpack(model(parallel.pack(list(batches.numpy())))), batches, strict=True):
        assert_same(result, module(batch))


def test_weights_are_sent_once_stay_tied_and_come_back(ctx, tmp_path):
    module = Language(blocks=2)
    model = eg.torch.convert(module, (IDS,), devices=W0)
    assert list(model.variables) != [] and model.variables.keys() == module.state_dict().keys()
    assert model.variables["head.weight"] is model.variables["embedding.weight"]
    assert model.trainable_variables.keys() == dict(module.named_parameters()).keys()
    model(IDS)["logits"].numpy()
    before = ctx.stats()[W0].bytes_received
    model(IDS)["logits"].numpy()
    assert ctx.stats()[W0].bytes_received - before == IDS.nbytes

    eg.save(tmp_path, model.variables)
    original = model.state_dict()
    torch.testing.assert_close(original, dict(module.state_dict()), rtol=0, atol=0)
    model.variables["head.weight"].assign_add(1)
    module.load_state_dict(model.state_dict())
    assert_same(model(IDS)["logits"], module(IDS)["logits"])
    eg.restore(tmp_path, model.variables)
    torch.testing.assert_close(model.state_dict(), original, rtol=0, atol=0)


def test_the_model_does_not_keep_the_modules_weights_alive():
    module = Language(blocks=1)
    model, weight = eg.torch.convert(module, (IDS,), devices=W0), weakref.ref(module.embedding.weight)
    del module
    gc.collect()
    assert weight() is None and model(IDS)["logits"].shape == (2, 3, 10)


def test_a_model_works_again_after_its_worker_has_restarted(tmp_path):
    module = Language(blocks=1)
    with eg.LocalCluster({"worker": 1}) as cluster, eg.connect(cluster):
        model = eg.torch.convert(module, (IDS,), devices=W0)
        model(IDS)
        eg.save(tmp_path, model.variables)
        cluster.kill(W0)
        cluster.restart(W0)
        eg.restore(tmp_path, model.variables)
        assert_same(model(IDS)["logits"], module(IDS)["logits"])


def test_a_workers_memory_limit_fails_the_conversion(serve):
    with eg.connect(cluster_of(serve(memory_limit=100_000))), pytest.raises(ResourceExhaustedError):
        eg.torch.convert(nn.Linear(500, 500), (torch.ones(500),), devices=W0)


def test_arguments_of_every_kind_by_position_or_by_keyword():
    module, offset = Language(blocks=1), torch.ones(10)
    model = eg.torch.convert(module, (IDS.numpy(), 2.0), example_kwargs={"offset": xp.zeros(10, dtype=xp.float32)})
    expected = module(IDS, 2.0, offset=offset)
    for result in [
        model(IDS, 2.0, offset=offset.requires_grad_()),
        model(offset=np.ones(10, "float32"), ids=IDS.numpy()),
        model(xp.asarray(IDS.numpy(), device=W1), scale=2.0, offset=offset),
        eg.function(lambda ids: model(ids + 0, offset=offset))(IDS.numpy()),
    ]:
        assert_same(result["logits"], expected["logits"])
        assert result["length"] == 3
    for args, kwargs, message in [
        ((IDS,), {}, "offset is missing"),
        ((IDS, 3.0), {"offset": offset}, "scale=2.0, which is now a constant"),
        ((IDS,), {"offset": offset, "mask": IDS}, r"cannot take \['mask'\]"),
        ((IDS,), {"offset": np.ones(10)}, "offset is float64, but the model was converted for float32"),
        ((IDS[:1],), {"offset": offset}, "a length of 2 along axis 0.*dynamic_shapes"),
        ((IDS[0],), {"offset": offset}, "the example had 2 axes"),
        ((IDS.tolist(),), {"offset": offset}, "ids is of type list"),
        ((IDS,), {"offset": offset, "ids": IDS}, "both by position and by keyword"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            model(*args, **kwargs)


def test_one_example_tensor_can_stand_for_two_arguments():
    x = torch.ones(3)
    assert eg.torch.convert(Applies(lambda _, a, b: a - b), (x, x))(x * 3, x).tolist() == [2, 2, 2]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_one_conversion_serves_every_length():
    module = Language(blocks=1)
    model = eg.torch.convert(module, (IDS,), [W0, W1], dynamic_shapes=[[Dim("batch"), Dim("length", max=16)]])
    for shape in itertools.product([1, 2, 7], [1, 2, 5, 16]):
        ids = torch.randint(10, shape)
        assert_same(model(ids)["logits"], module(ids)["logits"])
        assert model(ids)["length"] == shape[1]
    with pytest.raises(InvalidArgumentError, match=r"axis 1 of ids is 17, but .* at most 16"):
        model(torch.zeros((2, 17), dtype=torch.int64))


def test_lengths_must_agree_with_each_other_and_with_the_branch_that_was_exported():
    length = Dim("length")
    module = Applies(lambda _, a, b: a + b[::2])
    model = eg.torch.convert(module, (torch.ones(2), torch.ones(4)), dynamic_shapes=[([length], [2 * length])])
    assert model(torch.ones(3), torch.arange(6.0)).tolist() == [1, 3, 5]
    with pytest.raises(InvalidArgumentError, match=r"is 5, but .* require 6"):
        model(torch.ones(3), torch.ones(5))
    module = Applies(lambda _, x: x + 1 if len(x.shape) == 1 and x.shape[0] % 2 else x - 1)
    model = eg.torch.convert(module, (torch.ones(3),), dynamic_shapes=[([Dim.AUTO],)])
    assert model(torch.ones(5)).tolist() == [2] * 5
    with pytest.raises(InvalidArgumentError, match="converted for lengths that satisfy"):
        model(torch.ones(4))


def without_gradients(module, x):
    with torch.no_grad():
        frozen = module.weight * x
        frozen += x
    return (module.weight * x + frozen + (module.weight**2).detach() * x).sum()


def test_gradients_stop_where_they_do_in_torch():
    module, x = Applies(without_gradients), torch.tensor([1.0, 2.0, 4.0], requires_grad=True)
    model, ours = eg.torch.convert(module, (x,), W0), xp.asarray(x.detach().numpy())
    with eg.GradientTape() as tape:
        tape.watch(ours)
        result = model(ours)
    expected = torch.autograd.grad(module(x), [module.weight, x])
    for pair in zip(tape.gradient(result, [model.variables["weight"], ours]), expected, strict=True):
        assert pair[0] is not None
        assert_same(*pair)


def branch_and_loop(module, x):
    chosen = torch.cond(x.sum() > 0, lambda x: x * module.weight, lambda x: -x, (x,))
    _, halved = torch.while_loop(lambda n, _: n < 3, lambda n, y: (n + 1, y / 2), (torch.tensor(0), chosen.detach()))
    return halved + x.argmax().item(), x[x > 1].sum()


def test_control_flow_and_values_that_depend_on_data():
    module = Applies(branch_and_loop)
    model = eg.torch.convert(module, (torch.ones(3),), W0)
    for x in torch.tensor([[1.0, 4.0, 2.0], [-1.0, -4.0, 2.0]]):
        for pair in zip(model(x), module(x), strict=True):
            assert_same(*pair)


def test_training_updates_weights_and_running_statistics_as_torch_does():
    module = nn.Sequential(
        nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(True), nn.Flatten(), nn.Linear(36, 3)
    )
    images, labels = torch.randn(5, 6, 2, 5, 5), torch.randint(3, (5, 6))
    model = eg.torch.convert(module, (images[0],), [W0, W1])
    evaluate = eg.torch.convert(module.eval(), (images[0],), variables=model.variables)
    ours, theirs = eg.optimizers.Adam(model.trainable_variables, 0.01), torch.optim.Adam(module.parameters(), 0.01)

    def step(x, y):
        with eg.GradientTape() as tape:
            loss = eg.nn.cross_entropy(model(x), y)
        ours.apply(tape.gradient(loss, model.trainable_variables))
        return loss

    for x, y, run in zip(images, labels, itertools.cycle([step, eg.function(step)]), strict=False):
        loss = nn.functional.cross_entropy(module.train()(x), y)
        theirs.zero_grad(), loss.backward(), theirs.step()
        assert_same(run(x.numpy(), y.numpy()), loss)
    torch.testing.assert_close(model.state_dict(), dict(module.state_dict()))
    assert_same(evaluate(images[0]), module.eval()(images[0]))
    assert len(evaluate.explain(images[0]).transfers) == 1


def test_dropout_draws_a_new_mask_in_each_call_of_a_training_model():
    module, x = nn.Dropout(0.5), torch.ones(1000)
    model = eg.torch.convert(module, (x,), W0)
    first, second = model(x).numpy(), model(x).numpy()
    assert set(first) == {0, 2} and 300 < (first != second).sum() < 700
    assert_same(eg.torch.convert(module.eval(), (x,), W0)(x), x)


def test_bfloat16_weights_and_arguments():
    module, x = nn.Linear(4, 4, dtype=torch.bfloat16), torch.randn(2, 4, dtype=torch.bfloat16)
    model = eg.torch.convert(module, (x,), W0)
    assert_same(model(x), module(x))
    torch.testing.assert_close(model.state_dict(), dict(module.state_dict()), rtol=0, atol=0)


def test_a_meta_module_loads_its_weights_on_the_workers(ctx, tmp_path):
    trained, path = Language(), tmp_path / "model.safetensors"
    stored = {name: tensor.double() for name, tensor in trained.state_dict().items() if name != "embedding.weight"}
    save_file(stored, path)
    with torch.device("meta"):
        module = Language()
    with pytest.raises(FailedPreconditionError, match="non-persistent buffers: positions"):
        eg.torch.convert(module, (IDS,), [W0, W1], checkpoint=path)
    module.positions = trained.positions
    with pytest.raises(FailedPreconditionError, match="meta device, so they have no values: embedding"):
        eg.torch.convert(module, (IDS,), [W0, W1])
    model = eg.torch.convert(module, (IDS.to("meta"),), [W0, W1], checkpoint=path)
    assert [ctx.stats()[task].bytes_received for task in (W0, W1)] == [0, 0]
    assert_same(model(IDS)["logits"], trained(IDS)["logits"])
    assert module.head.weight.is_meta

    del stored["blocks.0.up.bias"]
    save_file(stored, path)
    with pytest.raises(NotFoundError, match=r"lacks these weights.*: blocks.0.up.bias\."):
        eg.torch.convert(module, (IDS,), W0, checkpoint=path)
    with pytest.warns(RuntimeWarning, match=r"keep the module's values: blocks.0.up.bias\."):
        assert_same(eg.torch.convert(trained, (IDS,), W0, checkpoint=path)(IDS)["logits"], trained(IDS)["logits"])
    save_file(stored | {"head.weight": torch.ones(3, 8)}, path)
    with pytest.raises(InvalidArgumentError, match=r"\(10, 8\) in the module, but \(3, 8\) in the checkpoint"):
        eg.torch.convert(module, (IDS,), W0, checkpoint=path)


def test_every_unsupported_operator_is_listed_before_anything_is_sent(ctx):
    bessel, airy = (Applies(lambda _, x, f=f: f(x)) for f in (torch.special.bessel_j0, torch.special.airy_ai))
    with pytest.raises(UnimplementedError) as caught:
        eg.torch.convert(nn.Sequential(nn.Linear(3, 3), bessel, nn.Sequential(airy, bessel)), (torch.ones(3),), W0)
    assert "aten.special_bessel_j0, in 1" in str(caught.value) and "aten.special_airy_ai, in 2.0" in str(caught.value)
    assert ctx.stats()[W0].bytes_received == 0


def test_an_unsupported_use_of_an_operator_is_found_before_anything_is_sent(ctx):
    module = nn.Sequential(nn.Linear(3, 3), Applies(lambda _, x: torch.ones(x.nonzero().shape[0])))
    with pytest.raises(UnimplementedError, match=r"in 1: .* depends on data"):
        eg.torch.convert(module, (torch.ones(3),), W0)
    assert ctx.stats()[W0].bytes_received == 0


def test_what_cannot_be_exported_is_refused():
    with pytest.raises(InvalidArgumentError, match="cannot export the Applies"):
        eg.torch.convert(Applies(lambda _, x: x if x.sum() > 0 else -x), (torch.ones(3),))
    with pytest.raises(InvalidArgumentError, match=r"Give a tuple, such as \(x,\)"):
        eg.torch.convert(nn.ReLU(), torch.ones(3))
    with pytest.raises(InvalidArgumentError, match="not a function"):
        eg.torch.convert(lambda x: x, (torch.ones(3),))


def test_common_mistakes_are_explained():
    module, x = nn.Linear(3, 2), torch.ones(3)
    model = eg.torch.convert(module, (x,), W0)
    for mistake, error_class, message in [
        (lambda: eg.torch.convert(module), InvalidArgumentError, "do not fit Linear.forward: missing"),
        (lambda: eg.torch.convert(module, [W0, W1]), InvalidArgumentError, r"convert\(module, \(x,\), devices\)"),
        (lambda: eg.torch.convert(nn.ReLU, (x,)), InvalidArgumentError, "not the class ReLU"),
        (lambda: eg.torch.convert(module, example_kwargs=[x]), InvalidArgumentError, "example_kwargs is a list"),
        (lambda: eg.torch.convert(module, (x,), variables=model), InvalidArgumentError, "such as model.variables"),
        (lambda: eg.torch.convert(nn.LazyLinear(2), (x,)), FailedPreconditionError, "Call the lazy module once"),
        (eg.function(lambda: eg.torch.convert(module, (x,))), FailedPreconditionError, "Convert the module outside"),
        (lambda: model.eval(), AttributeError, "convert it again"),
    ]:
        with pytest.raises(error_class, match=message):
            mistake()


def test_a_module_that_was_created_in_inference_mode_converts_and_describes_itself():
    with torch.inference_mode():
        module, x = nn.Linear(3, 2), torch.ones(3)
        model = eg.torch.convert(module, (x,), W0)
        assert_same(model(x), module(x))
    assert repr(model) == f"<ConvertedModel Linear: 32 bytes on {cpu(W0)}>"
    assert "Its arguments are: input." in pydoc.render_doc(model)


def test_the_manuals_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"(?s)```py\n(.*?)```", PAGE)
    for block in blocks:
        exec(block, {})
    assert capsys.readouterr().out == re.search(r"(?s)```text\n(.*?)```", PAGE)[1]
