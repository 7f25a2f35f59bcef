//! The token that data links and carriers share.

use sealbus_model::FixedBytes;

/// A random value that matches an answer, or a connection dialled back, to the request for it.
pub type CallbackToken = FixedBytes<16>;
