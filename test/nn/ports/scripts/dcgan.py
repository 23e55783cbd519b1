"""Trains a deep convolutional GAN on pictures of blobs."""

import argparse
import random

import numpy as np
import torch
import torch.backends.cudnn as cudnn
import torch.nn as nn
import torch.nn.parallel
import torch.optim as optim
import torch.utils.data
from torch.autograd import Variable

parser = argparse.ArgumentParser()
parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
parser.add_argument("--epochs", type=int, default=2)
args = parser.parse_args()

random.seed(1)
torch.manual_seed(1)
torch.use_deterministic_algorithms(True)
cudnn.benchmark = True
device = torch.device(args.device)
latent, features = 6, 4


class Blobs(torch.utils.data.Dataset):
    def __init__(self, count):
        self.centres = [(random.uniform(2, 6), random.uniform(2, 6)) for _ in range(count)]

    def __len__(self):
        return len(self.centres)

    def __getitem__(self, index):
        (y, x), (rows, columns) = self.centres[index], np.mgrid[:8, :8]
        pixels = (255 * np.exp(-((rows - y) ** 2 + (columns - x) ** 2) / 4)).astype(np.uint8)
        return torch.from_numpy(pixels).unsqueeze(0).float().div(255).sub_(0.5).div_(0.5), 0


def weights_init(module):
    name = module.__class__.__name__
    if name.find("Conv") != -1:
        nn.init.normal_(module.weight.data, 0.0, 0.2)
    elif name.find("BatchNorm") != -1:
        module.weight.data.normal_(1.0, 0.02)
        module.bias.data.fill_(0)


generator = nn.Sequential(
    nn.ConvTranspose2d(latent, features, 4, 1, 0, bias=False),
    nn.BatchNorm2d(features),
    nn.ReLU(True),
    nn.ConvTranspose2d(features, 1, 4, 2, 1, bias=False),
    nn.Tanh(),
).to(device)
critic = nn.Sequential(
    nn.Conv2d(1, features, 4, 2, 1, bias=False),
    nn.BatchNorm2d(features),
    nn.LeakyReLU(0.2, inplace=True),
    nn.Conv2d(features, 1, 4, 1, 0, bias=False),
    nn.Sigmoid(),
).to(device)
generator.apply(weights_init)
critic.apply(weights_init)

loader = torch.utils.data.DataLoader(Blobs(16), batch_size=8, shuffle=True, num_workers=0, pin_memory=False)
criterion = nn.BCELoss()
critic_optimizer = optim.Adam(critic.parameters(), lr=0.01, betas=(0.5, 0.999))
generator_optimizer = optim.Adam(generator.parameters(), lr=0.01, betas=(0.5, 0.999))
fixed_noise = torch.randn(8, latent, 1, 1, device=device)

for epoch in range(args.epochs):
    for number, batch in enumerate(loader, 0):
        real = Variable(batch[0].type(torch.FloatTensor)).to(device)
        critic.zero_grad()
        label = torch.full((real.size(0),), 1, dtype=real.dtype, device=device)
        on_real = critic(real).view(-1, 1).squeeze(1)
        real_loss = criterion(on_real, label)
        real_loss.backward()
        fake = generator(torch.randn(real.size(0), latent, 1, 1, device=device))
        label.fill_(0)
        fake_loss = criterion(critic(fake.detach()).view(-1), label)
        fake_loss.backward()
        critic_loss = real_loss + fake_loss
        critic_optimizer.step()

        generator.zero_grad()
        label.fill_(1)
        generator_loss = criterion(critic(fake).view(-1), label)
        generator_loss.backward()
        generator_optimizer.step()
        losses = f"{critic_loss.item():.5f} {generator_loss.item():.5f} {on_real.mean().item():.5f}"
        print(f"[{epoch}][{number}/{len(loader)}] {losses}")
    torch.save(generator.state_dict(), f"generator_{epoch}.pth")

generator.load_state_dict(torch.load("generator_0.pth"))
with torch.no_grad():
    pictures = generator.eval()(fixed_noise).detach().cpu()
print(np.transpose(pictures, (0, 2, 3, 1)).shape[-1], pictures.numpy().mean())
