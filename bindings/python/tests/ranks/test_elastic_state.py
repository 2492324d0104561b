"""States, their handlers and checkpoints, the sampler and the shards, in a job whose ranks stay."""

import copy
import json
import math
import pickle
import random
import struct
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch_models import needs_cpu_scaler

import horovod.torch as hvd
from horovod.common.elastic import ObjectState, State
from horovod.common.exceptions import HostsUpdatedInterrupt
from horovod.torch.elastic import state as handlers
from horovod.torch.elastic.sampler import ElasticSampler
from sirtaki.elastic import Shards
from sirtaki.torch.elastic import ShardSampler


@pytest.fixture
def folder(tmp_path):
    return Path(hvd.broadcast_object(tmp_path))


def training(seed, **values):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1 * (seed + 1))
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    return hvd.elastic.TorchState(model, optimizer, scheduler=scheduler, **values)


def step(state):
    state.model(torch.arange(12.0).view(4, 3).sin()).pow(3).sum().backward()
    state.optimizer.step()
    state.scheduler.step()
    state.optimizer.zero_grad()
    return state


def assert_same(state, expected):
    torch.testing.assert_close(state.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(state.optimizer.state_dict(), expected.optimizer.state_dict(), rtol=0, atol=0)
    assert state.scheduler.state_dict() == expected.scheduler.state_dict()


def test_sync_gives_all_ranks_the_state_of_rank_0_and_saves_it():
    state = training(hvd.rank(), epoch=10 + hvd.rank())
    if hvd.rank() == 0:
        step(state)
    state.sync()
    for _ in range(2):
        assert_same(state, step(training(0)))
        assert state.epoch == 10
        step(state).epoch = 20
        state.restore()


def test_restore_goes_back_to_the_last_commit_and_keeps_other_values_by_reference():
    state = step(training(0, batch=0, losses=[]))
    state.batch = 1
    state.commit()
    step(state).batch = 2
    state.losses.append(0.5)
    state.model(torch.rand(2, 3)).sum().backward()
    state.restore()
    assert (state.batch, state.losses) == (1, [0.5])
    assert_same(step(state), step(step(training(0))))


def test_tensors_and_arrays_that_change_in_place_are_synced_restored_and_resumed(folder):
    for start in (0, 1):
        weight, counts = torch.full([2], float(hvd.rank()), requires_grad=True), np.full(3, hvd.rank())
        moments = {"first": [torch.zeros(1)]}
        fixed = [torch.ones(1).expand(3), np.broadcast_to(1, 3)]
        state = hvd.elastic.TorchState(weight=weight, counts=counts, moments=moments, fixed=fixed)
        state.use_checkpoints(folder)

        def change(*values):
            with torch.no_grad():
                for value in values:
                    value += 1

        @hvd.elastic.run
        def train(state, *values):
            change(*values)
            state.commit()
            change(*values)
            state.restore()
            assert all(it is value for it, value in zip([state.weight, state.counts, *state.moments["first"]], values))
            assert {it for value in values for it in value.tolist()} == {values[0][0].item()}
            change(*values)

        train(state, weight, counts, moments["first"][0])
        assert weight.tolist() == [start + 2] * 2


def test_an_array_that_was_replaced_is_not_written_to(folder):
    for steps in (1, 2):
        origin = np.zeros(2)
        state = ObjectState(weights=origin, best=origin)
        state.use_checkpoints(folder)

        @hvd.elastic.run
        def train(state):
            if hvd.rank() == 0:
                state.weights = state.weights + 1
            state.sync()
            state.commit()

        train(state)
        assert (state.weights.tolist(), origin.tolist()) == ([steps] * 2, [0, 0]) and state.best is origin


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (lambda seed: torch.Generator().manual_seed(seed), lambda it: torch.rand(1, generator=it).item()),
        (np.random.default_rng, np.random.Generator.random),
        (np.random.RandomState, np.random.RandomState.normal),
        (random.Random, random.Random.random),
    ],
)
def test_a_generator_is_synced_restored_and_resumed(folder, make, draw):
    @hvd.elastic.run
    def train(state, generator):
        kept = draw(generator)
        state.commit()
        dropped = draw(generator)
        state.restore()
        return kept, dropped, draw(generator)

    alone = make(0)
    expected = [draw(alone) for _ in range(3)]
    for start in (0, 1):
        state = hvd.elastic.TorchState(generator=make(hvd.rank()))
        state.use_checkpoints(folder)
        assert train(state, state.generator) == (expected[start], expected[start + 1], expected[start + 1])


@needs_cpu_scaler
@pytest.mark.parametrize("calls", [1, 2])
def test_a_scaler_is_restored_in_the_middle_of_a_step(calls):
    def scaled_step(state, calls=None):
        state.scaler.scale(state.model(torch.arange(12.0).view(4, 3).sin()).pow(3).sum()).backward()
        for call in [state.scaler.unscale_, state.scaler.step, lambda _: state.scaler.update()][:calls]:
            call(state.optimizer)
        state.optimizer.zero_grad()

    state, alone = (training(0, scaler=torch.amp.GradScaler("cpu", growth_interval=1)) for _ in range(2))
    scaled_step(state)
    state.commit()
    scaled_step(state, calls)
    state.restore()
    for it in (state, alone, alone):
        scaled_step(it)
    assert_same(state, alone)
    assert state.scaler.state_dict() == alone.scaler.state_dict()


def test_a_model_may_be_replaced_and_have_any_name():
    state = hvd.elastic.TorchState(critic=nn.Linear(1, 1))
    state.critic = critic = nn.Linear(2, 2)
    weight = critic.weight.clone()
    nn.init.zeros_(critic.weight)
    state.restore()
    assert state.critic is critic and critic.weight.equal(weight) and state.model is None
    with pytest.raises(ValueError, match="named commit"):
        hvd.elastic.TorchState(commit=1)


def test_the_registry_takes_handlers_of_other_classes(folder):
    class ListHandler(handlers.StateHandler):
        def save(self):
            self.copy = list(self.value)

        def restore(self):
            self.value[:] = self.copy

        def sync(self):
            self.value[:] = hvd.broadcast_object(self.value)

    before = handlers.get_handler_registry()
    assert [handler for _, handler in before] == [
        handlers.ModelStateHandler, handlers.OptimizerStateHandler, handlers.SamplerStateHandler
    ]  # fmt: skip
    handlers.set_handler_registry([(list, ListHandler), *before])
    state = hvd.elastic.TorchState(ranks=[hvd.rank()])
    handlers.set_handler_registry(before)
    state.sync()
    state.ranks.append(7)
    state.restore()
    assert state.ranks == [0]
    with pytest.raises(ValueError, match="ranks, since its handler has no `saved`"):
        state.use_checkpoints(folder)


def test_an_update_on_one_rank_interrupts_all_and_rolls_nothing_back():
    state, events = ObjectState(hvd.broadcast_object, hvd.rank, step=hvd.rank()), []
    state.register_reset_callbacks([lambda: events.append("reset")])

    @hvd.elastic.run
    def train(state, *, end):
        events.append(state.step)
        while state.step < end:
            state.step += 1
            if (state.step, hvd.rank()) == (2, 1):
                state.on_hosts_updated(0, None)
            state.check_host_updates()
        return "done"

    assert (train(state, end=4), events) == ("done", [0, "reset", 2])
    state.on_hosts_updated(0, None)
    with pytest.raises(HostsUpdatedInterrupt) as raised:
        state.commit()
    assert raised.value.skip_sync is False


def test_a_sync_that_fails_half_way_leaves_the_last_commit_whole():
    class Failing(hvd.elastic.TorchState):
        def sync(self):
            super().sync()
            raise hvd.PeerLostError("a rank has died")

    own = training(hvd.rank())
    state = Failing(copy.deepcopy(own.model), step=hvd.rank())
    with pytest.raises(hvd.PeerLostError):
        hvd.elastic.run(lambda _: None)(state)
    state.restore()
    assert state.step == hvd.rank() and state.model[0].weight.equal(own.model[0].weight)


@pytest.mark.parametrize(("length", "done"), [(11, 0), (11, 2), (7, 1), (1, 0), (2, 5), (0, 0)])
def test_the_sampler_shares_out_what_is_left_and_pads_by_wrapping_round(length, done):
    state = hvd.elastic.TorchState(sampler=ElasticSampler(range(length), seed=5))
    state.sampler.set_epoch(2)
    if hvd.rank() == 0:
        state.sampler.record_batch(0, done)
    state.sync()
    assert state.sampler.state_dict() == {"epoch": 2, "processed_num": done * hvd.size()}
    order = list(range(length))
    random.Random(7).shuffle(order)
    left = order[done * hvd.size() :]
    count = math.ceil(len(left) / hvd.size())
    assert list(state.sampler) == (left * hvd.size())[hvd.rank() : count * hvd.size() : hvd.size()]
    assert len(state.sampler) == count


@pytest.mark.parametrize("sets_epoch_first", [True, False])
def test_the_sampler_goes_on_behind_a_loader_wherever_the_epoch_is_set(sets_epoch_first):
    samples = range(4 * hvd.size())
    state = hvd.elastic.TorchState(sampler=ElasticSampler(samples), epoch=0, seen=[])
    loader = DataLoader(samples, batch_size=2, sampler=state.sampler)

    @hvd.elastic.run
    def train(state):
        while state.epoch < 2:
            if sets_epoch_first:
                state.sampler.set_epoch(state.epoch)
            for index, batch in enumerate(loader):
                state.seen = state.seen + hvd.allgather(batch).tolist()
                state.sampler.record_batch(index, 2)
                assert len(state.seen) <= 2 * len(samples)
                state.on_hosts_updated(0, None)
                state.commit()
            if not sets_epoch_first:
                state.sampler.set_epoch(state.epoch)
            state.epoch += 1

    train(state)
    assert sorted(state.seen) == sorted([*samples, *samples])


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}])
def test_only_the_batches_that_a_loader_has_given_to_the_loop_count(options):
    state, steps = ObjectState(shards=Shards(41, 4, seed=1), seen=[]), []
    sampler = ShardSampler(state.shards, 5)
    loader = DataLoader(range(41), batch_sampler=sampler, **options)

    @hvd.elastic.run
    def train(state):
        while state.shards.epoch < 2:
            for batch, samples in sampler.batches(loader):
                assert samples.tolist() == batch.samples
                state.seen = state.seen + hvd.allgather(samples).tolist()
                steps.append(batch.len)
                if len(steps) == 3:
                    state.on_hosts_updated(0, None)
                state.restore() if len(steps) == 6 else state.commit()
            state.shards.next_epoch()

    train(state)
    assert sorted(state.seen[:41]) == sorted(state.seen[41:]) == list(range(41))
    assert (steps, len(loader)) == ([5] * 9 + [1] + [5] * 8 + [1], 9)


def test_a_rank_with_no_samples_gets_a_batch_of_none():
    def last(sample, **options):
        sampler = ShardSampler(Shards(1, 1), 2)
        [(_, data)] = sampler.batches(DataLoader([sample], batch_sampler=sampler, **options))
        return data

    Pair, rows = namedtuple("Pair", "image label"), int(hvd.rank() == 0)
    data = last({"pair": Pair(torch.ones(1, 3), 7), "path": "a.png", "only": [0.5]})
    assert (data["pair"].image.shape, data["pair"].label.shape) == ((rows, 1, 3), (rows,))
    assert (data["path"], data["only"][0].tolist()) == (["a.png"] * rows, [0.5] * rows)
    assert last(Path("a.png"), collate_fn=list) == [Path("a.png")] * rows
    if not rows:
        with pytest.raises(ValueError, match="have its collate_fn take an empty list"):
            last(torch.ones(3), collate_fn=nn.utils.rnn.pad_sequence)


def test_shards_refuse_to_count_what_a_loader_reads_ahead():
    state = ObjectState(shards=Shards(8, 4))
    sampler, dataset = ShardSampler(state.shards, 4), TensorDataset(torch.arange(8))

    def parts():
        while batch := state.shards.next_batch(4):
            yield batch.samples

    @hvd.elastic.run
    def train(state):
        with pytest.raises(ValueError, match=r"in sampler\.batches\(loader\)"):
            next(iter(DataLoader(dataset, batch_sampler=sampler)))
        with pytest.raises(ValueError, match="has this sampler as its batch_sampler"):
            next(sampler.batches(DataLoader(dataset, sampler=sampler)))
        with pytest.raises(ValueError, match="a loader that reads ahead"):
            next(iter(DataLoader(dataset, batch_sampler=parts(), num_workers=1)))
        with ThreadPoolExecutor() as pool, pytest.raises(ValueError, match="a loader that reads ahead"):
            pool.submit(next, parts()).result()
        assert state.shards.remaining == 8
        assert len(list(DataLoader(dataset, batch_sampler=parts()))) == 2

    train(state)


def test_shards_give_each_sample_once_through_rollbacks_and_pickles():
    state, seen = ObjectState(shards=Shards(50, 4, seed=-1)), []
    while batch := state.shards.next_batch(7):
        assert sum(hvd.allgather_object(len(batch.samples))) == batch.len
        seen += batch.samples
        state.commit()
        state.shards.next_batch(5)
        state.restore()
        state.shards = pickle.loads(pickle.dumps(state.shards))
    assert sorted(hvd.allgather(torch.tensor(seen)).tolist()) == list(range(50)) and seen != sorted(seen)
    state.shards.next_epoch()
    assert (state.shards.epoch, state.shards.remaining) == (1, 50)
    with pytest.raises(ValueError, match="of 50 samples, and this data set has 40"):
        Shards(40, 4).load_state_dict(state.shards.state_dict())


PLAIN = [None, True, "é", 0.1 + 0.2, -math.inf, 2**100, (1, [2.0]), {3: {"a"}, (1, 2): b"\xff"}, np.float32(1.5)]


def test_another_job_resumes_from_the_last_commit(folder):
    def start(plain, tensors):
        state = training(hvd.rank(), step=0, shards=Shards(9, 2, seed=2**63), plain=plain, tensors=tensors)
        state.use_checkpoints(folder, every=2)
        return state

    @hvd.elastic.run
    def train(state, end):
        while state.step < end:
            step(state).step += 1
            state.shards.next_batch(1)
            state.commit()
        step(state)

    tensors = [torch.ones(2, 3, dtype=torch.bfloat16).t(), torch.tensor(True), torch.empty(0), np.arange(4)[::2]]
    train(start(PLAIN, tensors), 3)
    state, resets = start(None, None), []
    state.register_reset_callbacks([lambda: resets.append(state.step)])
    train(state, 4)
    assert (state.step, state.shards.remaining, repr(state.plain)) == (4, 5, repr(PLAIN))
    assert resets == ([3] if hvd.rank() == 0 else [])
    torch.testing.assert_close(state.tensors, tensors)
    assert_same(state, step(step(step(step(step(training(0)))))))

    hvd.barrier()
    data = max(folder.glob("*/tensors.safetensors")).read_bytes()
    assert json.loads(data[8 : 8 + struct.unpack("<Q", data[:8])[0]])["model.0.weight"]["shape"] == [4, 3]


def test_what_a_checkpoint_cannot_hold_or_fill_is_named(tmp_path):
    hvd.shutdown()
    hvd.init(comm=[0])

    def run(state):
        state.use_checkpoints(tmp_path)
        hvd.elastic.run(lambda _: None)(state)

    with pytest.raises(ValueError, match=r"the state's options\.path, a PosixPath"):
        run(ObjectState(options={"path": tmp_path}))
    with pytest.raises(ValueError, match="a save\\(\\) of its own"):
        run(State())
    run(ObjectState(step=0))
    with pytest.raises(ValueError, match=r"has \['step'\] and the state has \['epoch'\]"):
        run(ObjectState(epoch=0))
    with pytest.raises(OSError, match="could not make the folder"):
        ObjectState().use_checkpoints("/dev/null/folder")


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (np.zeros, r"value has the shape \[1\] in the checkpoint and \[2\] in the state"),
        (lambda size: {"layers": [torch.zeros(size, 3)]}, r"value\.layers\.0 has the shape \[1, 3\]"),
        (lambda size: nn.Linear(3, size), "size mismatch for weight"),
    ],
)
def test_a_checkpoint_of_other_shapes_is_refused_unless_the_state_starts_empty(tmp_path, make, error):
    hvd.shutdown()
    hvd.init(comm=[0])

    def resumed(**values):
        state = hvd.elastic.TorchState(**values)
        state.use_checkpoints(tmp_path)
        return hvd.elastic.run(lambda state: state)(state)

    resumed(value=make(1), losses=np.ones(2))
    with pytest.raises((ValueError, RuntimeError), match=error):
        resumed(value=make(2), losses=np.ones(2))
    assert resumed(value=make(1), losses=np.empty(0)).losses.tolist() == [1, 1]


def test_putting_another_object_in_a_values_place_is_rolled_back_too():
    state = step(training(0))
    state.save()
    scheduler = state.scheduler
    for other in [training(1).scheduler, None]:
        state.scheduler = other
        state.restore()
        assert state.scheduler is scheduler and scheduler.last_epoch == 1
    state.scheduler = None if hvd.rank() == 0 else scheduler
    state.sync()
    assert state.scheduler is None
