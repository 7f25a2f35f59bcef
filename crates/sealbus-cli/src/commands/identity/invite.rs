//! `invite`: writes the file with which one node joins.

use sealbus_authority::{Draft, JOINS_PER_SECOND, PolicyError};
use sealbus_net::socket;
use sealbus_proto::wire::enrol::{NodeKind, pad_fingerprint};
use sealbus_proto::wire::partner::Limits;
use sealbus_server::authority::Authority;

use super::request::invite_request;
use super::{bulk, partners};
use crate::args::{Invite, InviteKind};
use crate::caller::{self, invites::InviteStep, messages::Question};
use crate::commands::shared::effect::await_effect;
use crate::failure::{Exit, Failure};
use crate::report::when;

/// Invites one node, or with `--from` those in `list`, which is that file's text.
pub(crate) async fn run(authority: &Authority, invite: Invite, list: Option<String>) -> Result<(), Failure> {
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
    if let Some((path, list)) = invite.from.as_ref().zip(list) {
        return bulk::invite(authority, &invite, path, &list).await.map(|()| warn_if_local(address));
    }
    let request =
        invite_request(&invite, invite.name.as_deref().unwrap_or_default(), Default::default(), state.domain())?;
    let decide = |draft: &mut Draft<'_>| {
        let made = draft.invite(request.clone())?;
        if limits != Limits::default() {
            draft.set_limits(&request.name, |limits| partners::apply_limits(&invite.limits, limits))?;
        }
        Ok::<_, PolicyError>(made)
    };

    // The file comes first, so that an invite is never voided in favour of one that cannot be written.
    caller::ask(Question::Invite(InviteStep::CreateFile)).await?;
    let committed = authority.change(decide).await??;
    caller::ask(Question::Invite(InviteStep::WriteFile(committed.outcome.clone().into()))).await?;

    let (name, out, expiry) = (request.name.local(), invite.out.display(), when(committed.outcome.expires_at));
    let kind = if request.kind == NodeKind::Authority { "child authority".into() } else { request.kind.to_string() };
    let what = if invite.node { format!("one more node of {name}") } else { format!("{name} as a {kind}") };
    match (invite.reusable, invite.expires) {
        (false, _) => say!("invited {what}. {out} is secret, works once, and expires at {expiry}"),
        (true, None) => say!("invited {what}. {out} is secret, and works until it is revoked"),
        (true, Some(_)) => say!("invited {what}. {out} is secret, and admits new nodes until {expiry}"),
    }
    if invite.reusable {
        let (id, most) = (committed.outcome.id, invite.max_nodes);
        say!("its id is {id:.8}. It allows {most} nodes at once, and {JOINS_PER_SECOND} joins a second");
    }
    if request.kind.is_partner() {
        say!("fingerprint of the invite: {:.32}", pad_fingerprint(&request.name, &committed.outcome.pad));
    }
    if !invite.node && committed.before.node_named(&request.name).is_some() {
        say!("the earlier invite for {name} no longer works");
    }
    warn_if_local(address);
    await_effect(authority, &committed).await?;
    match request.kind {
        NodeKind::Peer => say!("next, in the home of {name}'s authority, which will dial this one: sealbus join {out}"),
        _ if invite.reusable => say!("next, where {name} runs: SEALBUS_INVITE={out} sealbus status"),
        _ if invite.node => say!("next, in an empty home: sealbus join {out}"),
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
