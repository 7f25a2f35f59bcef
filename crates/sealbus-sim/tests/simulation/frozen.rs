//! Messages as earlier releases sent them. `SEALBUS_FREEZE=NAME` adds this release's, in a folder that must be new.

use std::fs;
use std::path::Path;

use ciborium::Value;
use sealbus_sim::samples::{self, CODECS};

/// Whether `new` has all that `old` has. Later releases may add fields, but may not drop, rename or change one.
fn includes(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Map(new), Value::Map(old)) => {
            old.iter().all(|(key, old)| new.iter().any(|(other, new)| key == other && includes(new, old)))
        }
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| includes(new, old))
        }
        _ => new == old,
    }
}

/// Like `includes`, for encoded frames. Some frames have a byte before their CBOR.
fn says_all_of(new: &[u8], old: &[u8]) -> bool {
    let after = |skipped: usize| {
        let [new, old] = [new, old].map(|bytes| sealbus_proto::wire::decode::<Value>(&bytes[skipped..]));
        matches!((new, old), (Ok(new), Ok(old)) if includes(&new, &old))
    };
    new == old || after(0) || (new[0] == old[0] && after(1))
}

#[test]
fn every_frozen_message_is_still_understood_whole() {
    let frozen = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/frozen");
    if let Ok(release) = std::env::var("SEALBUS_FREEZE") {
        fs::create_dir(frozen.join(&release)).unwrap();
        samples::messages()
            .iter()
            .for_each(|(name, bytes)| fs::write(frozen.join(&release).join(name), bytes).unwrap());
    }
    let files = fs::read_dir(frozen).unwrap().flat_map(|release| fs::read_dir(release.unwrap().path()).unwrap());
    let mut unused: Vec<&str> = CODECS.iter().map(|(name, _)| *name).collect();
    for path in files.map(|file| file.unwrap().path()) {
        let kind = path.file_name().unwrap().to_str().unwrap().split('-').next().unwrap();
        let (old, (_, codec)) = (fs::read(&path).unwrap(), CODECS.iter().find(|(name, _)| *name == kind).unwrap());
        assert!(codec(old.clone().into()).is_some_and(|(_, new)| says_all_of(&new, &old)), "{}", path.display());
        unused.retain(|name| *name != kind);
    }
    assert_eq!(unused, [""; 0]);
}

#[test]
fn a_message_that_has_lost_a_field_is_told_from_one_that_has_gained_one() {
    let with = |names: &[&str]| {
        sealbus_proto::wire::encode(&Value::Map(names.iter().map(|name| ((*name).into(), Value::Null)).collect()))
    };
    assert!(says_all_of(&with(&["a", "b"]), &with(&["a"])) && !says_all_of(&with(&["a"]), &with(&["a", "b"])));
}
