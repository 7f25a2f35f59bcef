//! The real machines behind a table, so that a state is a few numbers and each step's cryptography runs once.

use std::collections::HashMap;
use std::hash::Hash;

use sealbus_crypto::exchange::{self, KeyShare, Mailbox};
use sealbus_crypto::stack::Layer;
use sealbus_crypto::{Entropy, Pad, Secret, SystemEntropy};
use sealbus_model::{FixedBytes, NodeId};
use sealbus_proto::pad::{
    ChildExchange, ChildStep, OlderCopies, ParentContext, ParentExchange, ParentLink, SwitchRequest,
};
use sealbus_proto::wire::enrol::LinkPad;
use sealbus_proto::wire::pad::{ModuleRefusal, Offer, OfferBody, PadState, ToChild, ToParent};

const NODE: NodeId = NodeId::from_bytes([1; 16]);

/// The index of a value in its `Interner`.
pub(super) type Id = usize;

/// An interner, which gives each distinct value a small number.
pub(super) struct Interner<T>(Vec<T>, HashMap<T, Id>);

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self(Vec::new(), HashMap::new())
    }
}

impl<T: Clone + Eq + Hash> Interner<T> {
    fn id(&mut self, value: T) -> Id {
        *self.1.entry(value.clone()).or_insert_with(|| {
            self.0.push(value);
            self.0.len() - 1
        })
    }

    pub(super) fn get(&self, id: Id) -> &T {
        &self.0[id]
    }
}

/// One end of a link: the state that it has saved, and the conversation that it holds only in memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct End {
    pub(super) saved: Id,
    pub(super) conversation: Id,
}

/// An end after a message that it did not reject, and its reply.
pub(super) type Step = (End, Option<Id>);

/// The parent's secrets, which are the same in every state.
pub(super) struct ParentKeys {
    exchange: Mailbox,
    pub(super) roots: Vec<Secret>,
}

impl Default for ParentKeys {
    fn default() -> Self {
        Self { exchange: Mailbox::generate(&mut SystemEntropy), roots: vec![Secret::generate(&mut SystemEntropy)] }
    }
}

impl ParentKeys {
    fn context(&self) -> ParentContext<'_> {
        ParentContext { body_for: &body, exchange_key: &self.exchange, root_keys: &self.roots }
    }
}

/// The child's answers to the parent's key exchange. Each conversation has a different one, which it always gives.
#[derive(Default)]
struct Answers(HashMap<u8, (KeyShare, Secret)>);

impl Answers {
    fn of(&mut self, nonce: u8, parent: &ParentKeys) -> &(KeyShare, Secret) {
        self.0.entry(nonce).or_insert_with(|| exchange::respond(parent.exchange.address()).unwrap())
    }
}

/// The real state machines and their messages, interned, with a cache of every step's outcomes.
#[derive(Default)]
pub(super) struct Machines {
    /// The generation at which both ends begin.
    pub(super) first_generation: u32,
    pub(super) keys: ParentKeys,
    pub(super) parents: Interner<ParentLink>,
    pub(super) children: Interner<LinkPad>,
    parent_conversations: Interner<ParentExchange>,
    /// The child's conversations, each with its nonce.
    child_conversations: Interner<(ChildExchange, u8)>,
    answers: Answers,
    down: Interner<ToChild>,
    up: Interner<ToParent>,
    parent_steps: HashMap<(End, Id), Vec<Step>>,
    child_steps: HashMap<(End, Id), Vec<Step>>,
    recoveries: HashMap<(Id, Id), bool>,
}

impl Machines {
    pub(super) fn first_parent(&mut self) -> Id {
        self.parents.id(ParentLink::new(fresh_pad(self.first_generation)))
    }

    pub(super) fn first_child(&mut self) -> Id {
        self.children.id(fresh_pad(self.first_generation))
    }

    pub(super) fn request_switch(&mut self, parent: Id, switch: SwitchRequest) -> Id {
        self.change_parent(parent, |link| link.request_switch(switch))
    }

    pub(super) fn request_refill(&mut self, parent: Id, older_copies: OlderCopies) -> Id {
        self.change_parent(parent, |link| link.request_refill(older_copies))
    }

    pub(super) fn change_parent(&mut self, parent: Id, change: impl FnOnce(&mut ParentLink)) -> Id {
        let mut link = self.parents.get(parent).clone();
        change(&mut link);
        self.parents.id(link)
    }

    /// Opens a conversation at the parent, and returns it with its probe.
    pub(super) fn open_parent_conversation(&mut self, parent: Id, nonce: u8) -> (Id, Id) {
        let (conversation, probe) = ParentExchange::open(NODE, self.parents.get(parent), FixedBytes([nonce; 16]));
        (self.parent_conversations.id(conversation), self.down.id(probe))
    }

    pub(super) fn open_child_conversation(&mut self, nonce: u8) -> Id {
        self.child_conversations.id((ChildExchange::new(NODE, FixedBytes([nonce; 16])), nonce))
    }

    pub(super) fn offer_in(&self, message: Id) -> Option<&Offer> {
        if let ToChild::Offer { offer, .. } = self.down.get(message) { Some(offer) } else { None }
    }

    /// Returns every outcome of this message at the parent, as it was sent or as an outsider alters it.
    pub(super) fn parent_steps(&mut self, end: End, message: Id) -> &[Step] {
        self.parent_steps.entry((end, message)).or_insert_with(|| {
            let step = |message: ToParent| {
                let mut link = self.parents.get(end.saved).clone();
                let (reply, _) = self
                    .parent_conversations
                    .get(end.conversation)
                    .handle(&mut link, &message, &self.keys.context())
                    .ok()?;
                Some((End { saved: self.parents.id(link), ..end }, reply.map(|reply| self.down.id(reply))))
            };
            variants_up(self.up.get(message), self.keys.exchange.address()).into_iter().filter_map(step).collect()
        })
    }

    /// Returns every outcome of this message at the child, which may also find that it must refuse the module.
    pub(super) fn child_steps(&mut self, end: End, message: Id) -> &[Step] {
        self.child_steps.entry((end, message)).or_insert_with(|| {
            let step = |(message, refusal): (ToChild, Option<_>)| {
                // Only a commit can lead to a refusal.
                (refusal.is_none() || matches!(message, ToChild::Commit { .. })).then_some(())?;
                let ((mut conversation, nonce), mut pad) =
                    (self.child_conversations.get(end.conversation).clone(), self.children.get(end.saved).clone());
                let reply =
                    child_step(&mut conversation, &mut pad, message, refusal, self.answers.of(nonce, &self.keys))?;
                Some((
                    End {
                        saved: self.children.id(pad),
                        conversation: self.child_conversations.id((conversation, nonce)),
                    },
                    Some(self.up.id(reply)),
                ))
            };
            let variants = variants_down(self.down.get(message)).into_iter();
            let cases =
                variants.flat_map(|message| [(message.clone(), None), (message, Some(ModuleRefusal::Unusable))]);
            let mut steps: Vec<Step> = cases.filter_map(step).collect();
            steps.dedup();
            steps
        })
    }

    /// Whether conversations with no fault in them bring both ends to the same keys.
    pub(super) fn settles(&mut self, parent: Id, child: Id) -> bool {
        *self.recoveries.entry((parent, child)).or_insert_with(|| {
            let (mut parent, mut child) = (self.parents.get(parent).clone(), self.children.get(child).clone());
            for nonce in (200..205).map(|round| FixedBytes([round; 16])) {
                let (conversation, probe) = ParentExchange::open(NODE, &parent, nonce);
                let (mut child_conversation, mut next) = (ChildExchange::new(NODE, nonce), Some(probe));
                while let Some(reply) = next.and_then(|message| {
                    child_step(
                        &mut child_conversation,
                        &mut child,
                        message,
                        None,
                        self.answers.of(nonce.0[0], &self.keys),
                    )
                }) {
                    next =
                        conversation.handle(&mut parent, &reply, &self.keys.context()).ok().and_then(|(next, _)| next);
                }
            }
            parent.admits(child.pad.generation()) && parent.current.keys() == child.keys()
        })
    }
}

fn child_step(
    conversation: &mut ChildExchange,
    pad: &mut LinkPad,
    message: ToChild,
    refusal: Option<ModuleRefusal>,
    answer: &(KeyShare, Secret),
) -> Option<ToParent> {
    Some(match conversation.handle_with(pad, message, &mut |_| Ok(answer.clone())).ok()? {
        ChildStep::Reply(reply) => reply,
        ChildStep::Install(installation) => {
            let reply;
            (*pad, reply) = installation.finish(refusal);
            reply
        }
    })
}

/// Returns a message to the child, and an outsider's alterations of it. A probe is not authenticated at all, so it can
/// be made to ask about any generation.
fn variants_down(message: &ToChild) -> Vec<ToChild> {
    match message.clone() {
        ToChild::Probe { generation, nonce } => {
            (0..5).chain([generation, u32::MAX]).map(|generation| ToChild::Probe { generation, nonce }).collect()
        }
        ToChild::Offer { offer, nonce, mac } => {
            let later = Offer { generation: offer.generation + 1, ..offer.clone() };
            let altered = Offer { body: [&offer.body[..], &[0]].concat().into(), ..offer.clone() };
            let offers = [offer, later, altered].map(|offer| ToChild::Offer { offer, nonce, mac });
            offers.into_iter().chain([ToChild::Commit { mac, escrow: Vec::new() }]).collect()
        }
        ToChild::Commit { mac, escrow } => {
            [escrow, vec!["other".into()]].map(|escrow| ToChild::Commit { mac, escrow }).into()
        }
    }
}

fn variants_up(message: &ToParent, other_share: &KeyShare) -> Vec<ToParent> {
    let (state, mac, tail_mac) = match message.clone() {
        ToParent::State { state, mac, tail_mac } => (state, mac, tail_mac),
        ToParent::Done { state, mac } => (state, mac, Some(mac)),
        ToParent::Accept { nonce, mac, share } => {
            let other = share.as_ref().map(|_| other_share.clone());
            return [share, other, None].map(|share| ToParent::Accept { nonce, mac, share }).into();
        }
    };
    let places = [state.generation + 1, 0, state.generation].map(|generation| PadState { generation, ..state.clone() });
    let spoilt = ToParent::State { state: state.clone(), mac: FixedBytes([0; 32]), tail_mac };
    places
        .into_iter()
        .flat_map(|state| [ToParent::State { state: state.clone(), mac, tail_mac }, ToParent::Done { state, mac }])
        .chain([spoilt])
        .collect()
}

fn body(generation: u32, module: &Layer) -> Option<OfferBody> {
    let (signed_package, successions, refill) = Default::default();
    Some(OfferBody { node: NODE, generation, module: module.clone(), signed_package, successions, refill })
}

fn fresh_pad(generation: u32) -> LinkPad {
    /// Entropy from a fixed seed.
    struct Seeded(fastrand::Rng);

    impl Entropy for Seeded {
        fn fill(&mut self, bytes: &mut [u8]) {
            self.0.fill(bytes);
        }
    }

    LinkPad::new(Pad::generate(4096, &mut Seeded(fastrand::Rng::with_seed(1))).advanced_to(generation).unwrap())
}
