#!/usr/bin/env bash
# Builds dist/: the Worker, the library with its types, their wasm, and that wasm's bindings for the CLI. Run it through setup.sh.
set -euo pipefail

# The crate type is chosen here because listing it beside `lib` in Cargo.toml would turn LTO off.
profile=${PROFILE:-release}
cargo rustc --locked --profile "$profile" --lib --crate-type cdylib --target wasm32-unknown-unknown --target-dir target
wasm=target/wasm32-unknown-unknown/$profile/bawaba.wasm

# A dist/ that is up to date is left alone, since a test or a server may be reading it.
inputs_hash=$(cat "$wasm" src/cloudflare/*.{js,ts} src/console/* src/config/*.json scripts/{build.sh,*.js} package-lock.json | cksum)
[ "$(cat dist/.inputs 2>/dev/null)" != "$inputs_hash" ] || exit 0

wasm-bindgen --target web --omit-default-module-path --remove-name-section --remove-producers-section \
  --experimental-reset-state-function --out-dir target/bindgen "$wasm"
node scripts/bundle-console.js
bundle() {
  esbuild "$@" --outdir=dist --bundle --format=esm --log-level=error '--external:cloudflare:*' --external:./bawaba_bg.wasm
}
bundle worker=src/cloudflare/entry.js rules=target/bindgen/bawaba.js
# The library's entry points must share one wasm instance, so what they have in common is a chunk.
rm -f dist/chunk-*.js
bundle src/cloudflare/{library,hono,testing}.js --splitting
tsc --project src/cloudflare --noEmit false --declaration --emitDeclarationOnly --noCheck --rootDir . --outDir target/types
node scripts/policy-types.js
cp target/bindgen/bawaba_bg.wasm dist/
cp target/bindgen/bawaba.d.ts dist/rules.d.ts
cp target/types/src/cloudflare/{entry,library,hono,testing}.d.ts src/cloudflare/types.d.ts dist/
echo "$inputs_hash" >dist/.inputs
