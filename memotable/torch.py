"""The explicit form for PyTorch. Importing this module does not import PyTorch."""

from memotable.libraries.torch.explicit import as_tensor

__all__ = ["as_tensor"]
