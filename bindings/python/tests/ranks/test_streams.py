"""The optimizer's use of CUDA streams, with CPU tensors and a model of the streams. tests/gpu has the real thing."""

import contextlib

import pytest
import torch
from torch import nn
from torch_models import assert_matches, pair, train

import sirtaki.torch as hvd
from sirtaki import _state
from sirtaki.torch import _streams, _submit


class Stream:
    """Knows the gradients whose last writes are ordered before its end."""

    def __init__(self):
        self.sees = set()

    def wait_stream(self, other):
        self.sees |= other.sees


class Streams:
    def __init__(self):
        self.main, self.side = Stream(), Stream()
        self.current = self.main

    @contextlib.contextmanager
    def use(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before


@pytest.mark.parametrize("options", [{}, {"groups": 2}])
def test_a_gradient_is_sent_behind_the_stream_that_made_it_and_used_behind_the_one_that_sent_it(monkeypatch, options):
    streams, sent, start = Streams(), [], _submit.start_with

    def checked_start(kind, name, members, given, *others):
        for gradient in given if isinstance(given, list) else [given]:
            assert ("made", gradient.data_ptr()) in streams.current.sees
            streams.current.sees.add(("reduced", gradient.data_ptr()))
            sent.append(gradient)
        return start(kind, name, members, given, *others)

    def run_on(stream, parameter):
        parameter.register_hook(lambda _: setattr(streams, "current", stream))
        parameter.register_post_accumulate_grad_hook(lambda it: stream.sees.add(("made", it.grad.data_ptr())))

    model = nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range(4))).double()
    for index, parameter in enumerate(model.parameters()):
        run_on([streams.main, streams.side][index % 2], parameter)
    optimizer, alone, plain = pair(model, **options)
    monkeypatch.setattr("sirtaki.torch._reducer._BURST_BYTES", 0)
    monkeypatch.setattr("sirtaki.torch._reducer._is_shared", lambda _: False)
    monkeypatch.setattr(_submit, "TYPE_NUMBERS", {})
    monkeypatch.setattr(_submit, "start_with", checked_start)
    monkeypatch.setattr(_streams, "current", lambda _: streams.current)
    monkeypatch.setattr(torch.cuda, "stream", streams.use)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)

    x = torch.ones(3, dtype=torch.float64)
    model(x * hvd.rank()).sum().backward()
    assert len(sent) == 4 and all(("reduced", it.data_ptr()) in streams.main.sees for it in sent)
    assert any(_state.job.unconfirmed.values())
    optimizer.step()
    assert not any(_state.job.unconfirmed.values())

    monkeypatch.undo()
    train(plain, lambda _: alone(x * (hvd.size() - 1) / 2).sum(), range(1))
    assert_matches(model, alone)
