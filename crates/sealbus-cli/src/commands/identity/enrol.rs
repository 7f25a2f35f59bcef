//! `init` and `join`: the two ways in which a home gets its keys.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use sealbus::Client;
use sealbus_authority::{NewDomain, domain_of_invited};
use sealbus_crypto::Digest;
use sealbus_crypto::module::Approver;
use sealbus_model::Domain;
use sealbus_node::Home;
use sealbus_proto::wire::enrol::{self, NodeKind, pad_fingerprint};
use sealbus_server::authority::Authority;

use super::partners;
use crate::args::{Addresses, DEFAULT_LISTEN};
use crate::failure::{Exit, Failure};

pub(crate) async fn init(
    home: &Home,
    domain: Domain,
    Addresses { listen, advertise }: Addresses,
    approver: Option<Digest>,
) -> Result<(), Failure> {
    let listen = listen.unwrap_or_else(|| DEFAULT_LISTEN.into());
    Authority::create(home, NewDomain { domain: domain.clone(), listen, advertise }, approver.map(Approver)).await?;
    say!("made the domain {domain} in {}", home.path().display());
    say!("next: sealbus serve");
    Ok(())
}

/// The text of an invite, from its file or from standard input.
pub(crate) fn read_invite(file: &Path) -> Result<String, Failure> {
    let read = || {
        let input: Box<dyn Read> =
            if file == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(file)?) };
        let mut bytes = Vec::new();
        input.take(enrol::Invite::MAX_TEXT_BYTES).read_to_end(&mut bytes).map(|_| bytes)
    };
    let bytes =
        read().map_err(|error| Failure::new(Exit::BadInput, format!("cannot read {}: {error}", file.display())))?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

pub(crate) async fn join(home: &Home, text: &str) -> Result<(), Failure> {
    let is_reusable = enrol::Invite::from_text(text).is_ok_and(|invite| invite.reusable.is_some());
    Client::join(home.path(), text).await.map_err(|error| match Failure::from(error) {
        failure if failure.exit == Exit::BadInput && !is_reusable => {
            failure.help("give the whole file that `sealbus invite` wrote, and an empty folder with --home")
        }
        failure => failure,
    })?;
    let identity = home.identity()?;
    say!(
        "joined {} as the {} {}; the invite is spent and can be deleted",
        identity.name.domain(),
        identity.kind,
        identity.name.local()
    );
    if identity.kind == NodeKind::Relay {
        say!("next: sealbus relay");
    } else if identity.kind == NodeKind::Broker {
        say!(
            "next: have the authority allow what `sealbus attest measure` prints; then: sealbus broker --platform ..."
        );
    } else {
        say!("fingerprint, for `grant --pin`: {}", identity.public_keys().fingerprint());
    }
    Ok(())
}

/// Joins as a peer or a child. `existing` is the authority in `home`, if it has one.
pub(crate) async fn join_as_authority(
    home: &Home,
    existing: Option<&Authority>,
    invite: &enrol::Invite,
) -> Result<(), Failure> {
    let (fingerprint, other) = (partners::join(home, existing, invite).await?, invite.name.domain());
    let own = domain_of_invited(&invite.name, invite.kind)?;
    let relation = if invite.kind == NodeKind::Peer { "a peer" } else { "a child" };
    say!("{own} is now {relation} of {other}; the invite is spent and can be deleted");
    say!("fingerprint of the invite: {:.32}", pad_fingerprint(&invite.name, &invite.pad));
    say!("fingerprint of the link:   {fingerprint:.32}");
    say!(
        "compare that, by another channel, with what `sealbus peers` shows in {other}; if they \
         differ, run `sealbus revoke` there"
    );
    if invite.kind == NodeKind::Authority {
        say!("next: sealbus serve --listen ADDR");
    }
    Ok(())
}
