"""From C++ to a shared library: the toolchain and the cache."""
