//! Everything that crosses a link or lies in a file, apart from the sealed batch. See docs/wire-format.md.
//!
//! Control messages are CBOR maps keyed by field name, so **the names of fields and variants here are the format**.
//! A reader ignores fields that it does not know, and a new field needs a default.

pub mod attest;
pub mod broker;
pub mod carrier;
pub mod data;
pub mod demand;
pub mod enrol;
pub mod management;
pub mod mesh;
pub(crate) mod notice;
pub mod pad;
pub mod partner;
pub mod routing;
pub mod snapshot;
pub mod stored;

use std::net::IpAddr;

use serde::Serialize;
use serde::de::DeserializeOwned;

const MAX_NESTING: usize = 32;

pub fn encode<T: Serialize>(message: &T) -> Vec<u8> {
    let mut out = Vec::new();
    ciborium::into_writer(message, &mut out).expect("our own types always encode to memory");
    out
}

pub fn decode<T: DeserializeOwned>(mut bytes: &[u8]) -> Result<T, BadMessage> {
    // The decoder's own errors may quote the input, which can hold keys.
    let message = ciborium::de::from_reader_with_recursion_limit(&mut bytes, MAX_NESTING).map_err(|_| BadMessage)?;
    if bytes.is_empty() { Ok(message) } else { Err(BadMessage) }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("the message is malformed, or from a later release of Sealbus")]
pub struct BadMessage;

/// It is shown to people, so it must not hold anything that a terminal would act on.
pub fn is_address(address: &str) -> bool {
    address.len() <= 260 && address.bytes().all(|byte| byte.is_ascii_graphic())
}

/// The host and port of `host:port`, where an IPv6 host is in brackets.
pub fn split_address(address: &str) -> Option<(&str, u16)> {
    let (host, port) = address.rsplit_once(':')?;
    let is_name = !host.is_empty() && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
    let bracketed =
        host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).filter(|host| host.parse::<IpAddr>().is_ok());
    Some((if is_name { host } else { bracketed? }, port.parse().ok()?)).filter(|(host, _)| host.len() <= 253)
}
