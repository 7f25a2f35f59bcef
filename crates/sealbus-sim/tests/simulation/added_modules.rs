//! A run whose stack has added modules, with stand-ins for the sandbox.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use sealbus_crypto::batch::Batch;
use sealbus_crypto::module::{
    Authenticator, Failure, Filter, Kind, Library, LoadError, Module, Parameters, RunningFilter, Signer,
};
use sealbus_crypto::stack::Layer;
use sealbus_crypto::{Digest, Secret, SigningKeys, Stack, SystemEntropy, digest};
use sealbus_model::{NodeId, RunId, ViewId};
use sealbus_proto::publish::{PublishError, PublisherRun, SigningContext};
use sealbus_proto::wire::management::ToAuthority;
use sealbus_proto::wire::snapshot::Snapshot;

use crate::*;

/// A fake module library, filter and authenticator in one. It counts the times that it is loaded or asked to verify. As
/// a filter it fails on empty events.
#[derive(Clone, Default)]
struct FakeModule(Arc<AtomicU32>);

impl Library for FakeModule {
    fn load(&self, hash: &Digest, _: &Parameters) -> Result<Module, LoadError> {
        self.0.fetch_add(1, SeqCst);
        let module = Arc::new(self.clone());
        Ok(if *hash == hash_of(Kind::Filtering) { Module::Filter(module) } else { Module::Authenticator(module) })
    }
}

impl Filter for FakeModule {
    fn start(&self) -> Box<dyn RunningFilter> {
        Box::new(self.clone())
    }
}

impl RunningFilter for FakeModule {
    fn passes(&mut self, event: &Event) -> Result<bool, Failure> {
        if event.content().is_empty() { Err(Failure::Module) } else { Ok(true) }
    }
}

impl Authenticator for FakeModule {
    fn with_seed(&self, _: &Secret) -> Result<Box<dyn Signer>, Failure> {
        Ok(Box::new(self.clone()))
    }

    fn verify(&self, _: &[u8], _: &[u8], _: &[u8]) -> Result<(), Failure> {
        self.0.fetch_add(1, SeqCst);
        Ok(())
    }
}

impl Signer for FakeModule {
    fn public_key(&self) -> Vec<u8> {
        b"key".to_vec()
    }

    fn sign(&self, _: &[u8]) -> Result<Vec<u8>, Failure> {
        Ok(b"proof".to_vec())
    }
}

fn hash_of(kind: Kind) -> Digest {
    digest(&[kind.to_string().as_bytes()])
}

/// A publisher's run whose stack is about to gain a module.
struct Run {
    machine: PublisherRun,
    signing_context: SigningContext,
    keys: SigningKeys,
    library: FakeModule,
    /// The next policy, which the run has not been given.
    next: Snapshot,
}

impl Run {
    fn about_to_add(kind: Kind) -> Self {
        let mut next = populated(1, &StreamOptions::default()).snapshot("meter").clone();
        let (keys, library) = (SigningKeys::generate(&mut SystemEntropy), FakeModule::default());
        next.config.streams[0].publish.as_mut().unwrap().signing_keys = Some(keys.id());
        let signing_context = SigningContext::new(keys.clone(), Some(Arc::new(library.clone())));
        let (node, run, stream) =
            (NodeId::from_bytes([1; 16]), RunId::from_bytes([2; 16]), next.config.streams[0].stream.id);
        let mut machine =
            PublisherRun::begin(node, signing_context.clone(), run, stream, (&next, None), next.issued_at).unwrap();
        machine.start(&mut Default::default(), next.issued_at);
        let mut layers = Stack::default().layers().to_vec();
        layers.insert(
            if kind == Kind::Filtering { 0 } else { 2 },
            Layer { hash: Some(hash_of(kind)), ..Layer::built_in("added", kind) },
        );
        let access = &mut next.config.streams[0];
        (access.stream.policy, access.publish.as_mut().unwrap().stack) =
            (access.stream.policy + 1, layers.try_into().unwrap());
        Self { machine, signing_context, keys, library, next }
    }

    fn publish(&mut self, content: &'static str) -> Result<(), PublishError> {
        self.machine.publish(Event::opaque(content).unwrap(), self.next.issued_at)
    }

    fn update(&mut self) {
        self.machine.update(&self.next, self.next.issued_at);
    }

    fn prepare(&self) -> Vec<ToAuthority> {
        let stream = self.next.config.streams[0].stream.id;
        assert!(self.signing_context.prepare(&self.next, stream));
        self.signing_context.keys_to_register(&self.next, stream)
    }

    fn end(&mut self) -> Vec<Batch> {
        self.machine.end(self.next.issued_at);
        let relay = self.next.config.streams[0].paths[0].relay();
        std::iter::from_fn(|| self.machine.poll_send(relay, self.next.issued_at))
            .map(|batch| Batch::decode(batch).unwrap())
            .collect()
    }
}

#[test]
fn a_run_stops_using_its_old_key_at_once_and_waits_for_its_module_and_for_its_key_to_be_known() {
    let mut run = Run::about_to_add(Kind::Authentication);
    run.update();
    assert_eq!(run.library.0.load(SeqCst), 0, "taking up a snapshot must never wait for a module");
    assert!(!run.machine.has_room() && matches!(run.publish("x"), Err(PublishError::Module(_))));
    let [ToAuthority::ModuleKey { name, key, .. }] = &run.prepare()[..] else { panic!() };
    run.update();
    assert!(!run.machine.has_room());
    let rights = run.next.config.streams[0].publish.as_mut().unwrap();
    rights.registered_keys.insert(*name, digest(&[key]));
    let stack = rights.stack.clone();
    run.update();
    run.publish("x").unwrap();

    let (batch, mut keys) = (run.end().pop().unwrap(), run.keys.public());
    keys.added.insert(*name, key.clone());
    let authenticators = run.next.modules(Some(Arc::new(run.library.clone()))).authenticators(&stack).unwrap();
    let mut altered = batch.encoded().to_vec();
    let proof = altered.windows(5).position(|window| window == b"proof").unwrap();
    altered[proof] ^= 1;
    run.library.0.store(0, SeqCst);
    assert!(Batch::decode(altered.into()).unwrap().verify(&keys, &authenticators).is_err());
    assert_eq!(run.library.0.load(SeqCst), 0, "a relay's bytes must not reach an added module");
    assert!(batch.verify(&keys, &authenticators).is_ok() && run.library.0.load(SeqCst) == 1);
}

#[test]
fn an_event_that_a_filter_fails_on_is_numbered_and_signed_as_lost() {
    let mut run = Run::about_to_add(Kind::Filtering);
    run.prepare();
    run.update();
    ["a", "b", "", "c"].into_iter().for_each(|content| run.publish(content).unwrap());
    assert_eq!((run.machine.lost_events(), run.machine.first_loss()), (1, Some(2)));
    let batches = run.end();
    let chunks = batches
        .iter()
        .flat_map(Batch::chunks)
        .filter(|chunk| chunk.header().view == ViewId::FULL && chunk.header().count > 0);
    let seen: Vec<_> = chunks.map(|chunk| (chunk.header().first..chunk.header().end(), chunk.is_lost())).collect();
    assert_eq!(seen, [(0..2, false), (2..3, true), (3..4, false)]);
}

#[test]
fn events_held_in_an_outage_wait_for_the_module_of_a_new_policy() {
    let mut run = Run::about_to_add(Kind::Filtering);
    let (access, now) = (&run.next.config.streams[0], run.next.issued_at);
    let (relay, policy) = (access.paths[0].relay(), access.stream.policy);
    run.machine.handle_disconnected(relay, now);
    run.publish("x").unwrap();
    run.update();
    run.machine.handle_connected(relay);
    assert_eq!(std::iter::from_fn(|| run.machine.poll_send(relay, now)).count(), 1, "only the run's first batch");
    assert!(run.machine.blocking_module().is_some() && !run.machine.may_end(now));
    run.prepare();
    run.update();
    let with_events = run.end().into_iter().filter(|batch| batch.chunks().any(|chunk| chunk.header().count > 0));
    assert_eq!(Vec::from_iter(with_events.map(|batch| batch.header().policy)), [policy]);
}
