"""A folder gives torch's answer at every length that it takes, however far that is from the example's."""

import pytest
import torch

import rnnserve
from tests.export.support import assert_matches, build, floats, gru, head, runtime

MASK = torch.tensor([-1e9, 0])


def exported(body, folder):
    def forward(self, x):
        return body(lambda steps: self.fc(self.gru(steps)[0].mean(1)), x)

    module = build(forward, gru=gru(), fc=head())
    return module, rnnserve.load(rnnserve.export(module, floats(2, 20), folder), "cpu")


def ramp(steps):
    """Its mean is far from that of its start."""
    return floats(2, steps) + torch.linspace(0, 3, steps)[:, None]


@pytest.mark.parametrize("limit", [512, 20_000])
def test_a_slice_beyond_the_example_is_kept(limit, folder):
    module, model = exported(lambda net, x: net(x[:, :limit]), folder)
    x = ramp(limit + 500)
    assert_matches(model.run(x).outputs, module(x))


def test_a_nan_in_forward_is_the_same_at_every_length(folder, caplog):
    def forward(self, x):
        return torch.where((x[..., :1] < 0).float().cumsum(1) > 0, torch.nan, self.fc(self.gru(x)[0]))

    module, x = build(forward, gru=gru(), fc=head()), floats(2, 30).abs()
    model = rnnserve.load(rnnserve.export(module, x[:, :20], folder), "cpu")
    assert "long sequence" not in caplog.text
    assert_matches(model.run(x).outputs, module(x))


@pytest.mark.parametrize(
    ("body", "steps"),
    [
        (lambda net, x: net(x[:, :512] if x.size(1) > 512 else x), 1000),
        (lambda net, x: net(x) * (2 if x.size(1) > 10_000 else 1), 10_001),
        (lambda net, x: net(x[:, :100] if x.size(1) > 100 else x) + MASK, 1000),
    ],
    ids=["near", "far", "beside a masked logit"],
)
def test_a_branch_on_the_length_limits_the_model(body, steps, folder):
    module, model = exported(body, folder)
    x = ramp(limit := model.info()["max_steps"])
    assert 20 <= limit < steps
    assert_matches([each[1:] for each in model.run(x).outputs], module(x)[:, 1:])
    with pytest.raises(rnnserve.InputError, match=f"has {steps} steps, too long"):
        model.run(ramp(steps))


def another_head(self, x):
    return (self.other if x.size(1) > 512 else self.fc)(self.gru(x)[0][:, -1])


def zeroed(self, x):
    x = x.clone()
    x[:, 512:] = 0
    return self.fc(self.gru(x)[0])


def masked_by_position(self, x):
    mask = (torch.arange(x.size(1)) < 512).float()[None, :, None]
    return self.fc((self.gru(x)[0] * mask).sum(1) / mask.sum())


def short_ones_differ(self, x):
    y = self.gru(x)[0]
    return self.fc(y[:, -1] if 2 <= x.size(1) < 8 else y.mean(1))


@pytest.mark.parametrize("forward", [another_head, zeroed, masked_by_position, short_ones_differ])
def test_every_length_is_right_or_refused(forward, folder):
    module = build(forward, gru=gru(), fc=head(), other=head())
    model = rnnserve.load(rnnserve.export(module, floats(2, 20), folder), "cpu")
    shortest, longest = model.info()["min_steps"], model.info()["max_steps"] or 700
    assert shortest <= 20 <= longest
    for steps in (max(5, shortest), min(700, longest)):
        x = ramp(steps)
        assert_matches(model.run(x).outputs, module(x))


def test_a_forward_that_is_the_same_at_any_length_has_no_limit(folder):
    module, model = exported(lambda net, x: net(x) + MASK, folder)
    x = ramp(10_000)
    assert runtime(model) == "native" and model.info()["max_steps"] is None
    assert_matches([each[1:] for each in model.run(x).outputs], module(x)[:, 1:])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_a_length_that_torchs_exporter_wrote_as_a_number(dynamo, tmp_path):
    def forward(self, x):
        y = self.gru(x)[0]
        return self.fc(y.sum(1) / y.size(1))

    module, path, example = build(forward, gru=gru(), fc=head()).eval(), tmp_path / "net.onnx", floats(2, 12)
    free = {"dynamic_shapes": ({1: torch.export.Dim.AUTO},)} if dynamo else {}
    torch.onnx.export(module, (example,), path, dynamo=dynamo, **free)
    model, longer = rnnserve.load(path, "cpu"), floats(2, 30)
    assert_matches(model.run(example).outputs, module(example))
    try:
        outputs = model.run(longer).outputs
    except rnnserve.InputError as error:
        assert "any_length" in str(error)
    else:  # a later exporter may keep the length free
        assert_matches(outputs, module(longer))
