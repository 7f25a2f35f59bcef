//! Writing a draft's entries to the audit log.

use super::access::access_changes;
use super::tables::{Head, OWNER};
use crate::state::{Change, Draft};

/// Returns the new lines of the log: the draft's steps, and then their effects on access.
pub(crate) fn append_to_audit_log(draft: &mut Draft<'_>) -> Vec<String> {
    let steps = std::mem::take(&mut draft.changes).into_iter().map(Change::into_fact);
    let mut facts = steps.chain(access_changes(&draft.before, &draft.state)).peekable();
    if facts.peek().is_none() {
        return Vec::new();
    }
    let (old, new) = (&draft.before.settings.root, &draft.state.settings.root);
    let keys = (new.audit_key(), (old != new).then(|| old.audit_key()));
    let (lines, head) = Head::append(draft.state.audit_head(), facts, draft.state.domain(), keys, draft.now);
    draft.state.set_audit_head(head, OWNER);
    lines
}
