"""Learn how to measure a digit: 40 very noisy measurements of unit energy, and a batched decoder.

The decoder writes a digit as a few of 512 prototypes. Random and principal measurements get the
same decoder, with its λ trained for them, and each matrix is also shown with its least-squares
linear decoder. --quick runs a small version.
"""

import sys

import numpy as np
import torch
from matplotlib.figure import Figure
from pictures import save
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits
from torch.nn.functional import normalize

import torchgeo_inv as gi

MEASUREMENTS, SIGMA = 40, 0.5
ATOMS, BATCH, STEPS = (64, 64, 25) if "--quick" in sys.argv else (512, 256, 150)


def digits():
    """1,400 digits to train on and 397 to test on, with pixels in [0, 1], less the first's mean."""
    images = torch.tensor(np.random.default_rng(0).permutation(load_digits().data) / 16)
    return (images - images[:1400].mean(0)).split(1400)


def prototypes(train):
    return normalize(torch.tensor(KMeans(ATOMS, random_state=0).fit(train).cluster_centers_))


def principal(train):
    return torch.linalg.svd(train, full_matrices=False).Vh[:MEASUREMENTS]


class Camera(torch.nn.Module):
    """Measures images with rows of unit length, and decodes all of them in one call."""

    def __init__(self, matrix, atoms):
        super().__init__()
        self.matrix = torch.nn.Parameter(matrix.clone())
        self.decoder = gi.Dantzig(gi.Dictionary(atoms), 0.017, learn_lam=True)

    def measure(self, images, seed=0):
        size, draw = (len(images), len(self.matrix)), torch.Generator().manual_seed(seed)
        return images @ normalize(self.matrix).T + SIGMA * torch.randn(size, generator=draw)

    def forward(self, images, seed=0):
        return self.decoder(normalize(self.matrix), self.measure(images, seed))


def error(decode, images, *arguments):
    """The share of the images' variance that is lost."""
    return (decode(images, *arguments) - images).square().sum() / images.square().sum()


def linear(camera, train):
    """The camera with a linear decoder, fitted on twenty noisy copies of the training set."""
    copies = train.repeat(20, 1)
    weights = torch.linalg.lstsq(camera.measure(copies, 1), copies).solution
    return lambda images: camera.measure(images) @ weights


def trained(camera, train, steps=STEPS):
    groups = [{"params": [camera.matrix], "lr": 0.03}, {"params": camera.decoder.parameters()}]
    optimiser = torch.optim.Adam(groups, lr=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    rng = np.random.default_rng(0)
    for step in range(1, steps + 1):
        optimiser.zero_grad()
        error(camera, train[rng.choice(len(train), BATCH, replace=False)], step).backward()
        optimiser.step()
        schedule.step()
    return camera


def main():
    train, test = digits()
    atoms, basis = prototypes(train), principal(train)
    random = torch.tensor(np.random.default_rng(0).standard_normal(basis.shape))
    pictures = {"digits": test[:10]}
    for name, matrix in {"random": random, "principal": basis, "learned": basis}.items():
        camera = Camera(matrix, atoms)
        camera.matrix.requires_grad_(name == "learned")
        trained(camera, train, STEPS if name == "learned" else STEPS // 3).requires_grad_(False)
        sparse, plain = error(camera, test), error(linear(camera, train), test)
        print(f"{name:<10} test error {sparse:.3f}, and {plain:.3f} with a linear decoder")
        pictures[name] = camera(test)[:10]
    mean = torch.tensor(load_digits().data.mean(0) / 16)
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    for axes, (name, images) in zip(figure.subplots(4), pictures.items(), strict=True):
        axes.imshow(np.hstack((images + mean).view(-1, 8, 8)), cmap="gray_r", vmin=0, vmax=1)
        axes.set(ylabel=name, xticks=[], yticks=[])
    save(__file__, figure)


if __name__ == "__main__":
    main()
