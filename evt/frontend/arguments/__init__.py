"""From the objects of a call to flat lists of tensors and numbers, and back."""
