//! Steps that record where the authority's own servers are.

use std::time::Duration;

use super::change::Change;
use super::draft::Draft;
use super::error::{PolicyError, require};
use super::settings::{OWNER, Settings};

const MAX_SERVERS: usize = 16;

impl Draft<'_> {
    /// Records how `serve` runs.
    pub fn serve(
        &mut self,
        listen: String,
        advertise: Option<String>,
        has_relay: bool,
        certificate_lifetime: Option<Duration>,
    ) {
        let settings = self.state.settings.edit(OWNER);
        self.changes.push(Change::ServerConfigured { listen: listen.clone(), advertise: advertise.clone(), has_relay });
        let (former, has_stayed) = (settings.address().to_owned(), settings.listen == listen);
        *settings = Settings { listen, advertise, has_relay, certificate_lifetime, ..settings.clone() };
        let announced = Some(former).filter(|former| former != settings.address());
        settings.former_address = announced.or(settings.former_address.take()).filter(|_| has_stayed);
    }

    /// Adds a further server to those that nodes are told of.
    pub fn add_server(&mut self, address: &str) -> Result<(), PolicyError> {
        let others = &mut self.state.settings.edit(OWNER).other_servers;
        self.changes.extend(others.insert(address.into()).then(|| Change::ServerAdded { address: address.into() }));
        require(others.len() < MAX_SERVERS, PolicyError::TooManyServers)
    }

    /// Removes a further server from those that nodes are told of.
    pub fn forget_server(&mut self, address: &str) -> Result<(), PolicyError> {
        self.changes.push(Change::ServerForgotten { address: address.into() });
        let was_known = self.state.settings.edit(OWNER).other_servers.remove(address);
        require(was_known, PolicyError::NoSuchServer)
    }
}
