//! What a sandboxed module answers.

#![no_main]

#[path = "../../crates/sealbus-wasm/src/reply.rs"]
mod reply;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some(reply::Reply { verdict, state, data, extra }) = reply::decode(input) else { return };
    let fields = [state, data, extra].map(|field| [&(field.len() as u32).to_le_bytes(), field].concat());
    assert_eq!([vec![u8::from(verdict)], fields.concat()].concat(), input);
});
