"""Trains a small model with Horovod. training_faults.py describes its arguments."""

import horovod.torch as hvd
import torch
from start_line import start_together
from training_faults import STEPS, before_step, print_much, save

start_together()
hvd.init()
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(5)))
sgd = torch.optim.SGD(model.parameters(), lr=0.01)
optimizer = hvd.DistributedOptimizer(sgd, named_parameters=model.named_parameters())
torch.manual_seed(hvd.rank())
for step in range(STEPS):
    before_step(step, hvd.rank())
    optimizer.zero_grad()
    model(torch.rand(8, 4)).square().sum().backward()
    optimizer.step()
    print_much(step, hvd.rank())
save([weights.tolist() for weights in model.parameters()], hvd.rank())
