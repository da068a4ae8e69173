"""Lightning's Trainer, as its users write it."""

import os

import lightning
import torch


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)
        self.losses = []

    def training_step(self, batch, _):
        loss = (self.layer(batch).squeeze(1) - batch.sum(1)).square().mean()
        self.losses.append(self.trainer.strategy.reduce(loss.detach().clone()).item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


lightning.seed_everything(0)
model = Regression()
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    max_steps=8,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(512, 8), batch_size=16, shuffle=True))
assert trainer.world_size > 1
if trainer.is_global_zero:
    print("losses:", model.losses)
