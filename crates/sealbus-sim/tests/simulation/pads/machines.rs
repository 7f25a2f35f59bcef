//! The real machines behind a table, so that a state is a few numbers and each step's cryptography runs once.

use std::collections::HashMap;
use std::hash::Hash;

use sealbus_crypto::stack::Layer;
use sealbus_crypto::{Entropy, Pad};
use sealbus_model::{FixedBytes, NodeId};
use sealbus_proto::pad::{ChildStep, ChildTalk, ParentLink, ParentTalk, Wish};
use sealbus_proto::wire::enrol::LinkPad;
use sealbus_proto::wire::pad::{Body, ModuleRefusal, Offer, Place, ToChild, ToParent};

const NODE: NodeId = NodeId::from_bytes([1; 16]);

pub(super) type Id = usize;

pub(super) struct Table<T>(Vec<T>, HashMap<T, Id>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(Vec::new(), HashMap::new())
    }
}

impl<T: Clone + Eq + Hash> Table<T> {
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

/// What one end has saved, and what it only remembers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct End {
    pub(super) saved: Id,
    pub(super) talk: Id,
}

/// An end after a message that it did not reject, and its reply.
pub(super) type Step = (End, Option<Id>);

#[derive(Default)]
pub(super) struct Machines {
    pub(super) parents: Table<ParentLink>,
    pub(super) children: Table<LinkPad>,
    parent_talks: Table<ParentTalk>,
    child_talks: Table<ChildTalk>,
    down: Table<ToChild>,
    up: Table<ToParent>,
    parent_steps: HashMap<(End, Id), Vec<Step>>,
    child_steps: HashMap<(End, Id), Vec<Step>>,
    recoveries: HashMap<(Id, Id), bool>,
}

impl Machines {
    pub(super) fn first_parent(&mut self) -> Id {
        self.parents.id(ParentLink::new(fresh_pad()))
    }

    pub(super) fn first_child(&mut self) -> Id {
        self.children.id(fresh_pad())
    }

    pub(super) fn wish(&mut self, parent: Id, wish: Wish) -> Id {
        let mut link = self.parents.get(parent).clone();
        link.wish_for(wish);
        self.parents.id(link)
    }

    /// The conversation, and its probe.
    pub(super) fn open_parent_talk(&mut self, parent: Id, nonce: u8) -> (Id, Id) {
        let (talk, probe) = ParentTalk::open(NODE, self.parents.get(parent), FixedBytes([nonce; 16]));
        (self.parent_talks.id(talk), self.down.id(probe))
    }

    pub(super) fn open_child_talk(&mut self, nonce: u8) -> Id {
        self.child_talks.id(ChildTalk::new(NODE, FixedBytes([nonce; 16])))
    }

    pub(super) fn offer_in(&self, message: Id) -> Option<&Offer> {
        if let ToChild::Offer { offer, .. } = self.down.get(message) { Some(offer) } else { None }
    }

    /// All that can come of this message at the parent, as it was sent or as an outsider alters it.
    pub(super) fn parent_steps(&mut self, end: End, message: Id) -> &[Step] {
        self.parent_steps.entry((end, message)).or_insert_with(|| {
            let step = |message: ToParent| {
                let mut link = self.parents.get(end.saved).clone();
                let (reply, _) = self.parent_talks.get(end.talk).handle(&mut link, &message, &body).ok()?;
                Some((End { saved: self.parents.id(link), ..end }, reply.map(|reply| self.down.id(reply))))
            };
            variants_up(self.up.get(message)).into_iter().filter_map(step).collect()
        })
    }

    /// Likewise at the child, which may also find that it must refuse the module.
    pub(super) fn child_steps(&mut self, end: End, message: Id) -> &[Step] {
        self.child_steps.entry((end, message)).or_insert_with(|| {
            let step = |(message, refusal)| {
                let (mut talk, mut pad) =
                    (self.child_talks.get(end.talk).clone(), self.children.get(end.saved).clone());
                let reply = child_step(&mut talk, &mut pad, message, refusal)?;
                Some((End { saved: self.children.id(pad), talk: self.child_talks.id(talk) }, Some(self.up.id(reply))))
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
            for nonce in (200..204).map(|round| FixedBytes([round; 16])) {
                let (talk, probe) = ParentTalk::open(NODE, &parent, nonce);
                let (mut child_talk, mut next) = (ChildTalk::new(NODE, nonce), Some(probe));
                while let Some(reply) = next.and_then(|message| child_step(&mut child_talk, &mut child, message, None))
                {
                    next = talk.handle(&mut parent, &reply, &body).ok().and_then(|(next, _)| next);
                }
            }
            parent.admits(child.pad.generation()) && parent.current.keys() == child.keys()
        })
    }
}

fn child_step(
    talk: &mut ChildTalk,
    pad: &mut LinkPad,
    message: ToChild,
    refusal: Option<ModuleRefusal>,
) -> Option<ToParent> {
    Some(match talk.handle(pad, message).ok()? {
        ChildStep::Reply(reply) => reply,
        ChildStep::Install(installation) => {
            let reply;
            (*pad, reply) = installation.finish(refusal);
            reply
        }
    })
}

/// A probe is not authenticated at all, so an outsider can make it ask about any generation.
fn variants_down(message: &ToChild) -> Vec<ToChild> {
    match message.clone() {
        ToChild::Probe { nonce, .. } => (0..5).map(|generation| ToChild::Probe { generation, nonce }).collect(),
        ToChild::Offer { offer, nonce, mac } => {
            let later = Offer { generation: offer.generation + 1, ..offer.clone() };
            let altered = Offer { body: [&offer.body[..], &[0]].concat().into(), ..offer.clone() };
            let offers = [offer, later, altered].map(|offer| ToChild::Offer { offer, nonce, mac });
            offers.into_iter().chain([ToChild::Commit { mac }]).collect()
        }
        commit => vec![commit],
    }
}

fn variants_up(message: &ToParent) -> Vec<ToParent> {
    let (ToParent::Standing { place, mac } | ToParent::Done { place, mac }) = message.clone() else {
        return vec![message.clone()];
    };
    let places = [place.generation + 1, 0, place.generation].map(|generation| Place { generation, ..place.clone() });
    places
        .into_iter()
        .flat_map(|place| [ToParent::Standing { place: place.clone(), mac }, ToParent::Done { place, mac }])
        .collect()
}

fn body(generation: u32, module: &Layer) -> Option<Body> {
    Some(Body { node: NODE, generation, module: module.clone(), parcel: None, successions: Vec::new() })
}

fn fresh_pad() -> LinkPad {
    struct Seeded(fastrand::Rng);

    impl Entropy for Seeded {
        fn fill(&mut self, bytes: &mut [u8]) {
            self.0.fill(bytes);
        }
    }

    LinkPad::new(Pad::generate(4096, &mut Seeded(fastrand::Rng::with_seed(1))))
}
