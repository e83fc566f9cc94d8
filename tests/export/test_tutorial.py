"""docs/tutorial.md as it is printed, against a real server."""

import io
import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from tests.export.support import assert_matches
from tests.support.server import free_port, serve

PAGE = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text(encoding="utf-8")
STREAMED = r"day (\d+): sold (\d+), expect (\S+) tomorrow"


def test_the_tutorial_gives_the_modules_numbers(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    port, names = free_port(), {}
    blocks = re.findall(r"```\w+\n(.*?)```", PAGE.replace(":8000", f":{port}"), re.DOTALL)
    _install, train, start, ask, shown_reply, post, shown_table, stream, shown_lines = blocks
    exec(train, names)
    assert start == "rnnserve serve models\n"
    with serve("models", port=port):
        reply, table = (subprocess.check_output(each, shell=True, text=True, timeout=60) for each in (ask, post))
        capsys.readouterr()
        exec(stream, {})
    module, scaler, sales = names["module"], names["scaler"], names["sales"]

    @torch.no_grad()
    def predict(days):
        scaled = torch.tensor((np.reshape(days, (1, -1, 1)) - scaler.mean_) / scaler.scale_).float()
        return module(scaled).numpy().ravel() * scaler.scale_ + scaler.mean_

    def forecast(days):
        days = list(days)
        for _ in range(3):
            days.append(predict(days[-28:])[-1])
        return days[-3:]

    week = np.ravel(json.loads(re.search(r"-d '(.*)'", ask)[1])["sequences"])
    reply, shown_reply = json.loads(reply), json.loads(shown_reply)
    assert reply.keys() == shown_reply.keys()
    assert_matches(reply["generated"][0], forecast(week))

    table, shown_table = (pd.read_csv(io.StringIO(each)) for each in (table, shown_table))
    assert table.drop(columns="sales").equals(shown_table.drop(columns="sales"))
    assert_matches(table.sales, np.concatenate([forecast(each) for _, each in sales.groupby("store").sales]))

    lines, shown_lines = (
        np.array(re.findall(STREAMED, each), float) for each in (capsys.readouterr().out, shown_lines)
    )
    assert np.array_equal(lines[:, :2], shown_lines[:, :2])
    assert np.abs(lines[:, 2] - predict([*week, *lines[:, 1]])[len(week) :]).max() <= 0.06  # printed to one decimal

    # Training differs between machines, so the page's own numbers need only be near.
    shown = [*np.ravel(shown_reply["generated"]), *shown_table.sales, *shown_lines[:, 2]]
    assert np.allclose([*np.ravel(reply["generated"]), *table.sales, *lines[:, 2]], shown, rtol=0.15, atol=0)
