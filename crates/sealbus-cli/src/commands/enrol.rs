//! `init`, `invite` and `join`.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use sealbus::Client;
use sealbus_authority::{Draft, Founding, InviteRequest, PolicyError, domain_of_invited};
use sealbus_crypto::Digest;
use sealbus_crypto::module::Approver;
use sealbus_model::{Domain, NameError, NodeName, RoleName};
use sealbus_net::{files, socket};
use sealbus_node::Home;
use sealbus_proto::wire::enrol::{self, NodeKind, pad_fingerprint};
use sealbus_proto::wire::partner::Limits;
use sealbus_server::authority::Authority;

use super::policy::await_effect;
use super::{bulk, network, partners};
use crate::args::{Addresses, Invite, Kind};
use crate::failure::{Exit, Failure};
use crate::report::when;

pub(super) const DEFAULT_LISTEN: &str = "127.0.0.1:7420";
const MAX_INVITE_BYTES: u64 = 4 << 20;

pub(super) async fn init(
    home: &Home,
    domain: Domain,
    Addresses { listen, advertise }: Addresses,
    approver: Option<Digest>,
) -> Result<(), Failure> {
    let listen = listen.unwrap_or_else(|| DEFAULT_LISTEN.into());
    Authority::found(home, Founding { domain: domain.clone(), listen, advertise }, approver.map(Approver)).await?;
    say!("made the domain {domain} in {}", home.path().display());
    say!("next: sealbus serve");
    Ok(())
}

pub(super) async fn invite(home: &Home, invite: Invite) -> Result<(), Failure> {
    if invite.out == Path::new("-") {
        return Err(
            Failure::new(Exit::BadInput, "an invite is a secret, so it is not printed").help("name a file with --out")
        );
    }
    let authority = Authority::open(home).await?;
    let state = authority.state().await?;
    let mut limits = Limits::default();
    partners::apply(&invite.limits, &mut limits);
    if limits != Limits::default() && !matches!(invite.kind, Kind::Authority) {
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
    let request = request(&invite, invite.name.as_deref().unwrap_or_default(), &[], state.domain())?;
    let decide = |draft: &mut Draft<'_>| {
        let made = draft.invite(request.clone())?;
        if limits != Limits::default() {
            draft.set_limits(&request.name, |limits| partners::apply(&invite.limits, limits))?;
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

/// `own_roles` are on top of those in the flags.
pub(super) fn request(
    flags: &Invite,
    name: &str,
    own_roles: &[&str],
    domain: &Domain,
) -> Result<InviteRequest, Failure> {
    let roles = flags.roles.iter().map(String::as_str).chain(own_roles.iter().copied());
    let role = |role: &str| RoleName::parse_in(role.strip_prefix("role:").unwrap_or(role), domain);
    Ok(InviteRequest {
        name: NodeName::parse_in(name, domain)?,
        kind: match flags.kind {
            Kind::Member => NodeKind::Member,
            Kind::Relay => NodeKind::Relay,
            Kind::Broker => NodeKind::Broker,
            Kind::Authority => NodeKind::Authority,
            Kind::Peer => NodeKind::Peer,
        },
        roles: roles.map(role).collect::<Result<_, NameError>>()?,
        at: network::relay_names(&flags.at, domain)?,
        lifetime: flags.expires,
        pad_bytes: flags.pad.try_into().unwrap_or(usize::MAX),
    })
}

fn warn_if_local(address: &str) {
    if socket::is_local_only(address) {
        say!("warning: the invite names {address}, a loopback or wildcard address, so it works only on this machine");
        say!("help: for other machines, first run: sealbus serve --listen 0.0.0.0:7420 --advertise HOST:7420");
    }
}

pub(super) async fn join(home: &Home, file: &Path) -> Result<(), Failure> {
    let read = || {
        let input: Box<dyn Read> =
            if file == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(file)?) };
        let mut bytes = Vec::new();
        input.take(MAX_INVITE_BYTES).read_to_end(&mut bytes).map(|_| bytes)
    };
    let bytes =
        read().map_err(|error| Failure::new(Exit::BadInput, format!("cannot read {}: {error}", file.display())))?;
    let text = String::from_utf8_lossy(&bytes);
    if let Some(invite) = enrol::Invite::from_text(&text).ok().filter(|invite| invite.kind.is_partner()) {
        return join_as_authority(home, &invite).await;
    }
    Client::join(home.path(), &text).await.map_err(|error| match Failure::from(error) {
        failure if failure.exit == Exit::BadInput => {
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

async fn join_as_authority(home: &Home, invite: &enrol::Invite) -> Result<(), Failure> {
    let (fingerprint, other) = (partners::join(home, invite).await?, invite.name.domain());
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
