"""Trains a small CNN on scikit-learn's digits, on the device that SMALT_DEVICE selects."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import smalt.torch

BATCH = 64
HELD_OUT = 300


def load(device):
    """Training images and labels, then held-out ones."""
    digits = load_digits()
    order = torch.randperm(len(digits.images), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(digits.images / 16, dtype=torch.float32)[order, None].to(device)
    labels = torch.tensor(digits.target)[order].to(device)
    return images[HELD_OUT:], labels[HELD_OUT:], images[:HELD_OUT], labels[:HELD_OUT]


def make_model(device):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 16, 3, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 4 * 4, 10),
    ).to(device)


def train(model, images, labels, epochs, batch=BATCH):
    """Yields each step's loss."""
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(epochs):
        for x, y in zip(images.split(batch), labels.split(batch), strict=True):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            yield loss.detach()


if __name__ == "__main__":
    images, labels, test_images, test_labels = load("smalt")
    model = make_model("smalt")
    *_, loss = train(model, images, labels, epochs=5)
    right = model.eval()(test_images).argmax(1) == test_labels
    hardware = smalt.torch.get_device_properties().name
    print(f"{hardware}: last loss {loss:.3f}, held-out accuracy {right.float().mean():.1%}")
