//! The commands for who is in the domain, and the keys that prove it.

pub(super) mod attest;
pub(super) mod bulk;
pub(super) mod enrol;
pub(super) mod invite;
mod list;
pub(super) mod locate;
pub(super) mod members;
pub(super) mod pad;
pub(super) mod partners;
pub(super) mod rekey;
mod request;
pub(super) mod root;
