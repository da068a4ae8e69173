"""torchvision's folders, transforms, models and operators, with workers that load the images."""

import os
import sys

print("before:", [name for name in ("torch", "torchvision", "PIL") if name in sys.modules])

import torch
import torchvision
from torchvision.transforms import v2

torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
torch.manual_seed(rank)
for number in range(8):
    os.makedirs(folder := f"images{rank}/class{number % 2}", exist_ok=True)
    torchvision.utils.save_image(torch.rand(3, 40, 40), f"{folder}/{number}.png")
steps = [v2.ToImage(), v2.RandomResizedCrop(32), v2.ToDtype(torch.float32, scale=True)]
images = torchvision.datasets.ImageFolder(f"images{rank}", v2.Compose(steps))
model = torch.nn.parallel.DistributedDataParallel(
    torchvision.models.shufflenet_v2_x0_5(num_classes=2)
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x, y in torch.utils.data.DataLoader(images, 4, shuffle=True, num_workers=1):
    optimizer.zero_grad()
    (loss := torch.nn.functional.cross_entropy(model(x), y)).backward()
    optimizer.step()
    print("loss:", rank, loss.item())
boxes = torch.tensor([[0.0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 6, 6]])
print("kept:", torchvision.ops.nms(boxes, torch.tensor([0.5, 0.9, 0.1]), 0.5).tolist())
torch.distributed.barrier()
torch.distributed.destroy_process_group()
