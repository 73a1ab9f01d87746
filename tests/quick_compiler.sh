#!/usr/bin/env bash
# The tests' C++ compiler. It does not optimise, and skips two needless parts of building DeepSpeed's ops.
# conftest.py copies it into the folder of builds, and fills in the real compiler and the folder of quick headers.
set -euo pipefail
flags=(-O0 -g0)

compile() {
  # An op that needs more of torch than the quick header has gets the real one.
  if [[ "$*" == *-DTORCH_EXTENSION_NAME=* ]] && $REAL_CXX "-I$QUICK_HEADERS" "$@" "${flags[@]}"; then return; fi
  $REAL_CXX "$@" "${flags[@]}"
}

# Both Adam ops contain this file, so the second takes the first one's object.
if [[ "$*" =~ /cpu_adam_impl\.cpp\ -o\ ([^ ]+) ]]; then
  object=${BASH_REMATCH[1]}
  kept=$(dirname "$0")/cpu_adam_impl.o
  if [ ! -e "$kept" ]; then
    compile "$@"
    cp "$object" "$kept.$$"
    mv "$kept.$$" "$kept"
  fi
  exec cp "$kept" "$object"
fi
compile "$@"
