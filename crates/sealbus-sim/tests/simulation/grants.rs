//! What a reader gets of a stream's log under its grants, alike in relay mode and in broker mode.

use sealbus_authority::{GrantRequest, StreamOptions};
use sealbus_model::{Action, Event, Filter, Principal, Pseudonyms, Scope};
use sealbus_proto::subscribe::{Delivery, Notice, Position};
use sealbus_sim::{BrokerWorld, World, scope};

use crate::seconds;

/// How a grant stands to what came before it.
#[derive(Clone, Copy, PartialEq)]
enum Terms {
    /// It adds to the reader's other grants.
    Added,
    /// It replaces the reader's other grants.
    Replacing,
    /// It adds to the reader's other grants, and covers earlier events too.
    WithHistory,
}

/// A simulated stream with a log, the publisher `meter` and the reader `bob`. The publisher has grant 1.
trait LoggedStream {
    fn grant_reader(&mut self, scope: Scope, terms: Terms);
    fn revoke_grant(&mut self, id: u64);
    /// Publishes these JSON objects, and waits until they are stored.
    fn store(&mut self, events: &[&str]);
    /// Begins a durable subscription at the start of the log, and stops it.
    fn subscribe_and_stop(&mut self);
    /// Resumes the stopped subscription, and returns all that it delivers.
    fn resume(&mut self) -> Vec<Delivery>;
    /// Returns all that a new subscription from the start of the log delivers.
    fn read_from_start(&mut self) -> Vec<Delivery>;
}

impl LoggedStream for World {
    fn grant_reader(&mut self, scope: Scope, terms: Terms) {
        self.grant_with("bob", Action::Subscribe, scope, |grant| {
            (grant.history, grant.replace) = (terms == Terms::WithHistory, terms == Terms::Replacing);
        });
        self.settle();
    }

    fn revoke_grant(&mut self, id: u64) {
        self.change(|draft, _| draft.revoke_grant(id).map(drop));
        self.settle();
    }

    fn store(&mut self, events: &[&str]) {
        events.iter().for_each(|text| self.publish("meter", event(text)).unwrap());
        self.end_run("meter");
        self.settle();
        self.restart_member("meter");
        self.settle();
    }

    fn subscribe_and_stop(&mut self) {
        self.read_from_start();
        self.set_stopped("bob", true);
        self.drop_connections("bob");
    }

    fn resume(&mut self) -> Vec<Delivery> {
        // A new process gets its snapshot before it reads, so the relay stays down until the reader has one.
        self.crash_relay(false);
        self.set_stopped("bob", false);
        self.settle();
        self.restart_member("bob");
        self.restart_relay();
        self.run_for(seconds(5));
        self.deliveries("bob").to_vec()
    }

    fn read_from_start(&mut self) -> Vec<Delivery> {
        self.subscribe("bob", Position::from_start(), None);
        self.run_for(seconds(5));
        self.deliveries("bob").to_vec()
    }
}

impl LoggedStream for BrokerWorld {
    fn grant_reader(&mut self, scope: Scope, terms: Terms) {
        let request = GrantRequest {
            who: Principal::Member("bob@sim".parse().unwrap()),
            action: Action::Subscribe,
            stream: "events@sim".parse().unwrap(),
            scope,
            until: None,
            history: terms == Terms::WithHistory,
            pin: None,
            replace: terms == Terms::Replacing,
        };
        self.change(|draft| draft.grant(request)).unwrap();
        self.run_for(seconds(1));
    }

    fn revoke_grant(&mut self, id: u64) {
        self.change(|draft| draft.revoke_grant(id)).unwrap();
        self.run_for(seconds(1));
    }

    fn store(&mut self, events: &[&str]) {
        events.iter().for_each(|text| self.publish(event(text)));
        self.run_for(seconds(1));
    }

    fn subscribe_and_stop(&mut self) {
        self.read_from_start();
        self.connections[0].hang_up();
        self.connections[0].is_stalled = true;
    }

    fn resume(&mut self) -> Vec<Delivery> {
        self.connections[0].is_stalled = false;
        self.run_for(seconds(5));
        self.connections[0].deliveries.clone()
    }

    fn read_from_start(&mut self) -> Vec<Delivery> {
        let connection = self.subscribe("bob@sim", Position::from_start(), "");
        self.run_for(seconds(5));
        self.connections[connection].deliveries.clone()
    }
}

/// Makes a stream in each mode. With `eves_filter`, a second reader, `eve`, has a grant with that filter.
fn relayed_and_brokered(eves_filter: Option<&str>) -> [Box<dyn LoggedStream>; 2] {
    let options = StreamOptions::default();
    let (mut relayed, mut brokered) = (World::new(1, &options), BrokerWorld::new(1, &options));
    relayed.grant("meter", Action::Publish, scope("", ""));
    brokered.add_member("bob@sim", &[]);
    if let Some(filter) = eves_filter {
        relayed.grant("eve", Action::Subscribe, scope(filter, ""));
        brokered.add_member("eve@sim", &[]);
        brokered.grant("eve", Action::Subscribe, scope(filter, ""), false);
    }
    [Box::new(relayed), Box::new(brokered)]
}

fn event(text: &str) -> Event {
    Event::json(text.to_owned()).unwrap()
}

/// The scope that `--fields PLAIN --pseudonym REPLACED` gives.
fn with_pseudonym(plain: &str, replaced: &str) -> Scope {
    Scope { pseudonyms: Some(Pseudonyms::new(replaced.parse().unwrap())), ..scope("", &format!("{plain},{replaced}")) }
}

/// Splits deliveries into the content of the events, and the notices of loss.
fn events_and_losses(deliveries: Vec<Delivery>) -> (Vec<String>, Vec<Notice>) {
    let (mut events, mut losses) = (Vec::new(), Vec::new());
    for delivery in deliveries {
        match delivery {
            Delivery::Event(received) => events.push(String::from_utf8(received.event.content().to_vec()).unwrap()),
            Delivery::Notice(notice) => losses.extend(notice.is_loss().then_some(notice)),
        }
    }
    (events, losses)
}

/// Returns the events that a new subscription gets, and checks that it is told of no loss.
#[track_caller]
fn history(stream: &mut dyn LoggedStream) -> Vec<String> {
    let (events, losses) = events_and_losses(stream.read_from_start());
    assert_eq!(losses, []);
    events
}

/// Returns the events that the resumed subscription gets, and checks that it is told that its grant was narrowed.
#[track_caller]
fn resume_after_narrowing(stream: &mut dyn LoggedStream) -> Vec<String> {
    let (events, losses) = events_and_losses(stream.resume());
    assert!(losses.iter().any(|notice| notice.to_string().contains("narrowed")), "{losses:?}");
    events
}

const ZERO_TO_TWO: [&str; 3] = [r#"{"n":0}"#, r#"{"n":1}"#, r#"{"n":2}"#];

#[test]
fn an_excluding_grant_excludes_a_record_with_one_such_element() {
    for mut stream in relayed_and_brokered(None) {
        stream.grant_reader(scope("codes NOT LIKE 'F1%' AND flags.tag IS NULL", ""), Terms::Added);
        let allowed = r#"{"codes":["A1","B2"],"flags":[{}]}"#;
        stream.store(&[r#"{"codes":["A1","F10"]}"#, r#"{"codes":"A1","flags":[{},{"tag":1}]}"#, allowed]);
        assert_eq!(history(&mut *stream), [allowed]);
    }
}

#[test]
fn a_later_grant_tells_nothing_of_a_field_that_was_hidden_in_the_past() {
    for mut stream in relayed_and_brokered(None) {
        stream.grant_reader(scope("", "n"), Terms::Added);
        stream.store(&[r#"{"n":0,"ill":true}"#, r#"{"n":1,"ill":false}"#]);
        stream.grant_reader(scope("ill", "n"), Terms::Replacing);
        assert_eq!(history(&mut *stream), [""; 0]);
    }
}

#[test]
fn a_later_grant_gives_no_pseudonym_of_a_value_that_was_seen_plainly() {
    for mut stream in relayed_and_brokered(None) {
        stream.grant_reader(scope("", ""), Terms::Added);
        stream.store(&[r#"{"n":2,"ill":true}"#]);
        stream.grant_reader(with_pseudonym("ill", "n"), Terms::Replacing);
        assert_eq!(history(&mut *stream), [""; 0]);
    }
}

#[test]
fn a_pseudonym_grant_that_outlasts_a_plain_one_reaches_back_only_to_its_own_start() {
    for mut stream in relayed_and_brokered(None) {
        stream.grant_reader(scope("", ""), Terms::Added);
        stream.store(&[r#"{"n":0,"id":"ada"}"#]);
        stream.grant_reader(with_pseudonym("n", "id"), Terms::Added);
        stream.store(&[r#"{"n":1,"id":"ada"}"#]);
        stream.revoke_grant(2);
        stream.store(&[r#"{"n":2,"id":"ada"}"#]);
        let read = history(&mut *stream);
        assert_eq!(Vec::from_iter(read.iter().map(|event| &event[..7])), [r#"{"n":1,"#, r#"{"n":2,"#]);
        assert!(!read.concat().contains("ada"), "{read:?}");
    }
}

#[test]
fn a_durable_subscriber_is_told_when_only_part_of_what_it_still_may_read_is_left() {
    for mut stream in relayed_and_brokered(None) {
        stream.grant_reader(scope("n = 0", ""), Terms::Added);
        stream.grant_reader(scope("n IN (1, 2)", ""), Terms::Added);
        stream.subscribe_and_stop();
        stream.store(&ZERO_TO_TWO);
        stream.grant_reader(scope("n IN (1, 3)", ""), Terms::Added);
        stream.revoke_grant(3);
        assert_eq!(resume_after_narrowing(&mut *stream), ZERO_TO_TWO[..1]);
    }
}

#[test]
fn history_that_is_granted_later_does_not_hide_a_loss() {
    for mut stream in relayed_and_brokered(Some("n = 0")) {
        stream.grant_reader(scope("n IN (1, 2)", ""), Terms::Added);
        stream.subscribe_and_stop();
        stream.store(&ZERO_TO_TWO);
        stream.grant_reader(scope("n IN (1, 3)", ""), Terms::Replacing);
        stream.grant_reader(scope("n = 0", ""), Terms::WithHistory);
        resume_after_narrowing(&mut *stream);
    }
}

#[test]
fn a_date_that_would_order_as_text_is_refused_at_its_column() {
    for date in ["2024-5", "2024-13", "2024-5-15", "2024/05/15", "15.05.2024", "5/15/2024 08:00", "2024-02-30"] {
        let error = format!("day >= '{date}'").parse::<Filter>().unwrap_err().to_string();
        assert!(error.contains("column 8"), "{date}: {error}");
    }
    for mut stream in relayed_and_brokered(None) {
        stream.grant_reader(scope("day = '2024-05' OR code < '1234.5' OR day < '2024-05-15'", ""), Terms::Added);
    }
}
