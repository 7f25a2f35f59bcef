//! The check that every change which discards stored events goes through, and `--discard`.

use sealbus_authority::{Discard, Discarded, Draft, State, discards};
use sealbus_model::{Time, describe_duration};
use sealbus_net::files::Lock;
use sealbus_net::system_time;
use sealbus_node::{Home, HomeError};
use sealbus_proto::wire::stored::Stored;
use sealbus_server::authority::{Authority, Committed};
use serde::{Deserialize, Serialize};

use crate::failure::{Exit, Failure};
use crate::values::describe_size;
use crate::{args, caller};

/// A check that refuses changes which discard stored events, unless `--discard` was given.
pub(crate) struct DiscardGuard {
    is_allowed: bool,
    /// The time since which the authority has run without a break. `None` if it is not known to be running.
    up_since: Option<Time>,
}

impl DiscardGuard {
    pub(crate) fn new(home: &Home, flag: args::Discard) -> Result<Self, Failure> {
        Ok(Self { is_allowed: flag.discard, up_since: Uptime::since(home)? })
    }

    /// Applies `step` to the draft, and checks it. An error drops the draft, so a refusal changes nothing.
    pub(crate) fn check<T, E: Into<Failure>>(
        &self,
        draft: &mut Draft<'_>,
        step: impl FnOnce(&mut Draft<'_>) -> Result<T, E>,
    ) -> Result<T, Failure> {
        let before = draft.state().clone();
        let outcome = step(draft).map_err(Into::into)?;
        self.refuse_discards(&before, draft.state()).map(|()| outcome)
    }

    fn refuse_discards(&self, before: &State, after: &State) -> Result<(), Failure> {
        match self.describe(before, after) {
            lost if lost.is_empty() || self.is_allowed => Ok(()),
            lost => Err(Failure::new(Exit::BadInput, format!("this would discard {}", lost.join("; and ")))
                .note("nothing was changed")
                .help("if no subscriber needs those events, run it again with --discard")),
        }
    }

    /// Makes a checked change in one transaction, and says what it discarded.
    pub(crate) async fn change<T: Send, E: Into<Failure>>(
        &self,
        authority: &Authority,
        step: impl Fn(&mut Draft<'_>) -> Result<T, E> + Sync,
    ) -> Result<Committed<T>, Failure> {
        // Its rehearsal may have been long, and so may the step. An interrupted command then changes nothing.
        let checked = |draft: &mut Draft<'_>| {
            let outcome = self.check(draft, &step)?;
            caller::require_present().map(|()| outcome)
        };
        let committed = authority.change(checked).await??;
        self.announce(&committed.before, &committed.after);
        Ok(committed)
    }

    /// Says what the change discards.
    pub(crate) fn announce(&self, before: &State, after: &State) {
        self.describe(before, after).iter().for_each(|lost| say!("discarding {lost}"));
    }

    /// One phrase for each set of events that the change discards.
    pub(crate) fn describe(&self, before: &State, after: &State) -> Vec<String> {
        discards(before, after, self.up_since, system_time())
            .into_iter()
            .map(|discard| phrase(discard, before))
            .collect()
    }
}

fn phrase(Discard { stream, events, is_published }: Discard, state: &State) -> String {
    let stream = stream.local();
    let which = match events {
        Discarded::Removed => format!("all stored events of {stream}"),
        Discarded::WholeLog => format!("all stored events of {stream}, which would have no log"),
        Discarded::OlderThan { age, was } => format!(
            "the events of {stream} that are older than {} (it retained {})",
            describe_duration(age),
            describe_duration(was)
        ),
        Discarded::BeyondSize { bytes, was } => {
            format!(
                "all but the newest {} of {stream} (it retained {})",
                describe_size(bytes),
                was.map_or("any size".into(), describe_size)
            )
        }
        Discarded::InEarlierMode => format!("all stored events of {stream}, whose log does not move with it"),
        Discarded::OnCarrier(url) => format!("the events of {stream} on {url}, unless that is the same cluster"),
        Discarded::HeldBy(node) => format!("the events of {stream} that only {} holds", node.seen_from(state.domain())),
    };
    if is_published { which } else { format!("{which}, if any were published without the authority hearing of it") }
}

/// A record of when the authority's server in a home started. The server holds the file's lock for as long as it runs.
#[derive(Serialize, Deserialize)]
pub(crate) struct Uptime {
    since: Time,
}

impl Stored for Uptime {
    const KIND: [u8; 4] = *b"uptm";
}

impl Uptime {
    const FILE: &str = "uptime";

    /// Records that a server has started. It counts as running until the lock is dropped.
    pub(crate) fn begin(home: &Home) -> Result<Option<Lock>, HomeError> {
        home.write(Self::FILE, &Self { since: system_time() })?;
        home.try_lock(Self::FILE)
    }

    /// When the running server started, or `None` if none runs in the home.
    fn since(home: &Home) -> Result<Option<Time>, HomeError> {
        let is_running = home.try_lock(Self::FILE)?.is_none();
        Ok(home.read::<Self>(Self::FILE)?.filter(|_| is_running).map(|uptime| uptime.since))
    }
}
