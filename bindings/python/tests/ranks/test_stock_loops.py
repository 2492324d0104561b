"""Loops that were written for one process or for DDP, and touch the gradients between `backward()` and `step()`."""

import copy
import gc
import inspect
import random
import signal
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torch_models import STEPS, Net, assert_matches, batch, needs_cpu_scaler, pair, sgd, train, whole_loss

import sirtaki
import sirtaki.torch as hvd


@pytest.fixture(autouse=True, params=["at the end", "at once"])
def gradients_leave(request, monkeypatch):
    if request.param == "at once":
        monkeypatch.setattr("sirtaki.torch._reducer._BURST_BYTES", 0)


def mlp():
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)).double()


def loss_of(net, step, ranks):
    return sum(net(batch(step, rank)).square().mean() for rank in ranks) / len(ranks)


def on_both(loop, model, make=sgd, **options):
    """`loop` trains a model on the batches of some ranks. Returns what it gives here, and in one process."""
    optimizer, alone, plain = pair(model, make, **options)
    results = loop(model, optimizer, [hvd.rank()]), loop(alone, plain, range(hvd.size()))
    assert_matches(model, alone)
    return results


@needs_cpu_scaler
@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("fused", [None, True])
def test_the_grad_scaler_skips_an_overflow_of_one_rank_on_all(unscales, fused):
    samples = torch.randn(24 * hvd.size(), 3)
    samples[8 * hvd.size() + 1] = torch.inf

    def loop(net, optimizer, ranks):
        data, scaler = TensorDataset(samples), torch.amp.GradScaler("cpu")
        sampler = DistributedSampler(data, hvd.size(), hvd.rank(), shuffle=False) if len(ranks) == 1 else None
        for [x] in DataLoader(data, 4 * len(ranks), sampler=sampler):
            optimizer.zero_grad()
            scaler.scale(net(x).square().mean()).backward()
            if unscales:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(net.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale()

    assert on_both(loop, mlp().float(), lambda it: sgd(it, fused=fused)) == (2.0**15, 2.0**15)


@needs_cpu_scaler
@pytest.mark.parametrize("passes", [[1, 1, 1], [2, 2, 2], [1, 2, 2]])
def test_the_grad_scaler_in_a_step_with_fewer_passes_than_announced(passes):
    def loop(net, optimizer, ranks):
        scaler = torch.amp.GradScaler("cpu")
        for step in range(STEPS):
            net.zero_grad()
            for rank in ranks:
                for part in range(passes[rank]):
                    factor = torch.inf if (step, rank) == (1, 1) else 1 / len(ranks)
                    scaler.scale(factor * net(batch(2 * step + part, rank).float()).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale()

    assert on_both(loop, mlp().float(), backward_passes_per_step=2) == (2.0**15, 2.0**15)


CHANGES = {
    "clipping": lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.01),
    "through data": lambda parameters: [it.grad.data.clamp_(-0.01, 0.01) for it in parameters],
    "through NumPy": lambda parameters: [it.grad.numpy().clip(0, None, it.grad.numpy()) for it in parameters],
    "replacing": lambda parameters: [setattr(it, "grad", it.grad.tanh()) for it in parameters],
    "dropping": lambda parameters: setattr(parameters[0], "grad", None),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("passes, announced", [(1, 1), (2, 2), (3, 1), (3, 2)])
def test_changes_act_on_the_finished_gradients(change, op, passes, announced):
    def loop(net, optimizer, ranks):
        for step in range(STEPS):
            optimizer.zero_grad()
            for part in range(passes):
                (loss_of(net, 9 * step + part, ranks) * (len(ranks) if op == hvd.Sum else 1)).backward()
            CHANGES[change](list(net.parameters()))
            optimizer.step()

    on_both(loop, mlp(), op=op, backward_passes_per_step=announced)


@pytest.mark.parametrize("options", [{}, {"groups": 2}, {"sparse_as_dense": True}])
def test_gradients_are_whole_when_ranks_use_different_parameters(options):
    optimizer, alone, plain = pair(model := Net(sparse=True), lambda it: torch.optim.SGD(it, 0.1), **options)
    for step in range(STEPS):
        optimizer.zero_grad(), plain.zero_grad()
        for part in range(step + 1):
            model(part, hvd.rank()).backward(), whole_loss(alone, part).backward()
            own, expected = ({key: it.grad for key, it in net.named_parameters()} for net in (model, alone))
            assert_close(own.pop("table.weight").to_dense(), expected.pop("table.weight").to_dense())
            assert_close(own, expected)
        optimizer.step(), plain.step()
    assert_matches(model, alone)


@pytest.mark.parametrize("zeroed", ["optimizer", "model", "model, in place"])
def test_a_batch_that_all_skip(zeroed):
    def loop(net, optimizer, ranks):
        for step in range(4):
            (optimizer if zeroed == "optimizer" else net).zero_grad(set_to_none="in place" not in zeroed)
            sum(loss_of(net, step, [it]) * (torch.nan if step == it == 1 else 1) for it in ranks).div(
                len(ranks)
            ).backward()
            if nn.utils.clip_grad_norm_(net.parameters(), 1).isfinite():
                optimizer.step()

    on_both(loop, mlp())


@pytest.mark.parametrize("seed", range(6))
def test_any_passes_over_any_parameters_of_two_optimizers(seed):
    """Each rank deals the layers that it uses into up to 3 backward passes."""

    def loop(layers, optimizers, ranks):
        for step in range(6):
            for it in [layers] if seed % 2 else optimizers:
                it.zero_grad()
            for rank in ranks:
                dealer = random.Random(1000 * seed + 10 * step + rank)
                passes = [dealer.randrange(4) for _ in layers]
                for number in sorted(set(passes) - {3}):
                    used = [layer for layer, its in zip(layers, passes) if its == number]
                    sum(loss_of(layer, step, [rank]) for layer in used).backward()
            nn.utils.clip_grad_norm_(layers.parameters(), 0.1)
            for optimizer in optimizers:
                optimizer.step()

    layers = nn.ModuleList(nn.Linear(3, 2) for _ in range(4)).double()
    alone, halves = copy.deepcopy(layers), [slice(2), slice(2, 4)]
    optimizers = [hvd.DistributedOptimizer(sgd(layers[it].parameters()), op=hvd.Sum, groups=seed % 3) for it in halves]
    loop(layers, optimizers, [hvd.rank()])
    loop(alone, [sgd(alone[it].parameters()) for it in halves], range(hvd.size()))
    assert_matches(layers, alone)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("passes", [1, 2])
def test_activation_checkpoints_with_tied_nested_and_skipped_layers(reentrant, passes):
    def forward(net, x, rank):
        def kept(function):
            return lambda x: checkpoint(function, x, use_reentrant=reentrant)

        x = kept(net[1])(net[0](x))
        x = kept(net[2])(x) if rank else x
        return kept(lambda x: kept(net[3])(net[1](x)))(kept(net[4])(x))

    def loop(net, optimizer, ranks):
        for step in range(STEPS):
            optimizer.zero_grad()
            for part in range(passes):
                sum(forward(net, batch(step + part, it), it).square().mean() / len(ranks) for it in ranks).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.01)
            optimizer.step()

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "None of the inputs")
        on_both(loop, nn.ModuleList(nn.Linear(3, 3) for _ in range(5)).double(), backward_passes_per_step=passes)


def test_gradients_that_are_set_by_hand_and_penalties_on_gradients():
    def loop(net, optimizer, ranks):
        first, others = list(net[0].parameters()), list(net[1:].parameters())
        for step in range(STEPS):
            optimizer.zero_grad()
            for parameter, gradient in zip(first, torch.autograd.grad(loss_of(net, step, ranks), first)):
                parameter.grad = gradient
            if step:
                loss_of(net, step, ranks).backward(inputs=others)
                slopes = [torch.autograd.grad(loss_of(net, step, [it]), others, create_graph=True) for it in ranks]
                sum(slope[0].square().sum() / len(ranks) for slope in slopes).backward(inputs=others[:-1])
            optimizer.step()

    on_both(loop, mlp())


def test_gradients_that_share_memory_on_some_ranks_or_live_in_a_flat_buffer():
    weights = [torch.zeros(4, requires_grad=True) for _ in range(4)]
    optimizer, flat = hvd.DistributedOptimizer(sgd(weights), op=hvd.Sum), torch.zeros(2, 4)
    weights[2].grad, weights[3].grad = flat
    loss = (sum(it.view(2, 2) for it in weights) * torch.ones(2, 2)).sum()
    (loss + weights[0].sum() if hvd.rank() == 1 else loss).backward()
    assert [it.grad.unique().item() for it in weights] == [hvd.size() + 1] + 3 * [hvd.size()]
    assert flat.unique() == hvd.size()
    optimizer.step()


def test_a_sparse_optimizer_gets_the_rows_of_all_ranks_even_if_their_gradient_is_zero():
    def loop(table, optimizer, ranks):
        train(optimizer, lambda step: sum(table(torch.tensor([it, 4 + step])).sum() * (step - 1) for it in ranks))

    on_both(loop, nn.Embedding(8, 2, sparse=True), torch.optim.SparseAdam, sparse_as_dense=True, op=hvd.Sum)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_master_weights_that_autograd_never_sees_and_that_share_a_gradient(op):
    def loop(weights, optimizer, ranks):
        for step in range(STEPS):
            weights[0].grad = weights[1].grad = sum(batch(step, it) for it in ranks) / (op == hvd.Sum or len(ranks))
            optimizer.step()

    on_both(loop, nn.ParameterList([batch(8, 0), batch(9, 0)]).requires_grad_(False), op=op)


def test_a_layer_that_is_unfrozen_after_another_optimizer_has_come_and_gone():
    def loop(net, optimizer, ranks):
        if len(ranks) == 1:
            hvd.DistributedOptimizer(sgd(net.parameters()))
        for step in range(STEPS):
            net[0].requires_grad_(step > 0)
            net.zero_grad()
            loss_of(net, step, ranks).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.01)
            optimizer.step()

    model = mlp()
    model[0].requires_grad_(False)
    on_both(loop, model)


def test_an_optimizer_that_moves_the_weights_before_it_calls_its_closure():
    class Sharpness(torch.optim.SGD):
        @torch.no_grad()
        def step(self, closure):
            moves = {it: 0.1 * it.grad for it in self.param_groups[0]["params"]}
            torch._foreach_add_(list(moves), list(moves.values()))
            self.zero_grad()
            torch.enable_grad()(closure)()
            torch._foreach_sub_(list(moves), list(moves.values()))
            super().step()

    def loop(net, optimizer, ranks):
        for step in range(STEPS):
            optimizer.zero_grad()
            loss_of(net, step, ranks).backward()
            optimizer.step(lambda step=step: loss_of(net, step, ranks).backward())

    on_both(loop, mlp(), lambda it: Sharpness(it, 0.1))


@pytest.mark.parametrize("idle", ["expert", "model"])
def test_an_expert_in_a_process_set_that_one_of_its_ranks_does_not_use(idle):
    """Rank 1 leaves the expert, or the whole model, out of the second step."""

    def loop(nets, optimizers, ranks):
        for step in range(STEPS):
            nets.zero_grad()
            for rank in ranks:
                used = (
                    [] if (step, rank, idle) == (1, 1, "model") else nets[: 1 + (rank < 2 and (step, rank) != (1, 1))]
                )
                if len(used):
                    sum(loss_of(net, step, [rank]) for net in used).backward()
            for net in nets:
                nn.utils.clip_grad_norm_(net.parameters(), 0.01)
            for optimizer in optimizers:
                optimizer.step()

    alone = copy.deepcopy(nets := nn.ModuleList([mlp(), mlp()]))
    sets = [hvd.global_process_set, hvd.add_process_set([0, 1]) if hvd.size() > 2 else hvd.global_process_set]
    optimizers = [
        hvd.DistributedOptimizer(sgd(it.parameters()), op=hvd.Sum, process_set=s) for it, s in zip(nets, sets)
    ]
    loop(nets, optimizers, [hvd.rank()])
    loop(alone, [sgd(it.parameters()) for it in alone], range(hvd.size()))
    assert_close(nets[: 1 + (hvd.rank() < 2)].state_dict(), alone[: 1 + (hvd.rank() < 2)].state_dict())


def test_one_rank_may_look_at_its_optimizer():
    optimizer, *_ = pair(mlp())
    assert hvd.rank() or dict(inspect.getmembers(optimizer))["_step_supports_amp_scaling"] is False


def test_a_sum_that_the_ranks_replace_with_different_values_is_an_error():
    optimizer, *_ = pair(model := mlp(), op=hvd.Sum)
    loss_of(model, 0, [hvd.rank()]).backward()
    model[0].bias.grad = torch.full_like(model[0].bias, hvd.rank())
    with pytest.raises(sirtaki.MismatchError, match="replaced"):
        optimizer.step()


def test_training_goes_on_in_a_new_job_after_ctrl_c(monkeypatch):
    optimizer, alone, plain = pair(model := mlp())
    if hvd.rank() == 0:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("sirtaki.torch._rounds.synchronize", lambda _: signal.raise_signal(signal.SIGINT))
            loss_of(model, 0, [0]).backward()
        with pytest.raises(sirtaki.CollectiveError, match="interrupted"):
            optimizer.step()
    hvd.barrier()
    hvd.shutdown(), hvd.init()
    train(optimizer, lambda step: loss_of(model, step, [hvd.rank()]))
    train(plain, lambda step: loss_of(alone, step, range(hvd.size())))
    assert_matches(model, alone)


def test_steps_within_the_backward_pass():
    def step_and_zero(optimizer, _):
        optimizer.step(), optimizer.zero_grad()

    def loop(net, wrap, ranks):
        for parameter in net.parameters():
            parameter.register_post_accumulate_grad_hook(partial(step_and_zero, wrap(sgd([parameter]))))
        for step in range(STEPS):
            loss_of(net, step, ranks).backward()

    alone = copy.deepcopy(model := mlp())
    loop(model, hvd.DistributedOptimizer, [hvd.rank()])
    loop(alone, lambda optimizer: optimizer, range(hvd.size()))
    assert_matches(model, alone)


def test_threads_train_models_of_their_own():
    def work(name, model):
        named = model.named_parameters(prefix=name)
        train(hvd.DistributedOptimizer(sgd(model.parameters()), named), lambda it: loss_of(model, it, [hvd.rank()]))

    alone = copy.deepcopy(models := nn.ModuleList([mlp(), mlp()]))
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        for done in [one.submit(work, "one", models[0]), other.submit(work, "other", models[1])]:
            done.result()
    train(sgd(alone.parameters()), lambda step: sum(loss_of(it, step, range(hvd.size())) for it in alone))
    assert_matches(models, alone)


def backward_that_raises(net, ranks):
    hidden = net[0](batch(0, ranks[0]))
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        net[1:](hidden).sum().backward()


@pytest.mark.parametrize("zeroed", ["optimizer", "model"])
def test_training_goes_on_after_a_backward_pass_has_raised_on_all_ranks(zeroed):
    def loop(net, optimizer, ranks):
        for step in range(STEPS):
            backward_that_raises(net, ranks)
            (net if zeroed == "model" else optimizer).zero_grad()
            loss_of(net, step, ranks).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.01)
            optimizer.step()
            net.zero_grad()

    on_both(loop, mlp())


def test_a_backward_pass_that_has_raised_keeps_no_model_alive():
    optimizer, *_ = pair(model := mlp())
    backward_that_raises(model, [hvd.rank()])
    weight = weakref.ref(model[0].weight)
    del model, optimizer
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("has_unused", [False, True])
@pytest.mark.parametrize("zeroed, steps", [("optimizer", False), ("optimizer", True), ("model", True)])
def test_a_batch_that_one_rank_skips_is_an_error(has_unused, zeroed, steps):
    model = mlp()
    model.unused = nn.Parameter(torch.zeros(1), requires_grad=has_unused)
    optimizer, *_ = pair(model)
    with pytest.raises(sirtaki.MismatchError, match="different steps|dropped gradients"):
        for step in range(STEPS):
            optimizer.zero_grad()
            loss_of(model, step, [hvd.rank()]).backward()
            if step == hvd.rank() == 1:
                (model if zeroed == "model" else optimizer).zero_grad()
                if not steps:
                    continue
            optimizer.step()


def test_clipping_gradients_that_wait_for_more_passes_is_an_error():
    optimizer, *_ = pair(model := mlp(), backward_passes_per_step=2)
    loss_of(model, 0, [hvd.rank()]).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    with pytest.raises(AssertionError, match="0.weight was changed .* after 1 of backward_passes_per_step=2"):
        optimizer.step()


@pytest.mark.parametrize("op", [hvd.Average, hvd.Adasum])
@pytest.mark.parametrize("differ", [False, True])
def test_weights_that_differ_at_the_first_step_draw_one_warning(op, differ):
    model = mlp()
    model[2].bias.data[3] += differ * hvd.rank() * 1e-12
    optimizer, *_ = pair(model, op=op)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(optimizer, lambda step: loss_of(model, step, [hvd.rank()]))
    named = ["2.bias" in str(it.message) and it.filename.endswith("torch_models.py") for it in caught]
    assert named == [True] * (differ and hvd.rank() == 0)


def test_a_rank_that_has_joined_before_its_first_step_trains_in_the_next_epoch():
    weight = torch.zeros(1, requires_grad=True)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), op=hvd.Sum)
    for steps in (hvd.rank(), 2):
        train(optimizer, lambda _: weight.sum(), range(steps))
        hvd.join()
        hvd.broadcast_parameters([weight], hvd.size() - 1)
    assert weight == -sum(range(hvd.size())) - 2 * hvd.size()
