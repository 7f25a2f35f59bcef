//! Checking and splitting the network addresses that messages carry.

use std::net::IpAddr;

/// Whether the text is short, printable ASCII. Addresses are shown to people, so they must not hold anything that a
/// terminal would act on.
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
