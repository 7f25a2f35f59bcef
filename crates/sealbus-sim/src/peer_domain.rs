//! A second domain, `clinic`, which is the first one's peer, and whose members read its stream.

use std::time::Duration;

use sealbus_crypto::{Digest, Entropy, digest};
use sealbus_model::{FixedBytes, NodeId, Time};
use sealbus_proto::relay::{Requester, StreamRelay};
use sealbus_proto::wire::data::SubscribeRequest;
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::management::{Report, ToAuthority};

use crate::authority::{Agent, Authority};
use crate::disk::MemoryDisk;
use crate::member::RelayPath;
use crate::network::Environment;

const RESEND_AFTER: Duration = Duration::from_secs(2);

/// The peer domain `clinic`: its authority, that authority's link to the stream's owner, and its relay.
pub(crate) struct PeerDomain {
    pub(crate) authority: Authority,
    /// This authority, as a node of the other domain.
    pub(crate) uplink: Agent,
    /// The domain's relay. It fetches for each member separately, and keeps no mirror.
    pub(crate) relay: Agent,
    /// The relay's state machine, used only to authorise members. `None` until it is assigned the stream.
    carried: Option<StreamRelay<MemoryDisk>>,
    /// The hash of the last federation update that the other domain has acknowledged.
    confirmed: Option<Digest>,
    /// The revision from which a federation update was last made, and when.
    last_update: (u64, Time),
}

impl PeerDomain {
    pub(crate) fn peer_with(owner: &mut Authority, env: &mut Environment) -> Self {
        let mut authority = Authority::create_domain("clinic", env);
        let invite = owner.invite("clinic@sim".parse().expect("a valid name"), NodeKind::Peer, [].into(), env);
        let uplink = Agent::new(owner.join(&invite, env));
        authority.change(env, |draft| draft.add_uplink(&invite, digest(&[]))).expect("an invite for this domain");
        let relay = Agent::new(authority.enrol("relay@clinic".parse().expect("a valid name"), NodeKind::Relay, env));
        Self { authority, uplink, relay, carried: None, confirmed: None, last_update: (0, Time::MIN) }
    }

    pub(crate) fn step(&mut self, owner: &mut Authority, env: &mut Environment) {
        self.authority.step(env);
        match self.authority.is_down() {
            true => self.uplink.disconnect(owner),
            false => self.exchange_federation_updates(owner, env),
        }
        self.step_relay(env);
    }

    /// The path by which one of this domain's members can reach the relay `origin`.
    pub(crate) fn relay_path(&self, member: NodeId, origin: NodeId, now: Time) -> RelayPath {
        let mut requester =
            Requester::new(member, &SubscribeRequest { upstream: vec![origin], ..SubscribeRequest::since(Time::MIN) });
        match self.carried.as_ref().is_some_and(|carried| carried.check_requester(&mut requester, now).is_ok()) {
            true => RelayPath::Through(self.relay.identity.id, requester.demand().clone()),
            false => RelayPath::Blocked,
        }
    }

    fn exchange_federation_updates(&mut self, owner: &mut Authority, env: &mut Environment) {
        let (state, link, mut messages) = (&self.authority.state, self.uplink.identity.id, Vec::new());
        if state.revision() != self.last_update.0 || env.now >= self.last_update.1 + RESEND_AFTER {
            self.last_update = (state.revision(), env.now);
            let update = state.federation_update(state.partner_on(link).expect("a peer"), env.now);
            messages
                .extend((self.confirmed != Some(update.hash())).then(|| ToAuthority::FederationUpdate(update.into())));
        }
        let received = self.uplink.step(Report::default(), messages, owner, env);
        if let Some(federation) = received.as_ref().and_then(|(snapshot, _)| snapshot.config.federation.as_ref()) {
            self.authority.change(env, |draft| draft.import_update(link, Some(&federation.federation_update)));
            self.confirmed = federation.heard;
        }
    }

    fn step_relay(&mut self, env: &mut Environment) {
        let listening = ToAuthority::Listening { address: Some("relay:2".into()) };
        let messages = (!self.relay.is_connected()).then_some(listening).into_iter().collect();
        let report = Report { links: Some(Vec::new()), ..Report::default() };
        let Some((snapshot, _)) = self.relay.step(report, messages, &mut self.authority, env) else { return };
        self.carried = snapshot.config.carried.first().map(|assignment| {
            StreamRelay::open(MemoryDisk::default(), FixedBytes(env.id()), assignment, snapshot.issued_at)
                .expect("the disk is not full")
        });
    }
}
