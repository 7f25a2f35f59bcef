//! What outlasts the process: retained messages, persistent sessions and wills.

use std::collections::{BTreeSet, HashMap};
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use sealbus_crypto::Digest;
use sealbus_model::Time;
use sealbus_proto::wire::stored::Stored;
use serde::{Deserialize, Serialize};

use super::bridge::{LAST_BRIDGE_ID, RecentMessages};
use super::ids::SessionId;
use super::outbox::Outbox;
use super::routes::Subscription;
use super::session::{Session, Will};
use super::state::Hub;
use crate::mqtt::message::Message;
use crate::mqtt::users::{User, Users};

/// The stored form of a hub.
#[derive(Serialize, Deserialize)]
pub(crate) struct SavedHub {
    /// Whether it was saved at a clean stop, so that nothing happened afterwards.
    is_final: bool,
    /// Every message, once, however many sessions wait for it. Other fields refer to these by index.
    messages: Vec<Arc<Message>>,
    retained: Vec<usize>,
    sessions: Vec<SavedSession>,
    /// The policy version against which the messages were last checked. Files from release 0.1.0 lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    checked_at: Option<u64>,
}

impl Stored for SavedHub {
    const KIND: [u8; 4] = *b"mqtt";
}

/// The stored form of a session.
#[derive(Serialize, Deserialize)]
struct SavedSession {
    id: SessionId,
    user: String,
    /// The fingerprint of the user's login, or `None` for the anonymous user.
    password: Option<Digest>,
    client_id: String,
    expiry: Duration,
    /// When its client disconnected, or `None` if it was connected.
    left_at: Option<Time>,
    will: Option<Will>,
    subscriptions: Vec<Arc<Subscription>>,
    unreleased: BTreeSet<NonZeroU16>,
    #[serde(default)]
    is_bridge: bool,
    #[serde(default)]
    recent: RecentMessages,
    outbox: Outbox<usize>,
}

impl Hub {
    /// The state to store, or `None` if this is not the final save and nothing has changed since the last.
    pub(crate) fn save(&mut self, is_final: bool) -> Option<SavedHub> {
        if !std::mem::take(&mut self.is_dirty) && !is_final {
            return None;
        }
        let (mut messages, mut indexes) = (Vec::new(), HashMap::new());
        let mut index_of = |message: &Arc<Message>| {
            Some(*indexes.entry(Arc::as_ptr(message)).or_insert_with(|| {
                messages.push(message.clone());
                messages.len() - 1
            }))
        };
        let retained = self.retained.all().filter_map(&mut index_of).collect();
        let save = |(id, session): (&SessionId, &Session)| SavedSession {
            id: *id,
            user: session.user.name.clone(),
            password: session.user.login_fingerprint(),
            client_id: session.client_id.clone(),
            expiry: session.expiry,
            left_at: session.link.is_none().then_some(session.left_at),
            will: session.will.clone(),
            subscriptions: session.subscriptions.values().filter(|_| session.is_persistent()).cloned().collect(),
            // An id that was released after this, and used again, would make a new message look like a repeat.
            unreleased: if is_final { session.unreleased.clone() } else { BTreeSet::new() },
            is_bridge: session.is_bridge,
            // Until the last save, some of these may have yet to reach the stream.
            recent: if is_final { session.recent.clone() } else { RecentMessages::default() },
            outbox: if session.is_persistent() { session.outbox.map(&mut index_of) } else { Outbox::default() },
        };
        let sessions = self.sessions.iter().filter(|(_, session)| session.needs_saving()).map(save).collect();
        Some(SavedHub { is_final, messages, retained, sessions, checked_at: self.checked_at })
    }

    /// Loads stored state. Sessions of users who are gone, or have a new password, are left out. Wills that are due go
    /// out with the next tick.
    pub(crate) fn restore(&mut self, saved: SavedHub, users: Option<&Users>, now: Time) {
        self.checked_at = saved.checked_at;
        let message = |index: &usize| saved.messages.get(*index).cloned();
        saved.retained.iter().filter_map(message).for_each(|message| _ = self.retained.replace(&message));
        for SavedSession {
            id,
            user,
            password,
            client_id,
            expiry,
            left_at,
            will,
            subscriptions,
            unreleased,
            is_bridge,
            recent,
            outbox,
        } in saved.sessions
        {
            let user = match users {
                Some(users) => users.get(&user).cloned(),
                None => user.is_empty().then(Arc::default),
            };
            let Some(user) = user.filter(|user: &Arc<User>| user.login_fingerprint() == password) else { continue };
            let mut outbox = outbox.map(message);
            match (saved.is_final, is_bridge) {
                (true, _) => {}
                (false, true) => outbox.release_ids(LAST_BRIDGE_ID),
                (false, false) => outbox.skip_ids(),
            }
            self.queued_bytes += outbox.weigh();
            let fresh = Session::new(user.clone(), client_id, left_at.unwrap_or(now));
            self.insert_session(id, Session { expiry, will, unreleased, is_bridge, recent, outbox, ..fresh });
            self.set_user(id, user);
            subscriptions.into_iter().for_each(|subscription| _ = self.insert_subscription(id, subscription));
        }
    }
}
