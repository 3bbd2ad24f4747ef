# Sourced by tools/test. `use_servers` puts nginx and an S3 server on the PATH, for the tests to
# start on the loopback interface. SeaweedFS needs micromamba; without that, moto stands in.

use_servers() {
  local folder="$ROOT/.servers"
  export PATH="$PATH:/usr/sbin:$folder/s3/bin:$folder/nginx/bin"
  if ! command -v nginx >/dev/null; then
    if [[ $(id -u) == 0 ]] && command -v apt-get >/dev/null; then
      apt-get update -qq && apt-get install -y -qq nginx-light >/dev/null
    elif command -v micromamba >/dev/null; then
      micromamba create -q -y -p "$folder/nginx" -c conda-forge nginx
    else
      echo "nginx is not installed, so its tests will be skipped." >&2
    fi
  fi
  if ! command -v weed >/dev/null && ! command -v moto_server >/dev/null; then
    { command -v micromamba >/dev/null &&
      micromamba create -q -y -p "$folder/s3" -c conda-forge seaweedfs=4.18; } ||
      { python -m venv "$folder/s3" && "$folder/s3/bin/pip" install -qq 'moto[server]'; }
  fi
}
