#!/usr/bin/env bash
# Run benchmarks/arm.py on an emulated 64-bit ARM, with Debian's Python and the wheels for aarch64.
#
#     benchmarks/arm.sh [FOLDER]
#
# It needs Debian's mmdebstrap and qemu-user. FOLDER keeps the downloads, about 1.5 GB, for next time.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$(realpath -m "${1:-build/arm}")
python=${PYTHON:-.venv/bin/python}

if [ ! -e "$folder/ready" ]; then
    rm -rf "$folder/root" "$folder/packages"
    mkdir -p "$folder"
    mmdebstrap --quiet --variant=extract --architectures=arm64 \
        --include=python3.14,libstdc++6 forky "$folder/root"
    # pip would pick PyTorch's dependencies for this computer, which on x86 are CUDA's.
    install=("$python" -m pip install --quiet --target "$folder/packages" --python-version 3.14
        --only-binary :all: --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64
        --platform manylinux2014_aarch64)
    "${install[@]}" --no-deps torch==2.10.0
    "${install[@]}" --constraint requirements.txt fsspec networkx sympy $("$python" -c '
import tomllib
needed = tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"]
print(*(each for each in needed if not each.startswith("torch")))')
    touch "$folder/ready"
fi

# The Cortex-A76 is a Raspberry Pi 5's.
PYTHONPATH="src:tests:$folder/packages" NUMBA_CACHE_DIR="$folder/kernels" \
    qemu-aarch64 -cpu cortex-a76 -L "$folder/root" "$folder/root/usr/bin/python3.14" benchmarks/arm.py
