#!/usr/bin/env bash
# Assembles one PTX module for one card, where a spill in any kernel is an error, and holds the hot
# kernels' machine code to the limits below. Usage, after toolkit.sh: sass.sh PTX sm_NN
set -euo pipefail
ptx=$1 card=$2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# A kernel; its most registers; its fewest 16-byte stores; its most narrower ones, which are for scales,
# statistics and unaligned ends; and the instructions that it must have. Only the module for sm_89 has F2FP.
if grep -q '^\.visible \.entry flash_' "$ptx"; then
    cat << 'LIMITS'
flash_forward_64 255 8 4 HMMA.16816.F32.BF16 LDSM LDGSTS
flash_forward_128 255 8 2 HMMA.16816.F32.BF16 LDSM LDGSTS
flash_queries_64 255 8 4 HMMA.16816.F32.BF16 LDSM LDGSTS
flash_queries_128 255 8 2 HMMA.16816.F32.BF16 LDSM LDGSTS
flash_keys_64 255 8 0 HMMA.16816.F32.BF16 LDSM LDGSTS
flash_keys_128 255 16 0 HMMA.16816.F32.BF16 LDSM LDGSTS
LIMITS
else
    converts=$(grep -q '^\.target sm_89' "$ptx" && echo F2FP.SATFINITE.E4M3 F2FP.SATFINITE.E5M2 || true)
    cat << LIMITS
adam_usual 128 5 5
adam_factored_usual 128 3 3
find_largest 64 0 1
find_largest_of_swiglu 64 0 0
find_largest_of_swiglu_gradients 64 0 0
cast_whole_runs 64 2 1 $converts
cast_norm 64 2 1 $converts
cast_swiglu 64 2 1 $converts
cast_swiglu_gradients 64 4 2 $converts
norm_forward 64 6 34
norm_backward 80 6 32
head_losses 64 6 2
rotate 96 12 64
transcode 64 10 100
LIMITS
fi > "$work/limits"

ptxas --gpu-name "$card" --warn-on-spills --warn-on-local-memory-usage --warning-as-error "$ptx" -o "$work/cubin"
cuobjdump --dump-resource-usage --dump-sass "$work/cubin" | awk -v where="${ptx##*/} for $card" '
    function refuse(problem) { print "error: " name " in " where " has " problem; failed = 1 }
    NR == FNR { limits[$1] = $0; next }
    $1 == "Function" { kernel = $NF; sub(/:$/, "", kernel) }
    $1 ~ /^REG:/ { registers[kernel] = substr($1, 5) + 0 }
    $1 ~ /^\/\*[0-9a-f]+\*\/$/ {
        operation = $2 ~ /^@/ ? $3 : $2
        if (!seen[kernel, operation]++) operations[kernel] = operations[kernel] " " operation
        if (operation ~ /^STG?\.E.*\.128/) wide[kernel]++
        else if (operation ~ /^STG?\.E/) narrow[kernel]++
    }
    END {
        for (name in limits) {
            count = split(limits[name], limit)
            if (!(name in registers)) { refuse("no code"); continue }
            if (registers[name] > limit[2] + 0) refuse(registers[name] " registers")
            if (wide[name] < limit[3] + 0) refuse("only " wide[name] + 0 " 16-byte stores")
            if (narrow[name] > limit[4] + 0) refuse(narrow[name] " narrow stores")
            for (at = 5; at <= count; at++) if (!index(operations[name], " " limit[at])) refuse("no " limit[at])
        }
        exit failed
    }' "$work/limits" -
