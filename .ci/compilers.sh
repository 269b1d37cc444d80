# shellcheck shell=bash
# Source this on Debian 12. It installs the compilers that the wheels need, where they are missing.

install_compilers() {
  local root sudo=() packages=()
  root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
  [ "$(id -u)" = 0 ] || sudo=(sudo)

  # nvcc, the emulator and torch.compile all need a host compiler.
  command -v g++ >/dev/null || packages+=(g++)
  command -v clang-22 >/dev/null || packages+=(clang-22)
  command -v ld.lld-22 >/dev/null || packages+=(lld-22)
  command -v llvm-objdump-22 >/dev/null || packages+=(llvm-22)
  if [ ${#packages[@]} -gt 0 ]; then
    "${sudo[@]}" apt-get update -qq || return
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
      apt-get install -qq --no-install-recommends "${packages[@]}" || return
  fi

  # The same places as the build looks in.
  if [ -n "${CUDA_HOME:-}" ]; then
    [ -x "$CUDA_HOME/bin/nvcc" ] && return
  elif command -v nvcc >/dev/null || [ -x /usr/local/cuda/bin/nvcc ]; then
    return
  fi
  export CUDA_HOME=$root/build/nvcc/nvidia/cu13
  [ -x "$CUDA_HOME/bin/nvcc" ] ||
    python3 -m pip install --quiet --upgrade --target "$root/build/nvcc" \
      'cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==13.0.*'
}

install_compilers
