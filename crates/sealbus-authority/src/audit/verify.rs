//! Checking a log, line by line, against signed heads.

use sealbus_crypto::{Digest, digest};
use serde::Deserialize;

use super::log::{AuditEntry, VERSION, ZERO_HASH, handover_statement};
use super::tables::Head;

/// A way in which an audit log fails verification, with the number of the entry.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum VerifyError {
    #[error("entry {0} has been changed, or the next one's hash of it has")]
    Changed(u64),
    #[error("entry {0} has been removed, or is out of its place")]
    Missing(u64),
    #[error("entry {0} is not under the signed head")]
    Surplus(u64),
    #[error("entry {0} is from a later release of Sealbus; upgrade to read it")]
    Newer(u64),
    #[error("its first {0} entries are not the ones that were signed")]
    Rewritten(u64),
    #[error("the head at entry {0} is not signed by this log's key")]
    NotSigned(u64),
}

/// A checker that is fed an audit log one line at a time.
pub struct LogVerifier {
    /// The heads that have yet to be reached.
    heads: Vec<Head>,
    entries: u64,
    hash: Digest,
    /// The fingerprint of the key that signs heads at this point. `None` until the log has named one.
    key: Option<Digest>,
}

impl LogVerifier {
    /// A verifier for a log that must pass through every one of these heads, and end at the latest.
    pub fn new(heads: Vec<Head>) -> Self {
        Self { heads, entries: 0, hash: ZERO_HASH, key: None }
    }

    /// Checks the next line, and returns its entry.
    pub fn take(&mut self, line: &[u8]) -> Result<AuditEntry, VerifyError> {
        /// The one field that entries of every version have.
        #[derive(Deserialize)]
        struct Versioned {
            version: u16,
        }

        let number = self.entries + 1;
        let entry = match serde_json::from_slice::<AuditEntry>(line) {
            _ if self.heads.is_empty() => return Err(VerifyError::Surplus(number)),
            Ok(entry) if entry.version == VERSION => entry,
            _ if serde_json::from_slice(line).is_ok_and(|one: Versioned| one.version > VERSION) => {
                return Err(VerifyError::Newer(number));
            }
            _ => return Err(VerifyError::Changed(number)),
        };
        if entry.number != number {
            return Err(VerifyError::Missing(number));
        } else if entry.prior.0 != self.hash {
            return Err(VerifyError::Changed(self.entries.max(1)));
        }
        if let Some(next) = entry.fact.key {
            let content = handover_statement(self.hash, next.0);
            let is_handed_over =
                |old| entry.fact.handover.as_ref().is_some_and(|signature| signature.0.signs(&content, old));
            self.key.replace(next.0).is_none_or(is_handed_over).then_some(()).ok_or(VerifyError::Changed(number))?;
        }
        (self.entries, self.hash) = (number, digest(&[line]));
        for head in self.heads.extract_if(.., |head| head.entries == number) {
            (head.hash.0 == self.hash).then_some(()).ok_or(VerifyError::Rewritten(number))?;
            self.key.filter(|key| head.is_signed_by(*key)).ok_or(VerifyError::NotSigned(number))?;
        }
        Ok(entry)
    }

    /// Checks that every head was reached, and returns the fingerprint of the key that signed the last.
    pub fn finish(self) -> Result<Digest, VerifyError> {
        self.key.filter(|_| self.heads.is_empty()).ok_or(VerifyError::Missing(self.entries + 1))
    }
}

#[cfg(test)]
mod tests {
    use sealbus_crypto::SystemEntropy;
    use sealbus_crypto::certificate::{Algorithm, Root};
    use sealbus_model::Time;

    use super::*;
    use crate::audit::Fact;

    const NOW: Time = Time::from_unix_nanos(0);

    fn root() -> Root {
        Root::generate(&"acme".parse().unwrap(), Algorithm::Ed25519, NOW..NOW, &mut SystemEntropy)
    }

    fn append(earlier: Option<&Head>, key: &Root, retired: Option<&Root>) -> (Vec<String>, Head) {
        let facts = ["one", "two"].map(|text| Fact { text: text.into(), ..Fact::default() });
        let keys = (key.audit_key(), retired.map(Root::audit_key));
        Head::append(earlier, facts.into_iter(), &"acme".parse().unwrap(), keys, NOW)
    }

    fn verify(lines: &[String], heads: &[&Head]) -> Result<Digest, VerifyError> {
        let mut verifier = LogVerifier::new(heads.iter().copied().cloned().collect());
        lines.iter().try_for_each(|line| verifier.take(line.as_bytes()).map(drop))?;
        verifier.finish()
    }

    #[test]
    fn every_changed_byte_and_every_removed_entry_is_found() {
        let key = root();
        let (lines, head) = append(None, &key, None);
        assert_eq!(verify(&lines, &[&head]), Ok(key.audit_key().fingerprint()));
        for (index, line) in lines.iter().enumerate() {
            let mut others = lines.clone();
            for at in 0..line.len() {
                let other = if line.as_bytes()[at] == b'1' { "2" } else { "1" };
                others[index] = [&line[..at], other, &line[at + 1..]].concat();
                assert!(verify(&others, &[&head]).is_err(), "{}", others[index]);
            }
            others.remove(index);
            assert_eq!(verify(&others, &[&head]), Err(VerifyError::Missing(index as u64 + 1)));
        }
    }

    #[test]
    fn only_the_logs_key_can_go_on_from_a_head_and_not_even_that_can_go_back() {
        let [first, second, outsider] = [(); 3].map(|()| root());
        let (lines, kept) = append(None, &first, None);
        let go_on = |key, retired| {
            let (more, head) = append(Some(&kept), key, retired);
            verify(&[&lines[..], &more].concat(), &[&kept, &head])
        };
        assert_eq!(go_on(&second, Some(&first)), Ok(second.audit_key().fingerprint()));
        assert_eq!(go_on(&outsider, None), Err(VerifyError::NotSigned(5)));
        assert_eq!(go_on(&outsider, Some(&outsider)), Err(VerifyError::Changed(4)));

        let facts = [Fact::default(), Fact::default()].into_iter();
        let (other, head) = Head::append(None, facts, &kept.domain, (first.audit_key(), None), NOW);
        assert!(verify(&other, &[&head]).is_ok());
        assert_eq!(verify(&other, &[&head, &kept]), Err(VerifyError::Rewritten(3)));
    }
}
