#!/bin/sh
# Stands in for nvcc: "compiles" by copying the source. It is steered by files beside it.
here=$(dirname "$0")
if [ "$1" = --version ]; then
  exec cat "$here/version"
fi
for library; do :; done

echo "begin" > "$library"
echo "$library" >> "$here/calls"
while [ -e "$here/hold" ]; do sleep 0.02; done
if [ -e "$here/errors" ]; then
  cat "$here/errors" >&2
  exit 2
fi
cat ./*.cu >> "$library"
echo "end" >> "$library"
