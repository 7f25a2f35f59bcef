//! A node's added modules. The `wasm` feature decides here whether there is a sandbox to run them in.

#[cfg(not(feature = "wasm"))]
mod no_sandbox;
mod store;

#[cfg(not(feature = "wasm"))]
use no_sandbox as sandbox;
#[cfg(feature = "wasm")]
use sealbus_wasm as sandbox;
pub(crate) use store::ModuleStore;
