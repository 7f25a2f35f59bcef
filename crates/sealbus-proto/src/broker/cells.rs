//! Cells: the frames between a broker and a subscriber. They carry two *lanes*, each a stream of messages after their
//! lengths. The first lane is for a shaped connection's reports, which must not wait behind a long event.

use std::collections::VecDeque;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use sealbus_model::limits::MAX_FILTER_BYTES;

use crate::wire::broker::{BrokerRequest, MAX_FILTERS, MAX_FILTERS_BYTES};
use crate::wire::data::{CELL, RelayFrame};
use crate::wire::{self, BadMessage};

pub(super) const LENGTH_BYTES: usize = 4;
/// The size of a cell's header, which gives its type, how much of it is used, and how much of that is reports.
pub(super) const HEAD_BYTES: usize = 1 + 2 * LENGTH_BYTES;
/// The room in an opening for all but its place and the text of its filters.
const OPENING_ROOM: usize = 1024 + 8 * MAX_FILTERS;

/// Encodes a cell, padded to `size` if that is more.
pub(super) fn frame(reports: &[u8], messages: &[u8], size: usize) -> Bytes {
    let mut frame = Vec::with_capacity(size.max(HEAD_BYTES + reports.len() + messages.len()));
    frame.put_u8(CELL);
    frame.put_u32((LENGTH_BYTES + reports.len() + messages.len()) as u32);
    frame.put_u32(reports.len() as u32);
    frame.extend_from_slice(reports);
    frame.extend_from_slice(messages);
    frame.resize(size.max(frame.len()), 0);
    frame.into()
}

/// The parts of a cell that belong to each lane.
fn lanes(frame: RelayFrame) -> Result<[Bytes; 2], BadMessage> {
    let RelayFrame::Cell(mut content) = frame else { return Err(BadMessage) };
    let length = content.try_get_u32().map_err(|_| BadMessage)? as usize;
    (length <= content.len()).then(|| [content.split_to(length), content]).ok_or(BadMessage)
}

/// Encodes an opening as one cell, which goes ahead of all others. With a shape, its length depends neither on the
/// filters nor on what has been delivered. Without one, it is the same for any one filter.
pub fn encode_opening(mut opening: BrokerRequest) -> Bytes {
    let place = opening.place.fit_for_opening();
    let filters = match opening.shape {
        Some(_) => MAX_FILTERS_BYTES + OPENING_ROOM,
        None => (wire::encode(&opening.filters).len() + 512).next_multiple_of(MAX_FILTER_BYTES + 1024),
    };
    frame(&[], &wire::encode(&opening), place.next_multiple_of(1024) + filters)
}

pub fn decode_opening(frame: Bytes) -> Result<BrokerRequest, BadMessage> {
    let [_, content] = lanes(RelayFrame::decode(frame)?)?;
    wire::decode(&content)
}

/// The messages that wait in one lane.
#[derive(Default)]
pub(super) struct Lane {
    /// The unsent parts of the current message's length, and of the message itself.
    begun: [Bytes; 2],
    /// The waiting messages, each with whether it is counted.
    messages: VecDeque<(Bytes, bool)>,
    /// All that is unsent, with the lengths.
    pub(super) bytes: usize,
    /// How many of the waiting messages were pushed as counted.
    pub(super) counted: usize,
}

impl Lane {
    pub(super) fn push(&mut self, message: Bytes, is_counted: bool) {
        self.bytes += LENGTH_BYTES + message.len();
        self.counted += usize::from(is_counted);
        self.messages.push_back((message, is_counted));
    }

    /// Drops the messages that have not been begun.
    pub(super) fn clear(&mut self) {
        (self.messages, self.counted) = Default::default();
        self.bytes = self.begun.iter().map(Bytes::len).sum();
    }

    /// Takes the next bytes, up to `capacity`.
    pub(super) fn take(&mut self, capacity: usize) -> Vec<u8> {
        let mut content = Vec::with_capacity(capacity.min(self.bytes));
        while content.len() < capacity {
            if self.begun.iter().all(Bytes::is_empty) {
                let Some((message, is_counted)) = self.messages.pop_front() else { break };
                self.counted -= usize::from(is_counted);
                self.begun = [(message.len() as u32).to_be_bytes().to_vec().into(), message];
            }
            for part in &mut self.begun {
                content.extend_from_slice(&part.split_to(part.len().min(capacity - content.len())));
            }
        }
        self.bytes -= content.len();
        content
    }
}

/// The buffers that join cells into messages.
pub struct CellDecoder {
    /// The unfinished message of each lane.
    partial: [BytesMut; 2],
    limit: usize,
}

impl CellDecoder {
    /// Makes empty buffers. `limit` is the largest message that they accept.
    pub fn new(limit: usize) -> Self {
        Self { partial: Default::default(), limit }
    }

    /// Takes a cell, and returns the messages that it completes.
    pub fn handle(&mut self, frame: RelayFrame) -> Result<Vec<Bytes>, BadMessage> {
        let mut messages = Vec::new();
        for (partial, content) in self.partial.iter_mut().zip(lanes(frame)?) {
            partial.extend_from_slice(&content);
            while let Some(length) = partial.first_chunk().map(|length| u32::from_be_bytes(*length) as usize) {
                if length > self.limit {
                    return Err(BadMessage);
                }
                if partial.len() < LENGTH_BYTES + length {
                    break;
                }
                partial.advance(LENGTH_BYTES);
                messages.push(partial.split_to(length).freeze());
            }
        }
        Ok(messages)
    }
}
