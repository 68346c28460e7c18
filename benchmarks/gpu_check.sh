#!/usr/bin/env bash
# Run the GPU tests and the training benchmark on an offline machine that has PyTorch.
#
#   bash benchmarks/gpu_check.sh pack 3.12   # online, once: download wheels for its Python
#   bash benchmarks/gpu_check.sh             # on the GPU machine, with a copy of .wheels/
#
# Only missing packages are installed, into a temporary directory.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

# Module and package name pairs. A typical PyTorch image lacks the first group (about 45 MB);
# `pack VERSION all` adds the second, for an image with only torch and torchvision.
uncommon=(mmengine mmengine==0.10.7 mmcv mmcv-lite==2.1.0 mmdet mmdet==3.3.0 addict addict
          yapf yapf platformdirs platformdirs termcolor termcolor terminaltables terminaltables
          pycocotools pycocotools shapely shapely msgspec msgspec imagehash imagehash
          pillow_heif pillow-heif pywt PyWavelets av av)
common=(cv2 opencv-python-headless scipy scipy matplotlib matplotlib rich rich yaml pyyaml lxml lxml
        tqdm tqdm safetensors safetensors pytest pytest hypothesis hypothesis timm timm)

# Usage: list_missing PREDICATE MODULE PACKAGE... Prints each package whose module fails PREDICATE.
list_missing() {
    local predicate=$1
    shift
    while (($#)); do
        $predicate "$1" || echo "$2"
        shift 2
    done
}
is_installed() { "$python" -c "import importlib.util as u; exit(not u.find_spec('$1'))"; }

if [[ ${1:-} == pack ]]; then
    download=("$python" -m pip download --dest .wheels --only-binary :all:
              --python-version "${2:?pass the Python version of the GPU machine}")
    "${download[@]}" --no-deps $(list_missing false "${uncommon[@]}")
    [[ ${3:-} != all ]] || "${download[@]}" $(list_missing false "${common[@]}")
    exit
fi

site_directory=$(mktemp -d)
trap 'rm -rf "$site_directory"' EXIT
install=("$python" -m pip install --quiet --no-index --find-links .wheels
         --target "$site_directory")
missing=$(list_missing is_installed "${common[@]}")
[[ -z $missing ]] || "${install[@]}" $missing
missing=$(list_missing is_installed "${uncommon[@]}")
[[ -z $missing ]] || "${install[@]}" --no-deps $missing
export PYTHONPATH="$PWD:$site_directory"

"$python" -c 'import torch; exit(0 if torch.cuda.is_available() else "No CUDA device is available.")'
status=0
timeout 120 "$python" -m pytest -q tests/gpu tests/models/layers/test_triton_kernels.py || status=1
timeout 210 "$python" benchmarks/train_speed.py --generate || status=1
timeout 210 "$python" benchmarks/train_speed.py --generate --amp || status=1
timeout 210 "$python" benchmarks/train_speed.py --generate --amp --triton || status=1
timeout 60 "$python" -m benchmarks kernel-speed || status=1
exit $status
