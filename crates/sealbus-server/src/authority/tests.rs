//! Tests of the store, through the authority. Each runs on SQLite, and if ignored tests are run, on PostgreSQL too.

use std::collections::BTreeSet;
use std::time::Duration;

use sealbus_authority::audit::{LogVerifier, VerifyError};
use sealbus_authority::{Draft, NewDomain, Presence, Row, StreamOptions};
use sealbus_crypto::SystemEntropy;
use sealbus_crypto::backup::BackupKey;
use sealbus_model::{NodeId, StreamName, Time};
use sealbus_net::system_time;
use sealbus_node::Home;
use sealbus_proto::wire::management::Report;
use sealbus_sim::servers::Postgres;

use super::handle::{Authority, DATABASE};
use crate::ServerError;
use crate::store::{Roster, StoreError, TOMBSTONE_REVISIONS};

/// A new domain in a temporary home, on either store.
struct Fixture {
    home: Home,
    postgres: Option<Postgres>,
    _folder: tempfile::TempDir,
}

impl Fixture {
    async fn new(postgres: Option<Postgres>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let new_domain = NewDomain { domain: "acme".parse().unwrap(), listen: "127.0.0.1:1".into(), advertise: None };
        let home = Home::new(folder.path());
        Authority::create(&home, new_domain, None).await.unwrap();
        if let Some(postgres) = &postgres {
            assert!(Authority::use_store(&home, postgres.url().parse().unwrap(), false).await.unwrap());
        }
        Self { home, postgres, _folder: folder }
    }

    async fn open(&self) -> Authority {
        Authority::open(&self.home).await.unwrap()
    }

    /// Runs a statement, in which `@` stands for the prefix of the tables' names, and returns its first value.
    fn sql(&self, content: &str) -> Option<i64> {
        match &self.postgres {
            Some(postgres) => postgres.sql(&content.replace('@', "sealbus_")).parse().ok(),
            None => {
                let database = rusqlite::Connection::open(self.home.path().join(DATABASE)).unwrap();
                let mut prepared = database.prepare(&content.replace('@', "")).unwrap();
                prepared.query_map([], |row| row.get(0)).unwrap().next().map(Result::unwrap)
            }
        }
    }
}

fn name(local: &str) -> StreamName {
    format!("{local}@acme").parse().unwrap()
}

async fn add(authority: &Authority, local: &str) {
    authority.change(|draft| draft.add_stream(&name(local), &StreamOptions::default())).await.unwrap().unwrap();
}

async fn concurrent_writers_lose_no_changes(fixture: Fixture) {
    let (first, second) = (fixture.open().await, fixture.open().await);
    add(&first, "keyed").await;
    let work = async |authority: &Authority, prefix: &str| {
        for number in 0..10 {
            add(authority, &format!("{prefix}{number}")).await;
            authority.change(|draft| draft.rotate(&name("keyed"))).await.unwrap().unwrap();
        }
    };
    tokio::join!(work(&first, "a"), work(&second, "b"));
    let state = fixture.open().await.state().await.unwrap();
    let key_versions: Vec<u32> =
        state.stream_named(&name("keyed")).unwrap().live_views().map(|(.., key)| key).collect();
    assert_eq!((state.streams().count(), state.revision(), key_versions), (21, 42, vec![21]));
    assert_eq!(fixture.sql("SELECT count(DISTINCT revision) FROM @changes"), Some(42));
}

async fn a_commit_on_an_old_revision_writes_nothing(fixture: Fixture) {
    let authority = fixture.open().await;
    let (old, mut entropy) = (authority.state().await.unwrap(), SystemEntropy);
    add(&authority, "first").await;
    let audited = fixture.sql("SELECT count(*) FROM @changes");
    let mut draft = Draft::new(&old, system_time(), &mut entropy);
    draft.add_stream(&name("late"), &StreamOptions::default()).unwrap();
    assert!(!authority.store.commit(&draft.finish().unwrap()).await.unwrap());
    assert_eq!(fixture.open().await.state().await.unwrap().streams().count(), 1);
    assert_eq!(fixture.sql("SELECT count(*) FROM @changes"), audited);
}

async fn only_later_rows_are_read_deletions_among_them(fixture: Fixture) {
    let authority = fixture.open().await;
    add(&authority, "s").await;
    let mut meshed = StreamOptions::default();
    meshed.mesh.is_mesh = Some(true);
    let committed = authority.change(|draft| draft.set_stream(&name("s"), &meshed)).await.unwrap().unwrap();
    let (revision, rows) = authority.store.changes_since(2).await.unwrap();
    let seen: BTreeSet<_> = rows.iter().map(|row| (row.key.clone(), row.value.is_some())).collect();
    let id = committed.outcome;
    let changed = [("audit".into(), true), (format!("routing/{id}"), false), (format!("stream/{id}"), true)];
    assert!(revision == 3 && seen.is_superset(&changed.into()), "{seen:?}");
    assert!(!seen.iter().any(|(key, _)| key == "settings" || key.starts_with("node/")), "{seen:?}");
    assert!(authority.store.changes_since(3).await.unwrap().1.is_empty());
}

async fn pads_are_read_only_when_they_are_asked_for(fixture: Fixture) {
    let authority = fixture.open().await;
    let count_pads = |(_, rows): (u64, Vec<Row>)| rows.iter().filter(|row| row.key.starts_with(Row::PADS)).count();
    assert_eq!(count_pads(authority.store.changes_since(0).await.unwrap()), 0);
    assert_eq!(count_pads(authority.store.all_rows().await.unwrap()), 2);
    let (state, admin) = (authority.state().await.unwrap(), fixture.home.identity().unwrap().id);
    assert_eq!(authority.pads(&state, &[admin]).await.unwrap()[0].1.link.current, fixture.home.pad().unwrap());
    fixture.sql("DELETE FROM @records WHERE key LIKE 'pads/%'");
    assert!(matches!(authority.pads(&state, &[admin]).await, Err(StoreError::Unreadable(_))));
}

async fn tombstones_go_in_time_and_a_process_that_missed_them_loads_everything(fixture: Fixture) {
    let writer = fixture.open().await;
    add(&writer, "gone").await;
    let idle = fixture.open().await;
    writer.change(|draft| draft.remove_stream(&name("gone"))).await.unwrap().unwrap();
    let tombstones = || fixture.sql("SELECT count(*) FROM @records WHERE value IS NULL").unwrap();
    assert!(tombstones() > 0);
    fixture.sql(&format!("UPDATE @head SET revision = revision + {}", TOMBSTONE_REVISIONS - 1));
    add(&writer, "kept").await;
    assert_eq!(tombstones(), 0);
    assert!(idle.state().await.unwrap().streams().map(|stream| &stream.name).eq([&name("kept")]));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn postgres_notifies_a_listener_of_each_commit_but_its_own() {
    let fixture = Fixture::new(Some(Postgres::start("127.0.0.1"))).await;
    let (listener, writer) = (fixture.open().await, fixture.open().await);
    let shared = listener.shared.clone().unwrap();
    Roster::new(shared.clone()).exchange().await.unwrap();
    add(&listener, "own").await;
    // A notification comes before the answer to any later statement.
    listener.state().await.unwrap();
    assert!(tokio::time::timeout(Duration::from_millis(50), shared.notified()).await.is_err());
    add(&writer, "other").await;
    tokio::time::timeout(Duration::from_secs(60), shared.notified()).await.unwrap();
}

async fn presence_is_replaced_and_deleted(fixture: Fixture) {
    let store = fixture.open().await.store;
    let at = |nanos| Presence {
        instance: 0,
        node: NodeId::from_bytes([1; 16]),
        is_connected: false,
        leased_at: Time::from_unix_nanos(nanos),
        confirmed: 0,
        report: Report::default().into(),
    };
    store.put_presence(vec![(u64::MAX, Some(at(1))), (2, Some(at(2)))]).await.unwrap();
    store.put_presence(vec![(u64::MAX, Some(at(3))), (2, None), (4, None)]).await.unwrap();
    assert_eq!(store.presence().await.unwrap(), [(u64::MAX, at(3))]);
}

async fn a_store_from_a_later_release_is_refused(fixture: Fixture) {
    fixture.sql(if fixture.postgres.is_some() { "UPDATE @head SET version = 2" } else { "PRAGMA user_version = 2" });
    let error = Authority::open(&fixture.home).await.err().unwrap();
    assert!(error.to_string().contains("later release"), "{error}");
}

async fn a_record_under_another_key_is_refused(fixture: Fixture) {
    fixture
        .sql("UPDATE @records SET value = (SELECT value FROM @records WHERE key = 'settings') WHERE key LIKE 'node/%'");
    assert!(matches!(Authority::open(&fixture.home).await, Err(ServerError::Store(StoreError::Unreadable(_)))));
}

async fn a_changed_or_removed_audit_entry_is_found(fixture: Fixture) {
    let authority = fixture.open().await;
    add(&authority, "s").await;
    let verify = async || {
        let state = authority.state().await.unwrap();
        let (mut verifier, mut lines) =
            (LogVerifier::new(state.audit_head().into_iter().cloned().collect()), Vec::new());
        let mut log = authority.audit_log(&state);
        while let Some(entry) = log.next().await.unwrap() {
            lines.push(entry.line);
        }
        lines.iter().try_for_each(|line| verifier.take(line).map(drop)).and_then(|()| verifier.finish().map(drop))
    };
    assert_eq!(verify().await, Ok(()));
    let last = fixture.sql("SELECT max(id) FROM @changes").unwrap();
    fixture.sql(&format!("DELETE FROM @changes WHERE id = {last}"));
    assert_eq!(verify().await, Err(VerifyError::Missing(last as u64)));
    let spoiled = if fixture.postgres.is_some() { "'x'" } else { "x'78'" };
    fixture.sql(&format!("UPDATE @changes SET change = {spoiled} WHERE id = 4"));
    assert_eq!(verify().await, Err(VerifyError::Changed(4)));
    fixture.sql("DELETE FROM @changes WHERE id = 2");
    assert_eq!(verify().await, Err(VerifyError::Missing(2)));
}

async fn a_backup_restores_into_an_empty_home(fixture: Fixture) {
    let (authority, key) = (fixture.open().await, BackupKey::generate(&mut SystemEntropy));
    add(&authority, "s").await;
    let (sealed, _) = authority.back_up(Some(&key.lock())).await.unwrap();
    let home = Home::new(fixture.home.path().join("restored"));
    let restore = async || Authority::restore(&home, &sealed, key.clone()).await;
    restore().await.unwrap();
    let [old, new] = [authority.state().await.unwrap(), Authority::open(&home).await.unwrap().state().await.unwrap()];
    assert!(old.streams().map(|stream| stream.id).eq(new.streams().map(|stream| stream.id)));
    assert!(new.is_recovering() && new.revision() > old.revision());
    assert_ne!(home.pad().unwrap(), fixture.home.pad().unwrap());
    assert!(matches!(restore().await, Err(ServerError::Occupied(_))));
}

macro_rules! on_both {
    ($($test:ident),*) => {$(
        mod $test {
            #[tokio::test]
            async fn sqlite() {
                super::$test(super::Fixture::new(None).await).await;
            }

            #[tokio::test]
            #[ignore = "needs PostgreSQL"]
            async fn postgres() {
                super::$test(super::Fixture::new(Some(super::Postgres::start("127.0.0.1"))).await).await;
            }
        }
    )*};
}

on_both!(
    concurrent_writers_lose_no_changes,
    a_commit_on_an_old_revision_writes_nothing,
    only_later_rows_are_read_deletions_among_them,
    pads_are_read_only_when_they_are_asked_for,
    tombstones_go_in_time_and_a_process_that_missed_them_loads_everything,
    presence_is_replaced_and_deleted,
    a_store_from_a_later_release_is_refused,
    a_record_under_another_key_is_refused,
    a_changed_or_removed_audit_entry_is_found,
    a_backup_restores_into_an_empty_home
);
