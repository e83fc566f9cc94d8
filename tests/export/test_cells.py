"""Cells that are written by hand run on our kernels; and what is no cell is never rolled up into one."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

import rnnserve
from rnnserve.compiler.lowering import lower
from rnnserve.compiler.operations import FusedScan, Run
from tests.export import cells
from tests.export.published import CASES, outputs_of
from tests.export.support import HIDDEN, WIDTH, assert_matches, build, floats, gru, head, runtime

ROWS, STEPS = 5, 37


def exported(module, example, folder):
    return rnnserve.load(rnnserve.export(module, example, folder), "cpu", 1)


def run(model, arguments, part=slice(None), states=None):
    first, *others = ((name, each[:, part].numpy()) for name, each in arguments.items())
    return model.run(first[1], extra_inputs=dict(others) or None, initial_states=states)


def assert_chunks_equal_the_whole(model, arguments, whole):
    states, parts = None, []
    for part in (slice(1), slice(1, 3), slice(3, None)):
        result = run(model, arguments, part, states)
        states, parts = result.final_states, [*parts, result.outputs]
    assert np.array_equal(np.concatenate(parts, 1), whole)


@pytest.mark.parametrize("name", CASES)
def test_a_published_cell(name, folder):
    make, draw = CASES[name]
    module, given = make(), draw(ROWS, STEPS)
    model = exported(module, tuple(draw(2, 10).values()), folder)
    assert runtime(model) == "native"
    assert_matches(whole := run(model, given).outputs, outputs_of(module, given))
    assert_chunks_equal_the_whole(model, given, whole)


def test_the_manuals_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, names = (Path(__file__).parents[2] / "docs" / "cells.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert runtime(names["model"]) == "native"
    assert_matches(names["outputs"], names["module"](names["x"]))


def test_onnxruntime_gives_the_stored_cell_the_same_numbers(folder):
    module, x = cells.MLstm(WIDTH, HIDDEN), floats(1, STEPS)
    session = onnxruntime.InferenceSession(rnnserve.export(module, floats(2, 10), folder) / "cell.onnx")
    assert_matches(session.run(None, {"input_0": x.transpose(0, 1).numpy()})[0].swapaxes(0, 1), module(x))


def test_a_parallel_scan_keeps_its_digits_in_a_long_stream(folder):
    """In float32 the module itself is off by a tenth after so many steps."""
    module, x = cells.ParallelMinGru(WIDTH, HIDDEN), floats(1, 1_000_000)
    served = exported(module, floats(2, 10), folder).run(x.numpy(), output_steps="last").outputs
    assert_matches(served, module.double()(x[:, -500:].double())[:, -1])


def test_a_few_values_that_rounding_decides_at_huge_inputs_do_not_refuse_a_cell(folder, monkeypatch):
    """The mLSTM divides by a sum that nearly cancels there, and torch's own float32 is as far off as ours."""
    monkeypatch.setattr("rnnserve.exporting.exporter._LONG_STEPS", 1)  # which would take most of the time
    torch.manual_seed(0)
    module, x = cells.MLstm(64, 128), torch.randn(3, 100, 64)
    model = exported(module, x[:2], folder)
    assert runtime(model) == "native"
    assert_matches(model.run(x.numpy()).outputs, module(x))


def test_a_cell_that_is_chaotic_at_huge_inputs_is_refused(folder):
    def step(self, x, h, t):
        return torch.sin(self.into(x) + 3 * (x.abs().sum(1, keepdim=True) - 15).relu() * self.again(h))

    with pytest.raises(rnnserve.LoadError, match="As a cell: for sequences 10 times as large"):
        rnnserve.export(looped(step), floats(2, 15), folder)


def test_a_module_that_avoids_rounding_in_float64_gets_no_allowance_for_it(folder):
    def chirp(self, x):
        return self.fc(self.gru(x)[0]) + torch.sin(2 * torch.pi * x.double() ** 2).float()

    module, x = build(chirp, gru=gru(), fc=head(outputs=WIDTH)), 30 * floats(4, 15)
    assert_matches(exported(module, floats(2, 15), folder).run(x.numpy()).outputs, module(x))


def looped(step, start=lambda self, x: x.new_zeros(x.size(0), HIDDEN), end=lambda steps: torch.stack(steps, 1)):
    def forward(self, x):
        h, steps = start(self, x), []
        for t in range(x.size(1)):
            steps.append(h := step(self, x[:, t], h, t))
        return end(steps)

    parts = {"into": head(WIDTH, HIDDEN), "again": head(HIDDEN, HIDDEN), "both": head(WIDTH + HIDDEN, 3 * HIDDEN)}
    return build(forward, **parts, learned=nn.Parameter(torch.randn(HIDDEN)), cell=nn.GRUCell(WIDTH, HIDDEN))


def leaky(self, x, h, t=0):
    return 0.7 * h + torch.tanh(self.into(x) + self.again(h))


def gru_of_the_paper(self, x, h, t):
    r, z = self.both(torch.cat([x, h], 1))[:, : 2 * HIDDEN].sigmoid().chunk(2, 1)
    return (1 - z) * h + z * torch.tanh(self.into(x) + self.again(r * h))


def gru_of_torch(self, x, h, t):
    r, z = self.both(torch.cat([x, h], 1))[:, HIDDEN:].sigmoid().chunk(2, 1)
    n = torch.tanh(self.into(x) + r * self.again(h))
    return n + z * (h - n)


def in_place(self, x):
    h, y = torch.zeros(x.size(0), HIDDEN), torch.empty(*x.shape[:2], HIDDEN)
    for t in range(x.size(1)):
        h.mul_(0.5).add_(self.into(x[:, t]))
        h[:, :2] = h[:, :2].clamp(max=0.3)
        y[:, t] = h
    return y


def by_running_products(self, x):
    a = 0.9 + 0.1 * self.into(x).sigmoid()
    kept = a.cumprod(1)
    return kept * (x.sum(2, keepdim=True) * (1 - a) / kept).cumsum(1)


def shifted(self, x):
    h = self.into(x)
    return h.sigmoid() * torch.cat([self.learned.expand(x.size(0), 1, -1), h[:, :-1]], 1)


def convolved(self, x):
    reach = self.conv.dilation[0] * (self.conv.kernel_size[0] - 1)
    return self.conv(functional.pad(self.into(x).sin().mT, (reach, 0))).mT


def whole(forward, **parts):
    return lambda: build(forward, into=head(WIDTH, HIDDEN), learned=nn.Parameter(torch.randn(HIDDEN)), **parts)


STREAMED = {
    "learned start": lambda: looped(leaky, lambda self, x: self.learned.tanh().expand(x.size(0), -1)),
    "two steps back": lambda: looped(
        lambda self, x, h, t: torch.cat([leaky(self, x, h[:, :HIDDEN]) - 0.2 * h[:, HIDDEN:], h[:, :HIDDEN]], 1),
        lambda self, x: x.new_ones(x.size(0), 2 * HIDDEN),
    ),
    "torch's cell, changed": lambda: looped(lambda self, x, h, t: self.cell(x, 0.9 * h)),
    "in place": whole(in_place),
    "running products": whole(by_running_products),
    "shift": whole(shifted),
    "depthwise": whole(convolved, conv=nn.Conv1d(HIDDEN, 2 * HIDDEN, 4, groups=HIDDEN)),
    "far and grouped": whole(convolved, conv=nn.Conv1d(HIDDEN, 4, 3, dilation=16, groups=2)),
}


@pytest.mark.parametrize("name", STREAMED)
def test_a_way_to_write_a_recurrence(name, folder):
    module, x = STREAMED[name](), floats(ROWS, STEPS)
    model = exported(module, floats(2, 10), folder)
    assert runtime(model) == "native"
    assert_matches(outputs := model.run(x.numpy()).outputs, module(x))
    assert_chunks_equal_the_whole(model, {"x": x}, outputs)


ENDS = {
    "last": lambda steps: steps[-1].sin(),
    "last of all": lambda steps: torch.stack(steps)[-1],
    "mean": lambda steps: torch.stack(steps, 1).mean(1).tanh(),
    "attention": lambda steps: ((y := torch.stack(steps, 1)).sum(2, keepdim=True).softmax(1) * y).sum(1),
    "last and largest": lambda steps: torch.cat([steps[-1], torch.stack(steps, 2).amax(2)], 1),
}


@pytest.mark.parametrize("name", ENDS)
def test_a_cell_that_is_pooled(name, folder):
    module, x, lengths = looped(leaky, end=ENDS[name]), floats(3, STEPS), [STEPS, 1, 4]
    model = exported(module, floats(2, 10), folder)
    assert runtime(model) == "native"
    sequences = [each[:length] for each, length in zip(x, lengths, strict=True)]
    assert_matches(model.run(sequences).outputs, torch.cat([module(each[None]) for each in sequences]))


@pytest.mark.parametrize(
    ("finish", "ending"),
    [
        (lambda y: y, None),
        (lambda y: y.softmax(-1), "softmax"),
        (lambda y: y.log_softmax(-1), "log_softmax"),
        (lambda y: y.sigmoid(), "sigmoid"),
        (lambda y: y.softmax(-1) * 0.9 + 0.01, "mixed"),
        (lambda y: y * y / (y * y).sum(-1, keepdim=True), "mixed"),
    ],
)
def test_generation_knows_whether_a_cell_gives_probabilities(finish, ending, folder):
    def end(steps):
        return finish((y := torch.stack(steps, 1)) @ torch.linspace(-1, 1, 4 * HIDDEN).view(HIDDEN, 4).sin()), y.exp()

    model = exported(looped(leaky, end=end), floats(2, 10), folder)
    assert (runtime(model), model.signature.ending) == ("native", ending)


FUSED = {
    "rnn": lambda: looped(lambda self, x, h, t: self.both(torch.cat([h, x], 1))[:, :HIDDEN].tanh()),
    "gru": lambda: looped(gru_of_torch),
    "gru, reset before": lambda: looped(gru_of_the_paper),
    "lstm": lambda: cells.Lstm(WIDTH, HIDDEN),
    "lstm, with peepholes": lambda: cells.PeepholeLstm(WIDTH, HIDDEN),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_classic_cell_gets_its_fused_kernel(name, folder):
    module, x = FUSED[name](), floats(ROWS, STEPS)
    model = exported(module, floats(2, 10), folder)
    (scan,) = [op for op in lower(model.graph).operations if isinstance(op, FusedScan | Run)]
    assert scan.origin.cell.kind == name.partition(",")[0]
    assert_matches(model.run(x.numpy()).outputs, module(x))


def conditioned(self, x, context):
    h, steps = self.again(context).tanh(), []
    for step in x.unbind(1):
        steps.append(h := leaky(self, step, h) * context.sigmoid())
    return torch.stack(steps, 1)


def test_a_start_that_is_made_from_another_input(folder):
    module = build(conditioned, into=head(WIDTH, HIDDEN), again=head(HIDDEN, HIDDEN))
    model, x, context = (
        exported(module, (floats(2, 10), torch.randn(2, HIDDEN)), folder),
        floats(4, 9),
        torch.randn(4, HIDDEN),
    )
    first = model.run(x[:, :4], extra_inputs={"context": context})
    rest = model.run(x[:, 4:], extra_inputs={"context": context}, initial_states=first.final_states)
    assert runtime(model) == "native"
    assert_matches(np.concatenate([first.outputs, rest.outputs], 1), module(x, context))


def matrix_step(self, x, memory, total):
    k = self.into(x).softmax(1)
    memory, total = 0.9 * memory + k[:, :, None] * x[:, None], 0.9 * total + k
    return (k[:, None] @ memory)[:, 0] / (k * total).sum(1, keepdim=True), memory, total


def matrix_steps(self, x, memory, total):
    steps = []
    for step in x.unbind(1):
        y, memory, total = matrix_step(self, step, memory, total)
        steps.append(y)
    return torch.stack(steps, 1), memory, total


@pytest.mark.parametrize("forward", [matrix_step, matrix_steps])
def test_states_that_forward_takes_keep_their_order_and_layout(forward, folder):
    module, x = build(forward, into=head(WIDTH, HIDDEN)), floats(2, STEPS)
    states = torch.rand(2, HIDDEN, WIDTH), torch.rand(2, HIDDEN)
    model = exported(module, (x[:, 0] if forward is matrix_step else x[:, :10], *states), folder)
    sent = [rnnserve.State(extra=[each[row].flatten() for each in states]) for row in range(2)]
    result, (outputs, *finals) = model.run(x, initial_states=sent), matrix_steps(module, x, *states)
    assert runtime(model) == "native"
    assert_matches(result.outputs, outputs)
    for at, final in enumerate(finals):
        assert_matches([state.extra[at] for state in result.final_states], final)


def growing(self, x):
    seen, steps = [], []
    for step in self.into(x).unbind(1):
        seen.append(step)
        steps.append((torch.stack(seen, 1) * step[:, None]).softmax(1).amax(1))
    return torch.stack(steps, 1)


def backwards(self, x):
    return self.into(x).flip(1).cumsum(1).flip(1).sin()


def capped(h, is_warm):
    return torch.where((h > 1e4) & is_warm, 0, h)


# In several, no trial's numbers would show the difference.
NO_CELL = {
    "the first step differs": lambda: looped(lambda self, x, h, t: leaky(self, x, h) if t else self.into(x)),
    "one step differs rarely": lambda: looped(
        lambda self, x, h, t: leaky(self, x, h).clamp(max=1e4 if t == 3 else 1e5)
    ),
    "every other step differs": lambda: looped(lambda self, x, h, t: leaky(self, x, h.clamp(min=-1e4) if t % 2 else h)),
    "a late step differs": lambda: looped(lambda self, x, h, t: leaky(self, x, h * float(t != 1000))),
    "a late step differs rarely": lambda: looped(
        lambda self, x, h, t: leaky(self, x, h.clamp(max=1e4) if t > 200 else h)
    ),
    "a late step differs in a number": lambda: looped(
        lambda self, x, h, t: leaky(self, x, h).clamp(max=1e4 + (t == 900))
    ),
    "a mask starts late": lambda: looped(lambda self, x, h, t: capped(leaky(self, x, h), torch.tensor(t >= 50))),
    "a filling changes late": lambda: looped(
        lambda self, x, h, t: (h := leaky(self, x, h)).masked_fill(h > 1e4, 1e4 if t < 50 else 0.0)
    ),
    "a choice changes late": lambda: looped(lambda self, x, h, t: [h := leaky(self, x, h), h.clamp(max=1e4)][t >= 50]),
    "it compares with infinity": lambda: looped(
        lambda self, x, h, t: leaky(self, x, h) * ((x[:, :1].abs().log() / 2) > -torch.inf)
    ),
    "it counts the steps": lambda: looped(lambda self, x, h, t: h + (self.into(x) - h) / (t + 1)),
    "it starts from the first step": lambda: looped(leaky, lambda self, x: self.into(x[:, 0])),
    "it uses the length": lambda: looped(leaky, end=lambda steps: steps[-1] / len(steps)),
    "its state grows": whole(growing),
    "it reads ahead": whole(backwards),
    "an operator that we lack": lambda: looped(lambda self, x, h, t: leaky(self, x, h).atan()),
}


@pytest.mark.parametrize("name", NO_CELL)
def test_what_is_no_cell_runs_on_onnxruntime_with_the_reason(name, folder, caplog):
    module, x = NO_CELL[name](), floats(ROWS, 10)
    model = exported(module, floats(2, 10), folder)
    assert runtime(model) == "onnxruntime"
    assert "As a cell: test_cells.py, line" in caplog.text or name in ("it reads ahead", "it uses the length")
    assert_matches(model.run(x.numpy()).outputs, module(x))


@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_bidirectional_layer_is_named_as_the_reason(bidirectional, folder, caplog):
    layer = nn.GRU(WIDTH, WIDTH, batch_first=True, bidirectional=bidirectional)
    loop = looped(lambda self, x, h, t: leaky(self, x, h).atan())
    module = build(lambda self, x: self.loop(self.layer(x)[0][..., -WIDTH:]), layer=layer, loop=loop)
    assert runtime(exported(module, floats(2, 10), folder)) == "onnxruntime"
    assert ("is bidirectional, so it reads later steps" in caplog.text) == bidirectional


def through_a_view(self, x, h, t):
    kept = torch.zeros(2, *h.shape)
    kept[1].copy_(h := leaky(self, x, h))
    return h / 2 if kept[1].max() > 100 else h


BRANCHES = {
    "a value": lambda self, x, h, t: leaky(self, x, h) if x.max() < 100 else h,
    "a count": lambda self, x, h, t: h if len((x > 100).nonzero()) else leaky(self, x, h),
    "a selection": lambda self, x, h, t: h if x[x > 100].numel() else leaky(self, x, h),
    "an overflow": lambda self, x, h, t: h if x.exp().isinf().any() else leaky(self, x, h),
    "through a view": through_a_view,
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_on_the_data_is_refused_with_its_line(name, folder):
    with pytest.raises(rnnserve.LoadError, match=r"test_cells.py, line .* may take another branch"):
        rnnserve.export(looped(BRANCHES[name]), floats(2, 10), folder)


def refractory(self, x, h):
    resting, steps = torch.zeros_like(h), []
    for step in x.unbind(1):
        h = (1 - resting) * (0.5 * h + self.into(step))
        resting = (h > 500).float()
        steps.append(h.tanh())
    return torch.stack(steps, 1), h


def test_a_state_that_forward_keeps_to_itself_is_carried_too(folder):
    module, x = build(refractory, into=head(WIDTH, HIDDEN)), floats(ROWS, STEPS)
    x[:, ::5] *= 1e4
    model = exported(module, (floats(2, 10), torch.zeros(2, HIDDEN)), folder)
    assert runtime(model) == "native"
    assert_matches(model.run(x).outputs, module(x, torch.zeros(ROWS, HIDDEN))[0])


@pytest.mark.parametrize("total", [lambda x: x.cumsum(1) / 1000, lambda x: x.logcumsumexp(1)])
def test_a_running_total_of_steady_steps_does_not_drift(total, folder):
    module, x = build(lambda self, x: total(x)), torch.full((1, 300_000, WIDTH), 0.1)
    assert np.allclose(exported(module, floats(2, 10), folder).run(x).outputs, module(x), rtol=1e-6, atol=1e-6)


def test_tokens_as_one_hot_vectors(folder):
    module, tokens = looped(leaky), torch.randint(WIDTH, (ROWS, STEPS))
    whole = build(lambda self, x: self.loop(functional.one_hot(x, WIDTH).float()), loop=module)
    model = exported(whole, tokens[:2, :10], folder)
    assert runtime(model) == "native"
    assert_matches(model.run(tokens).outputs, whole(tokens))
