# Sourced, after environment.sh, by the tools that make a build of the kernel for themselves.
# `compile COMPILER FLAGS... -- SOURCES...` uses every core, and leaves the objects in $WORK.

NATIVE="$ROOT/featstore/native"
CHECKS=("$ROOT"/tools/trials/check_*.cpp)
WORK=$(mktemp -d)
trap 'rm -rf "$WORK"' EXIT

compile() {
  local command=() objects=0 source
  while [[ $1 != -- ]]; do command+=("$1") && shift; done
  shift
  # Sources in different folders share names, so the objects are numbered.
  for source; do printf '%s\0' "$source" -o "$WORK/$((++objects)).o"; done |
    xargs -0 -n3 -P"$(getconf _NPROCESSORS_ONLN)" \
      "${command[@]}" -std=c++17 -ffp-contract=off -iquote "$NATIVE" -c
}
