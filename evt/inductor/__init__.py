"""`torch.compile(model, backend="evt")`: Inductor, with products and what follows them fused.

A *region* is a product of the ATen graph and the nodes that join its kernel. `regions.py` joins the
products of one input, and grows a region by the steps that follow and by what only they need, such
as an activation's derivative. It leaves to Inductor's next kernel what would widen the stored tile,
and a row's reduction where that kernel reads the row anyway. `translate.py` makes an epilogue of
the nodes, `search.py` drops those that evt refuses or that would be slow, and `rewrite.py` leaves a
call of evt's op.
"""
