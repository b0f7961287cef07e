"""Learn to correct the served model, with the sandbox's answers as the truth. Start it with torchrun."""

import argparse
import json
import os
from pathlib import Path

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from wire import ask

STEPS_PER_ROUND = 50
BATCH_SIZE = 256


def collect():
    """Return fresh points, and by how much the served model misses each."""
    points = torch.rand(BATCH_SIZE, 2) * 2 - 1
    guesses = ask("SERVER", points.tolist())
    truths = ask("SANDBOX", [f"{x} * {y} + {x} - {y}" for x, y in points.tolist()])
    return points, (torch.tensor(truths) - torch.tensor(guesses)).unsqueeze(1)


def train_round(model, optimizer):
    """Return the squared error without and with the correction, over all processes."""
    points, misses = collect()
    for _ in range(STEPS_PER_ROUND):
        loss = nn.functional.mse_loss(model(points), misses)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    errors = torch.stack([misses.square().mean(), loss.detach()])
    distributed.all_reduce(errors)
    return (errors / distributed.get_world_size()).tolist()


def train(rounds):
    rank = distributed.get_rank()
    torch.manual_seed(rank)
    network = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 1))
    model = DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for number in range(1, rounds + 1):
        before, after = train_round(model, optimizer)
        if rank == 0:
            print(f"round {number}/{rounds}  error {before:.4f}, corrected {after:.4f}")
    if rank == 0:
        torch.save(network.state_dict(), Path(os.environ["JOB_CHECKPOINT_DIR"], "model.pt"))
        Path(os.environ["JOB_RESULT_FILE"]).write_text(json.dumps({"before": before, "after": after}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")
    distributed.init_process_group("gloo")
    train(rounds)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
