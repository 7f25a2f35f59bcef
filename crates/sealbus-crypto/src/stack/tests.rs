//! Tests of how stacks are parsed, completed and refused.

use super::*;

fn resolved(text: &str) -> Result<String, String> {
    let stack = text.parse::<StackRequest>().and_then(|request| request.resolve(&()));
    stack.map(|stack| stack.to_string()).map_err(|error| error.to_string())
}

#[test]
fn every_stack_ends_in_a_cipher_and_an_authenticator() {
    for (asked, given) in [
        ("ed25519", "pad,aes-256-gcm,ed25519"),
        ("ChaCha20-Poly1305", "chacha20-poly1305,ed25519"),
        ("pad:to=64, ml-dsa-65", "pad:to=64,aes-256-gcm,ml-dsa-65"),
        (r#"deadband:field="a,b":by=1"#, r#"deadband:by=1:field="a,b",pad,aes-256-gcm,ed25519"#),
        ("on-change:field=a,on-change:field=b", "on-change:field=a,on-change:field=b,pad,aes-256-gcm,ed25519"),
    ] {
        assert_eq!(resolved(asked).as_deref(), Ok(given));
    }
    assert_eq!(StackRequest::default().resolve(&()), Ok(Stack::default()));
}

#[test]
fn a_wrong_stack_is_refused_with_the_reason() {
    for (asked, reason) in [
        ("none", "no module \"none\""),
        ("pad,", "no module \"\""),
        ("ed25519,aes-256-gcm", "aes-256-gcm (encryption) must come before ed25519"),
        ("aes-256-gcm,pad", "pad (obfuscation) must come before aes-256-gcm"),
        ("pad,on-change", "on-change (filtering) must come before pad"),
        ("pad,pad:to=8", "named twice"),
        ("pad:to=1", "from 2 to 65536"),
        ("pad:256", "NAME=VALUE"),
        ("pad:to=8:to=9", "given twice"),
        ("pad:size=8", "only to"),
        ("ed25519:bits=8", "no parameters"),
        ("deadband:field=a:by=NaN", "positive step"),
        ("on-change:field=$topic", "path of one field"),
    ] {
        let error = resolved(asked).unwrap_err();
        assert!(error.contains(reason), "{asked}: {error}");
    }
}

#[test]
fn an_added_module_cannot_stand_in_for_the_built_in_ones() {
    let added = |layer: &Layer| Layer { hash: Some(crate::digest(&[])), ..layer.clone() };
    let [_, cipher, signature] = &Stack::default().layers().to_vec()[..] else { panic!() };
    for layers in [vec![], vec![added(cipher), signature.clone()], vec![cipher.clone(), added(signature)]] {
        assert_eq!(Stack::try_from(layers), Err(StackError::Unsealed));
    }
}
