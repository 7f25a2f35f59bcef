//! `locate`: tells a node where its authority is now.

use sealbus_model::NodeName;
use sealbus_node::{Agent, Home};
use sealbus_server::authority::Authority;

use crate::failure::{Exit, Failure};

pub(crate) async fn run(home: &Home, address: &str) -> Result<(), Failure> {
    if Authority::is_in(home) {
        return Err(Failure::new(Exit::BadInput, "this home is the authority itself")
            .help("give it a new address with `sealbus serve --advertise`, or name a peer or the parent with --of"));
    }
    locate(home.clone(), address).await
}

/// `locate --of`: tells the authority where a peer or its parent is now.
pub(crate) async fn partner(authority: &Authority, address: &str, partner: &str) -> Result<(), Failure> {
    locate(uplink_home(authority, partner).await?, address).await
}

async fn locate(linked: Home, address: &str) -> Result<(), Failure> {
    let domain = linked.identity()?.name.domain().clone();
    Agent::locate(linked, address).await.map_err(|error| {
        Failure::new(Exit::Unreachable, error)
            .note("nothing was changed")
            .help(format!("check that `sealbus serve` runs for {domain} at that address"))
    })?;
    say!("the authority of {domain} answers at {address}; processes in this home use that from their next attempt");
    Ok(())
}

/// The home of this authority's link to a partner that it dials.
async fn uplink_home(authority: &Authority, partner: &str) -> Result<Home, Failure> {
    let state = authority.state().await?;
    let name = NodeName::parse_in(partner, state.domain()).ok();
    let mut partners =
        state.partners().filter(|one| Some(&one.name) == name.as_ref() || one.domain.to_string() == partner);
    match partners.next() {
        Some(found) if found.is_uplink => Ok(Authority::uplink_home(authority.home(), found.link)),
        Some(_) => {
            Err(Failure::new(Exit::BadInput, format!("{partner} dials this authority, so its address is not needed")))
        }
        None => Err(Failure::new(Exit::BadInput, format!("{partner} is not a peer or the parent of this domain"))
            .help("`sealbus peers` lists them")),
    }
}
