//! Commands that would discard stored events or weaken a stream.
