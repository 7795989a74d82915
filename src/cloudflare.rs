//! The [`platform`](crate::platform) traits on Cloudflare Workers. No rule lives here.
//!
//! Every import that can throw has `catch`. An exception through Rust would skip its destructors,
//! and `instance.js` would have to replace the whole instance.

mod app;
mod cli;
mod clock;
mod executor;
mod fetch;
mod js;
mod message;
mod object_runtime;
mod objects;
mod runtime;
mod stream;
#[cfg(test)]
mod tests;
mod timer;
mod websocket;
mod worker_runtime;

/// Runs once for each instance, so that the log names the cause of a trap.
#[cfg(not(test))]
#[wasm_bindgen::prelude::wasm_bindgen(start)]
fn install_panic_hook() {
    console_error_panic_hook::set_once();
}
