//! A compiled module, and calls to it that are held to its policy.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use sealbus_crypto::module::{Misbehaviour, Package};
use sealbus_crypto::{Digest, Secret, digest};
use zeroize::Zeroizing;

use crate::instance::{self, Instance, Operation, Request};
use crate::reply::Reply;
use crate::{Defect, Policy};

/// Bytes in each half of a generated key.
const MAX_KEY_BYTES: usize = 16 << 10;
/// The most signing keys that are cached, since making one can take seconds. Past this many, all are dropped.
const MAX_CACHED_KEYS: usize = 256;

/// A function that is told a module's name and its fault.
pub(crate) type AlarmHandler = Arc<dyn Fn(&str, Misbehaviour) + Send + Sync>;

/// A package's compiled code and parsed policy.
pub(crate) struct Program {
    pub(crate) policy: Policy,
    code: wasmtime::Module,
    key_generator: Option<wasmtime::Module>,
    pub(crate) alarm: AlarmHandler,
    signing_keys: Mutex<BTreeMap<Digest, Result<KeyPair, Misbehaviour>>>,
}

/// The two halves of a module's key, which are equal if the algorithm is symmetric.
#[derive(Clone, PartialEq)]
pub(crate) struct KeyPair {
    pub(crate) sender: Zeroizing<Vec<u8>>,
    pub(crate) receiver: Zeroizing<Vec<u8>>,
}

impl Program {
    pub(crate) fn compile(package: &Package, alarm: AlarmHandler) -> Result<Self, Defect> {
        let policy = Policy::parse(&package.policy)?;
        let code = instance::compile(&package.code, policy.limits)?;
        let key_generator = match (&policy.key_generator, package.key_generator.is_empty()) {
            (None, true) => None,
            (None, false) => return Err(Defect::Policy("it does not name the key generator".into())),
            (Some(_), true) => Some(code.clone()),
            (Some(_), false) => Some(instance::compile(&package.key_generator, policy.limits)?),
        };
        Ok(Self { policy, code, key_generator, alarm, signing_keys: Mutex::default() })
    }

    /// Derives a key from `seed`. A module with no generator of its own gets `sizes.key` pseudorandom bytes.
    pub(crate) fn generate_key(&self, parameters: &[u8], seed: &Secret) -> Result<KeyPair, Misbehaviour> {
        let random = seed.stretch("sealbus/v1/module-key", self.policy.sizes.key);
        let Some(generator) = &self.key_generator else {
            return Ok(KeyPair { sender: random.clone(), receiver: random });
        };
        let limits = self.policy.limits;
        let mut instance = Instance::start(generator, limits).map_err(|_| Misbehaviour::Unloadable)?;
        let request = Request { parameters, random: &random, ..Request::default() };
        let fuel = limits.key_generator_fuel.unwrap_or(limits.fuel);
        let location = instance.call(Operation::GenerateKey, request, 2 * MAX_KEY_BYTES, fuel)?;
        match instance.read(location)? {
            Reply { verdict: false, .. } => Err(Misbehaviour::Refused),
            Reply { data, extra, .. } if data.len().max(extra.len()) > MAX_KEY_BYTES => Err(Misbehaviour::BadReply),
            Reply { data, extra, .. } => Ok(KeyPair { sender: data.to_vec().into(), receiver: extra.to_vec().into() }),
        }
    }

    /// Like [`Self::generate_key`], but cached.
    pub(crate) fn signing_key(&self, parameters: &[u8], seed: &Secret) -> Result<KeyPair, Misbehaviour> {
        let name = digest(&[seed.expose(), parameters]);
        let mut cached = self.signing_keys.lock();
        if cached.len() >= MAX_CACHED_KEYS {
            cached.clear();
        }
        cached.entry(name).or_insert_with(|| self.generate_key(parameters, seed)).clone()
    }
}

/// A handle through which one user calls a program. Its instance is made when it is first needed, and again after a
/// call fails inside the sandbox.
pub(crate) struct Invoker {
    pub(crate) program: Arc<Program>,
    instance: Option<Instance>,
}

impl Invoker {
    pub(crate) fn new(program: &Arc<Program>) -> Self {
        Self { program: program.clone(), instance: None }
    }

    /// Makes one call, within the fuel and the reply size that the policy allows.
    pub(crate) fn call(&mut self, operation: Operation, request: Request<'_>) -> Result<Reply<'_>, Misbehaviour> {
        let Policy { sizes, limits, .. } = self.program.policy;
        let length = request.data.len();
        let reply_capacity = match operation {
            Operation::Forward => sizes.max_output(length),
            Operation::Reverse => length,
            Operation::Sign => sizes.proof,
            Operation::Filter => sizes.state,
            Operation::Verify | Operation::GenerateKey => 0,
        };
        let mut instance = match self.instance.take() {
            Some(instance) => instance,
            None => Instance::start(&self.program.code, limits).map_err(|_| Misbehaviour::Unloadable)?,
        };
        let fuel = limits.fuel + limits.fuel_per_byte * (length + request.state.len()) as u64;
        let location = instance.call(operation, request, reply_capacity, fuel)?;
        let is_rejection = location.is_rejection();
        let reply = self.instance.insert(instance).read(location)?;
        match operation {
            Operation::Forward | Operation::Sign if !reply.verdict => Err(Misbehaviour::Refused),
            Operation::Filter if is_rejection => Err(Misbehaviour::Refused),
            Operation::Forward if reply.data.len() < length => Err(Misbehaviour::BadReply),
            Operation::Sign if reply.data.is_empty() => Err(Misbehaviour::BadReply),
            _ => Ok(reply),
        }
    }
}
