"""Recurrent cells, each written from its paper's equations, as a researcher would."""

import torch
from torch import nn
from torch.nn import functional


class MinGru(nn.Module):
    """Feng et al. 2024, the sequential form."""

    def __init__(self, inputs, size):
        super().__init__()
        self.gate, self.candidate = nn.Linear(inputs, size), nn.Linear(inputs, size)

    def forward(self, x):
        h, steps = x.new_zeros(len(x), self.gate.out_features), []
        for t in range(x.size(1)):
            z = torch.sigmoid(self.gate(x[:, t]))
            h = (1 - z) * h + z * self.candidate(x[:, t])
            steps.append(h)
        return torch.stack(steps, 1)


class ParallelMinGru(MinGru):
    """The same paper's form in log space, with its initial state joined on in front."""

    def forward(self, x):
        def log_g(x):
            return torch.where(x >= 0, (functional.relu(x) + 0.5).log(), -functional.softplus(-x))

        k, h_0 = self.gate(x), x.new_zeros(len(x), 1, self.gate.out_features)
        log_values = torch.cat([log_g(h_0), -functional.softplus(-k) + log_g(self.candidate(x))], 1)
        a_star = functional.pad(torch.cumsum(-functional.softplus(k), 1), (0, 0, 1, 0))
        return torch.exp(a_star + torch.logcumsumexp(log_values - a_star, 1))[:, 1:]


class IndRnn(nn.Module):
    """Li et al. 2018."""

    def __init__(self, inputs, size):
        super().__init__()
        self.input, self.u = nn.Linear(inputs, size), nn.Parameter(torch.rand(size) * 0.9)

    def forward(self, x):
        h, steps = torch.zeros(len(x), len(self.u), device=x.device), []
        for x_t in x.unbind(1):
            h = torch.relu(self.input(x_t) + self.u * h)
            steps.append(h)
        return torch.stack(steps, 1)


class Lstm(nn.Module):
    def __init__(self, inputs, size):
        super().__init__()
        self.size, self.input, self.hidden = size, nn.Linear(inputs, 4 * size), nn.Linear(size, 4 * size, bias=False)

    def forward(self, x):
        h = c = x.new_zeros(len(x), self.size)
        steps = []
        for t in range(x.size(1)):
            h, c = self.step(x[:, t], h, c)
            steps.append(h)
        return torch.stack(steps, 1)

    def step(self, x, h, c):
        i, f, g, o = (self.input(x) + self.hidden(h)).chunk(4, 1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        return torch.sigmoid(o) * torch.tanh(c), c


class LayerNormLstm(Lstm):
    """Ba et al. 2016."""

    def __init__(self, inputs, size):
        super().__init__(inputs, size)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for width in (4 * size, 4 * size, size))
        for norm in self.norms:
            nn.init.uniform_(norm.weight, 0.1, 0.5)
            nn.init.uniform_(norm.bias, -0.5, 0.5)

    def step(self, x, h, c):
        f, i, o, g = (self.norms[0](self.hidden(h)) + self.norms[1](self.input(x))).chunk(4, 1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        return torch.sigmoid(o) * torch.tanh(self.norms[2](c)), c


class PeepholeLstm(Lstm):
    """Gers and Schmidhuber 2000."""

    def __init__(self, inputs, size):
        super().__init__(inputs, size)
        self.peepholes = nn.Parameter(torch.randn(3, size) / 2)

    def step(self, x, h, c):
        i, f, g, o = (self.input(x) + self.hidden(h)).chunk(4, 1)
        c = torch.sigmoid(f + self.peepholes[1] * c) * c + torch.sigmoid(i + self.peepholes[0] * c) * torch.tanh(g)
        return torch.sigmoid(o + self.peepholes[2] * c) * torch.tanh(c), c


class SLstm(Lstm):
    """Beck et al. 2024, with exponential gates, a normaliser and a stabiliser."""

    def forward(self, x):
        h, c, n, m = (x.new_zeros(len(x), self.size) for _ in range(4))
        steps = []
        for t in range(x.size(1)):
            z, i, f, o = (self.input(x[:, t]) + self.hidden(h)).chunk(4, 1)
            log_f = functional.logsigmoid(f)
            m_next = torch.max(log_f + m, i)
            i, f, m = torch.exp(i - m_next), torch.exp(log_f + m - m_next), m_next
            c, n = f * c + i * torch.tanh(z), f * n + i
            h = torch.sigmoid(o) * c / n
            steps.append(h)
        return torch.stack(steps, 1)


class MLstm(nn.Module):
    """Beck et al. 2024: each head's memory is a matrix."""

    def __init__(self, inputs, size, heads=4):
        super().__init__()
        self.heads, self.width = heads, size // heads
        self.q, self.k, self.v, self.o = (nn.Linear(inputs, size) for _ in range(4))
        self.i, self.f = nn.Linear(inputs, heads), nn.Linear(inputs, heads)

    def forward(self, x):
        shape = (len(x), self.heads, self.width)
        memory, n, m = x.new_zeros(*shape, self.width), x.new_zeros(shape), x.new_zeros(shape[:2])
        steps = []
        for t in range(x.size(1)):
            x_t = x[:, t]
            q, k, v = self.q(x_t).view(shape), self.k(x_t).view(shape) / self.width**0.5, self.v(x_t).view(shape)
            i, log_f = self.i(x_t), functional.logsigmoid(self.f(x_t))
            m_next = torch.maximum(log_f + m, i)
            i, f, m = torch.exp(i - m_next)[..., None], torch.exp(log_f + m - m_next)[..., None], m_next
            memory = f[..., None] * memory + i[..., None] * torch.einsum("bhi,bhj->bhij", v, k)
            n = f * n + i * k
            scale = torch.maximum((n * q).sum(-1, keepdim=True).abs(), torch.exp(-m)[..., None])
            h = torch.einsum("bhij,bhj->bhi", memory, q) / scale
            steps.append(torch.sigmoid(self.o(x_t)) * h.flatten(1))
        return torch.stack(steps, 1)


class GruD(nn.Module):
    """Che et al. 2018. It takes the values, which of them were observed, and the time since each last was."""

    def __init__(self, inputs, size):
        super().__init__()
        self.input_decay, self.hidden_decay = nn.Parameter(torch.rand(2, inputs)), nn.Linear(inputs, size)
        self.r, self.z, self.candidate = (nn.Linear(2 * inputs + size, size) for _ in range(3))
        self.register_buffer("mean", torch.randn(inputs))

    def forward(self, x, observed, elapsed):
        h, last, steps = x.new_zeros(len(x), self.r.out_features), self.mean.expand(len(x), -1), []
        for t in range(x.size(1)):
            m, delta = observed[:, t], elapsed[:, t]
            gamma = torch.exp(-torch.clamp(self.input_decay[0] * delta + self.input_decay[1], min=0))
            last = torch.where(m > 0, x[:, t], last)
            filled = m * x[:, t] + (1 - m) * (gamma * last + (1 - gamma) * self.mean)
            h = torch.exp(-torch.relu(self.hidden_decay(delta))) * h
            joined = torch.cat([filled, h, m], 1)
            r, z = torch.sigmoid(self.r(joined)), torch.sigmoid(self.z(joined))
            h = (1 - z) * h + z * torch.tanh(self.candidate(torch.cat([filled, r * h, m], 1)))
            steps.append(h)
        return torch.stack(steps, 1)


class SelectiveScan(nn.Module):
    """Gu and Dao 2023, algorithm 2."""

    def __init__(self, inputs, size, states=16):
        super().__init__()
        self.input, self.delta = nn.Linear(inputs, size), nn.Linear(inputs, size)
        self.b, self.c = nn.Linear(inputs, states, bias=False), nn.Linear(inputs, states, bias=False)
        self.a_log = nn.Parameter(torch.arange(1.0, states + 1).log().repeat(size, 1))
        self.d = nn.Parameter(torch.rand(size))

    def forward(self, x):
        u, delta, b, c, a = self.input(x), functional.softplus(self.delta(x)), self.b(x), self.c(x), -self.a_log.exp()
        h, steps = x.new_zeros(len(x), *a.shape), []
        for t in range(x.size(1)):
            h = torch.exp(delta[:, t, :, None] * a) * h + (delta[:, t] * u[:, t])[..., None] * b[:, t, None]
            steps.append((h * c[:, t, None]).sum(-1))
        return torch.stack(steps, 1) + u * self.d
