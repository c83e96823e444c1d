"""A timm model, trained on your own images: FOLDER holds a subfolder for each class.

python examples/timm_folder.py FOLDER [EPOCHS] [IMAGE_SIZE]
"""

import sys

import timm
import torch

import fastcore_at as fat
from fastcore_at.loaders import read_source
from fastcore_at.models import Normalized

folder = sys.argv[1]
epochs = int(sys.argv[2]) if sys.argv[2:] else 10
size = int(sys.argv[3]) if sys.argv[3:] else 128

data = read_source(folder, image_size=size)
# Add pretrained=True to fine-tune.
network = timm.create_model("resnet10t", num_classes=data.num_classes)
model = Normalized(network, network.pretrained_cfg["mean"], network.pretrained_cfg["std"])

fat.train(method="fgsm-rs", data=data, model=model, eps=2 / 255, epochs=epochs, out="runs/timm")

best = fat.load("runs/timm", model=model).cpu()
first = torch.from_numpy(data.images[:1]).permute(0, 3, 1, 2) / 255
print(f"The first image is taken for: {data.class_names[best(first).argmax()]}")
