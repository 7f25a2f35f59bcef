//! SUBSCRIBE and UNSUBSCRIBE (5.0, 3.8 to 3.11).

use std::num::NonZeroU32;
use std::sync::Arc;

use rmqtt_codec::v5::{
    DisconnectReasonCode as DisconnectReason, Packet, RetainHandling, Subscribe, SubscribeAck, SubscribeAckReason,
    SubscriptionOptions, Unsubscribe, UnsubscribeAck, UnsubscribeAckReason,
};
use sealbus_model::{Time, TopicFilter};

use super::ids::{LinkId, SessionId};
use super::outbox::QueuedMessage;
use super::routes::Subscription;
use super::state::Hub;

const MAX_SUBSCRIPTIONS: usize = 262_144;
/// The most subscriptions in one session, and so in one packet.
const MAX_OWN_SUBSCRIPTIONS: usize = 1024;
const MAX_GROUP_NAME_BYTES: usize = 256;
const SHARE: &str = "$share/";

impl Hub {
    pub(super) fn handle_subscribe(
        &mut self,
        link: LinkId,
        id: SessionId,
        subscribe: Subscribe,
        now: Time,
    ) -> Result<(), DisconnectReason> {
        let Subscribe { packet_id, id: subscription_id, topic_filters, .. } = subscribe;
        if topic_filters.iter().any(|(text, options)| options.no_local && text.starts_with(SHARE)) {
            return Err(DisconnectReason::ProtocolError);
        }
        if topic_filters.len() > MAX_OWN_SUBSCRIPTIONS {
            return Err(DisconnectReason::QuotaExceeded);
        }
        let (mut status, mut owed_retained) = (Vec::new(), Vec::new());
        for (text, options) in topic_filters {
            status.push(match self.subscribe(id, &text, options, subscription_id) {
                Ok(owed) => {
                    owed_retained.extend(owed);
                    [SubscribeAckReason::GrantedQos0, SubscribeAckReason::GrantedQos1, SubscribeAckReason::GrantedQos2]
                        [usize::from(options.qos.value())]
                }
                Err(refusal) => {
                    self.warnings
                        .warn(now, format_args!("refused a subscription of {}: {refusal:?}", self.sessions[&id]));
                    refusal
                }
            });
        }
        self.send(link, Packet::from(SubscribeAck { packet_id, status, properties: Vec::new(), reason_string: None }))?;
        owed_retained.iter().for_each(|subscription| self.send_retained(id, subscription, now));
        Ok(())
    }

    pub(super) fn handle_unsubscribe(
        &mut self,
        link: LinkId,
        id: SessionId,
        unsubscribe: &Unsubscribe,
    ) -> Result<(), DisconnectReason> {
        let mut status = Vec::new();
        for text in &unsubscribe.topic_filters {
            let ended = self.session(id).subscriptions.remove(&**text).map(|one| self.routes.remove(id, &one));
            status.push(ended.map_or(UnsubscribeAckReason::NoSubscriptionExisted, |()| UnsubscribeAckReason::Success));
        }
        self.is_dirty |= self.sessions[&id].is_persistent();
        let packet_id = unsubscribe.packet_id;
        self.send(link, Packet::from(UnsubscribeAck { packet_id, status, properties: Vec::new(), reason_string: None }))
    }

    /// Adds or replaces a subscription, and returns whether it is new.
    pub(super) fn insert_subscription(&mut self, id: SessionId, subscription: Arc<Subscription>) -> bool {
        self.routes.insert(id, subscription.clone());
        self.is_dirty |= self.sessions[&id].is_persistent();
        let session = self.session(id);
        session.has_no_local |= subscription.no_local;
        session.subscriptions.insert(subscription.text.clone(), subscription).is_none()
    }

    /// Checks and adds one subscription. Returns it if it is owed the retained messages.
    fn subscribe(
        &mut self,
        id: SessionId,
        text: &str,
        options: SubscriptionOptions,
        subscription_id: Option<NonZeroU32>,
    ) -> Result<Option<Arc<Subscription>>, SubscribeAckReason> {
        let (filter, session) = (filter_of(text).ok_or(SubscribeAckReason::TopicFilterInvalid)?, &self.sessions[&id]);
        // A filter that is wider than the user's topics is granted, and gets only those.
        if !self.may_subscribe || !session.user.may_read_some(&filter) {
            return Err(SubscribeAckReason::NotAuthorized);
        }
        let is_full = session.subscriptions.len() >= MAX_OWN_SUBSCRIPTIONS || self.routes.len() >= MAX_SUBSCRIPTIONS;
        if is_full && !session.subscriptions.contains_key(text) {
            return Err(SubscribeAckReason::QuotaExceeded);
        }
        // A bridge gets no echo, and the retain flag as it was published. Only version 5 can ask for those.
        let is_bridged = session.is_bridge && !text.starts_with(SHARE);
        let subscription = Arc::new(Subscription {
            text: text.into(),
            filter,
            qos: options.qos,
            no_local: options.no_local || is_bridged,
            keeps_retain: options.retain_as_published || is_bridged,
            id: subscription_id,
            last_turn: 0.into(),
        });
        let is_new = self.insert_subscription(id, subscription.clone());
        let wants_retained = match options.retain_handling {
            RetainHandling::AtSubscribe => true,
            RetainHandling::AtSubscribeNew => is_new,
            RetainHandling::NoAtSubscribe => false,
        };
        Ok(Some(subscription).filter(|subscription| wants_retained && !subscription.is_shared()))
    }

    fn send_retained(&mut self, id: SessionId, subscription: &Subscription, now: Time) {
        let Some(session) = self.sessions.get(&id) else { return };
        // An overflowing session has no room for retained messages. It is closed, so that its client does not conclude
        // that there are none.
        if session.is_overflowing {
            return session
                .link
                .into_iter()
                .for_each(|link| self.close(link, Some(DisconnectReason::QuotaExceeded), now));
        }
        let readable = self.retained.matching(&subscription.filter).filter(|one| session.user.may_read(&one.topic));
        let messages: Vec<QueuedMessage> = readable
            .map(|message| QueuedMessage { retain: true, ..QueuedMessage::new(message.clone(), subscription) })
            .collect();
        messages.into_iter().for_each(|queued| self.enqueue(id, queued, now));
    }
}

/// The topic filter in a subscription's text, after any `$share/NAME/`. `None` if either is invalid.
fn filter_of(text: &str) -> Option<TopicFilter> {
    let Some(rest) = text.strip_prefix(SHARE) else { return text.parse().ok() };
    let (group, filter) = rest.split_once('/')?;
    let is_name = (1..=MAX_GROUP_NAME_BYTES).contains(&group.len()) && !group.contains(['+', '#']);
    filter.parse().ok().filter(|_| is_name)
}
