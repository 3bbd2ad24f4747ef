# Sourced by the other tools. `use_environment NAME EXTRAS [REQUIREMENTS...]` makes the virtual
# environment NAME in the checkout, installs featstore there, and puts it first on the PATH.
# It reinstalls only when the dependencies or the kernel's sources have changed.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
unset PYTHONDONTWRITEBYTECODE  # Compiling what is imported is much quicker than compiling it all.

kernel_sources() {
  (cd "$ROOT" && find featstore/native -name "*.cpp" -o -name "*.h" | sort)
}

use_environment() {
  local folder="$ROOT/$1" extras=$2 wanted stamp
  shift 2
  wanted=$(cd "$ROOT" && cat pyproject.toml setup.py $(kernel_sources) "$@" | cksum)
  stamp="$folder/installed-$(echo "$extras $*" | cksum | cut -d' ' -f1)"
  if [[ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]]; then
    echo "Installing featstore in $folder" >&2
    [[ -x "$folder/bin/pip" ]] || "${PYTHON:-python3}" -m venv "$folder"
    (cd "$ROOT" && "$folder/bin/pip" install -qq --no-compile -e ".$extras" "${@/#/--requirement=}") >&2
    echo "$wanted" >"$stamp"
  fi
  export PATH="$folder/bin:$PATH"
}

use_test_environment() {
  use_environment .venv '[all]' tools/requirements-test.txt "$@"
}
