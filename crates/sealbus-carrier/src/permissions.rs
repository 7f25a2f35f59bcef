//! The least that a carrier must allow the members of one stream.

use std::collections::BTreeSet;

use sealbus_proto::carrier::Topic;

use crate::context::LOCAL_API;
use crate::session::CarrierSession;

/// The subjects or topics that members use, as filters.
pub struct MemberPermissions {
    pub publish: Vec<String>,
    pub subscribe: Vec<String>,
}

impl MemberPermissions {
    pub fn of(CarrierSession { context }: &CarrierSession) -> Self {
        let all = context.wrapping.all_topics();
        if !context.via.has_log {
            return Self { publish: vec![all.clone()], subscribe: vec![all] };
        }
        let (log, policies) = (context.log_name(), context.policy_log_name());
        let requests = [
            format!("STREAM.INFO.{log}"),
            format!("STREAM.MSG.GET.{log}"),
            format!("STREAM.MSG.GET.{policies}"),
            format!("CONSUMER.CREATE.{log}"),
            format!("CONSUMER.INFO.{log}.*"),
            format!("CONSUMER.DELETE.{log}.*"),
            format!("CONSUMER.MSG.NEXT.{log}.*"),
        ];
        // A server of the named domain takes that name out of a subject before it checks permissions.
        let prefixes = BTreeSet::from([LOCAL_API.to_owned(), context.api_prefix()]);
        let api = prefixes.iter().flat_map(|prefix| requests.iter().map(move |request| format!("{prefix}.{request}")));
        let topics = [Topic::Batches { view: None, signer: None, run: None }, Topic::Echo(None)];
        Self {
            publish: topics.map(|topic| context.wrapping.name(topic)).into_iter().chain(api).collect(),
            subscribe: vec![all, format!("{}.>", context.inbox_prefix())],
        }
    }
}
