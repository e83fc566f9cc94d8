"""Models of price, sales and promotions, and a forecast as the plain loop over the reference."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from rnnserve.model import layers
from tests.support.chains import linear, recurrent, reference_model
from tests.support.manifests import function, save_manifest, save_weights

FEATURES = ["price", "sales", "promo"]
HORIZON = 4
STORES = ["007", "Zoë", "1.10"]


class Forecaster(NamedTuple):
    """`split` turns the reference's outputs, [B, T, O], into the last forecast: [parameters, B, horizon, targets]."""

    reference: object
    split: object
    targets: list
    window: int | None
    slides: bool
    last_run: str | None

    @property
    def covariates(self):
        return [at for at in range(len(FEATURES)) if at not in self.targets]

    def paths(self, history, future, steps, window=None, samples=None):
        """[paths, steps, targets]: the locations' path, or that many sampled ones."""
        window, rng = self.window if window is None else window, np.random.default_rng(0)
        rows = np.array([history[-window:] if window else history] * (samples or 1), np.float64)
        start = rows.shape[1]
        future = np.pad(np.reshape(future, (-1, len(self.covariates))), [(0, steps + HORIZON), (0, 0)])
        while (left := start + steps - rows.shape[1]) > 0:
            read = rows
            if self.last_run and left < HORIZON < steps:
                read = rows[:, : left - HORIZON].copy()
                if self.last_run == "darts":
                    if self.slides and 0 < window < left:
                        read[:, -window:, self.targets] = rows[:, -window:, self.targets]
                    rows = rows[:, : left - HORIZON]
            read = read[:, -window:] if window and self.slides else read
            given = self.split(np.array(self.reference.run(read).outputs))
            values = given[0] if len(given) == 1 else given[-2]
            if samples:
                noise = rng.standard_t(given[0]) if len(given) == 3 else rng.standard_normal(values.shape)
                values = values + given[-1] * noise
            new = np.empty((*values.shape[:2], len(FEATURES)))
            new[:, :, self.targets] = values
            new[:, :, self.covariates] = future[rows.shape[1] - start :][: values.shape[1]]
            rows = np.concatenate([rows, new], 1)
        return rows[:, start : start + steps, self.targets]


def save_forecasters(root):
    rng, found = np.random.default_rng(5), {}

    def add(name, width, split, top="", targets=("sales",), window=None, rows=None, last_run=None):
        lstm, head = recurrent(rng, "lstm", 3, 8), linear(rng, 8, width)
        head = layers.Linear(weight=4 * head.weight, bias=head.bias + 3 * ("student" in top) * (np.arange(width) == 0))
        entries, graph = ["lstm:a", "linear:fc"], [lstm, head]
        if "distribution" in top:
            entries, graph = [*entries, "softplus"], [*graph, function("softplus")]
        entries += [rows] * bool(rows)
        top = f"features = {FEATURES}\ntargets = {list(targets)}\n{top}\n{f'window = {window}' if window else ''}"
        top += f'\nlast_run = "{last_run}"' if last_run else ""
        save_weights(root / name / "net.safetensors", a=lstm, fc=head)
        save_manifest(root / name, *entries, top=top)
        columns = list(map(FEATURES.index, targets))
        found[name] = Forecaster(reference_model(graph), split, columns, window, "keep_state" not in top, last_run)

    def in_parts(parameters, horizon=1):
        return lambda y: y[:, -1].reshape(len(y), parameters, horizon, -1).swapaxes(0, 1)

    horizon, normal = f"horizon = {HORIZON}", 'distribution = "normal"'
    last_steps = f'{{ type = "last_steps", steps = {HORIZON} }}'
    add("sales", 1, in_parts(1))
    add("windowed", 1, in_parts(1), window=6, rows="last")
    add("two-targets", 2, in_parts(1), targets=("promo", "price"))
    add("deepar", 2, in_parts(2), f'{normal}\nkeep_state = true\nlead = ["promo"]', window=6)
    add("normal", 4, in_parts(2), normal, targets=("sales", "price"), window=3)
    add("student", 3, in_parts(3), 'distribution = "student_t"')
    add("vector", 2 * HORIZON, in_parts(1, HORIZON), horizon, targets=("sales", "price"))
    add("normal-vector", 2 * HORIZON, in_parts(2, HORIZON), f"{horizon}\n{normal}", window=6, rows="last")
    add("rows", 1, lambda y: y[None, :, -HORIZON:], horizon, window=6, rows=last_steps)
    add(
        "normal-rows",
        2,
        lambda y: np.moveaxis(y[:, -HORIZON:, :, None], 2, 0),
        f"{horizon}\n{normal}",
        window=6,
        rows=last_steps,
    )
    for rule in ("darts", "neuralforecast"):
        add(rule, 2 * HORIZON, in_parts(2, HORIZON), f"{horizon}\n{normal}", window=6, last_run=rule)
    return found


def sales_table():
    """Three stores, each with its history and then 7 future rows."""
    rng, parts = np.random.default_rng(2), []
    for store, length in zip(STORES, (14, 9, 20), strict=True):
        part = pd.DataFrame(rng.normal(size=(length + 7, 3)).round(3), columns=FEATURES[::-1])
        part.loc[length:, "sales"] = np.nan
        parts.append(part.assign(date=pd.date_range("2026-03-01", periods=len(part)), store=store))
    return pd.concat(parts, ignore_index=True)
