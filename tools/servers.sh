# Sourced by tools/test. Puts nginx and an S3 server on the PATH, for the tests to start on the
# loopback interface. SeaweedFS needs micromamba; without that, moto stands in.

SERVERS="$ROOT/.servers"
export PATH="$PATH:/usr/sbin:$SERVERS/s3/bin:$SERVERS/nginx/bin"

install_servers() {
  if ! command -v nginx >/dev/null; then
    if [[ $(id -u) == 0 ]] && command -v apt-get >/dev/null; then
      apt-get update -qq && apt-get install -y -qq nginx-light >/dev/null
    elif command -v micromamba >/dev/null; then
      micromamba create -q -y -p "$SERVERS/nginx" -c conda-forge nginx
    else
      echo "nginx is not installed, so its tests will be skipped." >&2
    fi
  fi
  command -v weed >/dev/null ||
    { command -v micromamba >/dev/null &&
      micromamba create -q -y -p "$SERVERS/s3" -c conda-forge seaweedfs=4.18; } ||
    command -v moto_server >/dev/null ||
    { "${PYTHON:-python3}" -m venv "$SERVERS/s3" && "$SERVERS/s3/bin/pip" install -qq 'moto[server]'; }
}
