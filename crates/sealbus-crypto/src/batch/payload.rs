//! The plaintext of a chunk: its events, one after another.

use bytes::{Buf, BufMut, Bytes};
use sealbus_model::event::{from_nearly_json, repaired, sealed_content, sealed_size};
use sealbus_model::phasor::Frame;
use sealbus_model::{ContentType, Event, Time, share};

use super::input::take;

const IS_JSON: u8 = 1;
const HAS_TIME: u8 = 2;
const HAS_TOPIC: u8 = 4;
const HAS_METADATA: u8 = 8;
const HAS_SHARES: u8 = 16;
const IS_FRAME: u8 = 32;
const IS_NEARLY_JSON: u8 = 64;
const MAX_RESERVED_BYTES: usize = 160 << 10;

/// Events waiting to be sealed as one chunk.
#[derive(Default)]
pub struct Payload {
    bytes: Vec<u8>,
    count: u32,
}

impl Payload {
    /// Takes the events, and leaves an empty payload. That has room for about as much again, with padding and a
    /// cipher's tag, so that a steady stream is not copied as it grows.
    #[must_use]
    pub fn take(&mut self) -> Self {
        let bytes = Vec::with_capacity((self.size() + self.size() / 8).min(MAX_RESERVED_BYTES) + 320);
        std::mem::replace(self, Self { bytes, count: 0 })
    }

    /// An empty payload with room for this one event, its padding and a cipher's tag.
    pub fn sized_for(event: &Event) -> Self {
        let bytes = sealed_size(event) + 16 + event.topic().map_or(0, str::len);
        Self { bytes: Vec::with_capacity(bytes.next_multiple_of(256) + 16), count: 0 }
    }

    pub fn push(&mut self, event: &Event) {
        let flag = |flag, is_set| if is_set { flag } else { 0 };
        let (out, shares) = (&mut self.bytes, share::shares(event));
        let flags = flag(IS_JSON, event.content_type() == ContentType::Json)
            | flag(HAS_TIME, event.time().is_some())
            | flag(HAS_TOPIC, event.topic().is_some())
            | flag(HAS_METADATA, !event.metadata().is_empty())
            | flag(HAS_SHARES, !shares.is_empty())
            | flag(IS_FRAME, Frame::of(event).is_some())
            | flag(IS_NEARLY_JSON, repaired(event).is_some());
        let [a, b, c, d] = (sealed_size(event) as u32).to_be_bytes();
        out.extend_from_slice(&[flags, a, b, c, d]);
        sealed_content(event).iter().filter(|part| !part.is_empty()).for_each(|part| out.extend_from_slice(part));
        if let Some(time) = event.time() {
            out.extend_from_slice(&time.unix_nanos().to_be_bytes());
        }
        if let Some(topic) = event.topic() {
            put_text(out, topic);
        }
        if !event.metadata().is_empty() {
            out.put_u16(event.metadata().len() as u16);
            event.metadata().iter().flat_map(|(name, value)| [name, value]).for_each(|text| put_text(out, text));
        }
        if !shares.is_empty() {
            out.put_u16(shares.len() as u16);
            shares.iter().for_each(|share| put_text(out, &share.to_string()));
        }
        self.count += 1;
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    /// The length of the encoded events, in bytes.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }

    pub fn decode_one(input: Bytes) -> Option<Event> {
        Self::decode(input, 1)?.pop()
    }

    /// Decodes exactly `count` events, or returns `None`. Each goes through its constructor's checks again, since a
    /// publisher need not be running this code.
    pub fn decode(mut input: Bytes, count: u32) -> Option<Vec<Event>> {
        let mut events = Vec::with_capacity(count.min(4096) as usize);
        for _ in 0..count {
            let flags = input.try_get_u8().ok().filter(|flags| *flags < IS_NEARLY_JSON << 1)?;
            let length = input.try_get_u32().ok()?;
            let content = take(&mut input, length as usize)?;
            let mut event = match flags & (IS_JSON | IS_FRAME | IS_NEARLY_JSON) {
                0 => Event::opaque(content).ok()?,
                IS_JSON => Event::json(content).ok()?,
                IS_NEARLY_JSON => from_nearly_json(content)?,
                kind if kind == IS_JSON | IS_FRAME => Frame::decode(content)?.into_event(),
                _ => return None,
            };
            if flags & HAS_TIME != 0 {
                event = event.with_time(Time::from_unix_nanos(input.try_get_i64().ok()?));
            }
            if flags & HAS_TOPIC != 0 {
                event = event.with_topic(&get_text(&mut input)?).ok()?;
            }
            if flags & HAS_METADATA != 0 {
                for _ in 0..input.try_get_u16().ok()? {
                    event = event.with_metadata(&get_text(&mut input)?, &get_text(&mut input)?).ok()?;
                }
            }
            if flags & HAS_SHARES != 0 {
                for _ in 0..input.try_get_u16().ok()? {
                    event = event.with_share(get_text(&mut input)?.parse().ok()?).ok()?;
                }
            }
            events.push(event);
        }
        input.is_empty().then_some(events)
    }
}

fn put_text(out: &mut Vec<u8>, text: &str) {
    out.put_u16(text.len() as u16);
    out.extend_from_slice(text.as_bytes());
}

fn get_text(input: &mut Bytes) -> Option<String> {
    let length = input.try_get_u16().ok()?;
    String::from_utf8(take(input, length.into())?.into()).ok()
}
