"""Quantization-aware training of a small network with 2-bit weights: python examples/train_quantized.py

It classifies the points of three interleaved spirals, and compares with quantizing a network after its training.
"""

import torch
from torch import nn

import quantal as qt

WEIGHT_OPTIONS = {"dtype": "int4", "axis": 0, "qmin": -2, "qmax": 1}  # Four codes, and a scale for each output.


class QuantizedLinear(nn.Linear):
    is_quantized = False

    def forward(self, x):
        weight = self.weight
        if self.is_quantized:
            # The scales follow the weights, and the gradient passes straight through the rounding.
            weight = qt.fake_quantize(weight, qt.quantize_dynamic(weight, **WEIGHT_OPTIONS).params)
        return nn.functional.linear(x, weight, self.bias)


def generate_spirals(point_count):
    labels, radii = torch.randint(3, (point_count,)), torch.rand(point_count) + 0.1
    angles = 5 * radii + labels * 2 * torch.pi / 3 + 0.15 * torch.randn(point_count)
    return 3 * radii[:, None] * torch.stack([angles.cos(), angles.sin()], dim=1), labels


def train_model(model, step_count):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, step_count)
    for _ in range(step_count):
        points, labels = generate_spirals(256)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(points), labels).backward()
        optimizer.step()
        scheduler.step()


@torch.no_grad()
def measure_accuracy(model):
    points, labels = generate_spirals(4000)
    return (model(points).argmax(dim=1) == labels).float().mean().item()


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The layers are too small for more.
    hidden, last = QuantizedLinear(16, 16), QuantizedLinear(16, 3)
    model = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), hidden, nn.ReLU(), last)
    train_model(model, 300)
    print(f"float32: {measure_accuracy(model):.1%}")
    hidden.is_quantized = last.is_quantized = True
    print(f"2 bits, quantized after training: {measure_accuracy(model):.1%}")
    train_model(model, 300)
    print(f"2 bits, after quantization-aware training: {measure_accuracy(model):.1%}")


if __name__ == "__main__":
    main()
