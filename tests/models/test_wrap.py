import contextlib
import copy
import inspect
import io
import logging.handlers

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import torchcrew as tc
from tests.support.models import (
    Block,
    assert_same,
    error_of,
    make_data,
    make_loader,
    make_net,
    train_step,
)
from tests.support.ranks import on_ranks
from torchcrew.models.fsdp.blocks import find_blocks
from torchcrew.models.wrapped import is_sharded

STRATEGIES = ["ddp", "fsdp"]


def each_strategy(function):
    """In one launch, which costs more than most of these tests."""
    return [function(strategy) for strategy in STRATEGIES]


def trained(model, loader=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for x, y in loader or make_loader(29):
        train_step(model, optimizer, x, y)
    return tc.full_state_dict(model)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "hsdp"])
def test_one_process_gets_its_own_model_back(strategy):
    model = make_net()
    assert tc.wrap_model(model, strategy=strategy) is model
    assert tc.unwrap(model) is model


def _start_from_own_seed(strategy):
    model = make_net(seed=tc.get_rank())
    model.blocks[0].norm.running_mean += tc.get_rank()
    model = tc.wrap_model(model, strategy=strategy)
    return tc.full_state_dict(model), isinstance(model, tc.DistributedDataParallel)


def test_every_rank_starts_from_the_weights_of_rank_zero():
    first = dict(make_net().state_dict())
    for results in on_ranks(3, each_strategy, _start_from_own_seed):
        assert_same(results, [(first, True), (first, False)], 0)


def _accumulated_run(model, directory):
    """Trains on from the checkpoint in `directory`, if there is one, and saves."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    checkpointer = tc.Checkpointer(directory, model=model, optimizer=optimizer)
    step = checkpointer.restore()
    for number, (x, y) in enumerate(make_loader(29)):
        with tc.no_sync(model) if number < 2 else contextlib.nullcontext():
            nn.functional.cross_entropy(model(x), y).backward()
    norm = tc.clip_grad_norm(model, 0.1)
    optimizer.step()
    optimizer.zero_grad()
    checkpointer.save(step + 1)
    return tc.full_state_dict(model), norm


def _on_two_hosts(directory):
    from torchcrew.models import meshes

    meshes.get_node_rank = lambda: tc.get_rank() // 3
    assert "[3, 1]" in error_of(tc.wrap_model, make_net(), strategy="hsdp")
    meshes.get_node_rank = lambda: tc.get_rank() % 2
    model = tc.wrap_model(make_net(1), strategy="hsdp")
    weight = model.stem.weight
    return (
        weight.device_mesh.mesh.tolist(),
        len(weight.to_local()),
        _accumulated_run(model, directory),
    )


def test_hsdp_shards_within_equal_hosts_and_trains_and_resumes_like_one_process(tmp_path):
    alone = [_accumulated_run(make_net(seed), tmp_path / "alone") for seed in range(3)]
    _accumulated_run(make_net(), tmp_path / "moved")
    results = on_ranks(4, _on_two_hosts, tmp_path / "moved")
    assert [result[:2] for result in results] == [([[0, 2], [1, 3]], n) for n in (4, 4, 3, 3)]
    assert_same([results[3][2], _accumulated_run(make_net(2), tmp_path / "moved")], alone[1:])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(5, 5).double() for _ in range(4))
        self.layers[3].weight = self.layers[0].weight

    def forward(self, x):
        x = x[:, None]  # With three dimensions, Linear returns a view.
        for layer in self.layers:
            x = layer(x).relu_()
        return x[:, 0]


def _train_tied():
    model = tc.wrap_model(Tied(), strategy="fsdp")
    return trained(model), [is_sharded(layer) for layer in model.layers]


def test_fsdp_keeps_tied_weights_tied_and_survives_in_place_activations():
    state, sharded = on_ranks(2, _train_tied)[1]
    assert sharded == [False, True, True, False]
    assert state["layers.3.weight"] is state["layers.0.weight"]
    assert_same(state, trained(Tied()))


def test_blocks_are_the_outermost_repeats_or_the_named_classes():
    net = make_net()
    assert find_blocks(net, None) == list(net.blocks)
    assert find_blocks(net, Block) == find_blocks(net, ["Block"]) == list(net.blocks)
    assert find_blocks(net, [Block, nn.BatchNorm1d])[:2] == [net.blocks[0].norm, net.blocks[0]]
    pairs = nn.ModuleList(nn.ModuleList([Block(2), Block(2)]) for _ in range(2))
    assert find_blocks(pairs, None) == [block for pair in pairs for block in pair]


def _mlp(seed):
    torch.manual_seed(seed)
    layers = nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 6), nn.BatchNorm1d(6), nn.Linear(6, 3)
    return nn.Sequential(*layers).double()


def _quiet_clip(model):
    logged = logging.handlers.BufferingHandler(100)
    logging.getLogger("torch.distributed.tensor").addHandler(logged)
    norm = tc.clip_grad_norm(model, 0.1)
    assert not logged.buffer
    return norm


def _clipped_run(model, loader):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    labels = []
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        norm = _quiet_clip(model)
        optimizer.step()
        labels += loader.gather(y).tolist()
    return tc.full_state_dict(model), norm, labels


def _tensor_parallel(directory):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    loader = tc.shard(DataLoader(make_data(29), batch_size=6))
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(_mlp(tc.get_rank()), mesh["tp"], plan)
    assert 'mesh["dp"]' in error_of(tc.wrap_model, model, strategy="fsdp", mesh=mesh)
    assert "tensor-parallel" in error_of(tc.wrap_model, model, mesh=mesh["dp"])
    result = _clipped_run(tc.wrap_model(model, strategy="fsdp", mesh=mesh["dp"]), loader)
    twin, x = copy.deepcopy(model).eval(), torch.ones(2, 5).double()
    tc.load_state_dict(model, _mlp(1).state_dict() if tc.is_main() else None)
    assert_same(model.eval()(x), _mlp(1).eval()(x))
    assert not torch.allclose(twin(x), model(x))
    tc.Checkpointer(directory, model=twin).save(1)
    return result


def test_fsdp_composes_with_tensor_parallelism(tmp_path):
    expected = _clipped_run(_mlp(0), make_loader(29))
    for result in on_ranks(4, _tensor_parallel, tmp_path):
        assert_same(result, expected)
    tc.Checkpointer(tmp_path, model=(bare := _mlp(1))).restore()
    assert_same(dict(bare.state_dict()), expected[0])


def _in_bfloat16(strategy):
    net = make_net().float()
    net.stem = nn.Sequential(nn.LayerNorm(5), net.stem)
    seen = []
    net.head.register_forward_hook(lambda _, args, output: seen.append(output.dtype))
    model = tc.wrap_model(net, strategy=strategy, dtype=torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in make_loader(36):
        train_step(model, optimizer, x.float(), y)
    return set(seen), model(x.float()).dtype, tc.full_state_dict(model)


def test_dtype_is_the_compute_precision_at_every_world_size():
    ranks = on_ranks(2, each_strategy, _in_bfloat16)
    for alone, together in zip(each_strategy(_in_bfloat16), ranks[0], strict=True):
        assert alone[:2] == together[:2] == ({torch.bfloat16}, torch.float32)
        assert together[2]["head.weight"].dtype == torch.float32
        assert_same(together[2], alone[2], 0.01)


def _copies():
    wrapped = tc.wrap_model(make_net().float(), dtype=torch.bfloat16).eval()
    model = tc.unwrap(wrapped)
    assert list(inspect.signature(model.forward).parameters) == ["x"]
    copies = [copy.deepcopy(model), tc.unwrap(copy.deepcopy(wrapped))]
    torch.save(wrapped, stored := io.BytesIO())
    copies.append(tc.unwrap(torch.load(io.BytesIO(stored.getvalue()), weights_only=False)))
    x = torch.ones(2, 5)
    before = model(x)
    model.blocks[0].norm.running_mean += 1
    return [torch.equal(other(x), before) for other in [model, *copies]]


def test_copies_and_pickled_wrappers_keep_the_precision():
    assert on_ranks(2, _copies)[0] == [False, True, True, True]


def _compiled_in_bfloat16():
    net = make_net().float()
    model = tc.wrap_model(net, dtype=torch.bfloat16)
    x = make_data(4).tensors[0].float()
    return torch.compile(model, backend="eager")(x), model(x)


@pytest.mark.integration
def test_torch_compile_keeps_the_precision_and_the_global_batch():
    for compiled, plain in [_compiled_in_bfloat16(), *on_ranks(2, _compiled_in_bfloat16)]:
        assert_same(compiled, plain, 0)


def _chained(strategy):
    torch.manual_seed(0)
    first = tc.wrap_model(nn.Linear(5, 5).double(), strategy=strategy)
    second = tc.wrap_model(make_net(), strategy=strategy)
    return trained(nn.Sequential(first, second))


def test_an_uneven_step_is_weighed_once_through_two_wrapped_models():
    assert_same(on_ranks(2, each_strategy, _chained)[0], each_strategy(_chained))


def _without_synchronised_batchnorm(strategy):
    model = tc.wrap_model(make_net(), strategy=strategy, sync_batchnorm=False)
    trained(model, make_loader(24))
    with torch.no_grad():
        return model.eval()(torch.ones(1, 5).double())


def test_buffers_follow_rank_zero_under_fsdp_as_under_ddp():
    ddp, fsdp = zip(*on_ranks(2, each_strategy, _without_synchronised_batchnorm), strict=True)
    assert_same(fsdp, ddp)
    assert not torch.allclose(ddp[0], _without_synchronised_batchnorm("ddp"))


def _with_a_spare_layer():
    net = make_net()
    net.spare = nn.Linear(2, 2).double()
    return trained(tc.wrap_model(net, find_unused_parameters=True))


def test_options_reach_ddp():
    assert_same(on_ranks(2, _with_a_spare_layer)[0], _with_a_spare_layer())


def _bad_calls():
    messages = []
    for strategy in STRATEGIES:
        model = tc.wrap_model(make_net(), strategy=strategy)
        messages.append(error_of(tc.wrap_model, model))
        messages.append(error_of(tc.wrap_model, nn.Sequential(model), strategy="fsdp"))
    bad = [{"strategy": "zero3"}, {"dtype": torch.int8}, {"shard_layers": "Blok"}, {"mesh": 2}]
    bad += [{"find_unused": True}, {"strategy": "fsdp", "bucket_cap_mb": 1}]
    messages += [error_of(tc.wrap_model, make_net(), **options) for options in bad]
    return [*messages, error_of(tc.wrap_model, "net")]


def test_bad_input_is_named_on_every_rank_and_at_every_world_size():
    words = ["already wrapped"] * 4
    words += ["zero3", "int8", "Blok", "DeviceMesh", "find_unused", "bucket_cap_mb", "not a str"]
    for messages in [_bad_calls(), *on_ranks(2, _bad_calls)]:
        for word, message in zip(words, messages, strict=True):
            assert word in message


def _unshardable():
    models = make_net(width=7 + tc.get_rank()), nn.LazyLinear(2)
    return [error_of(tc.wrap_model, model, strategy="fsdp") for model in models]


def test_models_that_fsdp_cannot_shard_are_named():
    for different, lazy in on_ranks(2, _unshardable):
        assert "rank 1" in different and "stem.weight" in different
        assert "lazy" in lazy


def _tune_gpt2(strategy, directory):
    import transformers

    def load():
        options = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
        return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **options)

    net = load().train()
    model = tc.wrap_model(net, strategy=strategy)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    tokens = torch.randint(5000, (7, 8), generator=torch.Generator().manual_seed(0))
    for batch in tc.shard(DataLoader(tokens, batch_size=4 // tc.get_world_size())):
        optimizer.zero_grad()
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
    tc.Checkpointer(directory, model=model).export(directory / "model.safetensors")
    return sum(map(is_sharded, net.modules())), net.lm_head.weight is net.transformer.wte.weight


@pytest.mark.integration
def test_distilgpt2_trains_to_the_same_weights_under_fsdp(tmp_path):
    from safetensors.torch import load_file

    pytest.importorskip("transformers")
    assert _tune_gpt2("fsdp", tmp_path / "1") == (0, True)
    assert on_ranks(2, _tune_gpt2, "fsdp", tmp_path / "2") == [(7, True)] * 2
    alone, sharded = (load_file(tmp_path / name / "model.safetensors") for name in "12")
    assert_same(sharded, alone, 1e-5)
