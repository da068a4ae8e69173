"""Lightning's Trainer, with a run of Weights & Biases on each rank."""

import json
import os

os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_SILENT"] = "true"
os.environ["WANDB_DIR"] = os.environ["WANDB_CACHE_DIR"] = os.environ["WANDB_DATA_DIR"] = "cache"
os.environ["WANDB_CONFIG_DIR"] = "cache"
os.makedirs("cache", exist_ok=True)

import lightning
import torch
import wandb


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch, _):
        loss = (self.layer(batch).squeeze(1) - batch.sum(1)).square().mean()
        wandb.log({"loss": loss.item()})
        print("loss:", self.global_rank, loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_train_end(self):
        ids = [None] * self.trainer.world_size
        torch.distributed.all_gather_object(ids, wandb.run.id)
        print("runs:", len(set(ids)))


lightning.seed_everything(0)
model = Regression()
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=2,
    max_steps=4,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
with wandb.init(project="corpus") as run:
    loader = torch.utils.data.DataLoader(torch.randn(64, 8), 8, shuffle=True, num_workers=1)
    trainer.fit(model, loader)
    print("offline:", run.offline)
with open(f"weights{trainer.global_rank}.json", "w") as file:
    json.dump(model.layer.weight.tolist(), file)
trainer.strategy.barrier()
