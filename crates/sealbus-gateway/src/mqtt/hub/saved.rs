//! What outlasts the process: retained messages, persistent sessions and wills.

use std::collections::BTreeSet;
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use sealbus_model::Time;
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

use super::routes::Subscription;
use super::session::{Outbox, Session, Will};
use super::{Hub, SessionId};
use crate::mqtt::message::Message;
use crate::mqtt::users::Users;

#[derive(Serialize, Deserialize)]
pub(in crate::mqtt) struct Saved {
    /// Nothing happened after it was saved.
    is_final: bool,
    retained: Vec<Arc<Message>>,
    sessions: Vec<SavedSession>,
}

impl Stored for Saved {
    const KIND: [u8; 4] = *b"mqtt";
}

#[derive(Serialize, Deserialize)]
struct SavedSession {
    id: SessionId,
    user: String,
    client_id: String,
    expiry: Duration,
    /// `None` if it was connected.
    left_at: Option<Time>,
    will: Option<Will>,
    subscriptions: Vec<Arc<Subscription>>,
    unreleased: BTreeSet<NonZeroU16>,
    outbox: Outbox,
}

impl Hub {
    /// `None` if nothing has changed since the last time.
    pub(in crate::mqtt) fn save(&mut self, is_final: bool) -> Option<Saved> {
        if !std::mem::take(&mut self.is_dirty) && !is_final {
            return None;
        }
        let save = |(id, session): (&SessionId, &Session)| SavedSession {
            id: *id,
            user: session.user.name.clone(),
            client_id: session.client_id.clone(),
            expiry: session.expiry,
            left_at: session.link.is_none().then_some(session.left_at),
            will: session.will.clone(),
            subscriptions: session.subscriptions.values().filter(|_| session.is_persistent()).cloned().collect(),
            // An id that was released after this, and used again, would make a new message look like a repeat.
            unreleased: if is_final { session.unreleased.clone() } else { BTreeSet::new() },
            outbox: if session.is_persistent() { session.outbox.clone() } else { Outbox::default() },
        };
        let sessions = self.sessions.iter().filter(|(_, session)| session.is_worth_saving()).map(save).collect();
        Some(Saved { is_final, retained: self.retained.all().cloned().collect(), sessions })
    }

    /// Sessions of users who are gone are left out. Wills that are due go out with the next tick.
    pub(in crate::mqtt) fn restore(&mut self, saved: Saved, users: Option<&Users>, now: Time) {
        saved.retained.iter().for_each(|message| _ = self.retained.replace(message));
        for SavedSession { id, user, client_id, expiry, left_at, will, subscriptions, unreleased, mut outbox } in
            saved.sessions
        {
            let user = match users {
                Some(users) => users.get(&user).cloned(),
                None => user.is_empty().then(Arc::default),
            };
            let Some(user) = user else { continue };
            if !saved.is_final {
                outbox.skip_ids();
            }
            self.queued_bytes += outbox.weigh();
            let fresh = Session::new(user.clone(), client_id, left_at.unwrap_or(now));
            self.insert_session(id, Session { expiry, will, unreleased, outbox, ..fresh });
            self.set_user(id, user);
            subscriptions.into_iter().for_each(|subscription| _ = self.insert_subscription(id, subscription));
        }
    }
}
