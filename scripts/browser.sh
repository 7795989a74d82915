#!/usr/bin/env bash
# Prints the path of a Chromium for the tests. As root on Debian, as in CI, it installs one if need be.
set -euo pipefail

for name in "${CHROMIUM:-}" chromium google-chrome '/Applications/Google Chrome.app/Contents/MacOS/Google Chrome'; do
  command -v "$name" && exit
done
if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
  echo "The tests need Chromium or Chrome. Install one ('sudo apt install chromium'), or set CHROMIUM to its path." >&2
  exit 1
fi
(apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends chromium) >&2
command -v chromium
