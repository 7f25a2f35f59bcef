//! The built-in modules against published answers.

use super::*;
use crate::module::{Authenticator, Failure};
use crate::{Entropy, Secret, digest};

const ZERO_KEY: &str = "0000000000000000000000000000000000000000000000000000000000000000";

/// A source that always gives the same bytes, written in hexadecimal.
struct HexEntropy<'a>(&'a str);

impl Entropy for HexEntropy<'_> {
    fn fill(&mut self, bytes: &mut [u8]) {
        hex::decode_to_slice(self.0, bytes).unwrap();
    }
}

fn bytes(text: &str) -> Vec<u8> {
    hex::decode(text.replace('\n', "")).unwrap()
}

fn check_transform(module: &str, key: &str, nonce: u64, context: &str, plain: &str, sealed: &str) {
    let (name, parameters) = module.split_once(':').unwrap_or((module, ""));
    let Ok(Module::Transform(module)) = named(name).unwrap().with(&parameters.parse().unwrap()) else { panic!() };
    let (mut keyed, mut data) = (module.with_key(&Secret::generate(&mut HexEntropy(key))), bytes(plain));
    keyed.forward(nonce, &bytes(context), &mut data).unwrap();
    assert_eq!(hex::encode(&data), sealed);
    let mut altered = data.clone();
    *altered.last_mut().unwrap() ^= 1;
    assert_eq!(keyed.reverse(nonce, &bytes(context), &mut altered), Err(Failure::NotAuthentic));
    keyed.reverse(nonce, &bytes(context), &mut data).unwrap();
    assert_eq!(hex::encode(data), plain);
}

/// McGrew and Viega, "The Galois/Counter Mode of Operation", test case 14.
#[test]
fn aes_256_gcm() {
    let sealed = "cea7403d4d606b6e074ec5d3baf39d18d0d1c8a799996bf0265b98b5d48ab919";
    check_transform("aes-256-gcm", ZERO_KEY, 0, "", &ZERO_KEY[..32], sealed);
}

/// RFC 8452, appendix C.3.
#[test]
fn aes_256_gcm_siv() {
    let plain = "000000000000000000000000000000004db923dc793ee6497c76dcc03a98e108";
    let sealed = "f3f80f2cf0cb2dd9c5984fcda908456cc537703b5ba70324a6793a7bf218d3eaffffffff000000000000000000000000";
    check_transform("aes-256-gcm-siv", ZERO_KEY, 0, "", plain, sealed);
}

/// RFC 8439, appendix A.5.
#[test]
fn chacha20_poly1305() {
    let key = "1c9240a5eb55d38af333888604f6b5f0473917c1402b80099dca5cbc207075c0";
    let plain = "496e7465726e65742d4472616674732061726520647261667420646f63756d656e74732076616c696420666f722061206d617869\
         6d756d206f6620736978206d6f6e74687320616e64206d617920626520757064617465642c207265706c616365642c206f72206f\
         62736f6c65746564206279206f7468657220646f63756d656e747320617420616e792074696d652e20497420697320696e617070\
         726f70726961746520746f2075736520496e7465726e65742d447261667473206173207265666572656e6365206d617465726961\
         6c206f7220746f2063697465207468656d206f74686572207468616e206173202fe2809c776f726b20696e2070726f6772657373\
         2e2fe2809d";
    let sealed = "64a0861575861af460f062c79be643bd5e805cfd345cf389f108670ac76c8cb24c6cfc18755d43eea09ee94e382d26b0bdb7b73c\
         321b0100d4f03b7f355894cf332f830e710b97ce98c8a84abd0b948114ad176e008d33bd60f982b1ff37c8559797a06ef4f0ef61\
         c186324e2b3506383606907b6a7c02b0f9f6157b53c867e4b9166c767b804d46a59b5216cde7a4e99040c5a40433225ee282a1b0\
         a06c523eaf4534d7f83fa1155b0047718cbc546a0d072b04b3564eea1b422273f548271a0bb2316053fa76991955ebd63159434e\
         cebb4e466dae5a1073a6727627097a1049e617d91d361094fa68f0ff77987130305beaba2eda04df997b714d6c6f2c29a6ad5cb4\
         022b02709beead9d67890cbb22392336fea1851f38";
    check_transform("chacha20-poly1305", key, 0x0102_0304_0506_0708, "f33388860000000000004e91", plain, sealed);
}

#[test]
fn padding_is_that_of_iso_7816_4() {
    check_transform("pad:to=8", ZERO_KEY, 0, "", "dd8000", "dd80008000000000");
    check_transform("pad:to=4", ZERO_KEY, 0, "", "dddddddd", "dddddddd80000000");
}

/// RFC 8032, section 7.1, test 2.
#[test]
fn ed25519() {
    let seed = Secret::generate(&mut HexEntropy("4ccd089b28ff96da9db6c346ec114e0f5b8a319f35aba624da8cf6ed4fb8a6fb"));
    let signature = "92a009a9f0d4cab8720e820b5f642540a2b27b5416503f8fb3762223ebdb69da\
                     085ac1e43e15996e458f3613d0f11d8c387b2eaeb4302aeeb00d291612bb0c00";
    let signer = Signature::Ed25519.signer(&seed);
    assert_eq!(hex::encode(signer.public_key()), "3d4017c3e843895a92b70aa74d1b7ebc9c982ccf2ec4968cc0cd55f12af4660c");
    assert_eq!(signer.sign(&[0x72]), Ok(bytes(signature)));
    assert_eq!(Signature::Ed25519.verify(&signer.public_key(), &[0x72], &bytes(signature)), Ok(()));
}

/// Project Wycheproof, mldsa_65_sign_seed_test.json, case 1. Signing here is hedged, so it has no fixed answer.
#[test]
fn ml_dsa_65() {
    let signer = Signature::MlDsa65.signer(&Secret::generate(&mut HexEntropy(&"2a".repeat(32))));
    let (key, published) = (signer.public_key(), bytes(include_str!("ml-dsa-65-signature.hex")));
    assert_eq!(digest(&[&key]).to_string(), "b7acce2ddb11f8cc1aa46e2bafac6eacfa2b732ef192bd636ad8d3a56d649c66");
    for signature in [published, signer.sign(b"Hello world").unwrap()] {
        assert_eq!(Signature::MlDsa65.verify(&key, b"Hello world", &signature), Ok(()));
        assert_eq!(Signature::MlDsa65.verify(&key, b"Hello World", &signature), Err(Failure::NotAuthentic));
    }
}
