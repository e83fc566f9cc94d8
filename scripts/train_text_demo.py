"""Trains the character-level demo, and prints its loss on the last tenth of the text.

pip install torch
python scripts/train_text_demo.py Isaac.Newton-Opticks.txt
"""

import json
import math
import re
import sys
from pathlib import Path

import torch
from torch import nn

import rnnserve

FOLDER = Path(__file__).parents[1] / "service" / "rnnserve" / "demos" / "opticks"
DESCRIPTION = "Writes text in the manner of Newton's Opticks, one lower-case character at a time."
EXACT = 'precision = "float32"  # int16 would move its logits by just over the default bound'
LETTERS = " ',-.;abcdefghijklmnopqrstuvwxyz"
UPDATES, BATCH, WINDOW, HIDDEN = 2500, 48, 64, 96


class Writer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(len(LETTERS), 16)
        self.gru = nn.GRU(16, HIDDEN, batch_first=True)
        self.head = nn.Linear(HIDDEN, len(LETTERS))

    def forward(self, tokens):
        return self.head(self.gru(self.embed(tokens))[0])


def encode(text):
    plain = re.sub(f"[^{re.escape(LETTERS[1:])}]+", " ", text.lower().replace("_", ""))
    return torch.tensor([LETTERS.index(letter) for letter in plain])


def loss(model, tokens):
    return nn.functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])


def save(model):
    prompt = encode("the rays of light ")[None]
    rnnserve.export(model, prompt, FOLDER, labels=list(LETTERS), description=DESCRIPTION)
    # The page starts from the example, and export's is random.
    example = {"sequences": prompt.tolist(), "outputs": model(prompt).double().round(decimals=6).tolist()}
    (FOLDER / "example.json").write_text(json.dumps(example) + "\n")
    manifest, line = FOLDER / "model.toml", 'example = "example.json"\n'
    manifest.write_text(manifest.read_text().replace(line, f"{line}public_example = true\n{EXACT}\n"))


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    tokens, model = encode(Path(sys.argv[1]).read_text(encoding="utf-8")), Writer()
    split = len(tokens) * 9 // 10
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=UPDATES)
    for _ in range(UPDATES):
        optimizer.zero_grad()
        loss(model, tokens[torch.randint(split - WINDOW, (BATCH, 1)) + torch.arange(WINDOW)]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        bits, by_frequency = (
            loss(model, tokens[None, split:]),
            -(tokens[:split].bincount() / split).log()[tokens[split:]],
        )
    print(f"{bits / math.log(2):.2f} bits a character; by frequency alone, {by_frequency.mean() / math.log(2):.2f}")
    save(model)


if __name__ == "__main__":
    main()
