//! A second domain, `clinic`, which is the first one's peer, and whose members read its stream.

use std::time::Duration;

use sealbus_crypto::{Digest, digest};
use sealbus_model::Time;
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::management::{Report, ToAuthority};

use crate::agent::Agent;
use crate::authority::Authority;
use crate::network::Environment;

const RESEND_AFTER: Duration = Duration::from_secs(2);

/// The peer domain `clinic`: its authority, and that authority's link to the stream's owner.
pub(crate) struct PeerDomain {
    pub(crate) authority: Authority,
    /// This authority, as a node of the other domain.
    pub(crate) uplink: Agent,
    /// The hash of the last federation update that the other domain has acknowledged.
    confirmed: Option<Digest>,
    /// The revision from which a federation update was last made, and when.
    last_update: (u64, Time),
}

impl PeerDomain {
    pub(crate) fn peer_with(owner: &mut Authority, env: &mut Environment) -> Self {
        let mut authority = Authority::create_domain("clinic", env);
        let invite = owner.invite("clinic@sim".parse().expect("a valid name"), NodeKind::Peer, [].into(), env);
        let uplink = Agent::new(owner.join(&invite, env), owner);
        authority.change(env, |draft| draft.add_uplink(&invite, digest(&[]))).expect("an invite for this domain");
        Self { authority, uplink, confirmed: None, last_update: (0, Time::MIN) }
    }

    pub(crate) fn step(&mut self, owner: &mut Authority, env: &mut Environment) {
        self.authority.step(env);
        match self.authority.is_down() {
            true => self.uplink.disconnect(owner),
            false => self.exchange_federation_updates(owner, env),
        }
    }

    fn exchange_federation_updates(&mut self, owner: &mut Authority, env: &mut Environment) {
        let (state, link, mut messages) = (&self.authority.state, self.uplink.identity.id, Vec::new());
        if state.revision() != self.last_update.0 || env.now >= self.last_update.1 + RESEND_AFTER {
            self.last_update = (state.revision(), env.now);
            let update = state.federation_update(state.partner_on(link).expect("a peer"), self.authority.now(env));
            messages
                .extend((self.confirmed != Some(update.hash())).then(|| ToAuthority::FederationUpdate(update.into())));
        }
        let received = self.uplink.step(Report::default(), messages, owner, env);
        if let Some(federation) = received.as_ref().and_then(|(snapshot, _)| snapshot.config.federation.as_ref()) {
            self.authority.change(env, |draft| draft.import_update(link, Some(&federation.federation_update)));
            self.confirmed = federation.heard;
        }
    }
}
