"""What every other layer shares: types, sizes, views, ops, graphs, and their meaning."""
