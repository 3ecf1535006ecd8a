"""Plain DDP, Accelerate and Lightning, each as its own documentation has it. Every rank prints what it ends with."""

import os
import sys
import time

import torch
from torch.utils.data import DataLoader

torch.manual_seed(0)
DATA = torch.randn(64, 4)


def report(name, ranks, model):
    weight = next(model.parameters()).sum().item()
    print(f"{name} on {os.environ['SLURMD_NODENAME']}: {ranks} ranks, weight {weight:.6f}\n", end="", flush=True)


def train(model, optimizer, batches, backward):
    for batch in batches:
        optimizer.zero_grad()
        backward(model(batch).pow(2).mean())
        optimizer.step()


def ddp():
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    batches = DataLoader(DATA, 8, sampler=torch.utils.data.DistributedSampler(DATA))
    train(model, torch.optim.SGD(model.parameters(), 0.1), batches, torch.Tensor.backward)
    report("ddp", torch.distributed.get_world_size(), model)


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(4, 1)
    model, *rest = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(DATA, 8))
    train(model, *rest, accelerator.backward)
    report("accelerate", accelerator.num_processes, model)


def lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def on_train_start(self):
            print(f"training from step {self.global_step}\n", end="", flush=True)

        def on_train_batch_start(self, *_):
            if "SLOW_AT_FIRST" in os.environ and self.global_step == 2 and "SLURM_RESTART_COUNT" not in os.environ:
                print("halfway\n", end="", flush=True)
                while not self.trainer.received_sigterm:
                    time.sleep(0.1)

        def training_step(self, batch, _):
            return self.layer(batch).pow(2).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=int(os.environ["DEVICES"]),
        num_nodes=int(os.environ["SLURM_JOB_NUM_NODES"]),
        max_steps=4,
        default_root_dir=f"lightning-{os.environ['SLURM_JOB_ID']}",
        enable_progress_bar=False,
        logger=False,
    )
    trainer.fit(model := Model(), DataLoader(DATA, 4))
    report("lightning", trainer.world_size, model)


for name in sys.argv[1:]:
    globals()[name]()
