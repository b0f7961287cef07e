"""Fit a small network to a wavy surface with DistributedDataParallel, on CPU. Start it with torchrun."""

import argparse
import json
import os
from pathlib import Path

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

STEPS_PER_EPOCH = 100
BATCH_SIZE = 256


def train_epoch(model, optimizer):
    """Return the mean loss over all processes."""
    total = torch.zeros(())
    for _ in range(STEPS_PER_EPOCH):
        points = torch.rand(BATCH_SIZE, 2) * 6 - 3
        heights = torch.sin(2 * points[:, :1]) * torch.cos(points[:, 1:])
        loss = nn.functional.mse_loss(model(points), heights)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.detach()
    distributed.all_reduce(total)
    return total.item() / STEPS_PER_EPOCH / distributed.get_world_size()


def train(epochs):
    rank, processes = distributed.get_rank(), distributed.get_world_size()
    # Each process draws its own data. DistributedDataParallel gives all of them rank 0's weights.
    torch.manual_seed(rank)
    network = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
    model = DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.002)
    for epoch in range(1, epochs + 1):
        loss = train_epoch(model, optimizer)
        if rank == 0:
            print(f"epoch {epoch}/{epochs}  loss {loss:.4f}")
            with Path(os.environ["JOB_METRICS_FILE"]).open("a") as metrics:
                print(json.dumps({"step": epoch * STEPS_PER_EPOCH, "loss": loss}), file=metrics)
    if rank == 0:
        torch.save(network.state_dict(), Path(os.environ["JOB_CHECKPOINT_DIR"], "model.pt"))
        Path(os.environ["JOB_RESULT_FILE"]).write_text(json.dumps({"loss": loss, "processes": processes}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    epochs = parser.parse_args().epochs
    if epochs < 1:
        parser.error("--epochs must be at least 1")
    distributed.init_process_group("gloo")
    train(epochs)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
