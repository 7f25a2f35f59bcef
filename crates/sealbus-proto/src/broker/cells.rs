//! Cells: the frames between a broker and a subscriber. Together they carry a stream of messages, each after its
//! length.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use sealbus_model::limits::MAX_FILTER_BYTES;

use crate::wire::broker::BrokerRequest;
use crate::wire::data::{CELL, RelayFrame};
use crate::wire::{self, BadMessage};

/// The size of a cell's header, which gives its type and how much of it is used.
pub(super) const HEAD_BYTES: usize = 5;

/// Encodes a cell, padded to `size` if that is more.
pub(super) fn frame(content: &[u8], size: usize) -> Bytes {
    let mut frame = Vec::with_capacity(size.max(HEAD_BYTES + content.len()));
    frame.put_u8(CELL);
    frame.put_u32(content.len() as u32);
    frame.extend_from_slice(content);
    frame.resize(size.max(frame.len()), 0);
    frame.into()
}

/// Encodes an opening as one cell, which goes ahead of all others. It is padded to the same length for any one filter,
/// or for several as long together.
pub fn encode_opening(opening: &BrokerRequest) -> Bytes {
    let (whole, place) = (wire::encode(opening), wire::encode(&opening.place).len());
    frame(
        &whole,
        place.next_multiple_of(1024) + (whole.len() - place + HEAD_BYTES).next_multiple_of(MAX_FILTER_BYTES + 1024),
    )
}

pub fn decode_opening(frame: Bytes) -> Result<BrokerRequest, BadMessage> {
    let RelayFrame::Cell(content) = RelayFrame::decode(frame)? else { return Err(BadMessage) };
    wire::decode(&content)
}

/// The buffer that joins cells into messages.
pub struct CellDecoder {
    partial: BytesMut,
    limit: usize,
}

impl CellDecoder {
    /// Makes an empty buffer. `limit` is the largest message that it accepts.
    pub fn new(limit: usize) -> Self {
        Self { partial: BytesMut::new(), limit }
    }

    /// Takes a cell, and returns the messages that it completes.
    pub fn handle(&mut self, frame: RelayFrame) -> Result<Vec<Bytes>, BadMessage> {
        let RelayFrame::Cell(content) = frame else { return Err(BadMessage) };
        self.partial.extend_from_slice(&content);
        let mut messages = Vec::new();
        while let Some(length) = self.partial.first_chunk().map(|length| u32::from_be_bytes(*length) as usize) {
            if length > self.limit {
                return Err(BadMessage);
            }
            if self.partial.len() < 4 + length {
                break;
            }
            self.partial.advance(4);
            messages.push(self.partial.split_to(length).freeze());
        }
        Ok(messages)
    }
}
