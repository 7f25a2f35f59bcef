//! The three module traits, implemented over a sandboxed program. The host owns nonces, randomness and state.

use std::sync::Arc;

use parking_lot::Mutex;
use sealbus_crypto::module::{
    Authenticator, Failure, Filter, KeyedTransform, Misbehaviour, Module, Parameters, RunningFilter, Signer, Stage,
    Transform,
};
use sealbus_crypto::{Entropy, Secret, SystemEntropy};
use sealbus_model::Event;

use crate::instance::{Operation, Request};
use crate::program::{Invoker, KeyPair, Program};

/// Wraps a program in the trait that its kind calls for.
pub(crate) fn adapt(program: &Arc<Program>, parameters: &Parameters) -> Module {
    let module =
        SandboxedModule { program: program.clone(), parameters: program.policy.encode_parameters(parameters).into() };
    match program.policy.kind.stage() {
        Stage::Events => Module::Filter(Arc::new(module)),
        Stage::Chunks => Module::Transform(Arc::new(module)),
        Stage::Batches => {
            Module::Authenticator(Arc::new(SandboxedAuthenticator { invoker: Invoker::new(program).into(), module }))
        }
    }
}

/// A program with its encoded parameters.
#[derive(Clone)]
struct SandboxedModule {
    program: Arc<Program>,
    parameters: Arc<[u8]>,
}

impl SandboxedModule {
    fn request<'a>(&'a self, data: &'a [u8]) -> Request<'a> {
        Request { parameters: &self.parameters, data, ..Request::default() }
    }

    fn random(&self) -> Vec<u8> {
        let mut random = vec![0; self.program.policy.sizes.random];
        if !random.is_empty() {
            SystemEntropy.fill(&mut random);
        }
        random
    }

    /// Raises the alarm, and returns the error for the caller.
    fn fail(&self, misbehaviour: Misbehaviour) -> Failure {
        (self.program.alarm)(&self.program.policy.name, misbehaviour);
        Failure::Module
    }
}

impl Filter for SandboxedModule {
    fn start(&self) -> Box<dyn RunningFilter> {
        Box::new(SandboxedFilter { module: self.clone(), invoker: Invoker::new(&self.program), state: Vec::new() })
    }
}

/// A running filter, with the state that the host keeps between its calls.
struct SandboxedFilter {
    module: SandboxedModule,
    invoker: Invoker,
    state: Vec<u8>,
}

impl RunningFilter for SandboxedFilter {
    fn passes(&mut self, event: &Event) -> Result<bool, Failure> {
        let time = event.time().map(|time| time.unix_nanos().to_be_bytes());
        let request = Request {
            context: time.as_ref().map_or(&[], |time| time),
            state: &self.state,
            extra: event.topic().unwrap_or_default().as_bytes(),
            ..self.module.request(event.content())
        };
        let reply = self.invoker.call(Operation::Filter, request).map_err(|cause| self.module.fail(cause))?;
        reply.state.clone_into(&mut self.state);
        Ok(reply.verdict)
    }
}

impl Transform for SandboxedModule {
    fn max_output(&self, length: usize) -> usize {
        self.program.policy.sizes.max_output(length)
    }

    fn with_key(&self, key: &Secret) -> Box<dyn KeyedTransform> {
        Box::new(SandboxedTransform {
            keys: self.program.generate_key(&self.parameters, key),
            module: self.clone(),
            invoker: Invoker::new(&self.program),
            nonce: vec![0; self.program.policy.sizes.nonce],
        })
    }
}

/// A transform with its keys.
struct SandboxedTransform {
    module: SandboxedModule,
    invoker: Invoker,
    /// The generated keys. A failure to generate them is reported on each call.
    keys: Result<KeyPair, Misbehaviour>,
    nonce: Vec<u8>,
}

impl SandboxedTransform {
    fn apply(&mut self, operation: Operation, nonce: u64, context: &[u8], data: &mut Vec<u8>) -> Result<(), Failure> {
        let keys = self.keys.as_ref().map_err(|cause| self.module.fail(*cause))?;
        if let Some(counter) = self.nonce.last_chunk_mut() {
            *counter = nonce.to_be_bytes();
        }
        let (key, random) = match operation {
            Operation::Forward => (&keys.sender, self.module.random()),
            _ => (&keys.receiver, Vec::new()),
        };
        let request = Request { key, nonce: &self.nonce, random: &random, context, ..self.module.request(data) };
        let reply = self.invoker.call(operation, request).map_err(|cause| self.module.fail(cause))?;
        reply.data.clone_into(data);
        if reply.verdict { Ok(()) } else { Err(Failure::NotAuthentic) }
    }
}

impl KeyedTransform for SandboxedTransform {
    fn forward(&mut self, nonce: u64, context: &[u8], data: &mut Vec<u8>) -> Result<(), Failure> {
        self.apply(Operation::Forward, nonce, context, data)
    }

    fn reverse(&mut self, nonce: u64, context: &[u8], data: &mut Vec<u8>) -> Result<(), Failure> {
        self.apply(Operation::Reverse, nonce, context, data)
    }
}

/// An authenticator, with the instance that verifies proofs.
struct SandboxedAuthenticator {
    module: SandboxedModule,
    invoker: Mutex<Invoker>,
}

impl Authenticator for SandboxedAuthenticator {
    fn with_seed(&self, seed: &Secret) -> Result<Box<dyn Signer>, Failure> {
        let SandboxedModule { program, parameters } = &self.module;
        let keys = program.signing_key(parameters, seed).map_err(|cause| self.module.fail(cause))?;
        Ok(Box::new(SandboxedSigner { module: self.module.clone(), invoker: Invoker::new(program).into(), keys }))
    }

    fn verify(&self, public_key: &[u8], statement: &[u8], proof: &[u8]) -> Result<(), Failure> {
        if proof.len() > self.module.program.policy.sizes.proof {
            return Err(Failure::NotAuthentic);
        }
        let request = Request { key: public_key, extra: proof, ..self.module.request(statement) };
        let mut invoker = self.invoker.lock();
        let reply = invoker.call(Operation::Verify, request).map_err(|cause| self.module.fail(cause))?;
        if reply.verdict { Ok(()) } else { Err(Failure::NotAuthentic) }
    }
}

/// An authenticator with one publisher's keys.
struct SandboxedSigner {
    module: SandboxedModule,
    invoker: Mutex<Invoker>,
    keys: KeyPair,
}

impl Signer for SandboxedSigner {
    fn public_key(&self) -> Vec<u8> {
        self.keys.receiver.to_vec()
    }

    fn sign(&self, statement: &[u8]) -> Result<Vec<u8>, Failure> {
        let request =
            Request { key: &self.keys.sender, random: &self.module.random(), ..self.module.request(statement) };
        let mut invoker = self.invoker.lock();
        Ok(invoker.call(Operation::Sign, request).map_err(|cause| self.module.fail(cause))?.data.to_vec())
    }
}
