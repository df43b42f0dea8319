"""Everything that only PyTorch needs. Importing this defines the ops of saved programs."""

import evt.torch.op  # noqa: F401
