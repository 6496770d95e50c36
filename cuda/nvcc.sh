#!/usr/bin/env bash
# The nvcc that toolkit.sh gives to candle's build, from beside the real one.
# candle compiles its kernels for quantized inference to objects, and all others to PTX. Nothing of ours launches
# the former, so they are left unoptimised and unassembled, which takes an eighth of the time.
[[ " $* " != *" -c "* ]] || set -- --Ofast-compile max "${@/,code=sm_/,code=compute_}"
exec "${0%/*}/nvcc" "$@"
