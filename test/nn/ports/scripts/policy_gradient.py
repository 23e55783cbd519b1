"""Learns to keep a ball on a beam with an actor and a critic, from whole episodes."""

import argparse
from collections import deque, namedtuple

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
import torch.optim as optim
from torch.distributions import Normal, kl_divergence
from torch.distributions.categorical import Categorical

parser = argparse.ArgumentParser()
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
parser.add_argument("--episodes", type=int, default=4)
args = parser.parse_args()

torch.manual_seed(543)
torch.backends.cudnn.deterministic = True
device, rng = torch.device(args.device), np.random.default_rng(0)
Saved = namedtuple("Saved", ["log_prob", "entropy", "value"])


class Beam:
    def reset(self):
        self.state, self.steps = rng.uniform(-0.5, 0.5, 2), 0
        return self.state

    def step(self, direction, force):
        speed = self.state[1] + 0.3 * (direction - 1) * abs(force)
        self.state, self.steps = np.array([self.state[0] + 0.2 * speed, speed]), self.steps + 1
        return self.state, 1 - abs(float(self.state[0])), self.steps == 5


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 16), nn.Dropout(p=0.2), nn.ReLU())
        self.direction, self.force, self.value = nn.Linear(16, 3), nn.Linear(16, 1), nn.Linear(16, 1)
        self.log_std = nn.Parameter(torch.zeros(1, 1))
        self.saved, self.rewards = [], []

    def forward(self, state):
        x = self.body(state)
        mean = self.force(x)
        force = Normal(mean, self.log_std.expand_as(mean).exp())
        return Categorical(F.softmax(self.direction(x), dim=1)), force, self.value(x)


policy, environment = Policy().to(device), Beam()
optimizer = optim.RAdam(policy.parameters(), lr=3e-2)


def select_action(state):
    directions, forces, value = policy(torch.from_numpy(state).float().unsqueeze(0).to(device))
    direction, force = directions.sample(), forces.sample()
    log_prob = directions.log_prob(direction) + forces.log_prob(force).sum(1)
    prior = Normal(torch.zeros_like(force), 1.0)
    policy.saved.append(Saved(log_prob, directions.entropy() - kl_divergence(forces, prior).sum(-1), value))
    return direction.item(), force.cpu().numpy()[0, 0]


def finish_episode():
    future, returns = 0, deque()
    for reward in policy.rewards[::-1]:
        future = reward + 0.99 * future
        returns.appendleft(future)
    returns = torch.tensor(returns, device=device)
    returns = (returns - returns.mean()) / (returns.std() + np.finfo(np.float32).eps.item())
    actor, critic = [], []
    for (log_prob, entropy, value), target in zip(policy.saved, returns, strict=True):
        actor.append(-log_prob * (target - value.item()) - 0.01 * entropy)
        critic.append(F.smooth_l1_loss(value, torch.tensor([[target]]).to(device)))
    optimizer.zero_grad()
    loss = torch.cat(actor).sum() + torch.stack(critic).sum()
    loss.backward()
    optimizer.step()
    del policy.rewards[:], policy.saved[:]
    return loss.item()


for episode in range(args.episodes):
    state, done = environment.reset(), False
    while not done:
        state, reward, done = environment.step(*select_action(state))
        policy.rewards.append(reward)
    print(f"episode {episode}: reward {sum(policy.rewards):.5f}, loss {finish_episode():.5f}")
