//! `invite`: writes the file with which one node joins.

use std::io::Write;
use std::path::Path;

use sealbus_authority::{Draft, PolicyError};
use sealbus_net::{files, socket};
use sealbus_node::Home;
use sealbus_proto::wire::enrol::{NodeKind, pad_fingerprint};
use sealbus_proto::wire::partner::Limits;
use sealbus_server::authority::Authority;

use super::request::invite_request;
use super::{bulk, partners};
use crate::args::{Invite, InviteKind};
use crate::commands::shared::effect::await_effect;
use crate::failure::{Exit, Failure};
use crate::report::when;

pub(crate) async fn run(home: &Home, invite: Invite) -> Result<(), Failure> {
    if invite.out == Path::new("-") {
        return Err(
            Failure::new(Exit::BadInput, "an invite is a secret, so it is not printed").help("name a file with --out")
        );
    }
    let authority = Authority::open(home).await?;
    let state = authority.state().await?;
    let mut limits = Limits::default();
    partners::apply_limits(&invite.limits, &mut limits);
    if limits != Limits::default() && !matches!(invite.kind, InviteKind::Authority) {
        return Err(Failure::new(Exit::BadInput, "such limits are only for --kind authority"));
    }
    let address = state.settings().address();
    if socket::split_address(address).is_some_and(|(_, port)| port == 0) {
        return Err(Failure::new(Exit::BadInput, "the authority has no port yet")
            .help("run `sealbus serve` once, which picks one"));
    }
    if let Some(list) = &invite.from {
        return bulk::invite(&authority, &invite, list).await.map(|()| warn_if_local(address));
    }
    let request = invite_request(&invite, invite.name.as_deref().unwrap_or_default(), &[], state.domain())?;
    let decide = |draft: &mut Draft<'_>| {
        let made = draft.invite(request.clone())?;
        if limits != Limits::default() {
            draft.set_limits(&request.name, |limits| partners::apply_limits(&invite.limits, limits))?;
        }
        Ok::<_, PolicyError>(made)
    };

    // The file comes first, so that an invite is never voided in favour of one that cannot be written.
    let out = invite.out.display();
    let mut file = files::private().create_new(true).open(&invite.out).map_err(|error| {
        Failure::new(Exit::BadInput, format!("cannot create {out}: {error}"))
            .help("name a new file with --out; none is ever overwritten")
    })?;
    let written = async {
        let committed = authority.change(decide).await??;
        file.write_all(committed.outcome.to_text().as_bytes()).and_then(|()| file.sync_all())?;
        Ok::<_, Failure>(committed)
    };
    let committed = written.await.inspect_err(|_| _ = std::fs::remove_file(&invite.out))?;

    let (name, expiry) = (request.name.local(), when(committed.outcome.expires_at));
    let kind = if request.kind == NodeKind::Authority { "child authority".into() } else { request.kind.to_string() };
    say!("invited {name} as a {kind}. {out} is secret, works once, and expires at {expiry}");
    if request.kind.is_partner() {
        say!("fingerprint of the invite: {:.32}", pad_fingerprint(&request.name, &committed.outcome.pad));
    }
    if committed.before.node_named(&request.name).is_some() {
        say!("the earlier invite for {name} no longer works");
    }
    warn_if_local(address);
    await_effect(&authority, &committed).await?;
    match request.kind {
        NodeKind::Peer => say!("next, in the home of {name}'s authority, which will dial this one: sealbus join {out}"),
        _ => say!("next, in {name}'s home: sealbus join {out}"),
    }
    Ok(())
}

fn warn_if_local(address: &str) {
    if socket::is_local_only(address) {
        say!("warning: the invite names {address}, a loopback or wildcard address, so it works only on this machine");
        say!("help: for other machines, first run: sealbus serve --listen 0.0.0.0:7420 --advertise HOST:7420");
    }
}
