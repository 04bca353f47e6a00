"""Train a Llama-style block with kbuild's norm and softmax, and compare it with plain torch.

kbuild verify rmsnorm softmax
kbuild pack rmsnorm softmax --name block_kernels --version 1.0
pip install dist/block_kernels-1.0-py3-none-any.whl
python train_block.py
"""

import torch
import torch.nn.functional as F
from torch import nn

STEPS = 10


class Block(nn.Module):
    def __init__(self, kernels, hidden, heads):
        super().__init__()
        self.rmsnorm = kernels.rmsnorm
        self.softmax = kernels.softmax
        self.heads = heads
        self.attention_norm = nn.Parameter(torch.ones(hidden))
        self.query_norm = nn.Parameter(torch.ones(hidden))
        self.mlp_norm = nn.Parameter(torch.ones(hidden))
        self.qkv = nn.Linear(hidden, 3 * hidden, bias=False)
        self.out = nn.Linear(hidden, hidden, bias=False)
        self.gate_up = nn.Linear(hidden, 4 * hidden, bias=False)
        self.down = nn.Linear(2 * hidden, hidden, bias=False)

    def forward(self, x):  # x is [batch, length, hidden]
        q, k, v = self.qkv(self.rmsnorm(x, self.attention_norm)).chunk(3, dim=-1)
        q = self.rmsnorm(q, self.query_norm)  # q is a view of the fused projection
        q, k, v = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in (q, k, v))
        scores = q @ k.mT * q.shape[-1] ** -0.5
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
        weights = self.softmax(scores.masked_fill(future, -torch.inf))
        x = x + self.out((weights @ v).transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.rmsnorm(x, self.mlp_norm)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up)


class PlainTorch:
    @staticmethod
    def rmsnorm(x, weight):
        return F.rms_norm(x, weight.shape, weight, eps=1e-6)

    @staticmethod
    def softmax(x):
        return x.softmax(dim=-1)


def train(kernels, prepare, device="cuda", hidden=256, length=96, steps=STEPS):
    """Return each step's loss and gradients. The batches differ in length."""
    torch.manual_seed(0)
    block = Block(kernels, hidden, heads=4).to(device)
    model = prepare(block)
    optimiser = torch.optim.SGD(block.parameters(), lr=2.0)
    history = []
    for step in range(steps):
        x = torch.randn(2, length + step, hidden).to(device)
        loss = F.mse_loss(model(x), x.tanh())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        history.append((loss.item(), [each.grad.clone() for each in block.parameters()]))
    return history


def compiled(block):
    return torch.compile(block, fullgraph=True, dynamic=True)


def main():
    import block_kernels

    expected = train(PlainTorch, lambda block: block)
    print(f"plain torch: the loss goes from {expected[0][0]:.6f} to {expected[-1][0]:.6f}")
    for name, prepare in (("eager", lambda block: block), ("compiled", compiled)):
        history = train(block_kernels, prepare)
        torch.testing.assert_close(history, expected, rtol=1e-4, atol=1e-7)
        print(f"{name}: the loss goes from {history[0][0]:.6f} to {history[-1][0]:.6f}")


if __name__ == "__main__":
    main()
