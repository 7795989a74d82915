#!/usr/bin/env bash
# Sets up whatever is missing, inside .tools/ and node_modules/, then runs its arguments with it.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$PWD/.tools
export PATH=$tools/bin:$tools/node/bin:$tools/rust/bin:$PWD/node_modules/.bin:$PATH
export WRANGLER_SEND_METRICS=false CLOUDFLARE_CF_FETCH_ENABLED=false
wasm=wasm32-unknown-unknown

say() { echo "setup: $*" >&2; }
stop() { say "$*"; exit 1; }
has() { command -v "$1" >/dev/null; }
at_least() { printf '%s\n' "$1" "${2:-0}" | sort -V -C; }
conda() { micromamba create --yes --root-prefix "$tools/conda" --prefix "$tools/$1" --override-channels -c conda-forge "${@:2}" >&2; hash -r; }

rust_fits() {
  at_least 1.91 "$(rustc --version 2>/dev/null | cut -d' ' -f2)" &&
    [ -d "$(rustc --print target-libdir --target $wasm)" ] &&
    cargo clippy --version >/dev/null 2>&1 && cargo fmt --version >/dev/null 2>&1
}

if ! at_least 22.19 "$(node -p process.versions.node)"; then
  has micromamba || stop "Node $(node --version) is too old. Install Node 22.19 or later from https://nodejs.org, then run this again."
  say "installing Node 24 in .tools/node"
  conda node nodejs=24
fi

has cc || stop "Rust needs a C compiler to link. Run 'xcode-select --install' (macOS) or 'sudo apt install build-essential' (Debian, Ubuntu), then run this again."

if ! rust_fits; then
  if has micromamba; then
    say "installing Rust with its WebAssembly target in .tools/rust"
    conda rust rust=1.96.0 rust-std-$wasm=1.96.0
  elif has rustup; then
    say "installing Rust with its WebAssembly target in .tools/rustup"
    RUSTUP_HOME=$tools/rustup rustup toolchain install 1.95.0 --no-self-update --profile minimal --target $wasm --component clippy,rustfmt || true
    ln -sfn "$tools"/rustup/toolchains/1.95.0-* "$tools/rust"
    hash -r
  fi
  rust_fits || stop "Rust 1.91 or later is needed. Install it from https://rustup.rs, run 'rustup target add $wasm' and 'rustup component add clippy rustfmt', then run this again."
fi

# The tool must have the very version of the library that the lockfile names.
bindgen=$(grep -A1 '^name = "wasm-bindgen"' Cargo.lock | grep -o '[0-9][0-9.]*')
if [ "$(wasm-bindgen --version 2>/dev/null)" != "wasm-bindgen $bindgen" ]; then
  say "building wasm-bindgen $bindgen in .tools/bin (about two minutes, once)"
  cargo install --locked --debug --force --root "$tools" "wasm-bindgen-cli@$bindgen"
fi

if ! cmp -s package-lock.json node_modules/.installed-lock; then
  say "installing the npm packages"
  npm ci --ignore-scripts --include=dev >&2
  cp package-lock.json node_modules/.installed-lock
fi

exec "$@"
