"""From C++ to a launch: the toolchain, the cache and the frameworks."""
