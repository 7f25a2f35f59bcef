//! The client library, on a runtime with one thread.

use std::error::Error as _;
use std::io;
use std::time::{Duration, Instant};

use futures_util::{FutureExt, StreamExt, TryStreamExt};
use sealbus::{
    Client, ClientOptions, Delivery, Error, Event, Publisher, StartAt, SubscribeOptions, Subscription, json,
};
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;

use crate::harness::{Domain, listening_address};

#[tokio::test]
async fn a_subscription_is_a_stream_that_can_be_sent_to_another_task() {
    let domain = Domain::new("", &["bob"]);
    let bob = Client::open(domain.path("bob")).await.unwrap();
    let subscription =
        bob.subscribe("s", SubscribeOptions::default().filter("n >= 1000".parse().unwrap())).await.unwrap();
    let reader = tokio::spawn(subscription.take(2).try_collect::<Vec<Delivery>>());

    let alice = Client::open(domain.path("alice")).await.unwrap();
    let publisher = alice.publisher("s").await.unwrap();
    let run = publisher.run();
    let writer = tokio::spawn(async move {
        for number in 0..1002 {
            publisher.publish(Event::json(format!("{{\"n\":{number}}}")).unwrap()).await.unwrap();
        }
        publisher.finish().await.unwrap()
    });
    assert_eq!(writer.await.unwrap().events, 1002);
    assert_eq!(alice.stored_events("s", run).await, Ok(Some(1002)));
    let deliveries = reader.await.unwrap().unwrap();
    assert!(
        matches!(&deliveries[1], Delivery::Event(last) if (last.seq, last.run, &*last.publisher) == (1001, run, "alice"))
    );
    assert!(matches!(bob.publisher("s").await, Err(Error::MayNotPublish { .. })));
}

#[tokio::test]
async fn only_what_is_committed_is_not_delivered_again() {
    let domain = Domain::new("", &["bob"]);
    domain.publish("alice", &crate::harness::numbered(0..3));
    let bob = Client::open(domain.path("bob")).await.unwrap();
    let mut seen = Vec::new();
    for commits in [true, false, true] {
        let mut subscription =
            bob.subscribe("s", SubscribeOptions::default().start_at(StartAt::Beginning).durable("d")).await.unwrap();
        let Some(Delivery::Event(received)) = subscription.recv().await.unwrap() else { panic!() };
        seen.push(received.seq);
        if commits {
            subscription.commit().await.unwrap();
        }
    }
    assert_eq!(seen, [0, 1, 1]);
}

/// An event that is the `n`th of one task.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Numbered {
    task: usize,
    n: u64,
}

async fn publisher_of_alice(domain: &Domain, options: ClientOptions) -> Publisher {
    Client::open_with(domain.path("alice"), options).await.unwrap().publisher("s").await.unwrap()
}

async fn subscription_of_bob(domain: &Domain, options: ClientOptions) -> Subscription {
    let bob = Client::open_with(domain.path("bob"), options).await.unwrap();
    bob.subscribe("s", SubscribeOptions::default()).await.unwrap()
}

fn io_cause(error: &Error) -> Option<io::ErrorKind> {
    Some(error.source()?.downcast_ref::<io::Error>()?.kind())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn clones_share_one_run_and_one_of_them_finishes_it_for_all() {
    for flags in ["", "--mode mesh"] {
        let domain = Domain::new(flags, &["bob"]);
        let mut subscription = subscription_of_bob(&domain, ClientOptions::default().read_ahead(1)).await;
        let publisher = publisher_of_alice(&domain, ClientOptions::default()).await;
        let (run, spare, mut tasks) = (publisher.run(), publisher.clone(), JoinSet::new());
        drop(publisher.clone());
        // Each task publishes until the run is finished under it.
        for task in 0..3 {
            let publisher = publisher.clone();
            tasks.spawn(async move {
                for n in 0.. {
                    match publisher.publish_json(&Numbered { task, n }).await {
                        Ok(()) if n % 16 == 0 => tokio::time::sleep(Duration::from_millis(1)).await,
                        Ok(()) => {}
                        Err(Error::Finished { .. }) => return (task, n),
                        Err(error) => panic!("{error}"),
                    }
                }
                unreachable!()
            });
        }
        let watcher = publisher.clone();
        let lapsed = tokio::spawn(async move { watcher.lapsed().await });
        let mut received = [0; 3];
        let mut receive = async |received: &mut [u64; 3]| {
            let Some(Delivery::Event(one)) = subscription.recv().await.unwrap() else { panic!("not an event") };
            let Numbered { task, n } = json::from_event(&one.event).unwrap();
            assert_eq!((one.run, n), (run, received[task]));
            received[task] += 1;
        };
        while received.iter().any(|count| *count < 100) {
            receive(&mut received).await;
        }
        let summary = publisher.finish().await.unwrap();
        while received.iter().sum::<u64>() < summary.events {
            receive(&mut received).await;
        }
        for (task, published) in tasks.join_all().await {
            assert_eq!(received[task], published);
        }
        assert!(matches!(lapsed.await.unwrap(), Error::Finished { .. }));
        assert_eq!((spare.flush().await, spare.acknowledged()), (Ok(()), summary.events));
        assert_eq!(spare.finish().await, Ok(summary));
    }
}

#[tokio::test]
async fn each_clone_is_told_of_a_loss_once() {
    let domain = Domain::new("", &[]);
    domain.write_faulty("trap", "(unreachable)");
    domain.admin("module add trap.wasm");
    domain.admin("stream set s --stack trap");
    let publisher = publisher_of_alice(&domain, ClientOptions::default()).await;
    let clone = publisher.clone();
    publisher.publish(Event::opaque("lost").unwrap().with_topic("!!").unwrap()).await.unwrap();
    for one in [&clone, &publisher] {
        assert!(matches!(one.flush().await, Err(Error::ModuleFailed { events: 1, .. })));
        assert_eq!(one.flush().await, Ok(()));
    }
}

#[tokio::test]
async fn an_outage_is_reported_after_the_timeout_that_was_set() {
    let mut domain = Domain::new("", &["bob"]);
    let short = ClientOptions::default().outage_timeout(Duration::from_millis(100));
    let (impatient, patient) =
        (publisher_of_alice(&domain, short).await, publisher_of_alice(&domain, ClientOptions::default()).await);
    let address = listening_address(&domain.relay.take().unwrap());
    for publisher in [&impatient, &patient] {
        publisher.publish_json(&Numbered { task: 0, n: 0 }).await.unwrap();
    }
    let mut still_waiting = std::pin::pin!(patient.flush());
    assert!((&mut still_waiting).now_or_never().is_none());
    let error = impatient.flush().await.unwrap_err();
    assert!(matches!(&error, Error::Unreachable(message) if message.contains("relay")), "{error}");
    assert!(still_waiting.now_or_never().is_none());
    assert_eq!((error.stream(), error.address()), (Some("s"), Some(address.as_str())));
    assert_eq!(io_cause(&error), Some(io::ErrorKind::ConnectionRefused));

    let (timeout, began) = (Duration::from_secs(4), Instant::now());
    let bob = Client::open_with(domain.path("bob"), ClientOptions::default().connect_timeout(timeout)).await.unwrap();
    assert!(matches!(bob.subscribe("s", SubscribeOptions::default()).await, Err(Error::Unreachable(_))));
    assert!(began.elapsed() >= timeout);
}

#[tokio::test]
async fn a_publisher_takes_as_much_as_its_buffer_holds_during_an_outage() {
    let mut domain = Domain::new("", &[]);
    let mut publishers = Vec::new();
    for mebibytes in [1, 8, 12] {
        let options = ClientOptions::default().outage_timeout(Duration::from_millis(1));
        let options = if mebibytes == 8 { options } else { options.publish_buffer(mebibytes << 20) };
        publishers.push((publisher_of_alice(&domain, options).await, mebibytes));
    }
    domain.relay = None;
    let quarter_mebibyte = Event::opaque(vec![0; 1 << 18]).unwrap();
    for (publisher, mebibytes) in publishers {
        let mut taken = 0;
        while publisher.publish(quarter_mebibyte.clone()).await.is_ok() {
            taken += 1;
        }
        assert_eq!(taken, 4 * mebibytes);
    }
}

#[tokio::test]
async fn errors_have_their_facts_and_their_causes() {
    let domain = Domain::new("", &["bob"]);
    let error = Client::open(domain.path("nowhere")).await.unwrap_err();
    assert!(matches!(&error, Error::NotJoined(message) if *message == error.to_string()));
    assert_eq!(error.path(), Some(&*domain.path("nowhere")));

    domain.write("file", "");
    let error = Client::open(domain.path("file")).await.unwrap_err();
    assert!(matches!(error, Error::Storage(_)) && error.path().unwrap().starts_with(domain.path("file")));
    assert_eq!(io_cause(&error), Some(io::ErrorKind::NotADirectory));

    let publisher = publisher_of_alice(&domain, ClientOptions::default()).await;
    let error = publisher.publish_json("secret").await.unwrap_err();
    assert!(matches!(error, Error::Invalid(_)) && !format!("{error:?}").contains("secret"));
    assert!(error.source().unwrap().is::<json::JsonError>());
    domain.admin("revoke alice");
    let error = publisher.lapsed().await;
    assert!(matches!(error, Error::Revoked(_)) && error.stream() == Some("s"), "{error}");
}
