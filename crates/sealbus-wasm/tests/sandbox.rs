//! The shipped modules against their vectors, and modules that misbehave.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use sealbus_crypto::module::{Failure, Library, Misbehaviour, Module, Package, Parameters};
use sealbus_crypto::{Secret, SystemEntropy};
use sealbus_wasm::{Defect, ModuleCache, vet};

const POLICY: &str = include_str!("faulty.toml");

fn shipped(name: &str) -> Package {
    let read = |extension| {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../modules");
        fs::read(folder.join(format!("{name}.{extension}"))).unwrap().into()
    };
    Package { policy: read("toml"), code: read("wasm"), key_generator: Default::default() }
}

/// A transform that changes nothing, but runs `fault` on data that ends in `!!`.
fn faulty(fault: &str) -> Package {
    package(&include_str!("faulty.wat").replace("(nop)", fault), POLICY)
}

fn package(text: &str, policy: &str) -> Package {
    let code = wat::parse_str(text).unwrap().into();
    Package { policy: policy.to_owned().into(), code, key_generator: Default::default() }
}

fn load(package: &Package) -> (Module, Arc<Mutex<Vec<Misbehaviour>>>) {
    let alarms = Arc::new(Mutex::new(Vec::new()));
    let record = alarms.clone();
    let module_cache = ModuleCache::new(move |_, cause| record.lock().push(cause));
    module_cache.add(package.clone());
    (module_cache.load(&package.hash(), &Parameters::default()).unwrap(), alarms)
}

/// Each policy holds a published test vector, and names its source.
#[test]
fn the_shipped_modules_give_the_published_answers_and_no_others() {
    let names = "blowfish aes des triple-des one-time-pad-obf aes-obfuscation simple-auth rsa crc md5 sha-1 sha-512";
    for name in names.split(' ').chain(["example-chacha"]) {
        let mut package = shipped(name);
        let summary = vet(&package).unwrap_or_else(|defect| panic!("{name}: {defect}"));
        assert_eq!((summary.name.as_str(), summary.is_legacy), (name, name != "example-chacha"));

        let mut policy = package.policy.to_vec();
        let last_digit = policy.iter_mut().rfind(|byte| byte.is_ascii_hexdigit()).unwrap();
        *last_digit = if *last_digit == b'0' { b'1' } else { b'0' };
        package.policy = policy.into();
        assert!(matches!(vet(&package), Err(Defect::Vector { number: 1, .. })), "{name}");
    }
}

#[test]
fn the_largest_chunk_fits_each_transforms_limits_and_checks_notice_damage() {
    let checks = ["crc", "md5", "sha-1", "sha-512", "example-chacha"];
    for name in ["blowfish", "aes", "des", "triple-des", "one-time-pad-obf", "aes-obfuscation"].iter().chain(&checks) {
        let (Module::Transform(module), alarms) = load(&shipped(name)) else { panic!() };
        let mut keyed = module.with_key(&Secret::generate(&mut SystemEntropy));
        // Lengths that rise slowly are the worst case for an allocator that cannot give memory back.
        for length in [1 << 10, 100 << 10, 300 << 10, 600 << 10, 900 << 10, 1856 << 10] {
            let mut data = vec![7; length / (module.max_output(length) / length)];
            let plain = data.clone();
            let undone = keyed.forward(0, b"", &mut data).and_then(|()| keyed.reverse(0, b"", &mut data));
            assert!(undone.is_ok() && data == plain, "{name}, {length} bytes: {:?}", alarms.lock());
        }
        let mut data = b"some events".to_vec();
        keyed.forward(1, b"", &mut data).unwrap();
        data[0] ^= 1;
        let outcome = keyed.reverse(1, b"", &mut data);
        assert!(!checks.contains(name) || outcome == Err(Failure::NotAuthentic), "{name}");
    }
}

#[test]
fn a_module_that_misbehaves_later_costs_that_call_and_an_alarm() {
    for (fault, expected) in [
        ("(loop (br 0))", Misbehaviour::OutOfFuel),
        ("(loop (memory.fill (i32.const 0) (i32.const 0) (i32.const 4000000)) (br 0))", Misbehaviour::OutOfFuel),
        ("(unreachable)", Misbehaviour::Trapped),
        ("(call $descend)", Misbehaviour::Trapped),
        ("(i32.store (i32.const -4) (i32.const 1))", Misbehaviour::Trapped),
        ("(drop (memory.grow (i32.const 1000)))", Misbehaviour::OutOfMemory),
        ("(return (i32.const 0x7fffffff))", Misbehaviour::BadReply),
        ("(return (i32.const -3))", Misbehaviour::BadReply),
        ("(local.set $length (i32.const 5))", Misbehaviour::BadReply),
        ("(local.set $length (i32.const 1))", Misbehaviour::BadReply),
        ("(return (i32.const 13))", Misbehaviour::BadReply),
        ("(return (i32.const -1))", Misbehaviour::Refused),
    ] {
        let package = faulty(fault);
        vet(&package).unwrap();
        let (Module::Transform(module), alarms) = load(&package) else { panic!() };
        let mut keyed = module.with_key(&Secret::generate(&mut SystemEntropy));
        let mut forward = |last| keyed.forward(0, b"", &mut vec![1, 2, b'!', last]);
        assert_eq!([forward(b'.'), forward(b'!'), forward(b'.')], [Ok(()), Err(Failure::Module), Ok(())], "{fault}");
        assert_eq!(*alarms.lock(), [expected], "{fault}");
    }
}

#[test]
fn a_defective_package_is_refused_with_the_reason() {
    let code = include_str!("faulty.wat");
    let with_code = |from: &str, to: &str| package(&code.replacen(from, to, 1), POLICY);
    let with_policy = |from: &str, to: &str| package(code, &POLICY.replacen(from, to, 1));
    let with_bytes = |bytes: Vec<u8>| Package { code: bytes.into(), ..faulty("") };
    for (package, reason) in [
        (with_bytes(code.into()), "not a .wasm file"),
        (with_bytes(faulty("").code[..40].to_vec()), "malformed"),
        (with_bytes(vec![0; Package::MAX_CODE_BYTES + 1]), "too large"),
        (with_code("(module", r#"(module (import "env" "now" (func))"#), r#"imports "env.now""#),
        (with_code("(module", "(module (memory 1)"), "malformed"),
        (with_code("(module", "(module (func $spin (loop (br 0))) (start $spin)"), "on starting, it ran out of fuel"),
        (with_code("(module", "(module (table 100000 funcref)"), "more memory"),
        (with_code("\"memory\") 128", "\"memory\") 1024"), "more memory"),
        (with_code("\"call\"", "\"other\""), "does not export call"),
        (with_code("(result i32) (i32.const 1)", "(result i32) (i32.const 2)"), "version 2 of the ABI"),
        (with_code("(i32.const 1024)", "(i32.const -8)"), "vector 1: it gave a reply that is malformed"),
        (with_policy("output = \"0102\"", "output = \"0103\""), "vector 1: forward gave 0102"),
        (with_policy("kind", "sort"), "line 4: unknown field `sort`"),
        (with_policy("[[vectors]]", "[limits]\nmemory_mib = 65\n[[vectors]]"), "from 1 to 64"),
        (with_policy("\"0102\"", "\"012\""), "hexadecimal"),
    ] {
        let defect = vet(&package).unwrap_err().to_string();
        assert!(defect.contains(reason), "{reason}: {defect}");
    }
    let only_on_trial = code.replace("(i32.const 0x2121)", "(i32.const 0x0f0e)").replace("(nop)", "(unreachable)");
    assert_eq!(vet(&package(&only_on_trial, POLICY)), Err(Defect::Trial("it trapped".into())));
    let wearing_out = "(global.set $calls (i32.add (global.get $calls) (i32.const 1)))
                       (if (i32.gt_u (global.get $calls) (i32.const 2)) (then (unreachable)))";
    let defect = vet(&with_code(";; on every call", wearing_out)).unwrap_err();
    assert_eq!(defect, Defect::Vector { number: 1, cause: "on reuse, it trapped".into() });
}
