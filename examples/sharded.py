"""A sparse regression whose rows no process holds together.

Run it with: torchrun --standalone --nproc-per-node=2 examples/sharded.py
"""

import argparse
import os

import torch
from torch import distributed

import torchgeo_inv as gi

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=300, help="for each process")
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
options = parser.parse_args()
if options.device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
distributed.init_process_group("nccl" if options.device == "cuda" else "gloo")
rank, ranks = distributed.get_rank(), distributed.get_world_size()

torch.manual_seed(rank)
X = torch.randn(2, options.rows, 1000, dtype=torch.float64, device=options.device)
y = X[..., :3].sum(-1) + torch.randn_like(X[..., 0])

# The estimate uses all ranks' training rows. Each rank scores it on its own validation rows.
layer = gi.Dantzig(gi.L1(), 0.5, learn_lam=True).to(options.device)
optimiser = torch.optim.Adam(layer.parameters(), 0.1)
for _ in range(10):
    optimiser.zero_grad()
    theta = layer(gi.Sharded(X[0]), y[0])
    (X[1] @ theta - y[1]).square().mean().backward()
    optimiser.step()

with torch.no_grad():
    inference = gi.Debias(gi.L1())(gi.Sharded(X[0]), y[0], coords=range(5))
if rank == 0:
    print(
        f"{ranks * options.rows} rows on {ranks} ranks; selected {theta.nonzero()[:, 0].tolist()}"
    )
    print(f"λ = {layer.lam.item():.3f}\n{inference}")
distributed.destroy_process_group()
