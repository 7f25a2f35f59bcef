//! The tests that a module must pass before it is used.

use std::sync::Arc;

use parking_lot::Mutex;
use sealbus_crypto::module::{Failure, Misbehaviour, Module, ModuleSummary, Package, Parameters, Stage};
use sealbus_crypto::{Secret, SystemEntropy};
use sealbus_model::Event;

use crate::instance::{self, Operation, Request};
use crate::policy::{Limits, Vector};
use crate::program::{Invoker, Program};
use crate::{Defect, adapters};

/// Lengths on either side of common block sizes, and that of a full chunk.
const TRIAL_LENGTHS: [usize; 6] = [1, 16, 63, 200, 128 << 10, 17];

/// Compiles and starts the code under the default limits, which is all that can be checked without a policy.
pub fn check_code(code: &[u8]) -> Result<(), Defect> {
    instance::compile(code, Limits::default()).map(drop)
}

/// Compiles a package, and checks it against its vectors and with fresh keys.
pub fn vet(package: &Package) -> Result<ModuleSummary, Defect> {
    vet_with_parameters(package, &Parameters::default())
}

/// Like [`vet`], with `parameters` in place of the policy's defaults.
pub fn vet_with_parameters(package: &Package, parameters: &Parameters) -> Result<ModuleSummary, Defect> {
    let last_alarm = Arc::new(Mutex::new(None));
    let record = last_alarm.clone();
    let program = Arc::new(Program::compile(package, Arc::new(move |_, cause| *record.lock() = Some(cause)))?);
    check_vectors(&program)?;
    trial(&adapters::adapt(&program, parameters))
        .map_err(|cause| Defect::Trial(last_alarm.lock().map_or(cause.to_owned(), describe_fault)))?;
    Ok(program.policy.summary())
}

/// Runs each test vector on a fresh instance, and then twice on an instance that has run all the earlier ones.
pub(crate) fn check_vectors(program: &Arc<Program>) -> Result<(), Defect> {
    let mut reused = Invoker::new(program);
    for (number, vector) in (1..).zip(&program.policy.vectors) {
        let checked = check_vector(&mut Invoker::new(program), vector).and_then(|()| {
            (0..2).try_for_each(|_| check_vector(&mut reused, vector)).map_err(|cause| format!("on reuse, {cause}"))
        });
        checked.map_err(|cause| Defect::Vector { number, cause })?;
    }
    Ok(())
}

fn check_vector(invoker: &mut Invoker, vector: &Vector) -> Result<(), String> {
    let policy = &invoker.program.policy;
    let (parameters, stage) = (policy.encode_parameters(&vector.parameters), policy.kind.stage());
    let (input, output) = (&vector.data.0[..], &vector.output.0[..]);
    let sending = Request {
        parameters: &parameters,
        key: &vector.key.0,
        nonce: &vector.nonce.0,
        random: &vector.random.0,
        context: &vector.context.0,
        state: &vector.state.0,
        data: input,
        extra: &[],
    };
    let receiving = Request { key: &vector.receiver_key.as_ref().unwrap_or(&vector.key).0, random: &[], ..sending };
    let mut expect = |operation, request, what: &str, verdict: bool, expected: &[u8]| {
        let reply = invoker.call(operation, request).map_err(describe_fault)?;
        match if stage == Stage::Events { reply.state } else { reply.data } {
            _ if reply.verdict != verdict => Err(format!("{what} gave the verdict {}", reply.verdict)),
            got if got != expected => Err(format!("{what} gave {:.128}", hex::encode(got))),
            _ => Ok(()),
        }
    };
    match stage {
        Stage::Events => expect(Operation::Filter, sending, "the filter", vector.passes == Some(true), output),
        Stage::Chunks => {
            expect(Operation::Forward, sending, "forward", true, output)?;
            expect(Operation::Reverse, Request { data: output, ..receiving }, "reverse", true, input)
        }
        Stage::Batches => {
            expect(Operation::Sign, sending, "sign", true, output)?;
            expect(Operation::Verify, Request { extra: output, ..receiving }, "verify", true, &[])
        }
    }
}

/// Tries the module with a fresh key. A filter must run, a transform must undo itself, and an authenticator must accept
/// its own proof and reject an altered one.
fn trial(module: &Module) -> Result<(), &'static str> {
    let key = Secret::generate(&mut SystemEntropy);
    let sample = |length: usize| (0..length).map(|index| index as u8).collect::<Vec<u8>>();
    match module {
        Module::Filter(filter) => {
            filter.start().passes(&Event::json("{}").expect("it is JSON")).map(drop).map_err(|_| "it failed")
        }
        Module::Transform(transform) => {
            let (mut sender, mut receiver) = (transform.with_key(&key), transform.with_key(&key));
            for (nonce, length) in (0..).zip(TRIAL_LENGTHS) {
                let mut data = sample(length);
                let undone = sender
                    .forward(nonce, b"trial", &mut data)
                    .and_then(|()| receiver.reverse(nonce, b"trial", &mut data));
                undone.ok().filter(|()| data == sample(length)).ok_or("reverse does not undo forward")?;
            }
            Ok(())
        }
        Module::Authenticator(authenticator) => {
            let signer = authenticator.with_seed(&key).map_err(|_| "it made no key")?;
            let mut proof = signer.sign(&sample(160)).map_err(|_| "it made no proof")?;
            let verify = |proof: &[u8]| authenticator.verify(&signer.public_key(), &sample(160), proof);
            verify(&proof).map_err(|_| "it rejects its own proof")?;
            proof.iter_mut().for_each(|byte| *byte ^= 1);
            (verify(&proof) == Err(Failure::NotAuthentic)).then_some(()).ok_or("it accepts an altered proof")
        }
    }
}

/// Says what the module did, and names the setting that may help.
fn describe_fault(cause: Misbehaviour) -> String {
    match cause {
        Misbehaviour::OutOfFuel => format!("it {cause} (see `limits.fuel` and `limits.fuel_per_byte`)"),
        Misbehaviour::OutOfMemory => format!("it {cause} (see `limits.memory_mib`)"),
        Misbehaviour::Refused => format!("it {cause} (check its parameters, and `sizes`)"),
        _ => format!("it {cause}"),
    }
}
