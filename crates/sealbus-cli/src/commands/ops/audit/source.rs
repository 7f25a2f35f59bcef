//! Reading a log, from the database, from its server or from an export. Every entry is checked as it is read.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use sealbus_authority::State;
use sealbus_authority::audit::{AuditEntry, Head, LogVerifier, VerifyError};
use sealbus_crypto::Digest;
use sealbus_node::Home;
use sealbus_server::authority::Authority;

use crate::args::AuditSource;
use crate::caller;
use crate::caller::exchange::{Exchange, Operator};
use crate::failure::{Exit, Failure};

const MAX_LINE_BYTES: u64 = 32 << 20;
const PAGE_BYTES: usize = 1 << 20;

/// A reader of an audit log, with the signed heads that it must match.
pub(super) struct AuditReader {
    pub(super) head: Head,
    /// The heads from `--head`.
    earlier: Vec<Head>,
    origin: AuditOrigin,
}

/// Where an audit log's entries come from.
enum AuditOrigin {
    Store(Authority, Arc<State>),
    /// The server, which sends an operator pages of entries.
    Server(Exchange),
    Export(BufReader<File>),
}

impl AuditReader {
    pub(super) async fn open(
        home: impl AsyncFnOnce() -> Result<Home, Failure>,
        flags: &AuditSource,
    ) -> Result<Self, Failure> {
        let earlier = flags.heads.iter().map(|path| Ok(open_export(path)?.0)).collect::<Result<_, Failure>>()?;
        match &flags.file {
            Some(path) => {
                open_export(path).map(|(head, rest)| Self { head, earlier, origin: AuditOrigin::Export(rest) })
            }
            None => Ok(Self { earlier, ..Self::in_home(&home().await?).await? }),
        }
    }

    pub(super) async fn in_home(home: &Home) -> Result<Self, Failure> {
        if !Authority::is_in(home) {
            let mut exchange = Operator::connect(home).await?.fetch().await?;
            let head: String = exchange.expect().await?;
            let head =
                serde_json::from_str(&head).map_err(|error| Failure::new(Exit::Other, error).at("the log's head"))?;
            return Ok(Self { head, earlier: Vec::new(), origin: AuditOrigin::Server(exchange) });
        }
        let authority = Authority::open(home).await?;
        let state = authority.state().await?;
        let head = state.audit_head().expect("a domain is not loaded without one").clone();
        Ok(Self { head, earlier: Vec::new(), origin: AuditOrigin::Store(authority, state) })
    }

    /// Verifies each entry, and hands it to `visit`. What that was given can be trusted only if this succeeds. Returns
    /// the fingerprint of the key that signed the head.
    pub(super) async fn read(
        self,
        mut visit: impl FnMut(AuditEntry) -> Result<(), Failure>,
    ) -> Result<Digest, Failure> {
        let own = self.head.entries;
        let mut verifier = LogVerifier::new([self.head.clone()].into_iter().chain(self.earlier.clone()).collect());
        let is_about_earlier =
            |breach| matches!(breach, VerifyError::Rewritten(at) | VerifyError::Missing(at) if at > own);
        let has_earlier = !self.earlier.is_empty();
        let breached = |breach: VerifyError| {
            let failure = Failure::new(Exit::Other, format!("the audit log does not verify: {breach}"));
            match has_earlier && (is_about_earlier(breach) || matches!(breach, VerifyError::Rewritten(_))) {
                true => {
                    failure.note("a restore from a backup older than --head also does this; `audit log` shows restores")
                }
                false => failure.help("compare it with an earlier export, or with a backup"),
            }
        };
        self.read_unverified(|line| visit(verifier.take(line).map_err(breached)?)).await?;
        verifier.finish().map_err(breached)
    }

    pub(super) async fn read_unverified(
        self,
        mut visit: impl FnMut(&[u8]) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        match self.origin {
            AuditOrigin::Store(authority, state) => {
                let mut log = authority.audit_log(&state);
                while let Some(entry) = log.next().await? {
                    visit(&entry.line)?;
                }
            }
            AuditOrigin::Server(mut exchange) => {
                while let Some(page) = exchange.next::<Vec<Bytes>>().await? {
                    page.iter().try_for_each(|line| visit(line))?;
                }
            }
            AuditOrigin::Export(mut file) => {
                while let Some(line) = next_line(&mut file)? {
                    visit(&line)?;
                }
            }
        }
        Ok(())
    }
}

/// Sends an operator the head and then the entries, which it verifies itself.
pub(crate) async fn send_log(authority: &Authority) -> Result<(), Failure> {
    let state = authority.state().await?;
    caller::send(&serde_json::json!(state.audit_head()).to_string()).await?;
    let (mut log, mut page, mut bytes) = (authority.audit_log(&state), Vec::<Bytes>::new(), 0);
    while let Some(entry) = log.next().await? {
        bytes += entry.line.len();
        page.push(entry.line);
        if bytes >= PAGE_BYTES {
            caller::send(&std::mem::take(&mut page)).await?;
            bytes = 0;
        }
    }
    caller::send(&page).await
}

fn open_export(path: &Path) -> Result<(Head, BufReader<File>), Failure> {
    let unreadable =
        |error: io::Error| Failure::new(Exit::BadInput, format!("cannot read {}: {error}", path.display()));
    let mut file = BufReader::new(File::open(path).map_err(unreadable)?);
    let line = next_line(&mut file).map_err(unreadable)?.unwrap_or_default();
    let head = serde_json::from_slice(sealbus_formats::bom::strip(&line)).map_err(|_| {
        Failure::new(Exit::BadInput, format!("{} does not begin with a signed head", path.display()))
            .help("name what `sealbus audit head` or `sealbus audit export` printed")
    })?;
    Ok((head, file))
}

/// The next line that is not blank, without its line end, which a transfer may have changed.
fn next_line(file: &mut BufReader<File>) -> io::Result<Option<Vec<u8>>> {
    let mut line = Vec::new();
    while line.is_empty() && file.take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? > 0 {
        line.truncate(line.trim_ascii_end().len());
    }
    Ok(Some(line).filter(|line| !line.is_empty()))
}
