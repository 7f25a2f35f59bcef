//! The blocks of a spool's files. Each is encrypted, and holds the spool's whole state as well as some of its entries.

use std::ops::Range;

use bytes::Bytes;
use sealbus_crypto::batch::Payload;
use sealbus_crypto::exchange::Envelope;
use sealbus_model::event::sealed_size;
use sealbus_model::{Event, RunId};
use serde::{Deserialize, Serialize};

use crate::wire;

/// The first bytes of a block, which end in the format version. A reader looks for them after damage.
const MAGIC: &[u8; 8] = b"SBUSspl\x01";
/// The size from which a block takes no further entry.
const PIECE_BYTES: u64 = 16 << 10;
/// What an event is counted as beyond its content.
const EVENT_OVERHEAD_BYTES: u64 = 32;

/// Something that a spool has to deliver. Each takes up as many indexes as it will take sequence numbers in a run.
#[derive(Debug, Clone, PartialEq)]
pub enum Entry {
    Event(Event),
    /// This many events were dropped.
    Dropped(u32),
    /// The process was killed here, and may have lost what it had last been given.
    Interrupted,
    /// An event whose partition has been erased.
    Erased,
}

/// What a spool must remember besides its entries.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Marks {
    /// Every entry before this index has been acknowledged.
    pub(super) done: u64,
    /// The run that may have been given later entries.
    pub(super) run: Option<RunMark>,
    /// Whether the process took nothing more after this.
    pub(super) is_closed: bool,
}

/// A run, and the indexes `first..end` of the entries that it may have been given.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct RunMark {
    pub(super) run: RunId,
    /// A hash of the relays to which it first sent.
    pub(super) relays: u128,
    pub(super) first: u64,
    pub(super) end: u64,
}

/// A block: the spool's marks, and its entries from the index `first` on.
#[derive(Debug)]
pub(super) struct Block {
    pub(super) marks: Marks,
    /// The indexes of the pending entries that are not events.
    pub(super) gaps: Vec<Range<u64>>,
    pub(super) first: u64,
    pub(super) entries: Vec<Entry>,
}

/// Entries in a row, as they are stored.
#[derive(Serialize, Deserialize)]
enum Part {
    Events { count: u32, payload: Bytes },
    Dropped(u32),
    Interrupted,
    Erased,
}

impl Entry {
    /// How many indexes it takes up.
    pub fn width(&self) -> u64 {
        if let Self::Dropped(count) = self { (*count).into() } else { 1 }
    }

    pub(super) fn is_event(&self) -> bool {
        matches!(self, Self::Event(_))
    }

    /// Erases it if it is an event for which `is_erased` holds, and returns whether it was.
    pub(super) fn erase_if(&mut self, is_erased: impl Fn(&Event) -> bool) -> bool {
        matches!(self, Self::Event(event) if is_erased(event)).then(|| *self = Self::Erased).is_some()
    }

    /// The bytes that it counts as.
    pub(super) fn weight(&self) -> u64 {
        if let Self::Event(event) = self { sealed_size(event) as u64 + EVENT_OVERHEAD_BYTES } else { 0 }
    }
}

impl Part {
    /// Makes the part for some events, or for one other entry.
    fn of(entries: &[Entry]) -> Self {
        let mut payload = Payload::default();
        for entry in entries {
            match entry {
                Entry::Event(event) => payload.push(event),
                Entry::Dropped(count) => return Self::Dropped(*count),
                Entry::Interrupted => return Self::Interrupted,
                Entry::Erased => return Self::Erased,
            }
        }
        Self::Events { count: payload.count(), payload: payload.into_bytes().into() }
    }
}

impl Block {
    /// The index after its last entry.
    pub(super) fn end(&self) -> u64 {
        self.first + self.entries.iter().map(Entry::width).sum::<u64>()
    }

    /// Encodes it as several small blocks, so that damage to one costs little.
    pub(super) fn encode(&self, key: &Envelope) -> Vec<u8> {
        let (mut encoded, mut rest, mut first) = (Vec::new(), &self.entries[..], self.first);
        loop {
            let piece;
            (piece, rest) = rest.split_at(count_within(rest, PIECE_BYTES));
            let marks = Marks { is_closed: self.marks.is_closed && rest.is_empty(), ..self.marks };
            let parts: Vec<Part> =
                piece.chunk_by(|one, next| one.is_event() && next.is_event()).map(Part::of).collect();
            let sealed = key.seal(wire::encode(&(marks, &self.gaps, first, parts)), MAGIC);
            encoded.extend([&MAGIC[..], &(sealed.len() as u32).to_be_bytes(), &sealed].concat());
            first += piece.iter().map(Entry::width).sum::<u64>();
            if rest.is_empty() {
                return encoded;
            }
        }
    }

    /// The blocks of a file that are whole and authentic.
    pub(super) fn decode_all(mut file: &[u8], key: &Envelope) -> Vec<Self> {
        let mut blocks = Vec::new();
        while let Some(at) = file.windows(MAGIC.len()).position(|window| window == MAGIC) {
            file = &file[at + MAGIC.len()..];
            let split = file
                .split_first_chunk()
                .and_then(|(length, rest)| rest.split_at_checked(u32::from_be_bytes(*length) as usize));
            if let Some((block, rest)) = split.and_then(|(sealed, rest)| Some((Self::open(sealed, key)?, rest))) {
                blocks.push(block);
                file = rest;
            }
        }
        blocks
    }

    /// Whether a file begins with a block of a later format. One that is only damaged there has others that open.
    pub(super) fn is_newer(file: &[u8]) -> bool {
        file.strip_prefix(&MAGIC[..7]).and_then(<[u8]>::first).is_some_and(|version| *version > MAGIC[7])
    }

    fn open(sealed: &[u8], key: &Envelope) -> Option<Self> {
        let (marks, gaps, first, parts): (Marks, _, u64, Vec<Part>) =
            wire::decode(&key.open(sealed, MAGIC).ok()?).ok()?;
        let mut entries = Vec::new();
        for part in parts {
            match part {
                Part::Events { count, payload } => {
                    entries.extend(Payload::decode(payload, count)?.into_iter().map(Entry::Event))
                }
                Part::Dropped(count) => entries.push(Entry::Dropped(count)),
                Part::Interrupted => entries.push(Entry::Interrupted),
                Part::Erased => entries.push(Entry::Erased),
            }
        }
        Some(Self { marks, gaps, first, entries })
    }
}

/// How many of the first entries it takes to fill this many bytes.
pub(super) fn count_within<'a>(entries: impl IntoIterator<Item = &'a Entry>, mut bytes: u64) -> usize {
    let fits = |entry: &&Entry| {
        let had_room = bytes > 0;
        bytes = bytes.saturating_sub(entry.weight());
        had_room
    };
    entries.into_iter().take_while(fits).count()
}
