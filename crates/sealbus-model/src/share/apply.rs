//! Adding shares to an event, and applying them for a reader.

use std::borrow::Cow;
use std::collections::BTreeSet;

use super::rule::{Share, ShareError};
use crate::{Event, NodeName, ParsedEvent, RoleName, Scope, View};

/// The most bytes in all the shares of one event.
const MAX_SHARES_BYTES: usize = 2048;

impl Event {
    /// Adds a share. Once an event has any, readers in other domains get only what their shares name. Only a stream in
    /// broker mode takes such an event, and no subscriber is shown its shares.
    pub fn with_share(mut self, share: Share) -> Result<Self, ShareError> {
        let all: Vec<Share> = shares(&self).iter().cloned().chain([share]).collect();
        if all.iter().map(|share| share.to_string().len() + 2).sum::<usize>() > MAX_SHARES_BYTES {
            return Err(ShareError("an event's shares are limited to 2 KiB".into()));
        }
        self.extras.get_or_insert_default().shares = all;
        Ok(self)
    }
}

/// The event's shares, in the order in which they were added.
#[inline]
pub fn shares(event: &Event) -> &[Share] {
    event.extras.as_ref().map_or(&[], |extras| &extras.shares)
}

/// Returns what a reader is sent of an event, with its shares removed. `None` if the reader gets nothing.
///
/// `granted` is what the reader's grants left of `original`. `foreign` is the reader's name and roles if it is in
/// another domain; only such a reader is limited by shares. With `needs_share`, it gets nothing of an event that has
/// none.
pub fn apply<'a>(
    original: &Event,
    mut granted: Cow<'a, Event>,
    foreign: Option<(&NodeName, &BTreeSet<RoleName>)>,
    needs_share: bool,
) -> Option<Cow<'a, Event>> {
    if !shares(&granted).is_empty() {
        let extras = &mut granted.to_mut().extras;
        extras.iter_mut().for_each(|extras| extras.shares.clear());
        extras.take_if(|extras| *extras == Box::default());
    }
    let Some((reader, roles)) = foreign.filter(|_| needs_share || !shares(original).is_empty()) else {
        return Some(granted);
    };
    let own = shares(original).iter().filter(|share| share.is_for(reader, roles));
    let view = View::new(own.map(|share| Scope { fields: share.fields.clone(), ..Scope::default() }));
    view.project(&ParsedEvent::new(&granted)).map(|narrowed| Cow::Owned(narrowed.into_owned()))
}
