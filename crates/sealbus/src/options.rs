//! A client's timeouts, buffers and addresses.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::error::Error;

const TIMEOUTS: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_secs(365 * 24 * 60 * 60);
const PUBLISH_BUFFER_BYTES: RangeInclusive<usize> = 64 << 10..=1 << 30;
const MIN_SPOOL_BYTES: u64 = 64 << 10;
const READ_AHEAD_BATCHES: RangeInclusive<usize> = 1..=1024;

/// The timeouts and buffer sizes of a client, which all its publishers and subscriptions use.
///
/// [`Client::open_with`](crate::Client::open_with) checks them, and fails with [`Error::Invalid`] if one is out of
/// range. Each timeout is from 1 millisecond to 365 days.
///
/// ```no_run
/// use std::time::Duration;
///
/// use sealbus::{Client, ClientOptions};
///
/// # async fn example() -> Result<(), sealbus::Error> {
/// let patient = ClientOptions::default().outage_timeout(Duration::from_secs(600)).read_ahead(32);
/// let client = Client::open_with("/var/lib/sealbus", patient).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct ClientOptions {
    pub(crate) authority_timeout: Duration,
    pub(crate) connect_timeout: Duration,
    pub(crate) outage_timeout: Duration,
    pub(crate) admission_timeout: Duration,
    pub(crate) publish_buffer: usize,
    pub(crate) read_ahead: usize,
    pub(crate) spool: Option<u64>,
}

impl Default for ClientOptions {
    fn default() -> Self {
        Self {
            authority_timeout: sealbus_node::DEFAULT_TIMEOUT,
            connect_timeout: Duration::from_secs(3),
            outage_timeout: Duration::from_secs(30),
            admission_timeout: Duration::from_secs(5),
            publish_buffer: 8 << 20,
            read_ahead: 8,
            spool: None,
        }
    }
}

impl ClientOptions {
    /// Sets how long to wait for one answer from the authority, before going on with what was last heard from it. The
    /// default is 2 seconds.
    ///
    /// Opening a home that has no saved lease waits five times as long, and then fails.
    pub fn authority_timeout(self, timeout: Duration) -> Self {
        Self { authority_timeout: timeout, ..self }
    }

    /// Sets how long a new publisher or subscription keeps trying to make its first connection, before it fails with
    /// [`Error::Unreachable`]. The default is 3 seconds.
    ///
    /// It counts from the first failure, and a server that accepts and then says nothing takes 5 seconds or more to
    /// fail. A publisher tries for at least a second.
    pub fn connect_timeout(self, timeout: Duration) -> Self {
        Self { connect_timeout: timeout, ..self }
    }

    /// Sets how long an outage may last before a call that needs the connection fails with [`Error::Unreachable`]. The
    /// default is 30 seconds.
    ///
    /// Those calls are a publisher's `flush` and `finish`, its `publish` once its buffer is full, `set_filters` in
    /// broker or mesh mode, and reading with [`stop_at_end`](crate::SubscribeOptions::stop_at_end). A publisher's calls
    /// wait for at least a second. Reconnecting itself never stops, and a subscription that follows its stream waits
    /// for ever.
    pub fn outage_timeout(self, timeout: Duration) -> Self {
        Self { outage_timeout: timeout, ..self }
    }

    /// Sets how long a new subscription waits for the authority to plan its routes, if it asks for a rate, a latency or
    /// several paths. The default is 5 seconds.
    pub fn admission_timeout(self, timeout: Duration) -> Self {
        Self { admission_timeout: timeout, ..self }
    }

    /// Sets how many bytes of a run may be unacknowledged before [`publish`](crate::Publisher::publish) waits, from
    /// 64 KiB to 1 GiB. The default is 8 MiB, which is also the most that a run in a mesh uses.
    ///
    /// It counts sealed bytes, with a copy of each event for each view that gets it. The last batch may go past it.
    pub fn publish_buffer(self, bytes: usize) -> Self {
        Self { publish_buffer: bytes, ..self }
    }

    /// Sets how many batches a subscription reads ahead of the application on each route, from 1 to 1,024. The default
    /// is 8.
    ///
    /// A full batch is about 128 KiB, and the largest is 2 MiB. A mesh, and a broker that shapes its traffic, have
    /// fixed buffers of their own.
    pub fn read_ahead(self, batches: usize) -> Self {
        Self { read_ahead: batches, ..self }
    }

    /// Gives each publisher a spool of this many bytes, at least 64 KiB, in the home. The default is none.
    ///
    /// Such a publisher starts and takes events with no relay and no authority, and delivers them once and in order when
    /// it can. See [`Publisher`](crate::Publisher#spools). A stream in mesh mode cannot have one.
    pub fn spool(self, bytes: u64) -> Self {
        Self { spool: Some(bytes), ..self }
    }

    /// Fails, naming the option, if one is out of range.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let timeouts = [
            ("authority_timeout", self.authority_timeout),
            ("connect_timeout", self.connect_timeout),
            ("outage_timeout", self.outage_timeout),
            ("admission_timeout", self.admission_timeout),
        ];
        if let Some((name, timeout)) = timeouts.into_iter().find(|(_, timeout)| !TIMEOUTS.contains(timeout)) {
            return Err(Error::invalid(format!("{name} is from 1 millisecond to 365 days, not {timeout:?}")));
        }
        if !PUBLISH_BUFFER_BYTES.contains(&self.publish_buffer) {
            let bytes = self.publish_buffer;
            return Err(Error::invalid(format!("publish_buffer is from 64 KiB to 1 GiB, not {bytes} bytes")));
        }
        if let Some(bytes) = self.spool.filter(|bytes| *bytes < MIN_SPOOL_BYTES) {
            return Err(Error::invalid(format!("a spool holds at least 64 KiB, not {bytes} bytes")));
        }
        if !READ_AHEAD_BATCHES.contains(&self.read_ahead) {
            return Err(Error::invalid(format!("read_ahead is from 1 to 1,024 batches, not {}", self.read_ahead)));
        }
        Ok(())
    }
}

/// The addresses of a client's publishers and subscriptions as peers of a mesh. `None` stands for the default.
#[derive(Debug, Clone, Default)]
pub(crate) struct MeshAddresses {
    pub(crate) listen: Option<String>,
    pub(crate) advertise: Option<String>,
}

impl MeshAddresses {
    pub(crate) fn is_set(&self) -> bool {
        self.listen.is_some() || self.advertise.is_some()
    }
}
