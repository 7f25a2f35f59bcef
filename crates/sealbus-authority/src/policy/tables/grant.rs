//! How grants are indexed and numbered.

use std::collections::BTreeSet;
use std::sync::Arc;

use sealbus_crypto::{Digest, digest};
use sealbus_model::{Action, Grant, Principal, StreamName, Time, View};
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

use crate::state::Record;

/// The bit that is set in the number of a grant that a partner made, and in none that this domain gives out.
pub(in crate::policy) const SUBGRANT: u64 = 1 << 63;

/// What a grant can be found by.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum GrantTag {
    On(StreamName),
    To(Principal),
    Between(Arc<(Principal, StreamName)>),
    /// For a grant to subscribe that is no template: the stream, and the hash of the view of this grant alone.
    Shows(Arc<(StreamName, Digest)>),
    Until(Time),
    /// Its holder and its stream are of different domains.
    Across,
    AcrossOn(StreamName),
}

impl Record for Grant {
    type Tag = GrantTag;

    fn tags(&self) -> BTreeSet<GrantTag> {
        let (who, stream) = (self.who.clone(), self.stream.clone());
        let mut tags: BTreeSet<GrantTag> = self.until.map(GrantTag::Until).into_iter().collect();
        if who.domain() != stream.domain() {
            tags.extend([GrantTag::Across, GrantTag::AcrossOn(stream.clone())]);
        }
        if self.action == Action::Subscribe && !self.scope.is_template() {
            tags.insert(GrantTag::Shows((stream.clone(), digest(&[own_view(self).to_string().as_bytes()])).into()));
        }
        tags.extend([GrantTag::On(stream.clone()), GrantTag::To(who.clone()), GrantTag::Between((who, stream).into())]);
        tags
    }
}

/// The number of the latest grant. It is a record of its own, because it changes with every grant.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct GrantCount(pub(crate) u64);

impl Stored for GrantCount {
    const KIND: [u8; 4] = *b"gcnt";
}

/// Whether a partner made this grant, within a grant to the partner as a whole.
pub fn is_subgrant(grant: &Grant) -> bool {
    grant.id & SUBGRANT != 0
}

/// The view of this grant alone.
pub(in crate::policy) fn own_view(grant: &Grant) -> View {
    View::new([grant.scope.clone()])
}
