//! Writing a draft's entries to the audit log.

use super::access::access_changes;
use super::log::Fact;
use super::tables::{Head, OWNER, Text};
use crate::state::Draft;

/// Returns the new lines of the log: the draft's steps, and then their effects on access.
pub(crate) fn append_to_audit_log(draft: &mut Draft<'_>) -> Vec<String> {
    let domain = draft.state.domain();
    let operator =
        draft.operator.and_then(|node| Some((draft.state.node(node.node)?.name.to_string(), Some(Text(node.id())))));
    let (by, by_node) = operator.unwrap_or((domain.to_string(), None));
    let commanded = |fact| Fact { by: Some(by.clone()), by_node, ..fact };
    let steps = std::mem::take(&mut draft.changes).into_iter().map(|change| match change.own_maker(domain) {
        Some(maker) => Fact { by: Some(maker), ..change.into_fact() },
        None => commanded(change.into_fact()),
    });
    let mut facts = steps.chain(access_changes(&draft.before, &draft.state).into_iter().map(commanded)).peekable();
    if facts.peek().is_none() {
        return Vec::new();
    }
    let (old, new) = (&draft.before.settings.root, &draft.state.settings.root);
    let keys = (new.audit_key(), (old != new).then(|| old.audit_key()));
    let (lines, head) = Head::append(draft.state.audit_head(), facts, draft.state.domain(), keys, draft.now);
    draft.state.set_audit_head(head, OWNER);
    lines
}
