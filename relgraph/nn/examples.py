"""Two ordinary torch models that ship as factories. They know nothing of graphs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from relgraph.common.errors import InputError
from relgraph.models.families import HEADS

PATCHES = 4
"""Along each side of an image, at least."""


def torchvision_resnet(widths: Sequence[int], image: Sequence[int], classes: int) -> nn.Module:
    """torchvision's ResNet-18, with other widths and torch's default initial weights."""
    from torchvision.models.resnet import BasicBlock, ResNet

    if len(widths) != 4:
        raise InputError("it takes four widths")
    with torch.device("meta"):
        model: nn.Module = ResNet(BasicBlock, [2, 2, 2, 2])
    resnet: ResNet = model
    resnet.conv1, resnet.bn1 = nn.Conv2d(image[0], 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    resnet.inplanes = 64
    for stage, width in enumerate(widths, start=1):
        setattr(model, f"layer{stage}", resnet._make_layer(BasicBlock, width, 2, min(stage, 2)))
    resnet.fc = nn.Linear(widths[-1], classes)
    return model


class Transformer(nn.Module):
    """A small vision Transformer. Its one width is that of the feed-forward layers."""

    def __init__(
        self, widths: Sequence[int], image: Sequence[int], classes: int, stem: int, layers: int
    ) -> None:
        super().__init__()
        if len(widths) != 1 or stem % HEADS:
            raise InputError(f"it takes one width, and a stem that {HEADS} heads divide")
        channels, *sides = image
        height, width = patch = [max(1, side // PATCHES) for side in sides]
        self.embed = nn.Conv2d(channels, stem, (height, width), (height, width))
        tokens = (sides[0] // patch[0]) * (sides[1] // patch[1])
        self.places = nn.Parameter(0.02 * torch.randn(tokens, stem))
        self.blocks = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(
                    stem, HEADS, widths[0], 0, batch_first=True, norm_first=True
                )
                for _ in range(layers)
            )
        )
        self.norm = nn.LayerNorm(stem)
        self.classifier = nn.Linear(stem, classes)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.embed(images).flatten(2).transpose(1, 2) + self.places
        logits: Tensor = self.classifier(self.norm(self.blocks(tokens)).mean(dim=1))
        return logits
