//! Places in a JetStream log.
//!
//! A sequence number alone does not name one: a server that has lost the end of a log gives those numbers to new
//! messages. So a place also records when the message before it was stored.

use sealbus_crypto::digest;
use sealbus_model::Time;

use crate::wire::data::{Bookmark, LogId};

/// The bit that marks an offset with a check. One without it is a plain sequence number.
const HAS_CHECK: u64 = 1 << 63;
const CHECK_BITS: u32 = 20;
const CHECK_MASK: u64 = (1 << CHECK_BITS) - 1;

/// The place before one message of a log.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LogPlace {
    /// That message's sequence number.
    pub next: u64,
    /// A hash of the time at which the message before it was stored, if that is known.
    check: Option<u64>,
}

/// What a server says that its log holds.
#[derive(Debug, Clone, Copy)]
pub struct LogSpan {
    /// A hash of when the log was made. It differs for a log that was made again, and on some servers after a restart.
    pub id: LogId,
    /// The sequence number of the oldest message.
    pub first: u64,
    pub end: LogPlace,
}

/// Where a reader goes on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Resumption {
    /// `None` if it must seek by time, and so may be sent again what it has.
    pub place: Option<LogPlace>,
    /// Whether messages that it had yet to read are gone.
    pub has_lost: bool,
}

impl LogPlace {
    /// The place after the message with this number.
    pub fn after(sequence: u64, stored_at: Time) -> Self {
        let hash = digest(&[&stored_at.unix_nanos().to_be_bytes()]).0;
        let check = u64::from_be_bytes(*hash.first_chunk().expect("a digest has 32 bytes")) & CHECK_MASK;
        Self { next: sequence.saturating_add(1), check: Some(check) }
    }

    /// The place before the message with this number, where the one before is not known.
    pub fn before(next: u64) -> Self {
        Self { next, check: None }
    }

    pub fn from_offset(offset: u64) -> Self {
        match offset & HAS_CHECK {
            0 => Self::before(offset),
            _ => Self { next: (offset & !HAS_CHECK) >> CHECK_BITS, check: Some(offset & CHECK_MASK) },
        }
    }

    /// Whether it can be told from another place with the same number.
    pub fn has_check(self) -> bool {
        self.check.is_some()
    }

    /// The place as a bookmark's offset.
    pub fn offset(self) -> u64 {
        self.check.map_or(self.next & !HAS_CHECK, |check| HAS_CHECK | self.next << CHECK_BITS | check)
    }
}

impl LogSpan {
    /// The number of the message that must be fetched to tell whether this place is still in the log, if one must.
    pub fn message_to_check(&self, place: LogPlace) -> Option<u64> {
        (place.check.is_some() && self.first < place.next && place.next < self.end.next).then(|| place.next - 1)
    }

    /// Decides where a reader with this bookmark goes on. `found` is the place after [`Self::message_to_check`], if the
    /// log has that message.
    pub fn resume(&self, bookmark: Bookmark, found: Option<LogPlace>) -> Resumption {
        let place = LogPlace::from_offset(bookmark.offset);
        if place.next <= self.first.max(1) {
            return Resumption { place: Some(place), has_lost: place.next.max(1) < self.first };
        }
        let is_intact = place == self.end || Some(place) == found;
        Resumption { place: is_intact.then_some(place), has_lost: !is_intact && bookmark.log != self.id }
    }
}

#[cfg(test)]
mod tests {
    use sealbus_model::FixedBytes;

    use super::*;

    #[test]
    fn a_bookmark_is_trusted_only_while_the_log_has_the_same_message_before_it() {
        let after = |sequence, nanos| LogPlace::after(sequence, Time::from_unix_nanos(nanos));
        // The log has the messages 5 to 9, each stored at the time of its number.
        let span = LogSpan { id: FixedBytes([1; 16]), first: 5, end: after(9, 9) };
        let resume = |log, place: LogPlace| {
            let found = span.message_to_check(place).map(|sequence| after(sequence, sequence.cast_signed()));
            let resumption = span.resume(Bookmark { log: FixedBytes([log; 16]), offset: place.offset() }, found);
            (resumption.place.map(|place| place.next), resumption.has_lost)
        };
        for log in [1, 2] {
            assert_eq!(resume(log, after(3, 3)), (Some(4), true));
            for sequence in 4..=9 {
                assert_eq!(resume(log, after(sequence, sequence.cast_signed())), (Some(sequence + 1), false));
            }
            for unsure in [after(5, 0), after(9, 0), after(12, 12), LogPlace::before(7), LogPlace::before(10)] {
                assert_eq!(resume(log, unsure), (None, log == 2));
            }
        }
    }
}
