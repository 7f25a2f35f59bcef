//! Passing the store's warnings to the callers of the commands that a server is running.
//!
//! One such warning is that a commit has not reached the database's standby, which whoever revokes must know. It is
//! logged by the task that reads the connection, so it goes to every command that is running at the time.

use std::fmt::Debug;
use std::sync::LazyLock;

use tokio::sync::broadcast;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Dispatch, Event, Level, Metadata, Subscriber};

use crate::caller::{self, output::Output};

/// The modules whose warnings a command would see if it had opened the database itself.
const SOURCES: [&str; 2] = ["sealbus_server::store", "sealbus_server::authority::rollback"];
/// How many warnings a command is given. Earlier ones are only in the server's log.
const MAX_WARNINGS: usize = 16;

static WARNINGS: LazyLock<broadcast::Sender<String>> = LazyLock::new(|| broadcast::Sender::new(MAX_WARNINGS));

/// Wraps the server's logger, so that [`pass_on`] hears of warnings.
pub(crate) fn copy_warnings(logger: Dispatch) -> Dispatch {
    Dispatch::new(Copying(logger))
}

/// Runs a command, and then shows its caller the warnings that were logged meanwhile, each once.
pub(super) async fn pass_on<T>(command: impl Future<Output = T>) -> T {
    let (mut logged, mut shown) = (WARNINGS.subscribe(), Vec::new());
    let outcome = command.await;
    while !logged.is_empty() {
        if let Some(warning) = logged.try_recv().ok().filter(|warning| !shown.contains(warning)) {
            let _ = caller::show(Output::Logged(warning.clone()));
            shown.push(warning);
        }
    }
    outcome
}

struct Copying(Dispatch);

impl Subscriber for Copying {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && self.0.enabled(metadata)
    }

    fn event(&self, event: &Event<'_>) {
        self.0.event(event);
        let metadata = event.metadata();
        if *metadata.level() == Level::WARN && SOURCES.iter().any(|source| metadata.target().starts_with(source)) {
            event.record(&mut |field: &Field, value: &dyn Debug| {
                if field.name() == "message" {
                    let _ = WARNINGS.send(format!("{value:?}"));
                }
            });
        }
    }

    // No span is enabled, so none of these is called.
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
