# shellcheck shell=bash
# Installs the compilers and the ROCm that tests and benchmarks need, and exports AQLHOOK_TEST_ROCM.
# With `all_runtimes` set, that names all three runtimes.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/aqlhook-tests
has() { command -v "$1" >/dev/null; }
warn() { echo "$0: $*" >&2; }

from_debian() {
    if ! has apt-get || dpkg --status "$@" >/dev/null 2>&1; then
        return
    fi
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get --quiet --yes)
    [ "$(id -u)" = 0 ] || apt=(sudo "${apt[@]}")
    warn "installing $*"
    { "${apt[@]}" update && "${apt[@]}" install "$@"; } || warn "could not install them"
}

# Prints where the installation is.
from_conda_forge() {
    local prefix=$cache/rocm-$1
    if [ ! -e "$prefix/lib/libamdhip64.so" ]; then
        has micromamba || { warn "ROCm $1 needs micromamba" && return 1; }
        micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge \
            "rocr-runtime=$1" "hip-runtime-amd=$1" >&2 || return 1
    fi
    echo "$prefix"
}

installed_rocm() {
    for prefix in ${ROCM_PATH:+"$ROCM_PATH"} /opt/rocm /usr; do
        [ ! -e "$prefix/include/hsa/hsa.h" ] || { echo "$prefix" && return; }
    done
    return 1
}

from_debian g++ make clang-19 lld-19 llvm-19-dev libclang-rt-19-dev python3-venv opencl-c-headers pocl-opencl-icd
if [ -n "${all_runtimes:-}" ] || { [ -z "${AQLHOOK_TEST_ROCM:-}" ] && ! installed_rocm >/dev/null; }; then
    from_debian hipcc libamdhip64-dev libhsa-runtime-dev
fi
if [ -n "${all_runtimes:-}" ]; then
    newest=$(from_conda_forge 6.3.3)
    older=$(from_conda_forge 6.1.0)
    AQLHOOK_TEST_ROCM=$newest:$older:/usr
elif [ -z "${AQLHOOK_TEST_ROCM:-}" ]; then
    AQLHOOK_TEST_ROCM=$(installed_rocm || from_conda_forge 6.3.3) || warn "found no ROCm"
fi
export AQLHOOK_TEST_ROCM
