"""A convolutional classifier and its training loop, as they are usually written for PyTorch."""

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
import torch.optim as optim
from torch.optim.lr_scheduler import StepLR
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
        self.conv1 = nn.Conv2d(4, 4, 3, padding=1, groups=2)
        self.conv2 = nn.Conv2d(4, 6, 3, stride=2, padding=1)
        self.fc = nn.Linear(24, 3)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, x):
        x = F.max_pool2d(self.stem(x), 2)
        out = checkpoint(self.conv1, x, use_reentrant=False)
        out += x
        out = F.relu(self.conv2(out))
        return F.log_softmax(self.fc(torch.flatten(out, 1)), dim=1)


def train(model):
    """The losses, then the predictions in evaluation mode."""
    labels = np.arange(24) % 3
    pictures = np.random.default_rng(0).normal(size=(24, 1, 8, 8)) + np.eye(8)[labels * 3, None, None] * 2
    loader = DataLoader(TensorDataset(torch.from_numpy(pictures).float(), torch.from_numpy(labels)), batch_size=8)
    optimizer = optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
    scheduler, criterion, losses = StepLR(optimizer, step_size=2, gamma=0.5), nn.NLLLoss(), []
    for _ in range(4):
        model.train()
        for data, target in loader:
            optimizer.zero_grad()
            loss = criterion(model(data), target)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        scheduler.step()
    model.eval()
    with torch.no_grad():
        return losses, [torch.max(model(data).data, 1)[1].tolist() for data, _ in loader]
