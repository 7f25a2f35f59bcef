//! A second domain, which is the first one's peer, and whose members read its stream.

use std::time::Duration;

use sealbus_crypto::{Digest, Entropy, digest};
use sealbus_model::{FixedBytes, NodeId, Time};
use sealbus_proto::relay::{Requester, StreamRelay};
use sealbus_proto::wire::data::Start;
use sealbus_proto::wire::enrol::NodeKind;
use sealbus_proto::wire::management::{Report, ToAuthority};

use crate::authority::{Agent, Authority};
use crate::disk::MemoryDisk;
use crate::member::Way;
use crate::network::Environment;

const RESEND_AFTER: Duration = Duration::from_secs(2);

pub(crate) struct Clinic {
    pub(crate) authority: Authority,
    /// This authority, as a node of the other domain.
    pub(crate) uplink: Agent,
    /// It fetches for each member alone, and keeps no mirror.
    pub(crate) relay: Agent,
    carried: Option<StreamRelay<MemoryDisk>>,
    /// The hash of the last bulletin that the other domain has had.
    confirmed: Option<Digest>,
    /// The revision from which a bulletin was last made, and when.
    told: (u64, Time),
}

impl Clinic {
    pub(crate) fn peer_with(owner: &mut Authority, env: &mut Environment) -> Self {
        let mut authority = Authority::found("clinic", env);
        let invite = owner.invite("clinic@sim".parse().expect("a valid name"), NodeKind::Peer, [].into(), env);
        let uplink = Agent::new(owner.join(&invite, env));
        authority.change(env, |draft| draft.add_uplink(&invite, digest(&[]))).expect("an invite for this domain");
        let relay = Agent::new(authority.enrol("relay@clinic".parse().expect("a valid name"), NodeKind::Relay, env));
        Self { authority, uplink, relay, carried: None, confirmed: None, told: (0, Time::MIN) }
    }

    pub(crate) fn step(&mut self, owner: &mut Authority, env: &mut Environment) {
        self.authority.step(env);
        match self.authority.is_down() {
            true => self.uplink.disconnect(owner),
            false => self.exchange_federation_updates(owner, env),
        }
        self.step_relay(env);
    }

    /// How one of its members now gets to the relay `origin`.
    pub(crate) fn way(&self, member: NodeId, origin: NodeId, now: Time) -> Way {
        let mut requester = Requester::new(member, &Start { upstream: vec![origin], ..Start::since(Time::MIN) });
        match self.carried.as_ref().is_some_and(|carried| carried.check_requester(&mut requester, now).is_ok()) {
            true => Way::Through(self.relay.identity.id, requester.demand().clone()),
            false => Way::Blocked,
        }
    }

    fn exchange_federation_updates(&mut self, owner: &mut Authority, env: &mut Environment) {
        let (state, link, mut messages) = (&self.authority.state, self.uplink.identity.id, Vec::new());
        if state.revision() != self.told.0 || env.now >= self.told.1 + RESEND_AFTER {
            self.told = (state.revision(), env.now);
            let federation_update = state.federation_update(state.partner_on(link).expect("a peer"), env.now);
            messages.extend(
                (self.confirmed != Some(federation_update.hash()))
                    .then(|| ToAuthority::FederationUpdate(federation_update.into())),
            );
        }
        let news = self.uplink.step(Report::default(), messages, owner, env);
        if let Some(federation) = news.as_ref().and_then(|(snapshot, _)| snapshot.config.federation.as_ref()) {
            self.authority.change(env, |draft| draft.hear(link, Some(&federation.federation_update)));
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
