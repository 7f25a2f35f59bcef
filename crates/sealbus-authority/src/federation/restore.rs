//! Putting back what partners had said, after a restore.

use std::collections::BTreeMap;
use std::sync::Arc;

use sealbus_model::{Domain, NodeId};
use sealbus_proto::wire::partner::SharedMember;

use super::foreign_members::set_foreign_members;
use super::tables::{ForeignMember, LastContact, OWNER, Partner};
use crate::state::Draft;

/// Takes each partner's last update, time of contact and members from a recovery copy, unless the partner has sent an
/// update since the restore. In that case only members that are not known here are added, as ones that have left.
pub(crate) fn restore_partners(
    draft: &mut Draft<'_>,
    partners: &BTreeMap<Domain, Arc<Partner>>,
    last_contact: &BTreeMap<Domain, Arc<LastContact>>,
    foreign_members: &BTreeMap<NodeId, Arc<ForeignMember>>,
) {
    for mut partner in draft.state.partners().cloned().collect::<Vec<_>>() {
        let Some(later) = partners.get(&partner.domain).filter(|one| one.link == partner.link) else {
            continue;
        };
        let (domain, has_sent_update) = (partner.domain.clone(), partner.last_update_hash.is_some());
        if !has_sent_update {
            set_foreign_members(draft, &domain, &[], &Default::default());
            (partner.last_update, partner.reports_received) = (later.last_update.clone(), later.reports_received);
            draft.state.partners.put(partner);
            if let Some(at) = last_contact.get(&domain) {
                draft.state.last_contact.edit(OWNER).insert(domain.clone(), at.clone());
            }
        }
        for (id, foreign) in foreign_members.iter().filter(|(_, foreign)| *foreign.shared.name.domain() == domain) {
            if !has_sent_update || !draft.state.foreign_members.contains_key(id) {
                let restored = ForeignMember {
                    is_present: foreign.is_present && !has_sent_update,
                    ..ForeignMember::clone(foreign)
                };
                draft.state.foreign_members.edit(OWNER).insert(*id, restored);
            } else if let Some(own) = draft.state.foreign_members.get(id)
                && own
                    .shared
                    .keys
                    .as_ref()
                    .is_none_or(|keys| foreign.earlier_fingerprints.contains(&keys.fingerprint()))
            {
                // The copy's streams are restored too, and they name the member's later keys.
                let shared = SharedMember { keys: foreign.shared.keys.clone(), ..own.shared.clone() };
                let (is_present, has_later_keys) = (own.is_present, own.has_later_keys);
                let merged = ForeignMember { shared, is_present, has_later_keys, ..ForeignMember::clone(foreign) };
                draft.state.foreign_members.edit(OWNER).insert(*id, merged);
            }
        }
    }
}
