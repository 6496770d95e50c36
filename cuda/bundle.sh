#!/usr/bin/env bash
# Builds an archive that tests and times the CUDA back end on a machine with no cargo or network.
# Usage: bundle.sh [ARCHIVE]. There: tar -xf msamp-gpu.tar.gz && msamp-gpu/run.sh
set -euo pipefail
archive=$(realpath -m "${1:-msamp-gpu.tar.gz}")
cd "$(dirname "$0")/.."
source cuda/toolkit.sh
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
bundle=$work/msamp-gpu
mkdir "$bundle"

# The features and the profile of check.sh, whose builds this shares.
{
    cargo test --locked --no-run --features nccl --lib --test cuda --bench gpu --message-format json-render-diagnostics
    cargo build --locked --profile test --features nccl --example finetune --message-format json-render-diagnostics
} | jq -r 'select(.executable != null and .target.kind != ["bin"]) | "\(.target.name) \(.executable)"' |
    while read -r name program; do strip -o "$bundle/$name" "$program"; done
cp -r tests/data/models/llama cuda/finetune.sh "$bundle"

cat > "$bundle/run.sh" <<'SCRIPT'
#!/usr/bin/env bash
# Needs a driver for CUDA 13, and cuBLAS, cuRAND and NCCL for CUDA 13, from a toolkit or NVIDIA's wheels.
# Arguments go to the benchmark.
set -euo pipefail
cd "$(dirname "$0")"
wheels=$(python3 -c 'import nvidia; print(*(f"{path}/{name}/lib" for path in nvidia.__path__ for name in ("cu13", "nccl")), sep=":")' 2> /dev/null || true)
export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/cuda/lib64${wheels:+:$wheels}
if ldd ./finetune | grep 'not found'; then
    echo "error: add the folders of these libraries to LD_LIBRARY_PATH" >&2
    exit 1
fi
nvidia-smi --query-gpu=name,driver_version --format=csv,noheader || true
status=0
./msamp backend::cuda || status=1
./cuda || status=1
./finetune.sh ./finetune llama || status=1
./gpu "$@" || status=1
exit $status
SCRIPT
chmod +x "$bundle/run.sh"

tar -czf "$archive" -C "$work" msamp-gpu
size=$(stat -c %s "$archive")
echo "$archive: $((size >> 20)) MiB"
[ "$size" -lt $((60 << 20)) ]
