"""The training script that each launcher runs in the `recovery` suite: DDP on a small model, with a checkpoint."""

import os
import sys
import time

import torch
import torch.distributed as dist

STEP_PAUSE_S = 0.2  # The pause keeps a job from using the CPU while another job is measured.

checkpoint = sys.argv[1]
dist.init_process_group("gloo")
model = torch.nn.Linear(64, 1, bias=False)
if os.path.exists(checkpoint):
    model.load_state_dict(torch.load(checkpoint))
parallel = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(parallel.parameters(), lr=0.01)
while True:
    optimizer.zero_grad()
    parallel(torch.full((1, 64), dist.get_rank() + 1.0)).sum().backward()
    optimizer.step()
    print(f"step: {dist.get_rank()} {os.getpid()} {time.monotonic()} {model.weight.grad.mean()}\n", end="", flush=True)
    if dist.get_rank() == 0:
        torch.save(model.state_dict(), f"{checkpoint}.new")
        os.replace(f"{checkpoint}.new", checkpoint)
    time.sleep(STEP_PAUSE_S)
