//! The port on which a publisher or a subscription takes connections from its peers.

use std::time::Duration;

use sealbus_net::{Listener, socket};
use tokio::net::{TcpListener, TcpStream};

use crate::error::Error;
use crate::handle::StreamHandle;

const CHECK_TIMEOUT: Duration = Duration::from_secs(1);

/// Opens the port. Returns its listener, and the address that peers are told to dial.
pub(super) async fn open(handle: &StreamHandle) -> Result<(Listener, String), Error> {
    let StreamHandle { agent, usage, mesh_addresses, .. } = handle;
    let wanted = mesh_addresses.listen.as_deref().unwrap_or("127.0.0.1:0");
    let bound = TcpListener::bind(wanted).await.and_then(Listener::from_socket);
    let listener = bound.map_err(|error| {
        let message = format!("cannot listen on {wanted}: {error}; choose another address, or port 0 for any");
        Error::InUse(usage.detail(message).with_address(wanted).with_cause(error))
    })?;
    let own = listener.address;
    let address = match mesh_addresses.advertise.as_deref().map(|address| (address, socket::split_address(address))) {
        None if own.ip().is_unspecified() => {
            return Err(usage.invalid(format!("peers cannot dial {wanted}, so an address to advertise is needed too")));
        }
        None => own.to_string(),
        Some((address, None)) => return Err(usage.invalid(format!("{address:?} is not of the form host:port"))),
        Some((address, Some((_, 0)))) => format!("{}{}", address.trim_end_matches('0'), own.port()),
        Some((address, Some(_))) => address.to_owned(),
    };
    if socket::is_local_only(&address) && !agent.authority_addresses().iter().any(|one| socket::is_local_only(one)) {
        tracing::warn!("only peers on this machine can reach {address}; listen on an address that the others can");
    }
    if mesh_addresses.advertise.is_some()
        && let Err(error) = socket::within(CHECK_TIMEOUT, TcpStream::connect(&address)).await
    {
        tracing::warn!("this machine cannot reach the advertised address {address} ({error}), so peers may not either");
    }
    Ok((listener, address))
}
