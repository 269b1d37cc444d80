"""What the tests that need a GPU should expect of this machine's."""

import torch

NATIVE = "hip" if torch.version.hip else "cuda"
